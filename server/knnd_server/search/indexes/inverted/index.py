"""Builds the postings, and searches them. Only the columns that a query has are read."""

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.search.indexes.base import Candidates, Index, IndexSpec, IndexState
from knnd_server.search.indexes.inverted.kernels import scan_postings
from knnd_server.search.kernels.sparse import Csr
from knnd_server.search.sparse_points import SparsePoints, owners, row_sums


def _sizes(points: SparsePoints) -> Array:
    if points.metric.kind.unit_length:  # an empty row too is as far from others as a unit one
        return np.ones(len(points))
    with np.errstate(over="ignore"):
        return row_sums(points.values, np.abs(points.values.values) ** points.metric.power)


class InvertedIndex(Index[SparsePoints]):
    max_batch = 512

    def __init__(self, points: SparsePoints, spec: IndexSpec, saved: IndexState | None) -> None:
        matrix = points.values
        order = np.argsort(matrix.columns, kind="stable")
        check_cancelled()
        starts = np.flatnonzero(np.diff(matrix.columns[order], prepend=-1))
        self._columns, offsets = matrix.columns[order[starts]], np.append(starts, len(order))
        self._sizes = _sizes(points)
        check_cancelled()
        self._postings = Csr(offsets, owners(matrix)[order], matrix.values[order])

    def candidates(self, queries: SparsePoints, k: int, width: int, allowed: Array) -> Candidates:
        matrix = queries.values
        places = self._columns.searchsorted(matrix.columns)
        places[places == self._columns.searchsorted(matrix.columns, side="right")] = -1
        batch, power = Csr(matrix.offsets, places, matrix.values), int(queries.metric.power)
        stored = self._postings, self._sizes
        rows, bounds = scan_postings(*stored, batch, _sizes(queries), power, width, allowed)
        return Candidates(rows, bounds[:, -1].copy())
