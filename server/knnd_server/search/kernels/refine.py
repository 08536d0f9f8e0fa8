"""The refine step: re-ranks candidates by true distance, and checks them against the floor."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from knnd.settings import EARTH_RADIUS
from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.distances import COSINE, HAVERSINE, KernelMetric, distance
from knnd_server.search.kernels.jit import INLINED, inlined, inner, kernel
from knnd_server.search.kernels.simd import prefetch
from knnd_server.search.kernels.sparse import sparse_distance

# Covers the rounding of a true distance itself, so that a tie is never taken for a clear gap.
_MARGIN = 1 + 1e-9
_IN_ORDER = 256
_SHORT = 48  # columns; a longer row is fetched while the one before it is measured


@inlined
def _reach(code: int, true_distance: float) -> float:
    """The distance, as indexes measure it, past which a point cannot tie with this one."""
    if code == COSINE:
        return math.sqrt(2 * true_distance) * _MARGIN + 1e-150
    if code == HAVERSINE:
        return 2 * math.sin(true_distance / (2 * EARTH_RADIUS)) * _MARGIN + 1e-14
    return true_distance * _MARGIN + 1e-320


@kernel
def reaches(code: int, true_distances: Array) -> Array:
    found = np.empty(len(true_distances))
    for at in range(len(found)):
        found[at] = _reach(code, true_distances[at])
    return found


def load(metric: KernelMetric, queries: Any, lengths: Array, q: int, out: Array) -> None:
    """Gets a query ready for `measure`. Compiled only, for a matrix or for sparse rows."""


def measure(metric: KernelMetric, batch: Any, stored: Any, row: Any, ahead: Any, limit: Any) -> Any:
    """From `(queries, lengths, q, loaded query)` to a row of `(points, lengths)`. Compiled only."""


def fetch(points: Any, row: int) -> None:
    """Asks the cache for a dense row. Compiled only."""


@overload(fetch, jit_options=INLINED, strict=False)  # type: ignore[untyped-decorator]
def _fetch(points: Any, row: Any) -> Any:
    line = 512 // points.dtype.bitwidth if isinstance(points, types.Array) else 0

    def dense(points: Array, row: int) -> None:
        first = np.int64(row) * points.shape[1]
        for column in range(0, points.shape[1] - 1, line):
            prefetch(points, first + column)
        prefetch(points, first + points.shape[1] - 1)

    return dense if line else lambda points, row: None


@overload(load, jit_options=INLINED, strict=False)  # type: ignore[untyped-decorator]
def _load(metric: Any, queries: Any, lengths: Any, q: Any, out: Any) -> Any:
    def dense(metric: KernelMetric, queries: Array, lengths: Array, q: int, out: Array) -> None:
        for column in range(queries.shape[1]):
            out[column] = queries[q, column]
        if metric.code == COSINE:
            for column in range(queries.shape[1] - len(metric.weights)):
                out[column] /= lengths[q]

    is_dense = isinstance(queries, types.Array)
    return dense if is_dense else lambda metric, queries, lengths, q, out: None


@overload(measure, jit_options=INLINED, strict=False)  # type: ignore[untyped-decorator]
def _measure(metric: Any, batch: Any, stored: Any, row: Any, ahead: Any, limit: Any) -> Any:
    def dense(metric: Any, batch: Any, stored: Any, row: Any, ahead: Any, limit: float) -> float:
        (_, query_lengths, q, query), (points, lengths) = batch, stored
        own, other = (query_lengths[q], lengths[row]) if metric.code == COSINE else (1.0, 1.0)
        return distance(metric, query, own, points[row], other, points[ahead], limit)

    def sparse(metric: Any, batch: Any, stored: Any, row: Any, ahead: Any, limit: float) -> float:
        return sparse_distance(metric, batch[0], batch[2], stored[0], row)

    return dense if isinstance(stored[0], types.Array) else sparse


@inlined
def _nearest_of(
    metric: KernelMetric,
    batch: Any,
    stored: Any,
    listed: tuple[Array, Array, float, int],
    allowed: Array,
    limit: float,
    out: tuple[Array, Array],
) -> float:
    """Fills `out` from one query's candidates within a limit, and returns how far the k-th reaches.

    They come with their bounds if any, the bounds' unit, and the row that is measured after them.
    """
    (candidates, bounds, unit, afterwards), (keys, items), k = listed, out, len(out[0])
    in_order = k <= (_IN_ORDER if len(bounds) else _IN_ORDER // 8)  # or else a heap
    size, reach = 0, _reach(metric.code, limit) if limit < np.inf else np.inf
    for at in range(len(candidates)):
        row = candidates[at]
        if row < 0 or (len(bounds) and bounds[at] * unit > reach):
            break
        if len(allowed) and not allowed[row]:
            continue
        ahead = candidates[at + 1] if at + 1 < len(candidates) else -1
        ahead = np.uint32(afterwards if ahead < 0 else ahead)
        found = measure(metric, batch, stored, np.uint32(row), ahead, limit)
        if found <= limit:
            if in_order:
                size = heaps.keep_sorted(keys, items, size, found, np.int64(row))
            else:
                size = heaps.keep_first(keys, items, size, found, np.int64(row))
            if size == k:
                limit = keys[k - 1 if in_order else 0]
                reach = _reach(metric.code, limit)
    if not in_order:
        heaps.sort(keys, items, size)
    for at in range(size, k):
        keys[at], items[at] = np.inf, 0
    return reach


@inner
def _refine_each(
    metric: KernelMetric,
    stored: Any,
    batch: Any,
    proposed: Any,
    allowed: Array,
    within: Array,
    out: tuple[Array, Array, Array, Array],
) -> int:
    candidates, bounds, floors, unit, order, least = proposed
    rows, distances, unsettled, query = out
    (count, k), pending, shared = rows.shape, 0, len(candidates) == 1
    for turn in range(count):
        q, following = turn, min(turn + 1, count - 1)
        if len(order):
            q, following = order[q], order[following]
        own, next_list = 0 if shared else q, candidates[0 if shared else following]
        fetch(batch[0], following)
        for at in range(min(k, len(next_list)) if len(query) <= _SHORT else 0):
            fetch(stored[0], next_list[at])
        load(metric, batch[0], batch[1], q, query)
        listed = candidates[own], bounds[min(q, len(bounds) - 1)], unit, max(next_list[0], 0)
        loaded = batch[0], batch[1], q, query
        limit = within[q] if len(within) else np.inf
        reach = _nearest_of(metric, loaded, stored, listed, allowed, limit, (distances[q], rows[q]))
        if not floors[own] * unit > reach or (len(least) and reach < least[q] * unit):
            unsettled[pending] = q
            pending += 1
    return pending


@kernel
def refine(
    fields: tuple[int, float, Array],
    stored: tuple[Any, Array],
    batch: tuple[Any, Array],
    columns: int,
    proposed: tuple[Array, Array, Array, float, Array, Array],
    allowed: Array,
    within: Array,
    rows: Array,
    distances: Array,
) -> Array:
    """Writes each query's k nearest candidates and true distances. Returns the unsettled queries.

    `stored` and `batch` are values with their lengths, `columns` counts the dense ones, and
    `proposed` is the fields of `Candidates`, where a single list serves every query. An empty
    `allowed` allows all, and an empty `within` any distance. A query is unsettled while a point
    that was left out could be among its neighbours.
    """
    unsettled = np.empty(len(rows), np.int64)
    out = rows, distances, unsettled, np.empty(columns)
    count = _refine_each(KernelMetric(*fields), stored, batch, proposed, allowed, within, out)
    return unsettled[:count]
