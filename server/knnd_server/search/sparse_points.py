"""Sparse rows under a metric."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knnd.values import Array, Sparse, join
from knnd_server.search.kernels.sparse import Csr
from knnd_server.search.metrics import Metric
from knnd_server.search.points import NO_LENGTHS


def owners(matrix: Sparse) -> Array:
    """The row of each entry."""
    return np.repeat(np.arange(len(matrix)), np.diff(matrix.offsets))


def row_sums(matrix: Sparse, terms: Array) -> Array:
    return np.bincount(owners(matrix), terms, len(matrix)).astype(np.float64)


@dataclass(frozen=True)
class SparsePoints:
    """The counterpart of `Points`. Where the metric normalises rows, they are stored so."""

    values: Sparse
    metric: Metric

    @classmethod
    def of(cls, matrix: Sparse, metric: Metric) -> "SparsePoints":
        kept = matrix.values != 0
        offsets = np.concatenate([[0], np.cumsum(kept)])[matrix.offsets]
        columns = matrix.columns[kept].astype(np.int64)
        values = matrix.values[kept].astype(np.float64)
        matrix = Sparse(offsets, columns, values, matrix.width)
        if metric.kind.unit_length:
            rows, largest = owners(matrix), np.zeros(len(matrix))
            np.maximum.at(largest, rows, np.abs(values))
            np.ldexp(values, -np.frexp(largest)[1][rows], out=values)  # keeps the squares in range
            values /= np.sqrt(row_sums(matrix, values**2))[rows]
        return cls(matrix, metric)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Array) -> "SparsePoints":
        return SparsePoints(self.values[rows], self.metric)

    @classmethod
    def join(cls, parts: Sequence["SparsePoints"]) -> "SparsePoints":
        return SparsePoints(join([part.values for part in parts]), parts[0].metric)

    @property
    def size(self) -> int:
        return len(self.values.values) + len(self)

    @property
    def nbytes(self) -> int:
        return 16 * self.size

    @property
    def scratch(self) -> int:
        return 0

    @property
    def operand(self) -> tuple[Csr, Array]:
        return Csr(self.values.offsets, self.values.columns, self.values.values), NO_LENGTHS

    def as_queries(self) -> "SparsePoints":
        return self

    def as_vectors(self) -> "SparsePoints":
        return self

    to_index = as_vectors
