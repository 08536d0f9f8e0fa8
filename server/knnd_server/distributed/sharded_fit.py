"""Fits a model on a cluster, holding only one piece of its points at a time."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.values import Rows
from knnd_server.distributed import worker_tasks
from knnd_server.distributed.cluster import Cluster
from knnd_server.distributed.shards import RemoteSegment, spread
from knnd_server.models.schema import Schema, first_repeat
from knnd_server.models.segment_files import write_segment
from knnd_server.models.version import Part, Version
from knnd_server.models.writes import admit
from knnd_server.search import check_index
from knnd_server.storage import batches
from knnd_server.storage.files import read_file, write_file
from knnd_server.storage.manifest import Counters


def _fit_schema(
    cluster: Cluster, folder: Path, pieces: Iterator[Rows], options: dict[str, Any]
) -> tuple[Schema, Iterator[Rows]]:
    """The schema, and the pieces again."""
    first = next(pieces)
    pieces = itertools.chain([first], pieces)
    if (
        isinstance(first.points, np.ndarray)
        and first.points.ndim == 2
        and options.get("scale", "none") == "none"
    ):
        return Schema.fit(first, options), pieces
    # Scales, categories and word counts depend on every row, so a worker sees them all first.
    parts = (batches.rows_to_batch(rows, np.arange(len(rows))) for rows in pieces)
    paths = [folder / write_file(folder, f"raw-{at}", batch) for at, batch in enumerate(parts)]
    schema = cluster.result(cluster.submit(worker_tasks.fit_schema, paths, options))
    return schema, (batches.batch_to_rows(read_file(path))[0] for path in paths)


def fit_sharded(
    cluster: Cluster, folder: Path, pieces: Iterator[Rows], options: dict[str, Any]
) -> Version:
    if options.get("tune"):
        raise InvalidInput(
            "a sharded model cannot be tuned; tune a sample, and name the settings that it finds"
        )
    schema, pieces = _fit_schema(cluster, folder, pieces, options)
    schema, counters, parts = dataclasses.replace(schema, sharded=True), Counters(), list[Part]()
    for rows in pieces:
        segment, schema, counters = admit(rows, schema, counters, first_row=counters.next_sequence)
        check_index(
            dataclasses.replace(schema.settings, device="auto"), segment.points
        )  # the workers have the GPUs
        parts.append(Part(RemoteSegment(cluster, folder / write_segment(folder, segment), schema)))
    if (
        repeat := first_repeat(np.concatenate([part.segment.rows.ids for part in parts]))
    ) is not None:
        raise InvalidInput(f"id {show(repeat)} is given twice in one call")
    first, *others = spread(cluster, folder, parts, schema, schema.settings.shards)
    version = Version.of("", schema, first, counters)
    for shard in others:
        version = version.adding(shard, schema)
    return version
