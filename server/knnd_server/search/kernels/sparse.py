"""True distances between sparse rows, in CSR form."""

import math
from typing import NamedTuple

from knnd.values import Array
from knnd_server.search.kernels import distances
from knnd_server.search.kernels.distances import CHEBYSHEV, COSINE, HAMMING, MANHATTAN, KernelMetric
from knnd_server.search.kernels.jit import inner


class Csr(NamedTuple):
    """Row i holds the entries from offsets[i] up to offsets[i + 1], in order of column."""

    offsets: Array
    columns: Array
    values: Array


@inner
def _merged(a: Csr, i: int, b: Csr, j: int, power: float, scale: float) -> tuple[float, float, int]:
    """Of two rows' differences: the sum of scaled powers, the largest, and the columns shared."""
    at, end, other, other_end = a.offsets[i], a.offsets[i + 1], b.offsets[j], b.offsets[j + 1]
    total = largest = 0.0
    shared = 0
    while at < end or other < other_end:
        first = at < end and (other == other_end or a.columns[at] <= b.columns[other])
        second = other < other_end and (at == end or b.columns[other] <= a.columns[at])
        gap = abs((a.values[at] if first else 0.0) - (b.values[other] if second else 0.0))
        total += distances.raised(gap * scale, power) if power else gap != 0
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
        scale = distances.safe_scale(largest, power)
        total, _, _ = _merged(queries, q, points, row, power, scale)
    return (math.sqrt(total) if power == 2 else math.pow(total, 1 / power)) / scale
