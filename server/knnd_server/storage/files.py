"""Immutable files that carry their checksum in their name."""

import contextlib
import errno
import mmap
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from knnd._files.durable import sync
from knnd.errors import Damaged, Full
from knnd_server.storage.batches import read_batch, write_batch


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


def write_file(folder: Path, stem: str, batch: Any) -> str:
    """Durably writes a record batch as STEM.CHECKSUM.arrow, and returns that name."""
    draft = folder / f"{stem}.draft"
    try:
        with draft.open("wb") as file:
            sink = _Summing(file)
            write_batch(batch, sink)
        sync(draft)
        name = f"{stem}.{sink.checksum:08x}.arrow"
        draft.replace(folder / name)
        sync(folder)
    finally:
        draft.unlink(missing_ok=True)
    return name


def _check(path: Path, checksum: int) -> None:
    if f"{checksum:08x}" != path.name.split(".")[-2]:
        raise Damaged(f"{path.parent.name}/{path.name} does not match its checksum")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Damaged(f"cannot read {path.parent.name}/{path.name}: {error.strerror}") from error


def map_file(path: Path) -> Any:
    """The record batch in a file, checked but not held: only what is used takes memory."""
    with _reading(path), path.open("rb") as file:
        checksum = 0
        while data := file.read(1 << 20):
            checksum = zlib.crc32(data, checksum)
        _check(path, checksum)
        return read_batch(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def read_file(path: Path) -> Any:
    """The record batch in a file. It is held in memory, so later damage cannot reach an answer."""
    with _reading(path):
        data = np.fromfile(path, np.uint8)
    _check(path, zlib.crc32(data.data))
    return read_batch(data)


def stem_of(name: str) -> str:
    return name.partition(".")[0]
