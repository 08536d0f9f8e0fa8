"""Searches a chunk with the Triton kernels, in buffers whose sizes are known beforehand."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knnd.values import Array
from knnd_server.search.indexes import rounding
from knnd_server.search.indexes.base import Candidates
from knnd_server.search.indexes.gpu import kernel
from knnd_server.search.indexes.gpu.card import Card
from knnd_server.search.indexes.gpu.chunks import Batch, Chunk, Pending
from knnd_server.search.indexes.gpu.codes import DRIFT, Coder

GROUP: int = kernel.GROUP.value
OPTIONS = {"enable_fp_fusion": True}  # Triton's default is about to change
_WAVES = 8  # of programs over the chip, so that the last and partial one matters little
_FEWEST_BINS = 2048


@dataclass(frozen=True)
class Launch:
    """Settings of the `screen` kernel."""

    queries: int
    points: int
    depth: int
    """Columns in one product. Where that is all of them, a program loads its queries once."""
    warps: int
    stages: int


def programs(card: Card, blocks: int) -> int:
    """How many share the points, for each block of queries."""
    return max((_WAVES if blocks > 1 else 2) * card.multiprocessors // blocks, 1)


def screen(
    card: Card, launch: Launch, points: tuple[Tensor, Tensor], queries: tuple[Tensor, Tensor]
) -> Tensor:
    """The key of each query in each group, from codes and their squares."""
    count, (rows, columns) = len(queries[0]), points[0].shape
    keys = queries[0].new_empty((count, rows // GROUP), dtype=torch.int16)
    blocks, tiles = -(-count // launch.queries), rows // launch.points
    span = -(-tiles // programs(card, blocks))
    kernel.screen[blocks, -(-tiles // span)](
        *(*queries, *points, keys, rows // GROUP, count, span),
        COLUMNS=columns,
        QUERIES=launch.queries,
        POINTS=launch.points,
        DEPTH=launch.depth,
        num_warps=launch.warps,
        num_stages=launch.stages,
        **OPTIONS,
    )
    return keys


def key_values(keys: Array) -> Array:
    """The least squared distance that has each key."""
    return (keys.astype(np.int32) << 16).view(np.float32).astype(np.float64)


def _room(coder: Coder, batch: Batch) -> int:
    """For each query's groups, and its points. A head leaves more than whole vectors do."""
    return batch.width * (2 if coder.directions is None else 8)


def query_bytes(chunk: Chunk, batch: Batch, coder: Coder) -> int:
    return 2 * len(chunk.squares) // GROUP + 24 * _room(coder, batch) + 32 * batch.values.shape[1]


def search(chunk: Chunk, batch: Batch, coder: Coder, launch: Launch) -> Pending:
    assert chunk.codes is not None
    (count, dimensions), card, room = batch.values.shape, batch.card, _room(coder, batch)
    codes, squares = coder.encode(batch.values)
    keys = screen(card, launch, (chunk.codes, chunk.squares), (codes, squares))

    states = keys.new_empty((count, kernel.STATE.value), dtype=torch.int32)
    listed, places = states.new_empty((count, room)), states.new_empty((count, room))
    distances = squares.new_full((count, room), torch.inf)
    # A little more than `Coder.floors` takes off.
    margins = coder.scale * (1 + 1.1 * DRIFT), 1.1 * DRIFT, 1.1 * coder.slack, 1.1 * coder.error
    # By a head alone, the nearest are less likely to come first.
    first_rank = batch.k + 6 + (batch.k // 4 if coder.directions is None else batch.k)
    bins = max(1 << (2 * first_rank).bit_length(), _FEWEST_BINS)
    grid = count, max(min(card.multiprocessors * card.sharers**3 // count, 64), card.sharers)
    for first, rank in ((True, first_rank), (False, batch.k)):
        kernel.list_groups[(count,)](
            *(keys, squares, distances, states, listed, keys.shape[1], rank, room, *margins),
            FIRST=first,
            BINS=bins,
            num_warps=4 if bins == _FEWEST_BINS else 8,
            **OPTIONS,
        )
        kernel.list_points[grid](
            *(codes, chunk.codes, chunk.squares, states, listed, places, room),
            COLUMNS=coder.columns,
            ROWS=card.step_rows,
            **OPTIONS,
        )
        kernel.measure[grid](
            *(batch.values, chunk.values, states, places, distances, dimensions, room),
            ROWS=card.step_rows // 4,
            **OPTIONS,
        )
    nearest, order = distances.topk(batch.kept, largest=False)
    nearest, rows, states = map(card.download, (nearest, places.gather(1, order), states))
    start, own = chunk.first, batch.squares

    def result() -> Candidates:
        found, state = nearest.numpy().astype(np.float64), states.numpy()
        bounds = rounding.direct_floors(found, own[:, None], dimensions, power=2)
        floors = coder.floors(key_values(state[:, kernel.LIMIT.value] + 1), own)
        floors = np.minimum(floors, bounds[:, -1])
        floors[state[:, kernel.PASSED.value] > room] = 0
        listed = np.where(np.isinf(found), np.int32(-1), rows.numpy() + start)
        return Candidates(listed, floors, bounds=rounding.down(bounds))

    return result
