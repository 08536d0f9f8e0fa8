"""The one step that turns candidates into neighbours."""

import math

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.distances import COSINE, distance
from knnd_server.search.kernels.jit import inlined, kernel

# Covers the rounding of a true distance itself, so that a tie is never taken for a clear gap.
_MARGIN = 1 + 1e-9


@inlined
def _reach(metric: int, true_distance: float) -> float:
    """The distance, as indexes measure it, past which a point cannot tie with this one."""
    if metric == COSINE:
        return math.sqrt(2 * true_distance) * _MARGIN + 1e-150
    return true_distance * _MARGIN + 1e-320


@kernel
def refine(
    metric: int,
    points: Array,
    point_lengths: Array,
    queries: Array,
    query_lengths: Array,
    candidates: Array,
    bounds: Array,
    floors: Array,
    unit: float,
    allowed: Array,
    k: int,
) -> tuple[Array, Array, Array]:
    """The k nearest candidates of each query: rows, true distances, and the unsettled queries.

    The middle arguments are the fields of `Candidates`; a single row of candidates serves every
    query. Empty `bounds`, `allowed` and lengths stand for none. A query is unsettled while it has
    fewer than k neighbours, or while a point that was left out could be among them.
    """
    rows = np.empty((len(queries), k), np.int64)
    distances = np.empty((len(queries), k))
    unsettled = np.empty(len(queries), np.int64)
    pending = 0
    query = np.empty(queries.shape[1])
    last = candidates.shape[1] - 1
    for q in range(len(queries)):
        for column in range(len(query)):
            query[column] = queries[q, column]
        if metric == COSINE:
            for column in range(len(query)):
                query[column] /= query_lengths[q]
        own = min(q, len(candidates) - 1)
        keys, items = distances[q], rows[q]
        size, reach = 0, np.inf
        for at in range(last + 1):
            row = candidates[own, at]
            if row < 0 or (len(bounds) and bounds[q, at] * unit > reach):
                break
            if len(allowed) and not allowed[row]:
                continue
            ahead = points[max(candidates[own, min(at + 1, last)], 0)]
            length = point_lengths[row] if metric == COSINE else 1.0
            found = distance(metric, query, points[row], length, ahead)
            if size < k or found <= keys[0]:
                size = heaps.keep_first(keys, items, size, found, np.int64(row))
                if size == k:
                    reach = _reach(metric, keys[0])
        heaps.sort(keys, items, size)
        if size < k or not floors[own] * unit > reach:
            unsettled[pending] = q
            pending += 1
    return rows, distances, unsettled[:pending]
