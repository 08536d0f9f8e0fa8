"""The encoding of a sparse matrix, whose values are used as they are."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from knnd._options.metrics import METRICS
from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd.values import Array, Features, Sparse
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.checks import check_finite, refuse_zero_vector
from knnd_server.search.metrics import Metric
from knnd_server.search.sparse_points import SparsePoints
from knnd_server.workspace import beyond_a_piece, claim, scratch, uneven_spans

_ENTRY_BYTES = 80  # while it is encoded


def check_sparse_settings(settings: Settings, what: str) -> None:
    if not METRICS[settings.metric].sparse:
        columns = "two columns" if METRICS[settings.metric].geographic else "dense columns"
        raise InvalidInput(f"the {settings.metric} metric needs {columns} of numbers, not {what}")
    if settings.scale != "none":
        raise InvalidInput(f"{what} cannot be scaled; leave scale at none")


def in_pieces(ends: Array, encode: Callable[[slice], SparsePoints]) -> SparsePoints:
    """Rows of uneven size, encoded a run at a time. `ends` is their cumulative working bytes."""
    parts = []
    for span, size in uneven_spans(ends):
        with scratch(beyond_a_piece(size)):
            parts.append(encode(span))
        claim(2 * parts[-1].nbytes)  # for themselves, and for joining them and then for an index
    return parts[0] if len(parts) == 1 else SparsePoints.join(parts)


@dataclass(frozen=True)
class SparseEncoding(Encoding):
    metric: str
    p: float
    width: int

    @classmethod
    def fit(cls, matrix: Sparse, settings: Settings) -> "SparseEncoding":
        check_sparse_settings(settings, "a sparse matrix")
        if matrix.width < 1:
            raise InvalidInput(f"a sparse matrix needs at least 1 column, not {matrix.width}")
        return cls(settings.metric, settings.p, matrix.width)

    @property
    def dimensions(self) -> int:
        return self.width

    def select(self, features: Features, first_row: int) -> Sparse:
        if isinstance(features, np.ndarray) and features.ndim == 2:
            claim(32 * int(np.count_nonzero(features)))
            rows, columns = features.nonzero()
            offsets = rows.searchsorted(np.arange(len(features) + 1))
            width = features.shape[1] if len(features) else self.width
            features = Sparse(offsets, columns, features[rows, columns], width)
        if not isinstance(features, Sparse):
            raise InvalidInput(
                f"this model takes a sparse matrix or an array, not {form_of(features)}"
            )
        if features.width != self.width:
            raise InvalidInput(f"this model takes {self.width} columns, not {features.width}")
        if features.values.dtype != np.float64:
            claim(8 * len(features.values))
        return dataclasses.replace(features, values=features.values.astype(np.float64, copy=False))

    def encode(self, selected: Sparse, first_row: int) -> SparsePoints:
        check_finite(selected, "the points", first_row)
        metric = Metric.named(self.metric, self.p)

        def encode(span: slice) -> SparsePoints:
            whole = span.stop - span.start == len(selected)
            return SparsePoints.of(selected if whole else selected[span], metric)

        points = in_pieces(_ENTRY_BYTES * selected.offsets[1:], encode)
        if points.metric.kind.unit_length:
            refuse_zero_vector(np.diff(points.values.offsets), points.metric, first_row)
        return points
