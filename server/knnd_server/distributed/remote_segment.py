"""Segments whose points are on a cluster. Only their ids, answers and tags are held here."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from knnd.values import Array, take
from knnd_server.distributed import worker_tasks
from knnd_server.distributed.cluster import Cluster
from knnd_server.features.base import Encoding
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.nonblocking import may_block
from knnd_server.search import PointSet, SearchResult
from knnd_server.storage import Folder, stem_of

_LOADING_SECONDS = 20  # that a query waits for a lost shard to be loaded again


class RemoteSegment(Segment):
    """`rows.points` only stands in for the points, and `points` has no rows."""

    remote = True

    def __init__(self, cluster: Cluster, folder: Folder, file: str, schema: Schema) -> None:
        self._cluster, self._folder = cluster, folder
        rows, sequence, self._no_rows = folder.read_without_points(file)
        self.schema = schema = schema.grown(rows, with_points=False)
        numbers = None if rows.labels is None else schema.vocabulary.number(rows.labels)
        no_points = schema.encoding.encode(self._no_rows.points, 0)
        super().__init__(rows, sequence, no_points, numbers, stem_of(file), file)
        self._future: Any = None
        self._recall: float | None = 1.0 if schema.settings.recall == 1 else None

    def _ask(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return self._cluster.result(self._cluster.submit(task, self.shard(), *arguments))

    def __getitem__(self, chosen: Array) -> Segment:
        if len(chosen) == 0:
            return Segment.of(self._no_rows, self.sequence[:0], self.schema)
        kept = take(self.rows.kept, chosen)
        rows = dataclasses.replace(self._ask(worker_tasks.take, chosen), kept=kept)
        return Segment.of(rows, self.sequence[chosen], self.schema)

    def terms(self, encoding: Encoding) -> list[Array]:
        if self._terms is None:
            self._terms = self._ask(worker_tasks.terms) if encoding.lexicons else []
        return self._terms

    @property
    def awaits_index(self) -> bool:
        return False

    def shard(self) -> Any:
        """The future of the loaded shard. One that has failed is asked for again."""
        with self._building:
            if self._future is None or self._future.status in ("error", "cancelled"):
                self._future = self._cluster.submit(
                    worker_tasks.load_shard, self._folder, self.file, self.schema.to_record()
                )
            return self._future

    def await_index(self) -> None:
        self._recall = self._ask(worker_tasks.expected_recall)

    def expected_recall(self) -> float | None:
        return self._recall

    def submit(
        self, queries: PointSet, k: int, allowed: Array | None, recall: float | None
    ) -> Callable[[], SearchResult]:
        may_block()
        shard, bits = self.shard(), None if allowed is None else np.packbits(allowed)
        future = self._cluster.submit(worker_tasks.search, shard, queries, k, bits, recall)
        return lambda: self._cluster.result(
            future, lambda waited: waited > _LOADING_SECONDS and not shard.done()
        )
