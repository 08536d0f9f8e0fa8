"""A folder of immutable Arrow files, each with its checksum in its name."""

import contextlib
import errno
import logging
import mmap
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from knnd._data.arrow import to_arrow
from knnd._files.durable import sync
from knnd.errors import Damaged, Full
from knnd.values import Array, Rows
from knnd_server.storage import batches

_log = logging.getLogger(__name__)
INDEX_SUFFIX = "-index"


class _Summing:
    """A file that sums what is written to it."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.checksum = 0

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self._file.write(data)


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    """Reports a full disk as what it is. Other faults stay internal errors."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        no_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        # SQLite reports most failed writes as I/O errors, without their cause.
        code = getattr(error, "sqlite_errorname", "")
        if no_room or code in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"):
            raise Full(
                "the server's disk is full or cannot be written; nothing was changed"
            ) from error
        raise


def _check(path: Path, checksum: int) -> None:
    if f"{checksum:08x}" != path.name.split(".")[-2]:
        raise Damaged(f"{path.parent.name}/{path.name} does not match its checksum")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Damaged(f"cannot read {path.parent.name}/{path.name}: {error.strerror}") from error


def stem_of(name: str) -> str:
    return name.partition(".")[0]


class MappedRows:
    """A file's rows, checked but not held: only those that are taken use memory."""

    def __init__(self, path: Path) -> None:
        with _reading(path), path.open("rb") as file:
            checksum = 0
            while data := file.read(1 << 20):
                checksum = zlib.crc32(data, checksum)
            _check(path, checksum)
            self._batch = batches.read_batch(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def without_points(self) -> tuple[Rows, Array]:
        return batches.batch_to_rows(self._batch, with_points=False)

    def take(self, rows: Array) -> tuple[Rows, Array]:
        return batches.batch_to_rows(self._batch.take(to_arrow(rows)))


@dataclass(frozen=True)
class Folder:
    """Each write is durable, and returns the file's name: STEM.CHECKSUM.arrow.

    Rows go with their sequence numbers. A folder pickles as its path, for a cluster's workers.
    """

    path: Path

    def _write(self, stem: str, batch: Any) -> str:
        draft = self.path / f"{stem}.draft"
        try:
            with disk_errors():
                with draft.open("wb") as file:
                    batches.write_batch(batch, sink := _Summing(file))
                sync(draft)
                name = f"{stem}.{sink.checksum:08x}.arrow"
                draft.replace(self.path / name)
                sync(self.path)
        finally:
            draft.unlink(missing_ok=True)
        return name

    def _read(self, name: str) -> Any:
        """Into memory, so that later damage cannot reach an answer."""
        with _reading(path := self.path / name):
            data = np.fromfile(path, np.uint8)
        _check(path, zlib.crc32(data.data))
        return batches.read_batch(data)

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def write_rows(self, stem: str, rows: Rows, sequence: Array) -> str:
        return self._write(stem, batches.rows_to_batch(rows, sequence))

    def read_rows(self, name: str) -> tuple[Rows, Array]:
        return batches.batch_to_rows(self._read(name))

    def map_rows(self, name: str) -> MappedRows:
        return MappedRows(self.path / name)

    def write_arrays(self, stem: str, arrays: dict[str, Array], key: str = "") -> str:
        return self._write(stem, batches.arrays_to_batch(arrays, key))

    def read_arrays(self, name: str) -> tuple[dict[str, Array], str]:
        return batches.batch_to_arrays(self._read(name))

    def write_index(self, segment: str, state: dict[str, Array], key: str) -> bool:
        """Replaces a segment's index cache. Failing is no error, since it can be built again."""
        with contextlib.suppress(OSError, Full):
            name = self.write_arrays(segment + INDEX_SUFFIX, state, key)
            for stale in self.path.glob(f"{segment}{INDEX_SUFFIX}.*.arrow"):
                if stale.name != name:
                    stale.unlink()
            return True
        return False

    def read_indexes(self, segment: str) -> Iterator[tuple[dict[str, Array], str]]:
        """A segment's undamaged index caches, each with the key that says what made it."""
        for path in self.path.glob(f"{segment}{INDEX_SUFFIX}.*.arrow"):
            try:
                yield self.read_arrays(path.name)
            except Damaged as damage:
                _log.warning("rebuilding an index: %s", damage)
