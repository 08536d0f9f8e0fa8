"""The encoding of a dense matrix of numbers: optional column scaling."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from knnd._data.names import match_name
from knnd._options.metrics import METRICS
from knnd.errors import InvalidInput, show
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Array, Features, Sparse, Table, count_rows
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.checks import check_finite, check_width, checked_points
from knnd_server.features.column_values import as_vectors, pick
from knnd_server.features.columns import left_out
from knnd_server.features.kinds import VECTOR, infer
from knnd_server.features.scales import fit_scale
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points
from knnd_server.search.sparse_points import owners
from knnd_server.workspace import claim, scratch


@cache
def kernel_type(dtype: np.dtype[Any]) -> type:
    """The smallest of the kernels' three types that loses nothing that float64 would keep."""
    return next((t for t in (np.uint8, np.float32) if np.can_cast(dtype, t)), np.float64)


def _holds_vectors(column: Array) -> bool:
    return column.ndim > 1 or (column.dtype == object and infer("", column[:20]).kind == VECTOR)


@dataclass(frozen=True)
class ArrayEncoding(Encoding):
    metric: str
    p: float
    width: int
    scales: list[tuple[float, float]]
    """Each column's shift and spread, or nothing where values are used as they are."""
    column: str = ""
    """The name of the column that held the vectors, if they came in a table."""
    ignored: dict[str, str] = field(default_factory=dict)
    """The table's other columns, and why each is left out."""

    @classmethod
    def fit(cls, values: Array, settings: Settings) -> "ArrayEncoding":
        check_width(width := values.shape[1])
        if METRICS[settings.metric].geographic and width != 2:
            raise InvalidInput(
                f"{settings.metric} needs two columns, latitude and longitude, not {width}"
            )
        scales = []
        if settings.scale != "none":
            check_finite(values, "the points")
            with scratch(32 * len(values)):
                scales = [fit_scale(column, settings.scale) for column in values.T]
        return cls(settings.metric, settings.p, width, scales)

    @cached_property
    def _metric(self) -> Metric:
        return Metric.named(self.metric, self.p)

    @property
    def dimensions(self) -> int:
        return self.width

    @property
    def nbytes(self) -> int:
        return 128 * len(self.scales)

    def _of_table(self, table: Table, first_row: int) -> Features:
        """Its column of vectors, or else its numbers. A table of anything else is left as it is."""
        numbers = all(own.ndim == 1 and own.dtype.kind in "biuf" for own in table.values())
        unnamed = numbers and len(table) == self.width
        if self.column and (match_name(self.column, table) is not None or not unnamed):
            vectors = pick(table, [self.column])
        else:
            vectors = {name: column for name, column in table.items() if _holds_vectors(column)}
        if len(vectors) == 1:
            ((name, column),) = vectors.items()
            return as_vectors(column, f"column {show(name)}", self.width, first_row)
        if not numbers:
            return table
        # The model has no names for a table's to clash with, so its columns count in their order.
        claim(8 * len(table) * count_rows(table))
        return np.column_stack(list(table.values()))

    def select(self, features: Features, first_row: int) -> Array:
        if isinstance(features, dict) and features:
            features = self._of_table(features, first_row)
        elif isinstance(features, np.ndarray) and features.ndim == 1 and _holds_vectors(features):
            features = as_vectors(features, "the points", self.width, first_row)
        if isinstance(features, Sparse) and features.width == self.width:
            claim(len(features) * self.width * features.values.itemsize)
            matrix = np.zeros((len(features), self.width), features.values.dtype)
            matrix[owners(features), features.columns] = features.values
            features = matrix
        if not isinstance(features, np.ndarray) or features.dtype == object:
            raise InvalidInput(f"this model takes an array of numbers, not {form_of(features)}")
        if features.shape == (0, 0):
            return features.reshape(0, self.width)
        if features.shape[1] != self.width:
            raise InvalidInput(f"this model takes {self.width} columns, not {features.shape[1]}")
        if features.dtype == (dtype := kernel_type(features.dtype)) and features.flags.c_contiguous:
            return features
        claim(features.size * np.dtype(dtype).itemsize)
        return features.astype(dtype, "C")

    def encode(self, selected: Array, first_row: int) -> Points:
        check_finite(selected, "the points", first_row)
        if self.scales:
            shifts, spreads = np.array(self.scales).T
            claim(8 * selected.size)
            with np.errstate(over="ignore"):
                selected = selected - shifts
                selected /= spreads
            check_finite(selected, "the scaled points", first_row)
        return checked_points(selected, self._metric, first_row)

    def describe(self) -> tuple[ColumnInfo, ...]:
        if not self.column:
            return ()
        others = (left_out(name, why).describe() for name, why in self.ignored.items())
        note = f"{self.width:,} numbers"
        return ColumnInfo(self.column, "vector", note, 1.0, size=self.width), *others
