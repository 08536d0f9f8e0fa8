"""The container of an exported model: a line that names it, then checksummed frames.

Each frame's checksum runs on from the last one's, so frames cannot be dropped or swapped unseen.
An empty frame ends the file.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from knnd.errors import Damaged

MAGIC = b"knnd model\n"
_HEAD = struct.Struct("<QI")  # the length, and the checksum of all frames so far
_CHECK = struct.Struct("<I")  # of the head, so that a damaged length is never acted on
_CHUNK_BYTES = 2 << 20


def framed(payloads: Iterable[bytes]) -> Iterator[bytes]:
    """The file, in chunks. No payload may be empty."""

    def head(size: int) -> bytes:
        return (packed := _HEAD.pack(size, checksum)) + _CHECK.pack(zlib.crc32(packed))

    checksum = 0
    yield MAGIC
    for payload in payloads:
        checksum = zlib.crc32(payload, checksum)
        data = head(len(payload)) + payload
        yield from (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))
    yield head(0)


class _Chunks:
    def __init__(self, chunks: Iterable[Any]) -> None:
        self._chunks, self._rest = iter(chunks), memoryview(b"")

    def some(self, most: int) -> memoryview:
        """Empty only at the end."""
        while not self._rest and (chunk := next(self._chunks, None)) is not None:
            self._rest = memoryview(chunk)
        taken, self._rest = self._rest[:most], self._rest[most:]
        return taken

    def read(self, size: int, make_room: Callable[[int], object] = lambda _: None) -> bytes:
        """Room is made as bytes arrive, and not for as many as a file promises."""
        data = bytearray()
        while len(data) < size and (part := self.some(min(size - len(data), _CHUNK_BYTES))):
            make_room(len(data) + len(part))
            data += part
        return bytes(data)


def unframed(chunks: Iterable[Any], make_room: Callable[[int], object]) -> Iterator[bytes]:
    """The payloads, each checked. `make_room` is told how large the next has grown."""
    source, checksum = _Chunks(chunks), 0
    if source.read(len(MAGIC)) != MAGIC:
        raise Damaged("the file is not a model that knnd exported")
    while len(head := source.read(_HEAD.size + _CHECK.size)) == _HEAD.size + _CHECK.size:
        if _CHECK.pack(zlib.crc32(head[: _HEAD.size])) != head[_HEAD.size :]:
            raise Damaged("the file does not match its checksum")
        size, wanted = _HEAD.unpack_from(head)
        if len(payload := source.read(size, make_room)) < size:
            break
        if (checksum := zlib.crc32(payload, checksum)) != wanted:
            raise Damaged("the file does not match its checksum")
        if size == 0 and source.some(1):
            raise Damaged("the file goes on past its end")
        if size == 0:
            return
        yield payload
    raise Damaged("the file has been cut short")
