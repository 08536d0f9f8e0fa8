"""True distances: float64, by direct differences, summed in one order on every CPU.

A row is its numbers, followed by one code for each category column. Two different codes are as far
apart as one-hot vectors times that column's category weight.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.settings import EARTH_RADIUS
from knnd.values import Array
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.simd import F64, I8, I32, Emitter, emitted, vector

FORMULAS = "euclidean", "cosine", "manhattan", "chebyshev", "minkowski", "hamming", "haversine"
"""The metrics that `distance` computes. A metric's code is its place here."""
EUCLIDEAN, COSINE, MANHATTAN, CHEBYSHEV, MINKOWSKI, HAMMING, HAVERSINE = range(len(FORMULAS))

_LANES = 16
# Between these, a sum of squares has neither overflowed nor lost anything that matters.
_TINY, _HUGE = 1e-280, 1e300


class KernelMetric(NamedTuple):
    """A metric, as kernels take it."""

    code: int
    power: float
    weights: Array


def _reduction(term: str, divided: bool = False) -> Any:
    """An intrinsic that reduces the differences in whole runs of _LANES columns.

    It fetches the row `ahead` into the cache meanwhile, since rows are visited in no set order.
    """

    def combine(emit: Emitter, a: Any, b: Any) -> Any:
        return emit.larger(a, b) if term == "largest" else emit.ir.fadd(a, b)

    def body(emit: Emitter, query: Any, row: Any, ahead: Any, runs: Any, divisor: Any) -> Any:
        wide, stored = vector(F64, _LANES), row.type.pointee
        with emit.repeat(runs, [wide(None)]) as (run, totals):
            column = emit.times(run, _LANES)
            emit.prefetch(ahead, column)
            x = emit.load(row, column, kind=vector(stored, _LANES))
            if stored != F64:
                x = emit.ir.uitofp(x, wide) if stored == I8 else emit.ir.fpext(x, wide)
            if divided:
                x = emit.ir.fdiv(x, emit.splat(divisor, _LANES))
            gap = emit.ir.fsub(emit.load(query, column, kind=wide), x)
            if term == "unequal":
                value = emit.ir.uitofp(emit.ir.fcmp_ordered("!=", gap, wide(None)), wide)
            else:
                value = emit.ir.fmul(gap, gap) if term == "square" else emit.math("fabs", gap)
            totals[0] = combine(emit, totals[0], value)
        total = totals[0]
        while (half := total.type.count // 2) > 0:
            low, high = emit.pick(total, range(half)), emit.pick(total, range(half, 2 * half))
            total = combine(emit, low, high)
        return emit.ir.extract_element(total, I32(0))

    def typed(_: Any, query: Any, row: Any, ahead: Any, runs: Any, divisor: Any) -> Any:
        return emitted(types.float64(query, row, ahead, runs, types.float64), body)

    return intrinsic(typed)


_squares, _unit_squares = _reduction("square"), _reduction("square", divided=True)
_absolutes, _largest, _unequal = map(_reduction, ("absolute", "largest", "unequal"))


@inlined
def _chebyshev(weights: Array, query: Array, row: Array, ahead: Array) -> float:
    numbers = len(row) - len(weights)
    total: float = _largest(query, row, ahead, numbers // _LANES, 1.0)
    for column in range(numbers - numbers % _LANES, numbers):
        total = max(total, abs(query[column] - row[column]))
    for at in range(len(weights)):
        total = max(total, weights[at] * (query[numbers + at] != row[numbers + at]))
    return total


@inlined
def raised(value: float, power: float) -> float:
    """Small whole powers by multiplying, which is several times quicker."""
    if power > 8 or power != int(power):
        return math.pow(value, power)
    result = value
    for _ in range(int(power) - 1):
        result *= value
    return result


@inlined
def safe_scale(largest: float, power: float) -> float:
    """What to multiply differences by so that their powers stay in range. Exact where it can be."""
    if power > 500:
        return 1 / max(largest, 1e-300)
    return math.ldexp(1.0, min(-math.frexp(largest)[1], 1000))


@inner
def _minkowski(power: float, weights: Array, query: Array, row: Array, limit: float) -> float:
    """Any power, and any size of difference. Gives up, with infinity, once it is past the limit."""
    largest = _chebyshev(weights, query, row, row)
    if largest == 0 or largest > limit:
        return np.inf if largest else 0.0
    numbers, scale = len(row) - len(weights), safe_scale(largest, power)
    total, most = 0.0, raised(limit * scale, power) * (1 + 1e-9)
    for column in range(numbers):
        total += raised(abs(query[column] - row[column]) * scale, power)
        if total > most:
            return np.inf
    for at in range(len(weights)):
        if query[numbers + at] != row[numbers + at]:
            total += 2 * raised(weights[at] * scale, power)
    return (math.sqrt(total) if power == 2 else math.pow(total, 1 / power)) / scale


@inner
def _haversine(query: Array, row: Array) -> float:
    north = math.sin(math.radians(query[0] - row[0]) / 2)
    east = math.sin(math.radians(query[1] - row[1]) / 2)
    narrowing = math.cos(math.radians(query[0])) * math.cos(math.radians(np.float64(row[0])))
    return 2 * EARTH_RADIUS * math.asin(math.sqrt(min(north**2 + narrowing * east**2, 1.0)))


@inlined
def distance(
    metric: KernelMetric,
    query: Array,
    query_length: float,
    row: Array,
    length: float,
    ahead: Array,
    limit: float,
) -> float:
    """From a float64 query to a stored row, or possibly infinity where that is past the limit.

    Under cosine the query's numbers have been divided by its length already.
    """
    code, weights = metric.code, metric.weights
    numbers = len(row) - len(weights)
    runs = numbers // _LANES
    rest = range(np.uint64(runs * _LANES), np.uint64(numbers))  # unsigned, to index with no test
    total = 0.0
    if code == EUCLIDEAN:
        total += _squares(query, row, ahead, runs, 1.0) if runs else 0.0
        for column in rest:
            total += (query[column] - row[column]) ** 2
        for at in range(len(weights)):
            total += 2 * weights[at] ** 2 * (query[numbers + at] != row[numbers + at])
        if _TINY < total < _HUGE:
            return math.sqrt(total)
        return _minkowski(2.0, weights, query, row, np.inf)
    if code == COSINE:
        total += _unit_squares(query, row, ahead, runs, length)
        for column in rest:
            total += (query[column] - row[column] / length) ** 2
        for at in range(len(weights)):
            a, b = weights[at] / query_length, weights[at] / length
            total += (a - b) ** 2 if query[numbers + at] == row[numbers + at] else a * a + b * b
        return float(0.5 * total)
    if code == MANHATTAN:
        total += _absolutes(query, row, ahead, runs, 1.0)
        for column in rest:
            total += abs(query[column] - row[column])
        for at in range(len(weights)):
            total += 2 * weights[at] * (query[numbers + at] != row[numbers + at])
        return float(total)
    if code == HAMMING:
        total += _unequal(query, row, ahead, len(row) // _LANES, 1.0)
        for column in range(len(row) - len(row) % _LANES, len(row)):
            total += query[column] != row[column]
        return float(total)
    if code == CHEBYSHEV:
        return _chebyshev(weights, query, row, ahead)
    if code == MINKOWSKI:
        return _minkowski(metric.power, weights, query, row, limit)
    if code == HAVERSINE:
        return _haversine(query, row)
    raise NotImplementedError("there is no formula for this metric")


@kernel
def lengths(rows: Array, weights: Array) -> Array:
    """Each row's euclidean length."""
    numbers, origin = rows.shape[1] - len(weights), np.zeros(rows.shape[1])
    metric = KernelMetric(np.int64(EUCLIDEAN), 2.0, weights[:0])  # type: ignore[arg-type]
    extra = math.sqrt((weights**2).sum())
    found = np.empty(len(rows))
    for at in range(len(rows)):
        row = rows[at, :numbers]
        found[at] = math.hypot(distance(metric, origin, 1.0, row, 1.0, row, np.inf), extra)
    return found
