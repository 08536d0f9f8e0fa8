"""What a screen remembers for each query: the points that it could not rule out."""

from typing import Any, NamedTuple

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.jit import inner, kernel

OPEN = 1e18
"""The radius before k points are known: past every distance, yet float32 can square it."""


class Shortlists(NamedTuple):
    rows: Array
    lowers: Array
    """With `rows`, a heap of the lowest lower bounds seen. [query, width]."""
    uppers: Array
    upper_rows: Array
    """A heap of the k lowest upper bounds. Its root is at least the k-th true distance."""
    sizes: Array
    """Of the two heaps. [query, 2]."""
    radii: Array
    """A point whose lower bound is past this is of no use to the query."""


@kernel
def open_lists(count: int, k: int, width: int) -> Shortlists:
    return Shortlists(
        np.empty((count, width), np.int32),
        np.empty((count, width), np.float32),
        np.empty((count, k), np.float32),
        np.empty((count, k), np.int32),
        np.zeros((count, 2), np.int64),
        np.full(count, OPEN, np.float32),
    )


@inner
def offer(lists: Shortlists, q: int, row: Any, lower: Any, upper: Any) -> None:
    """Notes a point whose true distance lies between two float32 bounds."""
    radius = lists.radii[q]
    if lower > radius:
        return
    lowers = lists.lowers[q]
    lists.sizes[q, 0] = heaps.keep_first(lowers, lists.rows[q], lists.sizes[q, 0], lower, row)
    if lists.sizes[q, 0] == len(lowers):
        radius = min(radius, lowers[0])  # the list is full, and could not hold anything farther
    if upper < radius:
        uppers = lists.uppers[q]
        size = heaps.keep_first(uppers, lists.upper_rows[q], lists.sizes[q, 1], upper, row)
        lists.sizes[q, 1] = size
        if size == len(uppers):
            radius = min(radius, uppers[0])
    lists.radii[q] = radius


@inner
def close_lists(lists: Shortlists, floors: Array) -> None:
    """Leaves each list sorted by lower bound and ended by -1, and states its floor."""
    for q in range(len(floors)):
        rows, lowers, radius = lists.rows[q], lists.lowers[q], lists.radii[q]
        kept = 0
        for at in range(lists.sizes[q, 0]):
            if lowers[at] <= radius:
                heaps.push(lowers, rows, kept, lowers[at], rows[at])
                kept += 1
        heaps.sort(lowers, rows, kept)
        if kept < len(rows):
            rows[kept] = -1
        floors[q] = radius if radius < np.float32(OPEN) else 0.0
