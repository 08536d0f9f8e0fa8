"""A note of a model's last acknowledged commit, kept outside its log.

SQLite takes a damaged frame for the end of its log, and says nothing. The note shows such a loss.
It is written after each commit and never synced, so it can trail the log, but never lead it.
"""

import contextlib
import os
import struct
import zlib
from pathlib import Path

from knnd_server.storage.faults import file_errors, status
from knnd_server.storage.manifest import Counters

_COUNTERS = struct.Struct("<4Q")


def _sealed(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")


def write_note(path: Path, counters: Counters) -> None:
    with contextlib.suppress(OSError):  # the commit is durable already, and the note may trail
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, _sealed(_COUNTERS.pack(*vars(counters).values())))
        finally:
            os.close(descriptor)


def read_note(path: Path) -> Counters:
    """A note that is absent, or that a power cut has torn, says nothing."""
    with file_errors(path):
        data = path.read_bytes() if status(path) else b""
    fields = data[: _COUNTERS.size]
    whole = len(fields) == _COUNTERS.size and data == _sealed(fields)
    return Counters(*_COUNTERS.unpack(fields)) if whole else Counters()
