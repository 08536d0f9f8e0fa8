"""Keeps one fit of a model on disk: its segments, its log, its index caches and its manifest."""

import dataclasses
import itertools
import shutil
from pathlib import Path

import numpy as np

from knnd._files.durable import sync
from knnd.errors import Damaged
from knnd.values import Array, Rows
from knnd_server.distributed.cluster import Cluster
from knnd_server.distributed.shards import SHARD_PREFIX, RemoteSegment
from knnd_server.models.describe import summary
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import (
    INDEX_SUFFIX,
    cache_index,
    restore_index,
    segment_from,
    write_segment,
)
from knnd_server.models.version import Version
from knnd_server.models.writes import Change
from knnd_server.storage import batches
from knnd_server.storage.files import disk_errors, read_file, stem_of, write_file
from knnd_server.storage.log import Commit, Log
from knnd_server.storage.manifest import Counters, Manifest, read_manifest, write_manifest

_BULK_BYTES = 1 << 20  # larger writes go straight to a segment file


def fit_of(folder: str) -> str:
    return folder.rpartition(".")[2]


def _without(version: Version, deleted: list[Array]) -> Version:
    sequence = np.concatenate([part.segment.sequence for part in version.parts])
    return version.removing(np.flatnonzero(np.isin(sequence, np.concatenate(deleted))))


class ModelFiles:
    """`Model` sees to it that checkpoints take turns, and that no commit runs during `sweep`."""

    def __init__(self, path: Path, manifest: Manifest, cluster: Cluster | None) -> None:
        self._path, self.manifest, self.cluster = path, manifest, cluster
        self.folder = path.parent / manifest.folder
        self.log = Log(self.folder / "log.sqlite")
        self._held_out: Rows | None = None

    @classmethod
    def draft(
        cls, path: Path, name: str, folder: str, request_id: str, cluster: Cluster | None
    ) -> "ModelFiles":
        """An empty folder for a new fit. It is not the model until `write_fit`, then `publish`."""
        files = cls(
            path, Manifest(name, folder, request_id, {}, {}, Counters(), [], None, None), cluster
        )
        with disk_errors():
            files.folder.mkdir(mode=0o700)
            sync(path.parent)
        return files

    def write_fit(self, version: Version) -> None:
        with disk_errors():
            self.manifest = self._write(version)
        self.cache_indexes(version)
        self.sweep(version)

    def publish(self) -> None:
        with disk_errors():
            write_manifest(self._path, self.manifest)

    def is_published(self) -> bool:
        try:
            return read_manifest(self._path).folder == self.folder.name
        except (Damaged, FileNotFoundError):
            return False

    def cache_indexes(self, version: Version) -> None:
        """Only for the manifest's version, since an index depends on its category codes."""
        for part in version.parts:
            cache_index(self.folder, part.segment, version.schema.settings)

    def _write(self, version: Version) -> Manifest:
        segments = [write_segment(self.folder, part.segment) for part in version.parts]
        deleted, name = np.concatenate([part.deleted() for part in version.parts]), None
        if len(deleted):
            stem = f"deleted-{version.counters.revision}"
            name = write_file(self.folder, stem, batches.arrays_to_batch({"sequence": deleted}))
        held_out = self.manifest.held_out if version.held_out is not None else None
        if version.held_out is not None and version.held_out is not self._held_out:
            batch = batches.rows_to_batch(version.held_out, np.arange(len(version.held_out)))
            held_out = write_file(self.folder, f"held-out-{version.counters.revision}", batch)
        return dataclasses.replace(
            self.manifest,
            held_out=held_out,
            schema=version.schema.to_record(),
            summary=summary(version),
            counters=version.counters,
            segments=segments,
            deleted=name,
        )

    def checkpoint(self, version: Version) -> None:
        """Makes the manifest describe this version, so that the log can forget what led to it."""
        with disk_errors():
            manifest = self._write(version)
            write_manifest(self._path, manifest)
            self.manifest, self._held_out = manifest, version.held_out
            self.log.trim(version.counters.revision)

    def holds(self, version: Version) -> bool:
        """Whether the manifest describes this very version."""
        stems = [stem_of(name) for name in self.manifest.segments]
        same = stems == [part.segment.name for part in version.parts]
        return same and self.manifest.counters == version.counters

    def needed(self) -> list[str]:
        """The files that the manifest names."""
        return [
            *self.manifest.segments,
            *filter(None, [self.manifest.deleted, self.manifest.held_out]),
        ]

    def sweep(self, version: Version) -> None:
        """Removes the files that neither the manifest, the log nor the current version needs."""
        needed = {*self.needed(), *self.log.files(), *(part.segment.file for part in version.parts)}
        caches = {stem_of(name) + INDEX_SUFFIX for name in needed}
        for path in self.folder.iterdir():
            if (
                path.suffix in (".arrow", ".draft")
                and path.name not in needed
                and stem_of(path.name) not in caches
            ):
                path.unlink()

    def commit(self, change: Change, receipts: dict[str, int | None]) -> int:
        """Makes a change durable, and returns how many bytes the log has grown by."""
        added, file, rows = change.added, "", b""
        with disk_errors():
            if added is not None and added.size > _BULK_BYTES:
                file = write_segment(self.folder, added)
            elif added is not None:
                rows = batches.batch_bytes(batches.rows_to_batch(added.rows, added.sequence))
            deleted = change.deleted.astype("<i8").tobytes()
            self.log.append(Commit(change.version.counters, file, rows, deleted), receipts)
        return len(rows) + len(deleted)

    def _segment(
        self, file: str, schema: Schema, known: dict[str, Segment]
    ) -> tuple[Segment, Schema]:
        if file in known:
            return known[file], schema.grown(known[file].rows, with_points=False)
        if self.cluster and file.startswith(SHARD_PREFIX):
            shard = RemoteSegment(self.cluster, self.folder / file, schema)
            return shard, shard.schema
        segment, schema = segment_from(read_file(self.folder / file), schema, file)
        restore_index(self.folder, segment, schema.settings)
        return segment, schema

    def load(self, commits: list[Commit], earlier: Version | None = None) -> Version:
        """The manifest's version with these later commits applied, sharing what it can with an
        earlier one.
        """
        manifest, schema, known = self.manifest, Schema.from_record(self.manifest.schema), {}
        if earlier and earlier.fit == fit_of(manifest.folder):
            schema = dataclasses.replace(schema, vocabulary=earlier.schema.vocabulary)
            known = {part.segment.file: part.segment for part in earlier.parts}
        segments = []
        stored: list[str | bytes] = [
            *manifest.segments,
            *(c.file or c.rows for c in commits if c.file or c.rows),
        ]
        for entry in stored:
            if isinstance(entry, str):
                segment, schema = self._segment(entry, schema, known)
            else:
                segment, schema = segment_from(batches.read_batch(entry), schema)
            segments.append(segment)
        version = Version(fit_of(manifest.folder), schema, (), Counters(), np.empty(0, np.int64))
        for filed, run in itertools.groupby(segments, lambda segment: bool(segment.file)):
            for segment in run if filed else [Segment.join(list(run))]:  # small commits become one
                version = version.adding(segment, schema)
        deleted = [np.frombuffer(commit.deleted, "<i8") for commit in commits]
        if manifest.deleted:
            deleted.append(
                batches.batch_to_arrays(read_file(self.folder / manifest.deleted))[0]["sequence"]
            )
        counters = commits[-1].counters if commits else manifest.counters
        if manifest.held_out:
            self._held_out = batches.batch_to_rows(read_file(self.folder / manifest.held_out))[0]
        version = _without(version, deleted) if deleted else version
        return dataclasses.replace(version, counters=counters, held_out=self._held_out)

    def remove(self) -> None:
        self.log.close()
        shutil.rmtree(self.folder, ignore_errors=True)
