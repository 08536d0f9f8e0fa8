"""Parzen windows for density estimates: a window's weight, summed over every point."""

import math

import numpy as np

from knnd.values import Array
from knnd_server.search import kernel

GAUSSIAN, NAIVE, HISTOGRAM = range(3)
_BLOCK, _BLOCK_VALUES = 256, 1 << 20
_NEGLIGIBLE = 45.0  # a weight of e^-45 times the largest adds nothing, even summed 2^31 times


@kernel
def log_sums(points: Array, allowed: Array, queries: Array, window: int, bandwidth: float) -> Array:
    """For each query, the log of the summed weights. A point at the window's centre weighs 1."""
    block = min(_BLOCK, _BLOCK_VALUES // points.shape[1])
    columns, scores = np.empty((points.shape[1], block)), np.empty(block)
    # Each sum is kept relative to its largest weight, so that it holds in any dimension.
    least, totals = np.full(len(queries), np.inf), np.zeros(len(queries))
    row = 0
    while row < len(points):
        size = 0
        while size < block and row < len(points):
            if len(allowed) == 0 or allowed[row]:
                for column in range(points.shape[1]):
                    value = np.float64(points[row, column])
                    if window == HISTOGRAM:
                        value = np.floor(value / bandwidth)
                    columns[column, size] = value
                size += 1
            row += 1
        for q in range(len(queries)):
            scores[:] = 0.0
            for column in range(points.shape[1]):
                values, own = columns[column], np.float64(queries[q, column])
                if window == GAUSSIAN:
                    factor = math.sqrt(0.5) / bandwidth
                    for at in range(size):
                        scores[at] += ((values[at] - own) * factor) ** 2
                else:
                    reach = bandwidth / 2
                    if window == HISTOGRAM:
                        own, reach = np.floor(own / bandwidth), 0.5
                    for at in range(size):
                        scores[at] += 0.0 if abs(values[at] - own) < reach else np.inf
            low, total = least[q], totals[q]
            for at in range(size):
                if scores[at] < low:
                    total, low = total * math.exp(scores[at] - low) + 1.0, scores[at]
                elif scores[at] < low + _NEGLIGIBLE:
                    total += math.exp(low - scores[at])
            least[q], totals[q] = low, total
    logs: Array = np.log(totals) - least
    return logs
