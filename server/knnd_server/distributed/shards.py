"""Fits, opens and rewrites sharded models. The front server holds one piece of points at a time."""

import dataclasses
import itertools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Rows
from knnd_server.distributed import worker_tasks
from knnd_server.distributed.cluster import Cluster
from knnd_server.distributed.remote_segment import RemoteSegment
from knnd_server.models.schema import NOT_TUNED, Schema, check_distinct
from knnd_server.models.segment import Segment
from knnd_server.models.segment_files import write_segment
from knnd_server.models.version import Part, Version
from knnd_server.models.writes import new_segment
from knnd_server.search import check_index
from knnd_server.storage import Counters, Folder

_PREFIX = "shard"


@dataclass(frozen=True)
class DaskSharding:
    cluster: Cluster

    def _fit_schema(
        self, folder: Folder, pieces: Iterator[Rows], options: dict[str, Any]
    ) -> tuple[Schema, Iterator[Rows]]:
        """The schema, and the pieces again."""
        first = next(pieces)
        pieces = itertools.chain([first], pieces)
        dense = isinstance(first.points, np.ndarray) and first.points.ndim == 2
        if dense and options.get("scale", "none") == "none":
            return Schema.fit(first, options), pieces
        # Scales, categories and word counts depend on every row, so a worker sees them all first.
        files = [folder.write_rows(f"raw-{n}", r, np.arange(len(r))) for n, r in enumerate(pieces)]
        fitting = self.cluster.submit(worker_tasks.fit_schema, folder, files, options)
        return self.cluster.result(fitting), (folder.read_rows(file)[0] for file in files)

    def fit(self, folder: Folder, pieces: Iterator[Rows], options: dict[str, Any]) -> Version:
        if options.get("tune"):
            raise InvalidInput(NOT_TUNED)
        schema, pieces = self._fit_schema(folder, pieces, options)
        schema, counters, parts = dataclasses.replace(schema, sharded=True), Counters(), []
        anywhere = dataclasses.replace(schema.settings, device="auto")  # the workers have the GPUs
        for rows in pieces:
            first_row = counters.next_sequence
            try:
                segment, schema, counters = new_segment(rows, schema, counters)
            except InvalidInput as refusal:
                where = f"counting from row {first_row}, " if first_row else ""
                raise InvalidInput(f"{where}{refusal}") from None
            check_index(anywhere, segment.points)
            file = write_segment(folder, segment)
            parts.append(Part(RemoteSegment(self.cluster, folder, file, schema)))
        check_distinct(np.concatenate([part.segment.rows.ids for part in parts]))
        return Version.of(
            schema, self.spread(folder, parts, schema, schema.settings.shards), counters
        )

    def open(self, folder: Folder, file: str, schema: Schema) -> tuple[Segment, Schema] | None:
        if not file.startswith(_PREFIX):
            return None
        shard = RemoteSegment(self.cluster, folder, file, schema)
        return shard, shard.schema

    def spread(
        self, folder: Folder, parts: Sequence[Part], schema: Schema, count: int
    ) -> list[Segment]:
        """Workers rewrite the parts' files, and load the results."""
        cluster, alive = self.cluster, np.concatenate([part.mask() for part in parts])
        starts = np.cumsum([len(part.segment) for part in parts[:-1]], dtype=np.int64)
        files, writing = [write_segment(folder, part.segment) for part in parts], []
        for rows in np.array_split(np.flatnonzero(alive), max(min(count, int(alive.sum())), 1)):
            chosen = np.zeros_like(alive)
            chosen[rows] = True
            sources = list(zip(files, map(np.packbits, np.split(chosen, starts)), strict=True))
            sources = [source for source in sources if source[1].any()] or sources[:1]
            stem = _PREFIX + secrets.token_hex(8)
            writing.append(cluster.submit(worker_tasks.rewrite, folder, stem, sources))
        shards = [RemoteSegment(cluster, folder, cluster.result(task), schema) for task in writing]
        for shard in shards:  # all at once, so that Dask gives each to an idle worker
            shard.shard()
        for shard in shards:
            shard.await_index()
        return [*shards]
