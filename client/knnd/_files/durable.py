"""fsync, and atomic replacement of a file by rename."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    """Flushes a file, or a directory's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, flush_rename: bool = True) -> Iterator[Path]:
    """Yields a draft to write, which takes the path's place only if all goes well.

    Without `flush_rename`, a failure always means that it has not.
    """
    draft = path.with_name(f".{secrets.token_hex(6)}.draft")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    if flush_rename:
        sync(path.parent)
