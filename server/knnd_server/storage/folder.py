"""A folder of immutable files, each with its checksum in its name."""

import contextlib
import dataclasses
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from knnd._files.durable import sync
from knnd.errors import Damaged, Error
from knnd.values import Array, Rows
from knnd_server.storage import batches
from knnd_server.storage.faults import file_errors, names_in, short
from knnd_server.storage.kept import HELD_BYTES, KeptFile

_log = logging.getLogger(__name__)
INDEX_SUFFIX, KEPT_SUFFIX = "-index", "-kept"


class _Summing:
    """A file that sums what is written to it."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.checksum = 0

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self._file.write(data)

    def write_all(self, runs: Iterator[bytes]) -> None:
        for run in runs:
            self.write(run)


def _check(path: Path, checksum: int) -> None:
    if f"{checksum:08x}" != path.name.split(".")[-2]:
        raise Damaged(f"{short(path)} does not match its checksum")


def verify(path: Path, file: BinaryIO) -> None:
    """Reads an open file through, without holding it."""
    checksum = 0
    with file_errors(path):
        while data := file.read(1 << 20):
            checksum = zlib.crc32(data, checksum)
    _check(path, checksum)


def stem_of(name: str) -> str:
    return name.partition(".")[0]


@dataclass(frozen=True)
class Folder:
    """Each write is durable, and returns the file's name: STEM.CHECKSUM.arrow.

    Rows go with their sequence numbers. A folder pickles as its path, for a cluster's workers.
    No file is ever mapped: if another host then removed it, touching it would kill the process.
    """

    path: Path

    def _write(self, stem: str, batch: Any) -> str:
        return self._write_file(stem, "arrow", lambda sink: batches.write_batch(batch, sink))

    def _write_file(self, stem: str, ending: str, fill: Callable[[_Summing], object]) -> str:
        draft = self.path / f"{stem}.draft"
        try:
            with file_errors(draft):
                with draft.open("wb") as file:
                    fill(sink := _Summing(file))
                sync(draft)
                name = f"{stem}.{sink.checksum:08x}.{ending}"
                draft.replace(self.path / name)
                sync(self.path)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise
        return name

    def _read(self, name: str) -> Any:
        """Into memory, so that later damage cannot reach an answer."""
        with file_errors(path := self.path / name, required=True), path.open("rb") as file:
            data = np.empty(self.size(name), np.uint8)
            file.readinto(data.data)  # np.fromfile takes a failed read for the end of the file
        _check(path, zlib.crc32(data.data))
        return batches.read_batch(data)

    def size(self, name: str) -> int:
        with file_errors(path := self.path / name, required=True):
            return path.stat().st_size

    def write_rows(self, stem: str, rows: Rows, sequence: Array) -> str:
        return self.move_rows(stem, rows, sequence)[0]

    def move_rows(self, stem: str, rows: Rows, sequence: Array) -> tuple[str, Rows]:
        """Also gives the rows, whose kept columns then rest on no other segment's file."""
        kept, file = rows.kept, ""
        if kept is not None and kept.stored_bytes > HELD_BYTES:
            file = self._write_file(stem + KEPT_SUFFIX, "jsonl", lambda f: f.write_all(kept.runs()))
            rows = dataclasses.replace(rows, kept=kept.moved(KeptFile.open(self.path / file)))
        elif kept is not None:
            rows = dataclasses.replace(rows, kept=kept.held())
        return self._write(stem, batches.rows_to_batch(rows, sequence, file)), rows

    def read_rows(self, name: str) -> tuple[Rows, Array]:
        return batches.batch_to_rows(self._read(name), self.path)

    def read_without_points(self, name: str) -> tuple[Rows, Array, Rows]:
        """As `batches.read_without_points`."""
        with file_errors(path := self.path / name, required=True), path.open("rb") as file:
            verify(path, file)
            return batches.read_without_points(file, self.path)

    def write_arrays(self, stem: str, arrays: dict[str, Array], key: str = "") -> str:
        return self._write(stem, batches.arrays_to_batch(arrays, key))

    def read_arrays(self, name: str) -> tuple[dict[str, Array], str]:
        return batches.batch_to_arrays(self._read(name))

    def _indexes(self, segment: str) -> list[str]:
        names = (name for name in names_in(self.path) if name.endswith(".arrow"))
        return [name for name in names if stem_of(name) == segment + INDEX_SUFFIX]

    def write_index(self, segment: str, state: dict[str, Array], key: str) -> bool:
        """Replaces a segment's index cache. Failing is no error, since it can be built again."""
        with contextlib.suppress(OSError, Error):
            name = self.write_arrays(segment + INDEX_SUFFIX, state, key)
            for stale in set(self._indexes(segment)) - {name}:
                (self.path / stale).unlink()
            return True
        return False

    def read_indexes(self, segment: str) -> Iterator[tuple[dict[str, Array], str]]:
        """A segment's readable index caches, each with the key that says what made it."""
        for name in self._indexes(segment):
            try:
                yield self.read_arrays(name)
            except Error as error:
                _log.warning("rebuilding an index: %s", error)
