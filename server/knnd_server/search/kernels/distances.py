"""True distances: float64, by direct differences, summed in one order on every CPU."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels.jit import inner, kernel
from knnd_server.search.kernels.vectors import F64, I8, I32, Emitter, emitted, vector

EUCLIDEAN, COSINE, MANHATTAN = range(3)

_LANES = 16
# Between these, a sum of squares has neither overflowed nor lost anything that matters.
_TINY, _HUGE = 1e-280, 1e300


def _sum_of(magnitude: str, divided: bool) -> Any:
    """An intrinsic that sums squared or absolute differences over whole runs of _LANES columns.

    It fetches the row `ahead` into the cache meanwhile, since rows are visited in no set order.
    """

    def body(emit: Emitter, query: Any, row: Any, ahead: Any, runs: Any, divisor: Any) -> Any:
        wide, stored = vector(F64, _LANES), row.type.pointee
        with emit.repeat(runs, [wide(None)]) as (run, sums):
            column = emit.times(run, _LANES)
            emit.prefetch(ahead, column)
            x = emit.load(row, column, kind=vector(stored, _LANES))
            if stored != F64:
                x = emit.ir.uitofp(x, wide) if stored == I8 else emit.ir.fpext(x, wide)
            if divided:
                x = emit.ir.fdiv(x, emit.splat(divisor, _LANES))
            gap = emit.ir.fsub(emit.load(query, column, kind=wide), x)
            term = emit.ir.fmul(gap, gap) if magnitude == "square" else emit.math("fabs", gap)
            sums[0] = emit.ir.fadd(sums[0], term)
        total = sums[0]
        while (half := total.type.count // 2) > 0:
            total = emit.ir.fadd(
                emit.pick(total, range(half)), emit.pick(total, range(half, 2 * half))
            )
        return emit.ir.extract_element(total, I32(0))

    def typed(_: Any, query: Any, row: Any, ahead: Any, runs: Any, divisor: Any) -> Any:
        return emitted(types.float64(query, row, ahead, runs, types.float64), body)

    return intrinsic(typed)


_squares = _sum_of("square", divided=False)
_unit_squares = _sum_of("square", divided=True)
_absolutes = _sum_of("absolute", divided=False)


@inner
def _rescaled_euclidean(query: Array, row: Array) -> float:
    """For differences whose squares leave float64's range. A power of two rescales exactly."""
    largest = 0.0
    for column in range(len(row)):
        largest = max(largest, abs(query[column] - row[column]))
    if largest == 0.0:
        return 0.0
    scale = 2.0**-600 if largest > 1.0 else 2.0**600
    total = 0.0
    for column in range(len(row)):
        total += ((query[column] - row[column]) * scale) ** 2
    return math.sqrt(total) / scale


@inner
def distance(metric: int, query: Array, row: Array, length: float, ahead: Array) -> float:
    """From a float64 query to a stored row. Under cosine the query has unit length already."""
    runs = len(row) // _LANES
    rest = range(runs * _LANES, len(row))
    total: float
    if metric == MANHATTAN:
        total = _absolutes(query, row, ahead, runs, 1.0)
        for column in rest:
            total += abs(query[column] - row[column])
        return total
    if metric == COSINE:
        total = _unit_squares(query, row, ahead, runs, length)
        for column in rest:
            total += (query[column] - row[column] / length) ** 2
        return 0.5 * total
    total = _squares(query, row, ahead, runs, 1.0)
    for column in rest:
        total += (query[column] - row[column]) ** 2
    return math.sqrt(total) if _TINY < total < _HUGE else _rescaled_euclidean(query, row)


@kernel
def lengths(rows: Array) -> Array:
    """Each row's euclidean length."""
    origin = np.zeros(rows.shape[1])
    found = np.empty(len(rows))
    for at in range(len(rows)):
        found[at] = distance(np.int64(EUCLIDEAN), origin, rows[at], 1.0, rows[at])  # type: ignore[arg-type]
    return found
