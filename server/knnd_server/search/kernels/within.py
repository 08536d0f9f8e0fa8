"""The refine step of a radius search, in which each query's list has a length of its own."""

from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.distances import KernelMetric
from knnd_server.search.kernels.jit import inner, kernel
from knnd_server.search.kernels.refine import fetch, load, measure

_MOVES = 24  # for each neighbour; past that many, a heap sorts quicker than insertion
_AHEAD, _SHORT = 8, 48  # candidates, and the most columns of a row that is fetched so early


@inner
def _sort(keys: Array, items: Array) -> None:
    """Candidates come in order of their bounds, so most lists are nearly sorted already."""
    moves = _MOVES * len(keys)
    for size in range(1, len(keys)):
        key, item, at = keys[size], items[size], np.uint64(size)
        while at and heaps.before(key, item, keys[at - np.uint64(1)], items[at - np.uint64(1)]):
            keys[at], items[at] = keys[at - np.uint64(1)], items[at - np.uint64(1)]
            at -= np.uint64(1)
        keys[at], items[at] = key, item
        moves -= size - np.int64(at)  # type: ignore[assignment]
        if moves < 0:
            for held in range(len(keys)):
                heaps.push(keys, items, held, keys[held], items[held])
            heaps.sort(keys, items, len(keys))
            return


@inner
def _keep_near(
    metric: KernelMetric,
    batch: Any,
    stored: Any,
    listed: Array,
    radius: float,
    out: tuple[Array, Array],
) -> int:
    (keys, items), size, last = out, np.uint64(0), len(listed) - 1
    for at in range(len(listed)):
        if len(batch[3]) <= _SHORT:
            fetch(stored[0], listed[min(at + _AHEAD, last)])
        row, ahead = np.uint32(listed[at]), np.uint32(listed[min(at + 1, last)])
        keys[size], items[size] = measure(metric, batch, stored, row, ahead, radius), row
        size += np.uint64(keys[size] <= radius)
    _sort(keys[:size], items[:size])
    return np.int64(size)  # type: ignore[return-value]


@kernel
def refine_within(
    fields: tuple[int, float, Array],
    stored: tuple[Any, Array],
    batch: tuple[Any, Array],
    columns: int,
    candidates: Array,
    settled: Array,
    radius: float,
    most: int,
) -> tuple[Array, Array, Array]:
    """The count for each of the `settled` queries, and their rows and distances end to end.

    Each gets its nearest `most` within the radius. The first four arguments are those of `refine`.
    Every candidate must be allowed, and a single list of them serves every query.
    """
    metric, query, last = KernelMetric(*fields), np.empty(columns), len(candidates) - 1
    counts = np.zeros(len(settled), np.int64)
    for at, q in enumerate(settled):
        own, size = candidates[min(q, last)], np.uint64(0)
        while size < len(own) and own[size] >= 0:
            size += np.uint64(1)
        counts[at] = size
    rows, distances, filled = np.empty(counts.sum(), np.int64), np.empty(counts.sum()), 0
    for at, q in enumerate(settled):
        load(metric, batch[0], batch[1], q, query)
        listed, out = candidates[min(q, last), : counts[at]], (distances[filled:], rows[filled:])
        found = _keep_near(metric, (batch[0], batch[1], q, query), stored, listed, radius, out)
        counts[at] = min(found, most)
        filled += counts[at]
    if 2 * filled < len(rows):
        return counts, rows[:filled].copy(), distances[:filled].copy()
    return counts, rows[:filled], distances[:filled]
