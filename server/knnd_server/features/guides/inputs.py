"""What a guide's models see of some rows: standardised numbers, and categories by their rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from knnd.values import Array
from knnd_server.features.guides.records import Record, require
from knnd_server.search import PointSet, SparsePoints

RANKS = 256
"""A column's categories are ranked by how common they are. The last rank is for all the others."""
ONE_HOT = 64  # ranks that a linear model tells apart
_FARTHEST, _LINEAR_REACH = 1e30, 5.0  # standard deviations
_LEAST_ROWS = 3  # that have a category or a word, for it to count


@dataclass(frozen=True)
class Seen:
    """Some rows under a plain encoding."""

    points: PointSet
    scalars: Array
    """[row, column] of single numbers, then of category codes. Vectors and text are not in it."""

    def __getitem__(self, rows: slice | Array) -> "Seen":
        return Seen(self.points[rows], self.scalars[rows])


def _commonest(codes: Array, most: int) -> Array:
    distinct, counts = np.unique(codes, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    return np.asarray(distinct[order[counts[order] >= _LEAST_ROWS]], np.int32)


def _places(kept: Array, other: int) -> Array:
    """For each code up to one past the highest of some, its place among them."""
    require(kept.min(initial=0) >= 0 and kept.max(initial=0) < 1 << 27)
    places = np.full(kept.max(initial=0) + 2, other, np.int32)
    places[kept] = np.arange(len(kept))
    return places


def _moments(values: Array) -> Array:
    """Each column's mean, and one over its deviation."""
    largest = np.maximum(np.abs(values).max(axis=0, initial=0).astype(np.float64), 1e-300)
    scaled = values / largest
    deviations = scaled.std(axis=0)
    varies = deviations > 1e-12
    factors = np.where(varies, 1 / np.where(varies, deviations * largest, 1), 0)
    return np.array([scaled.mean(axis=0) * largest, np.minimum(factors, 1e150)])


def numbers_of(points: Any) -> Array:
    """Of dense points: their coordinates less the category codes, normalised if the metric is."""
    values = points.values[:, : points.dimensions - len(points.metric.category_weights)]
    return np.asarray(values / points.lengths[:, None] if len(points.lengths) else values)


@dataclass(frozen=True, eq=False)
class Inputs(Record):
    """It names categories and words by number alone, so erasing one from its lexicon is enough."""

    scalar_moments: Array
    point_moments: Array
    ranked: Array
    """The codes of each category column in turn, the commonest first."""
    counts: Array
    """How many of those each column has."""
    words: Array
    """The columns of sparse points that a linear model sees."""

    @classmethod
    def fit(cls, seen: Seen, categories: int, one_scale: bool, most_words: int) -> Self:
        """`one_scale` keeps the proportions of the points' coordinates, as a vector's should be."""
        numbers = seen.scalars.shape[1] - categories
        ranked = [_commonest(codes, RANKS - 1) for codes in seen.scalars[:, numbers:].T]
        moments, words = np.empty((2, 0)), np.empty(0, np.int32)
        if isinstance(seen.points, SparsePoints):
            words = _commonest(seen.points.values.columns, most_words)
            words = words[words < 1 << 27]
        else:
            moments = _moments(numbers_of(seen.points))
            if one_scale and (varying := moments[1][moments[1] > 0]).size:
                moments[1] = varying.min() / np.sqrt(np.mean((varying.min() / varying) ** 2))
        joined = np.concatenate([np.empty(0, np.int32), *ranked])
        counts = np.array([len(each) for each in ranked], np.int32)
        return cls(_moments(seen.scalars[:, :numbers]), moments, joined, counts, words)

    @property
    def numbers(self) -> int:
        return int(self.scalar_moments.shape[1])

    @cached_property
    def _ranks(self) -> tuple[Array, Array, Array]:
        """All the columns' tables from code to rank, with where each starts and its last code."""
        parts = np.split(self.ranked, np.cumsum(self.counts))[:-1]
        tables = [_places(each, RANKS - 1) for each in parts]
        sizes = np.array([len(each) for each in tables], np.int64)
        return np.concatenate([np.empty(0, np.int32), *tables]), np.cumsum(sizes) - sizes, sizes - 1

    def _ranks_of(self, seen: Seen) -> Array:
        table, starts, lasts = self._ranks
        codes = seen.scalars[:, self.numbers :].astype(np.int64)
        return np.asarray(table[starts + np.minimum(codes, lasts)])

    def for_trees(self, seen: Seen) -> Array:
        out = np.empty((len(seen.scalars), self.numbers + len(self.counts)), np.float32)
        out[:, : self.numbers] = _standard(
            seen.scalars[:, : self.numbers], self.scalar_moments, _FARTHEST
        )
        if len(self.counts):
            out[:, self.numbers :] = self._ranks_of(seen)
        return out

    @cached_property
    def _word_places(self) -> Array:
        return _places(self.words, -1)

    @cached_property
    def _one_hot(self) -> Array:
        return np.minimum(self.counts, ONE_HOT)

    @property
    def linear_width(self) -> int:
        """With a last column of ones."""
        own = self.point_moments.shape[1]
        return (
            own + int(self._one_hot.sum()) if own or not len(self.words) else len(self.words)
        ) + 1

    def for_linear(self, seen: Seen) -> Any:
        """float32, as a NumPy or a SciPy matrix."""
        if isinstance(points := seen.points, SparsePoints):
            return self._sparse(points)
        numbers, out = numbers_of(points), np.zeros((len(points), self.linear_width), np.float32)
        out[:, : numbers.shape[1]] = _standard(numbers, self.point_moments, _LINEAR_REACH)
        if len(self.counts):
            ranks, starts = self._ranks_of(seen), np.cumsum(self._one_hot) - self._one_hot
            columns = np.where(ranks < self._one_hot, numbers.shape[1] + starts + ranks, -1)
            out[np.arange(len(out))[:, None], columns] = 1
        out[:, -1] = 1
        return out

    def _sparse(self, points: SparsePoints) -> Any:
        import scipy.sparse

        matrix, count = points.values, len(points)
        columns = self._word_places[np.minimum(matrix.columns, len(self._word_places) - 1)]
        kept = columns >= 0
        ends = np.concatenate([[0], np.cumsum(kept)])[matrix.offsets]
        values = np.clip(matrix.values[kept], -1e6, 1e6).astype(np.float32)
        arrays = np.insert(values, ends[1:], 1), np.insert(columns[kept], ends[1:], len(self.words))
        shape = count, len(self.words) + 1
        return scipy.sparse.csr_array((*arrays, ends + np.arange(count + 1)), shape)


def _standard(values: Array, moments: Array, reach: float) -> Array:
    found = values - moments[0]
    found *= moments[1]
    return np.asarray(np.maximum(np.minimum(found, reach, out=found), -reach, out=found))
