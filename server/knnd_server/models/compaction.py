"""Background compaction, as in an LSM tree: merging segments, indexing them, and checkpoints."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from knnd_server.models.model import Model
from knnd_server.models.segment import TAIL_ROWS, Segment
from knnd_server.models.version import Part
from knnd_server.search import work_in_background

_log = logging.getLogger(__name__)
_RATIO = 4  # a part is merged with those after it once they hold a quarter as many rows
_MOST_DELETED = 0.2
_QUIET = 5.0  # seconds without a write, after which everything is merged
_OVERDUE = 600.0  # seconds after which that happens even under writes
_DUTY = 10  # but a full merge waits at least this many times as long as the last one took
_LOG_BYTES = 32 << 20
_CHECKPOINT_AGE = 2.0
_PAUSE_AFTER_FAULT = 10.0
_WORKERS = 2  # so that young parts are still merged during a long merge of old ones


@dataclass
class _History:
    tidy_at: float
    merge_seconds: float = 0.0
    resume_at: float = 0.0


def _worn(part: Part) -> bool:
    return part.count < (1 - _MOST_DELETED) * len(part.segment)


def due_merge(model: Model) -> list[Segment]:
    """The youngest parts that should become one now, so that queries visit few and small ones."""
    parts = list(model.version.parts)
    busy = [at for at, part in enumerate(parts) if part.segment in model.merging]
    shards, younger = parts[: model.shards], parts[model.shards :]
    if shards and not busy:
        outgrown = sum(part.count for part in younger) > max(shards[0].count / 2, TAIL_ROWS)
        if outgrown or any(map(_worn, shards)):
            return [part.segment for part in parts]
    parts = parts[max(busy[-1] + 1 if busy else 0, len(shards)) :]
    if parts and len(parts[-1].segment) < TAIL_ROWS:
        parts.pop()
    later = sum(part.count for part in parts)
    for at, part in enumerate(parts):
        later -= part.count
        outgrown = at + 1 < len(parts) and part.count <= _RATIO * later
        if outgrown or _worn(part):
            return [each.segment for each in parts[at:]]
    return next(([part.segment] for part in parts if part.segment.awaits_index), [])


class Compactor:
    """Its threads start when `wake` is called, and end when there is nothing left to watch."""

    def __init__(self, models: Callable[[], Iterable[Model]]) -> None:
        self._models = models
        self._histories: weakref.WeakKeyDictionary[Model, _History] = weakref.WeakKeyDictionary()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._running = 0
        self._woken = False

    def wake(self) -> None:
        with self._lock:
            self._woken = True
            while self._running < _WORKERS and not self._stopped.is_set():
                self._running += 1
                threading.Thread(target=self._work, name="knnd-compaction", daemon=True).start()

    def stop(self) -> None:
        """A merge in progress is abandoned. It has only touched memory."""
        self._stopped.set()

    def _work(self) -> None:
        work_in_background()
        while not self._stopped.wait(0.05):
            self._woken = False
            unsettled = [model for model in self._models() if self._tend_safely(model)]
            with self._lock:
                if not unsettled and not self._woken:
                    self._running -= 1
                    return
            del unsettled

    def _tend_safely(self, model: Model) -> bool:
        now = time.monotonic()
        history = self._histories.setdefault(model, _History(now))
        try:
            return now < history.resume_at or self._tend(model, history, now)
        except Exception:
            if not self._stopped.is_set():
                _log.exception("compaction of model %s failed, and will be tried again", model.name)
            history.resume_at = now + _PAUSE_AFTER_FAULT
            return True

    def _tend(self, model: Model, history: _History, now: float) -> bool:
        """Does what is due. Returns whether more will fall due without any further write."""
        parts, saved = model.version.parts, model.saved
        untidy = (
            len(parts) > (model.shards or 1)
            or any(p.alive is not None for p in parts)
            or (model.shards and not parts[-1].segment.remote)
        )
        rest = _DUTY * max(
            history.merge_seconds, model.version.size / 1e8, model.version.counters.count / 1e5
        )
        quiet = now - model.written_at > max(_QUIET, rest)
        if not untidy:
            history.tidy_at = now
        elif not model.merging and (quiet or now - history.tidy_at > max(_OVERDUE, rest)):
            model.merge([part.segment for part in parts])
            history.tidy_at = time.monotonic()
            history.merge_seconds = history.tidy_at - now
        if segments := due_merge(model):
            model.merge(segments)
        unsaved = saved is not None and not saved.holds(model.version)
        long_log = saved is not None and saved.store.log.size > _LOG_BYTES
        aged = now - model.checkpointed_at > _CHECKPOINT_AGE
        if (unsaved and (aged or long_log)) or (segments and not unsaved):
            model.checkpoint()
        return bool(untidy) or unsaved or bool(segments)
