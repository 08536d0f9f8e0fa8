"""The `kdtree` index: SciPy's k-d tree, for few dimensions."""

import math

import numpy as np
from scipy.spatial import cKDTree

from knnd.values import Array
from knnd_server.search.indexes.base import Candidates, Index, IndexSpec, IndexState
from knnd_server.search.kernels.scaling import FAR
from knnd_server.search.points import Points


class KdTreeIndex(Index[Points]):
    max_batch = 4096

    def __init__(self, points: Points, spec: IndexSpec, saved: IndexState | None) -> None:
        self._scaler = points.scaler
        self._power = points.metric.power
        scaled, _ = self._scaler.transform(points, np.float64)
        # Sliding midpoints build faster than medians, and cope better with clusters and outliers.
        self._tree = cKDTree(scaled, leafsize=32, balanced_tree=False)

    def width(self, k: int, share: float) -> int:
        # The tree cannot mask, so ask for enough that k allowed rows are likely among them.
        return k + 2 if share == 1 else math.ceil((k + 2 + 2 * math.sqrt(k)) / share)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        scaled, squares = self._scaler.transform(queries, np.float64)
        found, rows = self._tree.query(scaled, width, p=self._power)
        # Centring rounded every coordinate, and the tree's sums round too.
        error = 1e-14 * (queries.dimensions + 8)
        floors = found[:, -1] * (1 - error) - error * np.sqrt(squares) - 1e-150
        # Large powers overflow or vanish inside the tree, and then it proves nothing.
        limit = 10 ** (280 / self._power) if self._power < math.inf else math.inf
        floors[(squares >= FAR * FAR) | ~(floors < limit) | (floors < 1 / limit)] = 0
        rows[rows == self._tree.n] = -1
        return Candidates(rows.astype(np.int32), floors, 1 / self._scaler.scale)
