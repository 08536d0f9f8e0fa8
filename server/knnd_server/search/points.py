"""Dense points under a metric, and the scaler that centres them for an index."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from knnd.values import Array, Sparse
from knnd_server.cancellation import check_cancelled
from knnd_server.search.kernels import distances, scaling
from knnd_server.search.metrics import Metric

NO_LENGTHS = np.empty(0)
_HELD_OUT = 1000
_CHUNK_VALUES = 1 << 20
"""How many values a pass over all the points handles at once, to keep its memory small."""


def frozen(array: Array) -> Array:
    """A read-only C-ordered view. numba would compile again for each other kind of array."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and not flags.writeable:
        return array
    view = array.view() if flags.c_contiguous and flags.aligned else np.array(array, order="C")
    view.setflags(write=False)
    return view


class PointSet(Protocol):
    """`Points` or `SparsePoints`. One model's points and queries are always of the same one."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice | Array) -> Self: ...
    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self: ...
    def as_queries(self) -> Self: ...
    def as_vectors(self) -> Self: ...
    def to_index(self) -> Self: ...
    @property
    def values(self) -> Array | Sparse: ...
    @property
    def metric(self) -> Metric: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def scratch(self) -> int: ...
    @property
    def operand(self) -> tuple[Any, Array]: ...


@dataclass(frozen=True)
class Points:
    """Rows of uint8, float32 or float64 values. Stored points and queries both take this form."""

    values: Array
    metric: Metric
    lengths: Array
    """Each row's L2 norm, where the metric normalises rows. Otherwise empty."""

    @classmethod
    def of(cls, values: Array, metric: Metric) -> "Points":
        values = frozen(values)
        if not metric.kind.unit_length:
            return cls(values, metric, NO_LENGTHS)
        return cls(values, metric, distances.lengths(values, metric.operand[2]))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Array) -> "Points":
        values = self.values[rows] if isinstance(rows, slice) else self.values.take(rows, axis=0)
        lengths = self.lengths[rows] if len(self.lengths) else NO_LENGTHS
        return Points(frozen(values), self.metric, lengths)

    @classmethod
    def join(cls, parts: Sequence["Points"]) -> "Points":
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts])
        return Points(frozen(values), parts[0].metric, np.concatenate([p.lengths for p in parts]))

    @property
    def dimensions(self) -> int:
        return int(self.values.shape[1])

    scratch = dimensions
    """How many float64s the refine step needs to hold one query."""

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def operand(self) -> tuple[Array, Array]:
        """As the refine step takes it."""
        return self.values, self.lengths

    def as_vectors(self) -> "Points":
        """As indexes see them: categories one-hot, and places on the unit sphere."""
        if not (self.metric.category_weights or self.metric.kind.geographic):
            return self
        values, metric = self.metric.vectors(self.values)
        return Points(frozen(values), metric, self.lengths)

    def to_index(self) -> "Points":
        """As `as_vectors`, for a build that goes through them a chunk at a time."""
        return _OneHot(self) if self.metric.category_weights else self.as_vectors()

    @property
    def chunk_rows(self) -> int:
        """Rows in one chunk of a pass."""
        return max(_CHUNK_VALUES // self.dimensions, 1)

    def as_queries(self) -> "Points":
        """Queries are never bytes, which spares compiling every kernel for that type too."""
        if self.values.dtype != np.uint8:
            return self
        return Points(frozen(self.values.astype(np.float32)), self.metric, self.lengths)

    def chunks(self) -> Iterator["Points"]:
        for first in range(0, len(self), self.chunk_rows):
            check_cancelled()
            yield self[first : first + self.chunk_rows]

    def coordinates(self) -> Array:
        """float64 rows as indexes see them. Normalised, where the metric says so."""
        if len(self.lengths):
            return np.asarray(self.values / self.lengths[:, None])
        return self.values.astype(np.float64, copy=False)

    @cached_property
    def held_out(self) -> Array:
        """Rows that no index is trained on, so that they can stand for new queries."""
        count = min(_HELD_OUT, len(self) // 8)
        return np.random.default_rng(2).choice(len(self), count, replace=False)

    def sample(self, count: int) -> "Points":
        return self[self.sampled_rows(count)]

    def sampled_rows(self, count: int, seed: int = 0) -> Array:
        """At most this many rows to train on."""
        size = min(count + len(self.held_out), len(self))
        drawn = np.random.default_rng(seed).choice(len(self), size, replace=False)
        return np.sort(drawn[~np.isin(drawn, self.held_out)][:count])

    @cached_property
    def scaler(self) -> "Scaler":
        """Puts these points around the origin, with no coordinate past 1."""
        sample = self.sample(min(2048, 2 * self.chunk_rows)).coordinates()
        # The mean makes bounds tightest, but an outlier would drag it away from all the others.
        spread = np.abs(sample - np.median(sample, axis=0)).max(axis=1)
        centre = sample[spread <= 16 * np.median(spread)].mean(axis=0)
        if len(self.lengths):
            extent = 2.0
        else:
            ends = (end(part.values, axis=0) for part in self.chunks() for end in (np.min, np.max))
            extent = max(float(np.abs(end - centre).max()) for end in ends)
        return Scaler(centre, 2.0 ** min(-math.frexp(extent)[1], 1000))


class _OneHot(Points):
    """Vectors that are made only when they are read. They can be 48 times as large as the rows."""

    _rows: Points

    def __init__(self, rows: Points) -> None:
        vars(self).update(_rows=rows, metric=rows[:0].as_vectors().metric, lengths=rows.lengths)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice | Array) -> Points:
        return self._rows[rows].as_vectors()

    @property
    def dimensions(self) -> int:
        return self._rows.metric.vector_width(self._rows.dimensions)

    @property
    def values(self) -> Array:
        return self[:].values


@dataclass(frozen=True)
class Scaler:
    """Centring keeps error bounds tight. Scaling keeps squares in range, and rounds nothing."""

    centre: Array
    scale: float

    @property
    def operand(self) -> tuple[Array, float]:
        """As kernels take it."""
        return self.centre, self.scale

    def transform(
        self, points: Points, dtype: type = np.float32, width: int = 0
    ) -> tuple[Array, Array]:
        """Scaled coordinates, zero-padded to `width`, and their squared lengths."""
        out: Array = np.zeros((len(points), max(width, points.dimensions)), dtype)
        return out, self.transform_into(points, out)

    def transform_into(self, points: Points, out: Array) -> Array:
        """Returns the squared lengths."""
        return scaling.scale_rows(points.values, points.lengths, self.centre, self.scale, out)
