"""A live model: the current version, and the locks under which it is replaced."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from knnd._transport.batcher import Batcher
from knnd.errors import Unavailable
from knnd.messages import ModelInfo
from knnd.values import Rows
from knnd_server.models.describe import describe
from knnd_server.models.persistence import Persistence
from knnd_server.models.recall_monitor import RecallMonitor
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import write_segment
from knnd_server.models.version import Part, Version
from knnd_server.models.writes import Write, apply, next_revision, swapped

_LOCAL_BYTES = 32 << 20  # a sharded model's larger segments move to the cluster


class Retired(Unavailable):
    def __init__(self) -> None:
        super().__init__("the model was dropped or replaced during the call")


class Model:
    def __init__(self, name: str, version: Version, saved: Persistence | None) -> None:
        self.name, self.version, self.saved = name, version, saved
        self.written_at = self.checkpointed_at = time.monotonic()
        self.merging: set[Segment] = set()
        self.retired = False
        self.recall = RecallMonitor()
        # Where both are held, `_checkpointing` is taken first.
        self._writing, self._checkpointing = threading.Condition(), threading.RLock()
        self._commits: Batcher[None, Write, None] = Batcher(self._commit)

    def describe(self, brief: bool = False) -> ModelInfo:
        return describe(self.name, self.version, self.recall, brief)

    def write(self, write: Write) -> int | None:
        """Returns once the write is durable and visible. Concurrent writes share one commit."""
        self._commits.submit(None, write)
        if write.refusal:
            raise write.refusal
        return write.result

    def _commit(self, _: None, writes: list[Write]) -> list[None]:
        with self._writing:
            if self.retired:
                raise Retired
            named = [write.request_id for write in writes if write.request_id]
            done = self.saved.store.log.receipts(named) if self.saved else {}
            # A retry can arrive while its first try is still waiting.
            fresh = {w.request_id or w: w for w in writes if w.request_id not in done}
            change = apply(self.version, list(fresh.values()), self.merging)
            if change:
                if self.saved:
                    applied = (w for w in fresh.values() if w.request_id and not w.refusal)
                    receipts = {write.request_id: write.result for write in applied}
                    self.saved.commit(change, receipts)
                self.version, self.written_at = change.version, time.monotonic()
        for write in writes:
            first = fresh.get(write.request_id or write)
            write.result = first.result if first else done[write.request_id]
            write.refusal = first.refusal if first else None
        return [None] * len(writes)

    def hold_out(self, rows: Rows | None) -> None:
        """Replaces the rows that calibrate sets and intervals. Durable on return."""
        with self._checkpointing, self._writing:
            if self.retired:
                raise Retired
            version = next_revision(dataclasses.replace(self.version, held_out=rows))
            if self.saved:
                self.saved.checkpoint(version)
            self.version = version
        self.checkpoint()

    def await_merges(self) -> None:
        with self._writing:
            self._writing.wait_for(lambda: not self.merging)

    def merge(self, segments: Sequence[Segment] | None = None) -> None:
        """Rewrites neighbouring segments, or all, as one indexed segment or as even shards.

        Writes carry on meanwhile.
        """
        with self._writing:
            if segments is None:
                self.await_merges()
                segments = [part.segment for part in self.version.parts]
            parts = [part for part in self.version.parts if part.segment in segments]
            if len(parts) < len(segments) or not self.merging.isdisjoint(segments):
                return  # another merge, or a write to the tail, came first
            self.merging.update(segments)
        try:
            merged = self._rewritten(parts)
            with self._writing:
                self.version = swapped(self.version, parts, merged)
        finally:
            with self._writing:
                self.merging.difference_update(segments)
                self._writing.notify_all()

    @property
    def shards(self) -> int:
        """How many shards it is spread over. 0 where its points are all held here."""
        schema = self.version.schema
        sharded = schema.sharded and self.saved and self.saved.sharding
        return schema.settings.shards if sharded else 0

    def _rewritten(self, parts: list[Part]) -> list[Segment]:
        schema, saved, segments = self.version.schema, self.saved, [p.segment for p in parts]
        whole = segments[0] is self.version.parts[0].segment
        large = any(s.remote for s in segments) or sum(s.size for s in segments) > _LOCAL_BYTES
        if saved and saved.sharding and self.shards and (whole or large):
            with self._checkpointing:
                if self.retired:
                    raise Retired
                for segment in segments:
                    write_segment(saved.folder, segment)
            return saved.sharding.spread(saved.folder, parts, schema, self.shards if whole else 1)
        merged = Segment.join([part.compacted() for part in parts])
        merged.build_index(schema.settings)
        return [merged]

    def checkpoint(self) -> None:
        """Brings the manifest and index caches up to date, and removes what they no longer need."""
        with self._checkpointing:
            if self.saved is None or self.retired:
                return
            version, self.checkpointed_at = self.version, time.monotonic()
            if not self.saved.holds(version):
                self.saved.checkpoint(version)
            self.saved.cache_indexes(version)
            with self._writing:
                if not (self.shards and self.merging):  # workers may be writing files
                    self.saved.sweep(self.version)

    def snapshot(self, stack: contextlib.ExitStack) -> dict[str, BinaryIO]:
        """The files of a consistent copy, by path. Held open, they outlast any later compaction."""
        with self._checkpointing:
            if self.saved is None or self.retired:
                raise Retired
            self.checkpoint()
            return self.saved.store.snapshot(stack)

    @contextlib.contextmanager
    def retiring(self) -> Iterator[None]:
        """Holds off writes and checkpoints. If the block succeeds, there will be no more."""
        with self._checkpointing, self._writing:
            yield
            self.retired = True
            if self.saved:
                self.saved.store.log.close()
