"""Keeps one fit of a model on disk: its segments, its log, its index caches and its manifest."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from knnd.durable import sync
from knnd.errors import Damaged
from knnd.values import Array, Rows
from knnd_server.memory import aligned_copy
from knnd_server.models.describe import summary
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.models.version import Version
from knnd_server.models.writes import Change
from knnd_server.search import indexes
from knnd_server.store import tables
from knnd_server.store.files import disk_errors, read_file, stem_of, write_file
from knnd_server.store.log import Commit, Log
from knnd_server.store.manifest import Counters, Manifest, read_manifest, write_manifest

_log = logging.getLogger(__name__)
_BULK_BYTES = 1 << 20  # larger writes go straight to a segment file


def fit_of(folder: str) -> str:
    return folder.rpartition(".")[2]


def _without(version: Version, deleted: list[Array]) -> Version:
    sequence = np.concatenate([part.segment.sequence for part in version.parts])
    return version.removing(np.flatnonzero(np.isin(sequence, np.concatenate(deleted))))


class ModelFiles:
    """Not safe for two checkpoints at once, or for a commit during `sweep`; `Model` sees to that."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path, self.manifest = path, manifest
        self.folder = path.parent / manifest.folder
        self.log = Log(self.folder / "log.sqlite")
        self._files: dict[str, str] = {}
        """The file of each segment and of each index cache, by stem."""
        self._held_out: Rows | None = None

    @classmethod
    def create(
        cls, path: Path, name: str, folder: str, request_id: str, version: Version
    ) -> "ModelFiles":
        """Writes a new fit's files. It is not yet the model: `publish` makes it so."""
        files = cls(path, Manifest(name, folder, request_id, {}, {}, Counters(), [], None, None))
        try:
            with disk_errors():
                files.folder.mkdir(mode=0o700)
                sync(path.parent)
                files.manifest = files._write(version)
        except BaseException:
            files.remove()
            raise
        return files

    def publish(self) -> None:
        with disk_errors():
            write_manifest(self._path, self.manifest)

    def is_published(self) -> bool:
        try:
            return read_manifest(self._path).folder == self.folder.name
        except (Damaged, FileNotFoundError):
            return False

    def _write_segment(self, segment: Segment) -> str:
        if segment.name not in self._files:
            batch = tables.rows_to_batch(segment.rows, segment.sequence)
            self._files[segment.name] = write_file(self.folder, segment.name, batch)
        return self._files[segment.name]

    def cache_indexes(self, version: Version) -> None:
        for segment in (part.segment for part in version.parts):
            stem = f"{segment.name}-index"
            if segment.searcher and stem not in self._files and (state := segment.searcher.state()):
                key = indexes.cache_key(version.schema.settings, segment.points)
                with contextlib.suppress(OSError):  # it can be built again
                    self._files[stem] = write_file(
                        self.folder, stem, tables.arrays_to_batch(state, key)
                    )

    def _write(self, version: Version) -> Manifest:
        segments = [self._write_segment(part.segment) for part in version.parts]
        self.cache_indexes(version)
        deleted, name = np.concatenate([part.deleted() for part in version.parts]), None
        if len(deleted):
            stem = f"deleted-{version.counters.revision}"
            name = write_file(self.folder, stem, tables.arrays_to_batch({"sequence": deleted}))
        held_out = self.manifest.held_out if version.held_out is not None else None
        if version.held_out is not None and version.held_out is not self._held_out:
            batch = tables.rows_to_batch(version.held_out, np.arange(len(version.held_out)))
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
        return [*self.manifest.segments, *filter(None, [self.manifest.deleted, self.manifest.held_out])]

    def sweep(self) -> None:
        """Removes the files that neither the manifest nor the log needs."""
        needed = {*self.needed(), *self.log.files()}
        needed |= {self._files.get(f"{stem_of(name)}-index", "") for name in needed}
        self._files = {stem: name for stem, name in self._files.items() if name in needed}
        for path in self.folder.iterdir():
            if path.suffix in (".arrow", ".draft") and path.name not in needed:
                path.unlink()

    def commit(self, change: Change, receipts: dict[str, int | None]) -> int:
        """Makes a change durable, and returns how many bytes the log has grown by."""
        added, file, rows = change.added, "", b""
        with disk_errors():
            if added is not None and added.size > _BULK_BYTES:
                file = self._write_segment(added)
            elif added is not None:
                rows = tables.batch_bytes(tables.rows_to_batch(added.rows, added.sequence))
            deleted = change.deleted.astype("<i8").tobytes()
            self.log.append(Commit(change.version.counters, file, rows, deleted), receipts)
        return len(rows) + len(deleted)

    def _stored(self, commits: list[Commit]) -> Iterator[tuple[Any, str]]:
        """Each batch of rows in stored order, and its file if it has one."""
        for name in self.manifest.segments:
            yield read_file(self.folder / name), name
        for commit in commits:
            if commit.file:
                yield read_file(self.folder / commit.file), commit.file
            elif commit.rows:
                yield tables.read_batch(commit.rows), ""

    def load(self, commits: list[Commit]) -> Version:
        """The manifest's version, with these later commits applied."""
        manifest, schema = self.manifest, Schema.from_record(self.manifest.schema)
        segments: list[Segment] = []
        logged: list[Segment] = []  # small commits in a row become one segment
        for batch, name in self._stored(commits):
            rows, sequence = tables.batch_to_rows(batch)
            schema = schema.grown(rows)
            segment = Segment.of(rows, sequence, schema)
            if name:
                segment.name, self._files[stem_of(name)] = stem_of(name), name
                segments += [Segment.join(logged), segment] if logged else [segment]
                logged = []
            else:
                logged.append(segment)
        segments += [Segment.join(logged)] if logged else []
        version = Version(fit_of(manifest.folder), schema, (), Counters(), np.empty(0, np.int64))
        for segment in segments:
            self._restore_index(segment, schema)
            version = version.adding(segment, schema)
        deleted = [np.frombuffer(commit.deleted, "<i8") for commit in commits]
        if manifest.deleted:
            deleted.append(
                tables.batch_to_arrays(read_file(self.folder / manifest.deleted))[0]["sequence"]
            )
        counters = commits[-1].counters if commits else manifest.counters
        if manifest.held_out:
            self._held_out = tables.batch_to_rows(read_file(self.folder / manifest.held_out))[0]
        version = _without(version, deleted) if deleted else version
        return dataclasses.replace(version, counters=counters, held_out=self._held_out)

    def _restore_index(self, segment: Segment, schema: Schema) -> None:
        stem = f"{segment.name}-index"
        for path in self.folder.glob(f"{stem}.*.arrow"):
            try:
                state, key = tables.batch_to_arrays(read_file(path))
            except Damaged as damage:
                _log.warning("rebuilding an index: %s", damage)
                continue
            if key == indexes.cache_key(schema.settings, segment.points):
                segment.build_index(schema.settings, {n: aligned_copy(a) for n, a in state.items()})
                self._files[stem] = path.name

    def remove(self) -> None:
        self.log.close()
        shutil.rmtree(self.folder, ignore_errors=True)
