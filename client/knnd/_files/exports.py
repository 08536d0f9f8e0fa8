"""Writes and opens the file of an exported model. Only the server knows what is in it."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from knnd._files.durable import replacing
from knnd.errors import InvalidInput
from knnd.messages import ExportModelResponse
from knnd.values import Array


def destination(file: str | os.PathLike[str]) -> Path:
    path = Path(file).expanduser().resolve()
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise InvalidInput(f"cannot write {path}: it must be a file in a directory that exists")
    return path


def write_export(parts: Iterable[ExportModelResponse], path: Path) -> None:
    """The file appears under its name only when it is whole."""
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(part.data for part in parts)


def mapped(file: str | os.PathLike[str]) -> Array:
    """A file's bytes, which are read as they are sent."""
    path = Path(file).expanduser()
    if path.is_file() and path.stat().st_size:
        return np.asarray(np.memmap(path, np.uint8, "r"))
    return np.frombuffer(path.read_bytes(), np.uint8)
