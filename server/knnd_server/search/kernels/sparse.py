"""Sparse rows: their true distances, and a screen over inverted lists."""

import math
from typing import NamedTuple

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.distances import (
    CHEBYSHEV,
    COSINE,
    HAMMING,
    MANHATTAN,
    KernelMetric,
    raised,
    safe_scale,
)
from knnd_server.search.kernels.jit import inner, kernel


class Csr(NamedTuple):
    """Row i holds the entries from offsets[i] up to offsets[i + 1], in order of column."""

    offsets: Array
    columns: Array
    values: Array


@inner
def _merged(a: Csr, i: int, b: Csr, j: int, power: float, scale: float) -> tuple[float, float, int]:
    """Over two rows' differences: the sum of their scaled powers, the largest, and the shared
    columns.
    """
    at, end, other, other_end = a.offsets[i], a.offsets[i + 1], b.offsets[j], b.offsets[j + 1]
    total = largest = 0.0
    shared = 0
    while at < end or other < other_end:
        first = at < end and (other == other_end or a.columns[at] <= b.columns[other])
        second = other < other_end and (at == end or b.columns[other] <= a.columns[at])
        gap = abs((a.values[at] if first else 0.0) - (b.values[other] if second else 0.0))
        total += raised(gap * scale, power) if power else gap != 0
        largest = max(largest, gap)
        shared += first and second
        at, other = at + first, other + second
    return total, largest, shared


@inner
def sparse_distance(metric: KernelMetric, queries: Csr, q: int, points: Csr, row: int) -> float:
    """Under cosine, rows have unit length, and those that share no column are exactly 1 apart."""
    power = 0.0 if metric.code in (HAMMING, CHEBYSHEV) else metric.power
    total, largest, shared = _merged(queries, q, points, row, power, 1.0)
    if metric.code == COSINE:
        return 0.5 * total if shared else 1.0
    if metric.code in (HAMMING, MANHATTAN) or largest == 0:
        return total
    if metric.code == CHEBYSHEV:
        return largest
    scale = 1.0
    if not 1e-280 < total < 1e300:
        scale = safe_scale(largest, power)
        total, _, _ = _merged(queries, q, points, row, power, scale)
    return (math.sqrt(total) if power == 2 else math.pow(total, 1 / power)) / scale


@kernel
def scan_lists(
    lists: Csr,
    sizes: Array,
    queries: Csr,
    query_sizes: Array,
    power: int,
    width: int,
    allowed: Array,
) -> tuple[Array, Array]:
    """The `width` lowest lower bounds for each query, ascending, and their rows.

    `lists` holds a row of (point, value) entries for each column, and queries name its rows. With
    sizes the sums of |value|^power, distance^power is the two sizes less what shared columns save.
    """
    rows = np.empty((len(query_sizes), width), np.int32)
    bounds = np.empty((len(query_sizes), width))
    saved = np.zeros(len(sizes))
    for q in range(len(query_sizes)):
        for at in range(queries.offsets[q], queries.offsets[q + 1]):
            column, value = queries.columns[at], queries.values[at]
            if column >= 0:
                for entry in range(lists.offsets[column], lists.offsets[column + 1]):
                    other = lists.values[entry]
                    overlap = (
                        2 * value * other
                        if power == 2
                        else abs(value) + abs(other) - abs(value - other)
                    )
                    saved[lists.columns[entry]] += overlap
        keys, items, size, worst = bounds[q], rows[q], 0, np.inf
        for row in range(len(sizes)):
            lower = (query_sizes[q] + sizes[row]) * (1 - 1e-9) - saved[row]
            saved[row] = 0.0
            if not lower >= worst and (len(allowed) == 0 or allowed[row]):
                lower = lower if 1e-280 < lower < 1e300 else 0.0
                size = heaps.keep_first(keys, items, size, lower, np.int32(row))
                worst = keys[0] if size == width else worst
        heaps.sort(keys, items, size)
    return rows, np.sqrt(bounds) if power == 2 else bounds
