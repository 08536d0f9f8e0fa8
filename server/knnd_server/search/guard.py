"""Sends a query to exact search where the tuned search parameters say nothing of its recall."""

import math
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import EVERY_ROW, Candidates, Index
from knnd_server.search.kernels.jit import kernel
from knnd_server.search.points import Points


@kernel
def _restrict(
    found: tuple[Array, Array, Array, float],
    radii: tuple[float, float],
    allowed: Array,
    k: int,
    among: int,
) -> None:
    (rows, floors, least, unit), (low, high) = found, radii
    for q in range(len(rows)):
        floors[q], least[q], passing = min(floors[q], high / unit), max(least[q], low / unit), 0
        for row in rows[q, : among if len(allowed) else 0]:
            if row < 0:
                break
            passing += allowed[row]
        if len(allowed) and passing < k:
            floors[q] = 0.0


@dataclass(slots=True)
class Guarded(Index[Points]):
    """An approximate index that leaves two kinds of query unproven, to be searched again.

    One has its k-th neighbour nearer or farther than the tuning queries had theirs. The other has
    lost its neighbourhood to a filter or to deletes: the index looks for a few more than k rows,
    allowed or not, and fewer than k of those are allowed.
    """

    index: Index[Points]
    radii: tuple[float, float]
    share: float
    """Of the rows that are allowed."""
    max_batch: int

    def _with_spares(self, k: int) -> int:
        return k + math.ceil(2.5 * k * (1 - self.share))

    def width(self, k: int, share: float) -> int:
        return max(self.index.width(k, share), self._with_spares(k) + 1)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        among = min(self._with_spares(k), width)
        found = self.index.candidates(queries, among, width, EVERY_ROW)
        if len(found.least) == 0:
            found.least = np.zeros(len(found.rows))
        _restrict(
            (found.rows, found.floors, found.least, found.unit), self.radii, allowed, k, among
        )
        return found
