"""Segments whose points are on a cluster. Only their ids, answers and tags are held here."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.distributed import worker_tasks
from knnd_server.distributed.cluster import Cluster
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import write_segment
from knnd_server.models.version import Part
from knnd_server.search import PointSet, SearchResult
from knnd_server.storage import batches
from knnd_server.storage.files import map_file, stem_of

SHARD_PREFIX = "shard"
PIECE_BYTES = 32 << 20
"""About the most of a sharded model's points that the front server holds in one segment."""
_LOADING_SECONDS = 20  # that a query waits for a lost shard to be loaded again


class RemoteSegment(Segment):
    """`rows.points` only stands in for the points, and `points` has no rows."""

    remote = True

    def __init__(self, cluster: Cluster, path: Path, schema: Schema) -> None:
        self._cluster, self._path, self._batch = cluster, path, map_file(path)
        rows, sequence = batches.batch_to_rows(self._batch, with_points=False)
        self.schema = schema = schema.grown(rows, with_points=False)
        numbers = None if rows.labels is None else schema.vocabulary.number(rows.labels)
        none = batches.batch_to_rows(batches.take(self._batch, np.arange(0)))[0].points
        super().__init__(
            rows, sequence, schema.encoding.encode(none, 0), numbers, stem_of(path.name), path.name
        )
        self._future: Any = None
        self._recall: float | None = 1.0 if schema.settings.recall == 1 else None

    def __getitem__(self, chosen: Array) -> Segment:
        return Segment.of(*batches.batch_to_rows(batches.take(self._batch, chosen)), self.schema)

    @property
    def awaits_index(self) -> bool:
        return False

    def shard(self) -> Any:
        """The future of the loaded shard. One that has failed is asked for again."""
        with self._building:
            if self._future is None or self._future.status in ("error", "cancelled"):
                self._future = self._cluster.submit(
                    worker_tasks.load_shard, self._path, self.schema.to_record()
                )
            return self._future

    def await_index(self) -> None:
        self._recall = self._cluster.result(
            self._cluster.submit(worker_tasks.expected_recall, self.shard())
        )

    def expected_recall(self) -> float | None:
        return self._recall

    def searching(
        self,
        settings: Settings,
        queries: PointSet,
        k: int,
        allowed: Array | None,
        recall: float | None,
    ) -> Callable[[Array], SearchResult]:
        shard, bits = self.shard(), None if allowed is None else np.packbits(allowed)
        future = self._cluster.submit(worker_tasks.search, shard, queries, k, bits, recall)
        return lambda within: self._cluster.result(
            future, lambda waited: waited > _LOADING_SECONDS and not shard.done()
        )


def spread(
    cluster: Cluster, folder: Path, parts: Sequence[Part], schema: Schema, count: int
) -> list[Segment]:
    """Has workers rewrite the parts' live rows as this many shards of even size, and load them."""
    alive = np.concatenate(
        [np.ones(len(p.segment), np.bool_) if p.alive is None else p.alive for p in parts]
    )
    starts = np.cumsum([0, *(len(part.segment) for part in parts)])
    files, writing = [write_segment(folder, part.segment) for part in parts], []
    for rows in np.array_split(np.flatnonzero(alive), max(min(count, int(alive.sum())), 1)):
        chosen = np.zeros_like(alive)
        chosen[rows] = True
        sources = [
            (file, np.packbits(own))
            for file, own in zip(files, np.split(chosen, starts[1:-1]), strict=True)
        ]
        sources = [source for source in sources if source[1].any()] or sources[:1]
        writing.append(
            cluster.submit(
                worker_tasks.rewrite, folder, SHARD_PREFIX + secrets.token_hex(8), sources
            )
        )
    shards = [RemoteSegment(cluster, folder / cluster.result(future), schema) for future in writing]
    for shard in shards:  # all at once, so that Dask gives each to an idle worker
        shard.shard()
    for shard in shards:
        shard.await_index()
    return [*shards]
