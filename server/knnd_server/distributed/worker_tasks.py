"""What Dask workers run.

They hold nothing that a file on the shared storage could not give again.
"""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from knnd.values import Array, Rows
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import cache_index, restore_index, segment_from
from knnd_server.search import ANY_DISTANCE, POOL, PointSet, SearchResult
from knnd_server.storage import batches
from knnd_server.storage.files import read_file, write_file


class Shard:
    """An indexed segment.

    Dask moves or spills only its path, and it is loaded again on first use.
    """

    def __init__(self, path: Path, schema: dict[str, Any]) -> None:
        self._path, self._record, self._lock = path, schema, threading.Lock()
        self.schema = Schema.from_record(schema)
        self._segment: Segment | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self._path, self._record)

    def __sizeof__(self) -> int:
        """Tells Dask to bring queries to the shard, and not the shard to them."""
        return self._segment.size if self._segment else self._path.stat().st_size

    def segment(self) -> Segment:
        with self._lock:
            if self._segment is None:
                import distributed

                if (threads := distributed.get_worker().state.nthreads) != POOL.size:
                    POOL.resize(threads)
                folder, settings = self._path.parent, self.schema.settings
                segment, _ = segment_from(read_file(self._path), self.schema, self._path.name)
                restore_index(folder, segment, settings)
                segment.build_index(settings)
                cache_index(folder, segment, settings)
                self._segment = segment
            return self._segment


def load_shard(path: Path, schema: dict[str, Any]) -> Shard:
    shard = Shard(path, schema)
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
    return segment.searching(shard.schema.settings, queries[:], k, allowed, recall)(ANY_DISTANCE)


def expected_recall(shard: Shard) -> float | None:
    return shard.segment().expected_recall()


def rewrite(folder: Path, stem: str, sources: list[tuple[str, Array]]) -> str:
    """Joins some rows of some files into one new file, and returns its name."""
    parts = []
    for name, bits in sources:
        rows, sequence = batches.batch_to_rows(read_file(folder / name))
        chosen = np.flatnonzero(np.unpackbits(bits, count=len(sequence)))
        parts.append(
            (rows, sequence) if len(chosen) == len(sequence) else (rows[chosen], sequence[chosen])
        )
    rows = Rows.join([rows for rows, _ in parts])
    sequence = np.concatenate([numbers for _, numbers in parts])
    return write_file(folder, stem, batches.rows_to_batch(rows, sequence))


def fit_schema(paths: list[Path], options: dict[str, Any]) -> Schema:
    """For an encoding that has to see every row first."""
    return Schema.fit(
        Rows.join([batches.batch_to_rows(read_file(path))[0] for path in paths]), options
    )
