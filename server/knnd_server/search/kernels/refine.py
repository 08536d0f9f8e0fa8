"""The one step that turns candidates into neighbours."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.distances import COSINE, EARTH_RADIUS, HAVERSINE, Rule, distance
from knnd_server.search.kernels.jit import INLINED, inlined, kernel
from knnd_server.search.kernels.sparse import sparse_distance

# Covers the rounding of a true distance itself, so that a tie is never taken for a clear gap.
_MARGIN = 1 + 1e-9
_LISTED = 256


@inlined
def _reach(code: int, true_distance: float) -> float:
    """The distance, as indexes measure it, past which a point cannot tie with this one."""
    if code == COSINE:
        return math.sqrt(2 * true_distance) * _MARGIN + 1e-150
    if code == HAVERSINE:
        return 2 * math.sin(true_distance / (2 * EARTH_RADIUS)) * _MARGIN + 1e-14
    return true_distance * _MARGIN + 1e-320


def load(rule: Rule, queries: Any, lengths: Array, q: int, out: Array) -> None:
    """Gets a query ready for `measure`. Compiled only, for a matrix or for sparse rows."""


def measure(rule: Rule, asked: Any, stored: Any, row: int, ahead: int, limit: float) -> float:  # type: ignore[empty-body]
    """From `(queries, lengths, q, loaded query)` to a row of `(points, lengths)`. Compiled only."""


@overload(load, jit_options=INLINED, strict=False)  # type: ignore[untyped-decorator]
def _load(rule: Any, queries: Any, lengths: Any, q: Any, out: Any) -> Any:
    def dense(rule: Rule, queries: Array, lengths: Array, q: int, out: Array) -> None:
        for column in range(queries.shape[1]):
            out[column] = queries[q, column]
        if rule.code == COSINE:
            for column in range(queries.shape[1] - len(rule.heights)):
                out[column] /= lengths[q]

    return (
        dense if isinstance(queries, types.Array) else lambda rule, queries, lengths, q, out: None
    )


@overload(measure, jit_options=INLINED, strict=False)  # type: ignore[untyped-decorator]
def _measure(rule: Any, asked: Any, stored: Any, row: Any, ahead: Any, limit: Any) -> Any:
    def dense(rule: Rule, asked: Any, stored: Any, row: int, ahead: int, limit: float) -> float:
        (_, query_lengths, q, query), (points, lengths) = asked, stored
        own, other = (query_lengths[q], lengths[row]) if rule.code == COSINE else (1.0, 1.0)
        return distance(rule, query, own, points[row], other, points[ahead], limit)

    def sparse(rule: Rule, asked: Any, stored: Any, row: int, ahead: int, limit: float) -> float:
        return sparse_distance(rule, asked[0], asked[2], stored[0], row)

    return dense if isinstance(stored[0], types.Array) else sparse


@kernel
def refine(
    metric: tuple[int, float, Array],
    stored: tuple[Any, Array],
    asked: tuple[Any, Array],
    shape: tuple[int, int, int],
    proposed: tuple[Array, Array, Array, float, Array],
    allowed: Array,
) -> tuple[Array, Array, Array]:
    """The k nearest candidates of each query: rows, true distances, and the unsettled queries.

    `stored` and `asked` are values with their lengths, `shape` is (queries, dense columns, k), and
    `proposed` is the fields of `Candidates`, where a single list serves every query. An empty
    `allowed` allows all. A query is unsettled while it has fewer than k neighbours, or while a
    point that was left out could be among them.
    """
    rule, (count, columns, k), (candidates, bounds, floors, unit, order) = (
        Rule(*metric),
        shape,
        proposed,
    )
    rows, distances = np.empty((count, k), np.int64), np.empty((count, k))
    unsettled, pending = np.empty(count, np.int64), 0
    query, last = np.empty(columns), candidates.shape[1] - 1
    listed = k <= (_LISTED if len(bounds) else _LISTED // 8)  # or else a heap
    for turn in range(count):
        q = order[turn] if len(order) else turn
        load(rule, asked[0], asked[1], q, query)
        own, keys, items = min(q, len(candidates) - 1), distances[q], rows[q]
        size, limit, reach = 0, np.inf, np.inf
        for at in range(last + 1):
            row = candidates[own, at]
            if row < 0 or (len(bounds) and bounds[q, at] * unit > reach):
                break
            if len(allowed) and not allowed[row]:
                continue
            ahead = candidates[own, min(at + 1, last)]
            if ahead < 0:
                ahead = max(
                    candidates[order[min(turn + 1, count - 1)] if len(order) else own, 0], 0
                )
            found = measure(rule, (asked[0], asked[1], q, query), stored, row, ahead, limit)
            if found <= limit:
                if listed:
                    size = heaps.keep_sorted(keys, items, size, found, np.int64(row))
                else:
                    size = heaps.keep_first(keys, items, size, found, np.int64(row))
                if size == k:
                    limit = keys[k - 1 if listed else 0]
                    reach = _reach(rule.code, limit)
        if not listed:
            heaps.sort(keys, items, size)
        if size < k or not floors[own] * unit > reach:
            unsettled[pending] = q
            pending += 1
    return rows, distances, unsettled[:pending]
