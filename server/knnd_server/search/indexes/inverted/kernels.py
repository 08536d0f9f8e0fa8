"""Accumulates each query's overlap with every row, from the postings of its columns."""

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.jit import kernel
from knnd_server.search.kernels.sparse import Csr


@kernel
def scan_postings(
    postings: Csr,
    sizes: Array,
    queries: Csr,
    query_sizes: Array,
    power: int,
    width: int,
    allowed: Array,
) -> tuple[Array, Array]:
    """The `width` lowest lower bounds for each query, ascending, and their rows.

    `postings` has a row of (point, value) entries for each column, and queries name its rows. With
    sizes the sums of |value|^power, distance^power is the two sizes less what shared columns save.
    """
    rows = np.empty((len(query_sizes), width), np.int32)
    bounds = np.empty((len(query_sizes), width))
    saved = np.zeros(len(sizes))
    for q in range(len(query_sizes)):
        for at in range(queries.offsets[q], queries.offsets[q + 1]):
            column, value = queries.columns[at], queries.values[at]
            if column >= 0:
                for entry in range(postings.offsets[column], postings.offsets[column + 1]):
                    other = postings.values[entry]
                    if power == 2:
                        overlap = 2 * value * other
                    else:
                        overlap = abs(value) + abs(other) - abs(value - other)
                    saved[postings.columns[entry]] += overlap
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
