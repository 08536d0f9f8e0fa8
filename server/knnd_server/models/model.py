"""A live model: the current version, and the locks under which it is replaced."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Sequence

from knnd._transport.batcher import Batcher
from knnd.errors import Full, InvalidInput, Unavailable
from knnd.messages import ModelInfo
from knnd.values import Rows
from knnd_server.cancellation import Cancellation, check_cancelled, shielded
from knnd_server.memory import MemoryAccount
from knnd_server.models.describe import describe
from knnd_server.models.erasure import erased
from knnd_server.models.footprint import MODEL_BYTES, held_bytes, merge_bytes
from knnd_server.models.persistence import Persistence
from knnd_server.models.recall_monitor import RecallMonitor
from knnd_server.models.retries import fingerprint_key, reused
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import write_segment
from knnd_server.models.version import Part, Version
from knnd_server.models.writes import Write, apply, next_revision, swapped
from knnd_server.workspace import keeping

_LOCAL_BYTES = 32 << 20  # a sharded model's larger segments move to the cluster


class Retired(Unavailable):
    def __init__(self) -> None:
        super().__init__("the model was dropped, replaced or unloaded during the call")


class _Users(list[None]):
    """A count of the `with` blocks that it is in, which needs no lock."""

    def __enter__(self) -> None:
        self.append(None)

    def __exit__(self, *_: object) -> None:
        self.pop()


class Model:
    def __init__(
        self, name: str, version: Version, saved: Persistence | None, memory: MemoryAccount
    ) -> None:
        self.name, self.saved = name, saved
        self.used_at = self.written_at = self.checkpointed_at = time.monotonic()
        self.merging: set[Segment] = set()
        self.retired = False
        self.background = Cancellation()
        """Stops its compactions once it is retired."""
        self.recall = RecallMonitor(name)
        self.unseen = collections.Counter[str]()
        """For each column, how many queried rows had an unknown category, since it was loaded."""
        self._users = _Users()
        self.size = 0
        """What it counts for in the memory account."""
        self._memory, self._held_out_bytes = memory, 0
        self._held_out: Rows | None = None
        # Where both are held, `_checkpointing` is taken first.
        self._writing, self._checkpointing = threading.Condition(), threading.RLock()
        # Not a bound method: that cycle would keep a dropped model until a full collection.
        self._commits: Batcher[Model, Write, None] = Batcher(Model._commit)
        self.swap(version)

    def describe(self, brief: bool = False) -> ModelInfo:
        return describe(self.name, self.version, self.recall, self.unseen, brief)

    def swap(self, version: Version) -> None:
        with self._writing:
            if version.held_out is not self._held_out:
                self._held_out, self._held_out_bytes = (
                    version.held_out,
                    held_bytes(version.held_out),
                )
            self.version = version
            self._hold(0 if self.retired else version.size + self._held_out_bytes + MODEL_BYTES)

    def _hold(self, size: int) -> None:
        self._memory.hold(size - self.size)
        self.size = size

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return self._users

    @property
    def idle(self) -> bool:
        return not (self._users or self.merging)

    @contextlib.contextmanager
    def paused(self, wait: bool = True) -> Iterator[bool]:
        """Holds off writes and checkpoints. Yields whether it could, without waiting if so told."""
        with contextlib.ExitStack() as stack:
            for lock in (self._checkpointing, self._writing):
                if not (taken := lock.acquire(wait)):
                    break
                stack.callback(lock.release)
            yield taken

    def retire(self) -> None:
        """Ends its writes and checkpoints. Queries that have begun still finish."""
        self.retired = True
        self.background.cancel()
        self._hold(0)
        if self.saved:
            self.saved.store.log.close()

    def _check_live(self) -> None:
        if self.retired:
            raise Retired

    # Writes

    def write(self, write: Write) -> int | None:
        """Returns once the write is durable and visible. Concurrent writes share one commit."""
        check_cancelled()
        with shielded():
            self._commits.submit(self, write)
        if write.refusal:
            raise write.error(write.refusal)
        return write.result

    def _commit(self, writes: list[Write]) -> list[None]:
        with self._writing:
            self._check_live()
            named = [key for write in writes for key in write.receipts()]
            done = self.saved.store.log.receipts(named) if self.saved else {}
            # A retry can arrive while its first try is still waiting.
            fresh = {w.request_id or w: w for w in writes if w.request_id not in done}
            change = apply(self.version, list(fresh.values()), self.merging)
            if change:
                if self.saved:
                    kept = {key: v for w in fresh.values() for key, v in w.receipts().items()}
                    self.saved.commit(change, kept)
                self.swap(change.version)
                self.written_at = time.monotonic()
        for write in writes:
            if first := fresh.get(write.request_id or write):
                write.result, write.refusal, write.error = first.result, first.refusal, first.error
                fingerprint = first.fingerprint
            else:  # release 0.1.0 kept no fingerprints
                write.result = done[write.request_id]
                fingerprint = done.get(fingerprint_key(write.request_id), write.fingerprint)
            if fingerprint != write.fingerprint:
                write.refuse(InvalidInput(reused(write.request_id)))
        return [None] * len(writes)

    def hold_out(self, rows: Rows | None) -> None:
        """Replaces the rows that calibrate sets and intervals. Durable on return."""
        with self.paused():
            self.replace(dataclasses.replace(self.version, held_out=rows))
        self.checkpoint()

    def replace(self, version: Version) -> None:
        """While `paused`, makes durable a change that the log cannot hold."""
        self._check_live()
        check_cancelled()
        version = next_revision(version)
        try:
            if self.saved:
                self.saved.checkpoint(version)
        finally:  # even a failed flush may have put the new manifest in place
            if self.saved is None or self.saved.holds(version):
                self.swap(version)

    # Compaction

    @property
    def shards(self) -> int:
        """How many shards it is spread over. 0 where its points are all held here."""
        schema = self.version.schema
        sharded = schema.sharded and self.saved and self.saved.sharding
        return schema.settings.shards if sharded else 0

    def await_merges(self) -> None:
        with self._writing:
            while not self._writing.wait_for(lambda: not self.merging, 0.1):
                check_cancelled()

    @contextlib.contextmanager
    def rewriting(self, segments: Sequence[Segment] | None = None) -> Iterator[list[Part]]:
        """Keeps other merges off some segments, or all, and yields their parts.

        It yields none if another merge, or a write to the tail, came first.
        """
        with self._writing:
            if segments is None:
                self.await_merges()
                segments = [part.segment for part in self.version.parts]
            self._check_live()
            parts = [part for part in self.version.parts if part.segment in segments]
            if len(parts) < len(segments) or not self.merging.isdisjoint(segments):
                parts, segments = [], ()
            self.merging.update(segments)
        try:
            yield parts
        finally:
            with self._writing:
                self.merging.difference_update(segments)
                self._writing.notify_all()

    def merge(self, segments: Sequence[Segment] | None = None) -> None:
        """Rewrites neighbouring segments, or all, as one indexed segment or as even shards.

        Their deleted rows are erased. Writes carry on meanwhile.
        """
        with self.rewriting(segments) as parts:
            if parts:
                self._merge(parts, segments is None or any(p.alive is not None for p in parts))

    def _merge(self, parts: list[Part], erasing: bool) -> None:
        try:
            room = self._memory.reserve(merge_bytes(parts, self.version.schema.settings))
        except (Full, InvalidInput):
            if not (erasing and self.saved) or self.shards:
                raise
            with self.paused():  # no room for a second copy, so it is rewritten on disk alone
                self._check_live()
                before = self.saved.store.manifest
                try:
                    self.saved.rewrite(self.version)
                finally:
                    if self.saved.store.manifest is not before:
                        self.retire()
            return
        with room, keeping(self._memory):
            merged, encoding = self._rewritten(parts), self.version.schema.encoding
            for segment in merged:  # so that neither the next caller nor the lock waits for these
                segment.build_lookups()
                segment.terms(encoding)
            with self._writing:
                self._check_live()
                version = swapped(self.version, parts, merged)
                self.swap(erased(version, parts) if erasing else version)

    def _rewritten(self, parts: list[Part]) -> list[Segment]:
        schema, saved, segments = self.version.schema, self.saved, [p.segment for p in parts]
        whole = segments[0] is self.version.parts[0].segment
        large = any(s.remote for s in segments) or sum(s.size for s in segments) > _LOCAL_BYTES
        if saved and saved.sharding and self.shards and (whole or large):
            with self._checkpointing:
                self._check_live()
                for segment in segments:
                    write_segment(saved.folder, segment)
            return saved.sharding.spread(saved.folder, parts, schema, self.shards if whole else 1)
        merged = Segment.join([part.compacted() for part in parts])
        merged.build_index(schema.settings)
        return [merged]

    def checkpoint(self, brief: bool = False, new_log: bool = False) -> None:
        """Brings the manifest and index caches up to date, and removes what they no longer need.

        A `brief` one writes no index cache, and gives way to any other checkpoint.
        """
        if self.saved is None or not self._checkpointing.acquire(blocking=not brief):
            return
        try:
            if self.retired:
                return
            version, self.checkpointed_at = self.version, time.monotonic()
            if not self.saved.holds(version):
                self.saved.checkpoint(version)
            if new_log:
                self.saved.store.log.discard()
            if not brief:
                self.saved.cache_indexes(version)
            with self._writing:
                # Workers may be writing files that nothing names yet.
                self.saved.tidy(None if self.shards and self.merging else self.version)
        finally:
            self._checkpointing.release()
