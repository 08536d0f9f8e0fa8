"""The encoding of a dense matrix of numbers: optional column scaling."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from knnd._options.metrics import METRICS
from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd.values import Array, Features, Sparse
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.checks import check_finite, check_width, checked_points
from knnd_server.features.scales import fit_scale
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points
from knnd_server.search.sparse_points import owners
from knnd_server.workspace import claim, scratch


@cache
def kernel_type(dtype: np.dtype[Any]) -> type:
    """The smallest of the kernels' three types that loses nothing that float64 would keep."""
    return next((t for t in (np.uint8, np.float32) if np.can_cast(dtype, t)), np.float64)


@dataclass(frozen=True)
class ArrayEncoding(Encoding):
    metric: str
    p: float
    width: int
    scales: list[tuple[float, float]]
    """Each column's shift and spread, or nothing where values are used as they are."""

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

    def select(self, features: Features, first_row: int) -> Array:
        # The model has no names for a table's to clash with, so its columns count in their order.
        columns = list(features.values()) if isinstance(features, dict) else []
        if columns and all(column.dtype.kind in "biuf" for column in columns):
            claim(8 * len(columns) * len(columns[0]))
            features = np.column_stack(columns)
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
