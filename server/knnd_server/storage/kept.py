"""Kept columns: a JSON record for each row, which stays in its file until it is asked for."""

import itertools
import os
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from knnd.errors import Damaged
from knnd.values import Array, objects
from knnd_server.cancellation import check_cancelled
from knnd_server.nonblocking import may_block
from knnd_server.storage.faults import file_errors, short

HELD_BYTES = 1 << 20
"""A segment with no more than this holds its records in memory, and needs no open file."""
PLACE = np.dtype([("start", "<i8"), ("size", "<u4"), ("checksum", "<u4")])
BLANK = b"{}\n"
_RUN_BYTES = 4 << 20
_SLOW_READ = 0.002  # seconds


class KeptFile:
    """Open for as long as any row refers to it, so that it outlasts its name."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self.descriptor, self.path = descriptor, path
        self._slow = False
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def open(cls, path: Path) -> "KeptFile":
        with file_errors(path, required=True):
            return cls(os.open(path, os.O_RDONLY), path)

    def __reduce__(self) -> Any:
        raise TypeError("an open file cannot be sent to another process")

    def read(self, start: int, size: int) -> bytes:
        """The event loop reads it only while its pages come from the cache, or as quickly."""
        if self._slow:
            may_block()
        began = time.perf_counter()
        try:
            data = os.pread(self.descriptor, size, start)
        except OSError:
            with file_errors(self.path):
                raise
        self._slow = time.perf_counter() - began > _SLOW_READ
        if len(data) < size:
            raise Damaged(f"{short(self.path)} has been cut short")
        return data


def places_of(sizes: Any, checksums: Any, start: int = 0) -> Array:
    """Of records that lie end to end."""
    places = np.empty(len(sizes), PLACE)
    places["size"], places["checksum"] = sizes, checksums
    places["start"] = start + places["size"].cumsum(dtype=np.int64) - places["size"]
    return places


@dataclass(frozen=True, eq=False)
class Kept:
    """Some rows' records. Taking and joining rows reads none of them."""

    sources: Array
    """For each row, the record's own bytes or the `KeptFile` that holds them."""
    places: Array
    kinds: tuple[tuple[str, str], ...]
    """Each column that was named for these rows, with each kind that it was given in."""

    @classmethod
    def of(cls, records: Sequence[bytes], kinds: tuple[tuple[str, str], ...]) -> "Kept":
        places = places_of(list(map(len, records)), list(map(zlib.crc32, records)))
        return cls(objects(records), places, kinds)

    @classmethod
    def blank(cls, count: int) -> "Kept":
        return cls.of([BLANK], ())[np.zeros(count, np.intp)]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice | Array) -> "Kept":
        return Kept(self.sources[rows], self.places[rows], self.kinds)

    @staticmethod
    def join(parts: Sequence["Kept"]) -> "Kept":
        return Kept(
            np.concatenate([part.sources for part in parts]),
            np.concatenate([part.places for part in parts]),
            tuple(dict.fromkeys(pair for part in parts for pair in part.kinds)),
        )

    @property
    def stored_bytes(self) -> int:
        return int(self.places["size"].sum(dtype=np.int64))

    def moved(self, file: KeptFile, start: int = 0) -> "Kept":
        """The same records, once `runs` have been written to a file."""
        places = places_of(self.places["size"], self.places["checksum"], start)
        return Kept(np.full(len(self), file), places, self.kinds)

    def held(self) -> "Kept":
        """The same records, in memory."""
        data, places = (
            b"".join(self.runs()),
            places_of(self.places["size"], self.places["checksum"]),
        )
        records = [data[start : start + size] for start, size, _ in places.tolist()]
        return Kept(objects(records), places, self.kinds)

    def records(self) -> list[bytes]:
        """Each checked, since a file is not verified as a whole when its model is loaded."""
        found = []
        pairs = zip(self.sources.tolist(), self.places.tolist(), strict=True)
        for source, (start, size, checksum) in pairs:
            found.append(record := source if type(source) is bytes else source.read(start, size))
            if zlib.crc32(record) != checksum:
                where = "a segment" if source is record else short(source.path)
                raise Damaged(f"a row's kept columns in {where} do not match their checksum")
        return found

    def runs(self) -> Iterator[bytes]:
        """The records end to end. Their checksums go with them, so damage is not checked for."""
        sources, starts = self.sources, self.places["start"]
        ends = starts + self.places["size"]
        breaks = (sources[1:] != sources[:-1]) | (starts[1:] != ends[:-1])
        breaks |= np.diff(starts // _RUN_BYTES) != 0
        edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(self)] if len(self) else []
        for first, last in itertools.pairwise(edges):
            if type(source := sources[first]) is bytes:
                yield source * (last - first)
            else:
                check_cancelled()
                yield source.read(int(starts[first]), int(ends[last - 1] - starts[first]))
