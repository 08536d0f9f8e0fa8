"""What Dask workers run. They hold nothing that the shared storage could not give again."""

import dataclasses
import sys
import threading
from typing import Any

import numpy as np

from knnd.errors import Damaged, Unavailable
from knnd.values import Array, Rows
from knnd_server.memory import MemoryAccount
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import cache_index, read_segment
from knnd_server.search import POOL, PointSet, SearchResult
from knnd_server.storage import Folder


class Shard:
    """An indexed segment. Dask moves or spills only its name, and it is loaded again on use."""

    def __init__(self, folder: Folder, file: str, schema: dict[str, Any]) -> None:
        self._folder, self._file, self._record = folder, file, schema
        self._lock = threading.Lock()
        self.schema = Schema.from_record(schema)
        self._segment: Segment | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self._folder, self._file, self._record)

    def __sizeof__(self) -> int:
        """Tells Dask to bring queries to the shard, and not the shard to them."""
        return self._segment.size if self._segment else self._folder.size(self._file)

    def segment(self) -> Segment:
        with self._lock:
            if self._segment is None:
                import distributed

                if (threads := distributed.get_worker().state.nthreads) != POOL.size:
                    POOL.resize(threads)
                try:  # Dask looks after a worker's memory
                    room = MemoryAccount(sys.maxsize).reserve(0)
                    segment, _ = read_segment(self._folder, self._file, self.schema, room)
                except (
                    Damaged
                ) as damage:  # the front server found it whole, so it has been replaced
                    raise Unavailable(f"a shard cannot be had just now: {damage}") from None
                segment.build_index(self.schema.settings)
                cache_index(self._folder, segment, self.schema.settings)
                self._segment = segment
            return self._segment


def load_shard(folder: Folder, file: str, schema: dict[str, Any]) -> Shard:
    shard = Shard(folder, file, schema)
    shard.segment()
    return shard


def search(
    shard: Shard, queries: PointSet, k: int, allowed_bits: Array | None, recall: float | None
) -> SearchResult:
    segment = shard.segment()
    allowed = (
        None
        if allowed_bits is None
        else np.unpackbits(allowed_bits, count=len(segment)).view(np.bool_)
    )
    return segment.search(shard.schema.settings, queries[:], k, allowed, recall)


def take(shard: Shard, rows: Array) -> Rows:
    """Without their kept columns, which the front server reads for itself."""
    return dataclasses.replace(shard.segment().rows, kept=None)[rows]


def terms(shard: Shard) -> list[Array]:
    return shard.segment().terms(shard.schema.encoding)


def expected_recall(shard: Shard) -> float | None:
    return shard.segment().expected_recall()


def rewrite(folder: Folder, stem: str, sources: list[tuple[str, Array]]) -> str:
    """Joins some rows of some files into one new file, and returns its name."""
    parts = []
    for name, bits in sources:
        rows, sequence = folder.read_rows(name)
        chosen = np.flatnonzero(np.unpackbits(bits, count=len(sequence)))
        parts.append(
            (rows, sequence) if len(chosen) == len(sequence) else (rows[chosen], sequence[chosen])
        )
    rows = Rows.join([rows for rows, _ in parts])
    sequence = np.concatenate([numbers for _, numbers in parts])
    return folder.write_rows(stem, rows, sequence)


def fit_schema(folder: Folder, files: list[str], options: dict[str, Any]) -> Schema:
    """For an encoding that has to see every row first."""
    return Schema.fit(Rows.join([folder.read_rows(file)[0] for file in files]), options)
