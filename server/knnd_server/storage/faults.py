"""Turns OS and SQLite errors into Full, Unavailable or Damaged, and never into absence."""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from knnd._files.durable import sync
from knnd.errors import Damaged, Error, Full, Unavailable

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite reports most failed writes as I/O errors, without their cause.
_SQLITE_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")


def short(path: Path) -> str:
    """For messages, which do not give away where the data directory is."""
    return f"{path.parent.name}/{path.name}"


@contextlib.contextmanager
def file_errors(path: Path, required: bool = False) -> Iterator[None]:
    """Turns failures into knnd's errors. A `required` file that is missing is damage."""
    try:
        yield
    except Error:
        raise
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if required and isinstance(error, FileNotFoundError):
            raise Damaged(f"{short(path)} is missing") from error
        if (
            getattr(error, "errno", None) in _NO_ROOM
            or getattr(error, "sqlite_errorname", None) in _SQLITE_NO_ROOM
        ):
            raise Full(f"the server's disk is full or cannot be written: {cause}") from error
        raise Unavailable(f"the server cannot use {short(path)} just now: {cause}") from error
    except sqlite3.DatabaseError as error:
        raise Damaged(f"{short(path)}: {error}") from error


def flush_rename(path: Path) -> None:
    """After a file has been put in place, or removed. By then a failure cannot undo that."""
    try:
        sync(path.parent)
    except OSError as error:
        raise Unavailable(
            f"the server cannot flush {short(path)} to its disk: {error.strerror}; the change may "
            "have taken effect"
        ) from error


def status(path: Path) -> os.stat_result | None:
    """None only if the file is surely absent. `Path.exists` says False for any failure."""
    with file_errors(path):
        try:
            return os.stat(path)
        except FileNotFoundError:
            os.stat(path.parent)
            return None


def names_in(folder: Path) -> list[str]:
    """`Path.glob` finds nothing in a folder that it cannot read."""
    with file_errors(folder):
        return os.listdir(folder)
