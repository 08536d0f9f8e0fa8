"""The one file that says what a model consists of. It is replaced by an atomic rename."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knnd._files.durable import replacing
from knnd.errors import Damaged
from knnd_server.storage.faults import file_errors

FORMAT = 2


@dataclass(frozen=True)
class Counters:
    revision: int = 0
    """How many commits there have been since the fit."""
    next_id: int = 0
    next_sequence: int = 0
    count: int = 0


@dataclass(frozen=True)
class Manifest:
    name: str
    folder: str
    """Each fit has a folder of its own, beside the manifest."""
    request_id: str
    schema: dict[str, Any]
    summary: dict[str, Any]
    """What a listing shows, so that it need not read the segments."""
    counters: Counters
    segments: list[str]
    deleted: str | None
    """The file that lists the sequence numbers of the segments' deleted rows."""
    held_out: str | None
    """The file of the rows that calibrate sets and intervals."""

    @property
    def files(self) -> list[str]:
        return [*self.segments, *filter(None, [self.deleted, self.held_out])]

    def to_bytes(self) -> bytes:
        model = vars(self) | {"counters": vars(self.counters)}
        text = json.dumps(model).encode()  # once only, since a vocabulary can make it long
        return b'{"format": %d, "checksum": %d, "model": %b}' % (FORMAT, zlib.crc32(text), text)


def write_manifest(path: Path, manifest: Manifest) -> None:
    """The caller flushes the rename."""
    with file_errors(path), replacing(path, flush_rename=False) as draft:
        draft.write_bytes(manifest.to_bytes())


def read_manifest(path: Path) -> Manifest:
    with file_errors(path, required=True):
        data = path.read_bytes()
    try:
        record = json.loads(data)
        if record["format"] > FORMAT:
            raise Damaged(
                f"{path.name} is in format {record['format']}, and this release of knnd reads up "
                f"to format {FORMAT}; upgrade knnd to open it"
            )
        model = record["model"]
        if zlib.crc32(json.dumps(model).encode()) != record["checksum"]:
            raise Damaged(f"{path.name} does not match its checksum")
        return Manifest(**model | {"counters": Counters(**model["counters"])})
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path.name} is not a valid manifest") from error
