"""Re-checks a sample of live approximate queries, since real ones drift from the stored points."""

import collections
import logging
import threading
import time

import numpy as np

from knnd.values import Array
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Version
from knnd_server.search import PointSet, SearchResult, recalls, work_in_background

_log = logging.getLogger(__name__)
_PER_CHECK = 32
_REMEMBERED = 1000
_LEAST_PAUSE = 0.1
_REST = 50  # times as long as a check took, so that checking uses at most 2% of one core


class RecallMonitor:
    def __init__(self) -> None:
        self._recalls: collections.deque[float] = collections.deque(maxlen=_REMEMBERED)
        self._next_at = 0.0
        self._checking = threading.Lock()

    def measured(self) -> tuple[float | None, int]:
        """The mean recall of the latest checked queries, and their count."""
        latest = list(self._recalls)
        return (sum(latest) / len(latest) if latest else None), len(latest)

    def offer(
        self,
        version: Version,
        predicates: tuple[Predicate, ...],
        queries: PointSet,
        found: SearchResult,
    ) -> None:
        due = time.monotonic() >= self._next_at and found.rows.size
        if due and self._checking.acquire(blocking=False):
            chosen = np.random.default_rng().permutation(len(queries))[:_PER_CHECK]
            sample = version, predicates, queries[chosen], found.distances[chosen]
            threading.Thread(
                target=self._check, args=sample, name="knnd-recall", daemon=True
            ).start()

    def _check(
        self,
        version: Version,
        predicates: tuple[Predicate, ...],
        queries: PointSet,
        distances: Array,
    ) -> None:
        work_in_background()
        start = time.monotonic()
        try:
            exact = version.search(queries, distances.shape[1], predicates)
            self._recalls.extend(recalls(distances, exact.distances).tolist())
        except Exception:
            _log.exception("could not check recall")
        finally:
            now = time.monotonic()
            self._next_at = now + max(_LEAST_PAUSE, _REST * (now - start))
            self._checking.release()
