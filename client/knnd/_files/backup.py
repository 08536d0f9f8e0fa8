"""Writes a streamed backup to disk."""

__lazy_modules__ = ["fcntl"]  # the rest of the library runs on any system

import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from knnd._files.durable import sync
from knnd.errors import AlreadyExists, Error, show
from knnd.messages import BackupResponse

INCOMPLETE = "INCOMPLETE.txt"
"""The last file of a backup that lacks some models. It names them, and then the call fails."""
_DRAFT = ".knnd-partial"


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """The lock ends with its process, which tells a dead backup's draft from a live one."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path) -> None:
    for draft in parent.glob(f".*{_DRAFT}"):
        with contextlib.suppress(OSError), _locked(draft):
            shutil.rmtree(draft)


def _write_files(parts: Iterable[BackupResponse], draft: Path) -> Error | None:
    """Returns the error that ended a backup which is worth keeping all the same."""
    try:
        for name, pieces in itertools.groupby(parts, lambda part: part.path):
            path = (draft / name).resolve()
            if draft not in path.parents:
                raise Error(f"the server sent a file from outside its directory: {show(name)}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.writelines(piece.data for piece in pieces)
    except Error as error:
        if not (draft / INCOMPLETE).exists():
            raise
        return error
    return None


def _raise(error: OSError) -> None:
    raise error


def write_backup(parts: Iterable[BackupResponse], directory: str | os.PathLike[str]) -> None:
    """The directory appears under its name only when all that the server sent is on the disk."""
    target = Path(directory).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise AlreadyExists(f"{target} is not empty; a backup needs a new directory")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    draft = Path(tempfile.mkdtemp(_DRAFT, f".{target.name}.", target.parent))
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(
                OSError, ImportError
            ):  # not every volume or system can lock a directory
                stack.enter_context(_locked(draft))
            failure = _write_files(parts, draft)
            for folder, _, names in draft.walk(top_down=False, on_error=_raise):
                for path in (*(folder / name for name in names), folder):
                    sync(path)
            draft.replace(target)
            sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if failure:
        raise failure
