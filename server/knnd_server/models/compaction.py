"""Background compaction, as in an LSM tree: merging segments, indexing them, and checkpoints."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from knnd.errors import Error
from knnd_server.models.model import Model
from knnd_server.models.segment import TAIL_ROWS, Segment
from knnd_server.models.version import Part
from knnd_server.search import work_in_background

_log = logging.getLogger(__name__)
_RATIO = 4  # a part is merged with those after it once they hold a quarter as many rows
_MOST_DELETED = 0.2
_QUIET = 5.0  # seconds without a write, after which deleted rows are erased
_OVERDUE = 600.0  # seconds after which that happens even under writes
_DUTY = 10  # but it waits at least this many times as long as the last such merge took
_SMALL_BYTES = 4 << 20  # this little is quick to rewrite and to index
_LOG_BYTES = 32 << 20
_CHECKPOINT_AGE = 2.0
_PAUSE_AFTER_FAULT = 10.0
_LARGE_AT_ONCE = 2  # merges; one more may run beside them if it is small


@dataclass
class _History:
    tidy_at: float
    merge_seconds: float = 0.0
    merge_at: float = 0.0
    checkpoint_at: float = 0.0
    """These two are when to try again after a fault."""
    room: float = float("inf")
    """The size of a merge that has failed, as for want of memory. Smaller ones go ahead."""


def _worn(part: Part) -> bool:
    return part.count < (1 - _MOST_DELETED) * len(part.segment)


def _size(segments: list[Segment]) -> int:
    return sum(segment.size for segment in segments)


def due_merge(model: Model, room: float = float("inf")) -> list[Segment]:
    """The youngest parts that should become one now, so that queries visit few and small ones."""
    parts = list(model.version.parts)
    busy = [at for at, part in enumerate(parts) if part.segment in model.merging]
    shards, younger = parts[: model.shards], parts[model.shards :]
    if shards and not busy and model.version.size < room:
        outgrown = sum(part.count for part in younger) > max(shards[0].count / 2, TAIL_ROWS)
        if outgrown or any(map(_worn, shards)):
            return [part.segment for part in parts]
    parts = parts[max(busy[-1] + 1 if busy else 0, len(shards)) :]
    if parts and len(parts[-1].segment) < TAIL_ROWS:
        parts.pop()
    later = sum(part.count for part in parts)
    for at, part in enumerate(parts):
        later -= part.count
        if _worn(part) or (at + 1 < len(parts) and part.count <= _RATIO * later):
            segments = [each.segment for each in parts[at:]]
            if _size(segments) < room:
                return segments
    waiting = (p.segment for p in parts if p.segment.awaits_index)
    return next(([segment] for segment in waiting if segment.size < room), [])


def _merge_when_quiet(model: Model) -> list[Segment]:
    """From the first part with deleted rows on. Added rows alone never rewrite a large part."""
    parts, first = model.version.parts, model.shards or 1
    if not model.shards and model.version.size < _SMALL_BYTES:
        first = 0
    deleting = next((at for at, part in enumerate(parts) if part.alive is not None), None)
    if deleting is None:
        return [part.segment for part in parts[first:]] if len(parts) > first + 1 else []
    return [part.segment for part in parts[0 if deleting < first else first :]]


class Compactor:
    """One thread watches the models that have work due, and checkpoints them. Each merge gets a
    thread of its own, so that no checkpoint waits for an index to be built.
    """

    def __init__(self) -> None:
        self._watched: weakref.WeakKeyDictionary[Model, object] = weakref.WeakKeyDictionary()
        self._histories: weakref.WeakKeyDictionary[Model, _History] = weakref.WeakKeyDictionary()
        self._merges: list[tuple[threading.Thread, set[str]]] = []
        self._watcher: threading.Thread | None = None
        self._stopped = threading.Event()
        self._lock = threading.Lock()

    def watch(self, model: Model) -> None:
        """Call it whenever a model has changed."""
        with self._lock:
            self._watched[model] = object()  # tells the watcher that there is something new
            if not (self._stopped.is_set() or (self._watcher and self._watcher.is_alive())):
                self._watcher = _started(self._watch_all)

    def stop(self) -> None:
        """A merge in progress ends when its model is retired. It has only touched memory."""
        self._stopped.set()

    def _watch_all(self) -> None:
        work_in_background()
        while not self._stopped.wait(0.05 + 0.0002 * len(self._watched)):
            with self._lock:
                if not self._watched:
                    self._watcher = None
                    return
                watched = [(weakref.ref(model), mark) for model, mark in self._watched.items()]
            for model, mark in watched:
                self._look_at(model(), mark)

    def _look_at(self, model: Model | None, mark: object) -> None:
        if model is None or self._stopped.is_set():
            return
        history = self._histories.setdefault(model, _History(time.monotonic()))
        if model.retired or not self._checkpoint(model, history) | self._merge(model, history):
            with self._lock:
                if self._watched.get(model) is mark:
                    del self._watched[model]

    def _checkpoint(self, model: Model, history: _History) -> bool:
        """Makes one if it is due. Returns whether there was anything to save."""
        now, saved = time.monotonic(), model.saved
        if saved is None or (saved.holds(model.version) and saved.is_tidy):
            return False
        due = now - model.checkpointed_at > _CHECKPOINT_AGE or saved.store.log.size > _LOG_BYTES
        if due and now >= history.checkpoint_at:
            try:
                model.checkpoint(brief=True)
            except Exception as error:
                _report(model, error)
                history.checkpoint_at = now + _PAUSE_AFTER_FAULT
        return True

    def _merge(self, model: Model, history: _History) -> bool:
        """Starts one if it is due. Returns whether any is due, or will be with no further write."""
        now, eventual = time.monotonic(), _merge_when_quiet(model)
        if not eventual:
            history.tidy_at = now
        if now >= history.merge_at:
            history.room = float("inf")
        size, rows = _size(eventual), sum(map(len, eventual))
        rest = _DUTY * max(history.merge_seconds, size / 1e8, rows / 1e5)
        quiet = now - model.written_at > max(_QUIET, rest)
        ripe = quiet or now - history.tidy_at > max(_OVERDUE, rest)
        settling = bool(eventual) and ripe and not model.merging and size < history.room
        segments = eventual if settling else due_merge(model, history.room)
        self._merges = [merge for merge in self._merges if merge[0].is_alive()]
        names = {segment.name for segment in segments}
        most = _LARGE_AT_ONCE + 1 if _size(segments) < _SMALL_BYTES else _LARGE_AT_ONCE
        begun = any(names & own for _, own in self._merges)
        if segments and len(self._merges) < most and not begun:
            thread = _started(self._run_merge, model, segments, history, settling)
            self._merges.append((thread, names))
        return bool(eventual or segments) or now < history.merge_at

    def _run_merge(
        self, model: Model, segments: list[Segment], history: _History, settling: bool
    ) -> None:
        work_in_background()
        start = time.monotonic()
        try:
            with model.background.watching():
                model.merge(segments)
            model.checkpoint()
        except Exception as error:
            _report(model, error)
            history.room, history.merge_at = _size(segments), start + _PAUSE_AFTER_FAULT
        if settling:
            history.tidy_at = time.monotonic()
            history.merge_seconds = history.tidy_at - start
        self.watch(model)


def _started(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="knnd-compaction", daemon=True)
    thread.start()
    return thread


def _report(model: Model, error: Exception) -> None:
    if not model.retired:
        trace = None if isinstance(error, Error) else error
        _log.error("compaction of model %s is put off: %s", model.name, error, exc_info=trace)
