"""The `kdtree` index: SciPy's tree, for few dimensions."""

import math

import numpy as np
from scipy.spatial import cKDTree

from knnd.values import Array
from knnd_server.search.indexes.base import Candidates, Index, IndexState, Recipe
from knnd_server.search.kernels.placing import FAR
from knnd_server.search.points import Points


class TreeIndex(Index[Points]):
    block = 4096

    def __init__(self, points: Points, recipe: Recipe, saved: IndexState | None) -> None:
        self._frame = points.frame
        self._power = points.metric.power
        placed, _ = self._frame.place(points, np.float64)
        # Sliding midpoints build faster than medians, and cope better with clusters and outliers.
        self._tree = cKDTree(placed, leafsize=32, balanced_tree=False)

    def width(self, k: int, share: float) -> int:
        # The tree cannot mask, so ask for enough that k allowed rows are likely among them.
        return k + 2 if share == 1 else math.ceil((k + 2 + 2 * math.sqrt(k)) / share)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        placed, squares = self._frame.place(queries, np.float64)
        found, rows = self._tree.query(placed, width, p=self._power)
        # Centring rounded every coordinate, and the tree's sums round too.
        error = 1e-14 * (queries.dimensions + 8)
        floors = found[:, -1] * (1 - error) - error * np.sqrt(squares) - 1e-150
        # Large powers overflow or vanish inside the tree, and then it proves nothing.
        limit = 10 ** (280 / self._power) if self._power < math.inf else math.inf
        floors[(squares >= FAR * FAR) | ~(floors < limit) | (floors < 1 / limit)] = 0
        rows[rows == self._tree.n] = -1
        return Candidates(rows.astype(np.int32), floors, 1 / self._frame.scale)
