"""Writes a streamed backup to disk."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from knnd._files.durable import sync
from knnd.errors import AlreadyExists, Error, show
from knnd.messages import BackupResponse


def write_backup(parts: Iterable[BackupResponse], directory: str | os.PathLike[str]) -> None:
    """The directory appears under its name only when it is complete and on the disk."""
    target = Path(directory).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise AlreadyExists(f"{target} is not empty; a backup needs a new directory")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    try:
        for name, pieces in itertools.groupby(parts, lambda part: part.path):
            path = (draft / name).resolve()
            if draft not in path.parents:
                raise Error(f"the server sent a file from outside its directory: {show(name)}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.writelines(piece.data for piece in pieces)
        for path in (*draft.rglob("*"), draft):
            sync(path)
        draft.replace(target)
        sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
