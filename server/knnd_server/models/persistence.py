"""Saves a model's versions to its store, and loads them again."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from knnd.values import Rows
from knnd_server.cancellation import check_cancelled
from knnd_server.features.base import Encoding
from knnd_server.memory import Reservation
from knnd_server.models.describe import summary
from knnd_server.models.erasure import erased
from knnd_server.models.footprint import MODEL_BYTES, segment_bytes
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import cache_index, read_segment, write_segment
from knnd_server.models.version import Part, Version
from knnd_server.models.writes import Change
from knnd_server.storage import Commit, Counters, FitStore, Folder

_BULK_BYTES = 1 << 20  # larger writes go straight to a segment file


class Sharding(Protocol):
    """Keeps segments' points on other machines. `distributed.shards` does it with Dask."""

    def fit(self, folder: Folder, pieces: Iterator[Rows], options: dict[str, Any]) -> Version: ...

    def open(self, folder: Folder, file: str, schema: Schema) -> tuple[Segment, Schema] | None:
        """As `read_segment`. None unless the file is a shard."""

    def spread(
        self, folder: Folder, parts: Sequence[Part], schema: Schema, count: int
    ) -> list[Segment]:
        """The parts' live rows, as this many shards of even size."""


class Persistence:
    def __init__(self, store: FitStore, sharding: Sharding | None) -> None:
        self.store, self.folder, self.sharding = store, store.folder, sharding
        self.is_tidy = False
        """Whether the log and the folder hold nothing that the manifest has made needless."""
        self._encoding: Encoding | None = None
        self._held_out: Rows | None = None
        """These two are the manifest's. Erasure changes them without a new revision."""

    def checkpoint(self, version: Version) -> None:
        """Makes the manifest describe this version, so that the log can forget what led to it."""
        segments = [write_segment(self.folder, part.segment) for part in version.parts]
        sequence, deleted = np.concatenate([part.deleted() for part in version.parts]), None
        if len(sequence):
            stem = f"deleted-{version.counters.revision}"
            deleted = self.folder.write_arrays(stem, {"sequence": sequence})
        self._publish(version, segments, deleted)

    def rewrite(self, version: Version) -> None:
        """Erases a version's deleted rows from the disk, holding one piece of it at a time.

        The manifest then names other segments than the version's, so the model must be loaded anew.
        """
        segments, terms, encoding = [], [], version.schema.encoding
        for part in version.parts:
            whole = part.alive is None
            for piece in [part.segment] if whole else part.segment.pieces(part.mask()):
                check_cancelled()
                segments.append(write_segment(self.folder, piece))
                terms.append(piece.terms(encoding))
        if not segments:
            segments.append(write_segment(self.folder, empty := version.parts[0].compacted()))
            terms.append(empty.terms(encoding))
        self._publish(erased(version, version.parts, terms), segments, None)
        self.store.trim()
        self.store.sweep(())

    def _publish(self, version: Version, segments: list[str], deleted: str | None) -> None:
        rows, self.is_tidy = version.held_out, False
        held_out = None if rows is None else self.store.manifest.held_out
        if rows is not None and rows is not self._held_out:
            stem = f"held-out-{version.counters.revision}"
            held_out = self.folder.write_rows(stem, rows, np.arange(len(rows)))
        manifest = dataclasses.replace(
            self.store.manifest,
            held_out=held_out,
            schema=version.schema.to_record(),
            summary=summary(version),
            counters=version.counters,
            segments=segments,
            deleted=deleted,
        )
        try:
            self.store.publish(manifest)
        finally:
            if self.store.manifest is manifest:
                self._encoding, self._held_out = version.schema.encoding, rows

    def holds(self, version: Version) -> bool:
        """Whether the manifest describes this very version."""
        manifest = self.store.manifest
        return (
            manifest.counters == version.counters
            and manifest.segments == [part.segment.file for part in version.parts]
            and self._encoding is version.schema.encoding
            and self._held_out is version.held_out
        )

    def cache_indexes(self, version: Version) -> None:
        """Only for the manifest's version, since an index depends on its category codes."""
        for part in version.parts:
            cache_index(self.folder, part.segment, version.schema.settings)

    def tidy(self, version: Version | None) -> None:
        """Trims the log and, given the current version, removes the files that nothing needs."""
        if not self.is_tidy:
            self.store.trim()
            if version is not None:
                self.store.sweep(part.segment.file for part in version.parts)
                self.is_tidy = True

    def commit(self, change: Change, receipts: dict[str, int | None]) -> None:
        """Makes a change durable."""
        added, file, rows = change.added, "", None
        self.is_tidy = False  # a commit that fails may leave a file behind
        if added is not None and added.size + added.kept_bytes > _BULK_BYTES:
            file = write_segment(self.folder, added)
        elif added is not None:
            rows = added.rows, added.sequence
        self.store.commit(Commit(change.version.counters, file, rows, change.deleted), receipts)

    def load(
        self, commits: Sequence[Commit], room: Reservation, earlier: Version | None = None
    ) -> Version:
        """The manifest's version after these commits. It shares an earlier version's segments."""
        manifest, folder, known = self.store.manifest, self.folder, {}
        schema, segments = Schema.from_record(manifest.schema), []
        if earlier and earlier.fit == self.store.fit:
            schema = dataclasses.replace(schema, vocabulary=earlier.schema.vocabulary)
            known = {part.segment.file: part.segment for part in earlier.parts}
        else:
            room.insist(room.size + schema.nbytes + MODEL_BYTES)
        for entry in filter(None, [*manifest.segments, *(c.file or c.rows for c in commits)]):
            check_cancelled()
            if not isinstance(entry, str):
                room.insist(room.size + segment_bytes(entry[0]))
                segment = Segment.of(*entry, schema := schema.grown(entry[0]))
            elif entry in known:
                segment, schema = known[entry], schema.grown(known[entry].rows, with_points=False)
            else:
                shard = self.sharding and self.sharding.open(folder, entry, schema)
                segment, schema = shard or read_segment(folder, entry, schema, room)
            segments.append(segment)
        version = Version(self.store.fit, schema, (), Counters(), np.empty(0, np.int64))
        for filed, run in itertools.groupby(segments, lambda segment: bool(segment.file)):
            for segment in run if filed else [Segment.join(list(run))]:  # small commits become one
                version = version.adding(segment, schema)
        deleted = [commit.deleted for commit in commits]
        if manifest.deleted:
            deleted.append(folder.read_arrays(manifest.deleted)[0]["sequence"])
        if deleted:
            sequence = np.concatenate([part.segment.sequence for part in version.parts])
            version = version.removing(np.flatnonzero(np.isin(sequence, np.concatenate(deleted))))
        if manifest.held_out:
            room.insist(room.size + 2 * folder.size(manifest.held_out))
            self._held_out = folder.read_rows(manifest.held_out)[0]
        self._encoding = schema.encoding
        counters = commits[-1].counters if commits else manifest.counters
        return dataclasses.replace(version, counters=counters, held_out=self._held_out)
