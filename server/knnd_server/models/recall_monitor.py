"""Re-checks a sample of live approximate queries, and searches harder while they fall short."""

import collections
import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from knnd._options.indexes import INDEXES
from knnd.values import Array
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Version
from knnd_server.nonblocking import may_block
from knnd_server.search import PointSet, SearchResult, recalls, work_in_background

_log = logging.getLogger(__name__)
_PER_CHECK = 32
_REMEMBERED = 1000
_LEAST_PAUSE = 0.1
_REST = 50  # times as long as a check took, so that checking uses at most 2% of one core
_SAMPLED, _SAMPLED_CLOSELY = 1 / 25, 1 / 4  # of the queries, where the caller waits for the check
_CLOSE_SAMPLES = 100  # after each change of level
_PATIENCE, _MOST_PATIENCE = 20_000, 5_000_000  # queries, before a level is eased
_HIGHEST_TARGET = 0.9985
_NOT_ADAPTIVE = {name for name, kind in INDEXES.items() if not kind.exact}


@dataclass
class _Control:
    """For one target. Each level cuts the misses that the index is tuned for to a third."""

    target: float
    level: int = 0
    shortfall: float = 0.0
    """Summed over the checked queries, and never below 0: a CUSUM chart."""
    close_samples: int = 0
    owed: float = 0.0
    """Queries that are due to be checked."""
    calm: int = 0
    """Queries since the level changed."""
    patience: int = _PATIENCE
    eased: bool = False

    @property
    def tuned_for(self) -> float:
        raised = 1 - (1 - self.target) / 3.0**self.level
        return 1.0 if raised > _HIGHEST_TARGET else raised

    def move(self, step: int) -> None:
        if step > 0 and self.eased and self.calm < self.patience:  # it was eased too soon
            self.patience = min(2 * self.patience, _MOST_PATIENCE)
        self.level, self.eased = self.level + step, step < 0
        self.shortfall, self.calm, self.close_samples = 0.0, 0, _CLOSE_SAMPLES

    def falls_short(self, checked: list[float], k: int) -> bool:
        self.close_samples -= len(checked)
        limit = 0.8 * math.sqrt(max(10 / k, 1))  # with few neighbours, one miss says little
        for recall in checked:
            self.shortfall = max(self.shortfall + self.target - 0.005 - recall, 0.0)
            if self.shortfall > limit:
                return True
        return False


class RecallMonitor:
    def __init__(self, name: str) -> None:
        self._name = name
        self._recalls: collections.deque[float] = collections.deque(maxlen=_REMEMBERED)
        self._controls: dict[float, _Control] = {}
        self._next_at = 0.0
        self._checking, self._lock = threading.Lock(), threading.Lock()

    def measured(self) -> tuple[float | None, int]:
        """The mean recall of the latest checked queries, and their count."""
        latest = list(self._recalls)
        return (sum(latest) / len(latest) if latest else None), len(latest)

    def search(
        self,
        version: Version,
        queries: PointSet,
        k: int,
        predicates: tuple[Predicate, ...],
        recall: float | None,
    ) -> SearchResult:
        """Approximately, at a recall or else the model's. A batch that falls short is redone."""
        settings = version.schema.settings
        fixed = recall is None and settings.fixes_search
        control = None if fixed else self._control(recall or settings.recall)
        while True:
            level, asked = 0, recall
            if control and control.level:
                level, asked = control.level, control.tuned_for
                self._note_calm(control, len(queries))
            found = version.search(queries, k, predicates, asked)
            if found.rows.size == 0:
                return found
            # The scan adapts to each query by itself, so checking it in the background is enough.
            closely = control and (control.close_samples > 0 or settings.index in _NOT_ADAPTIVE)
            if not (control and closely) or asked == 1:
                if time.monotonic() < self._next_at:
                    return found
                if not control or asked == 1 or len(queries) < _CLOSE_SAMPLES:
                    self._check_later(control, version, predicates, queries, found)
                    return found
                may_block()  # this may be a job's only batch, so it waits
                sample = _sample(queries, found, _CLOSE_SAMPLES)
                with self._resting():
                    if not self._check(control, level, version, predicates, *sample):
                        return found
                continue
            share = _SAMPLED_CLOSELY if control.close_samples > 0 else _SAMPLED
            control.owed += share * len(queries)
            if control.owed < 1:
                return found
            may_block()
            count, control.owed = min(int(control.owed), _CLOSE_SAMPLES), control.owed % 1
            sample = _sample(queries, found, count)
            if not self._check(control, level, version, predicates, *sample):
                return found

    def _control(self, target: float) -> _Control:
        key = math.ceil(target * 1000 - 1e-6) / 1000  # as recall tuning rounds it
        return self._controls.get(key) or self._controls.setdefault(key, _Control(target))

    def _note_calm(self, control: _Control, count: int) -> None:
        with self._lock:
            control.calm += count
            if control.level and control.calm > control.patience:
                control.move(-1)
                _log.info("model %s searches less hard again, %s", self._name, _effort(control))

    @contextlib.contextmanager
    def _resting(self) -> Iterator[None]:
        """Puts off the next check, by how long this one takes."""
        start = time.monotonic()
        try:
            yield
        finally:
            now = time.monotonic()
            self._next_at = now + max(_LEAST_PAUSE, _REST * (now - start))

    def _check_later(
        self,
        control: _Control | None,
        version: Version,
        predicates: tuple[Predicate, ...],
        queries: PointSet,
        found: SearchResult,
    ) -> None:
        if not self._checking.acquire(blocking=False):
            return
        level, sample = control.level if control else 0, _sample(queries, found, _PER_CHECK)

        def check() -> None:
            work_in_background()
            try:
                with self._resting():
                    self._check(control, level, version, predicates, *sample)
            except Exception:
                _log.exception("could not check recall")
            finally:
                self._checking.release()

        threading.Thread(target=check, name="knnd-recall", daemon=True).start()

    def _check(
        self,
        control: _Control | None,
        level: int,
        version: Version,
        predicates: tuple[Predicate, ...],
        queries: PointSet,
        distances: Array,
    ) -> bool:
        """Returns whether the level that gave these distances has been found too low."""
        k = distances.shape[1]
        checked = recalls(distances, version.search(queries, k, predicates).distances).tolist()
        with self._lock:
            self._recalls.extend(checked)
            if control is None or control.level != level or control.tuned_for == 1:
                return False
            if short := control.falls_short(checked, k):
                control.move(1)
                _log.warning(
                    "live queries of model %s fall short of recall %g, so it now searches %s",
                    *(self._name, control.target, _effort(control)),
                )
            return short


def _effort(control: _Control) -> str:
    return "exactly" if control.tuned_for == 1 else f"as for recall {control.tuned_for:.4g}"


def _sample(queries: PointSet, found: SearchResult, count: int) -> tuple[PointSet, Array]:
    chosen = np.random.default_rng().permutation(len(queries))[:count]
    return queries[chosen], found.distances[chosen]
