"""Which of a guide's models scores each stored row: one that never saw the row's answer.

The fold follows from the row itself, so its copies share it, and a restart finds it again.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from knnd.values import Array, Column, Table, factorise, missing
from knnd_server.features.guides.records import Record
from knnd_server.search import PointSet, SparsePoints
from knnd_server.search.sparse_points import owners

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mixed(words: Array) -> Array:
    """SplitMix64's finaliser. Stored models rest on it, so it can never change."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31))


def _terms(values: Array, columns: Array) -> Array:
    """By float32's bits, since the same row may come as float32 or as float64."""
    with np.errstate(over="ignore"):
        bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)
    return np.asarray(bits * (mixed((columns.astype(np.uint64) + 1) * _GOLDEN) | np.uint64(1)))


def point_hashes(points: PointSet) -> Array:
    if isinstance(points, SparsePoints):
        sums, matrix = np.zeros(len(points), np.uint64), points.values
        np.add.at(sums, owners(matrix), _terms(matrix.values, matrix.columns))
        return mixed(sums)
    assert isinstance(points.values, np.ndarray)
    return mixed(_terms(points.values, np.arange(points.values.shape[1])).sum(axis=1))


def as_times(column: Column) -> Array:
    """Numbers in the order of a tag of numbers or dates. A gap comes first."""
    gaps = missing(column)
    times = np.full(len(column), -np.inf)
    present = column[~gaps]
    times[~gaps] = (
        present.astype("M8[us]").astype(np.int64) if column.dtype.kind == "M" else present
    )
    return times


def group_hashes(column: Column | None, otherwise: Array) -> Array:
    """A row with no group takes its hash from `otherwise`."""
    if column is None:
        return otherwise
    present, hashes = ~missing(column), otherwise.copy()
    distinct, codes = factorise(column[present]) if column.dtype == object else ((), column)
    if any(isinstance(each, str) for each in distinct):
        own = np.array([zlib.crc32(str(each).encode(errors="replace")) for each in distinct])[codes]
    else:  # whole numbers turn into floats beside a gap
        own = (as_times(column[present]) + 0.0).view(np.uint64)
    hashes[present] = mixed(own.astype(np.uint64) + _GOLDEN)
    return hashes


@dataclass(frozen=True, eq=False)
class Folds(Record):
    count: int
    groups: str
    """The tag whose rows stay together, if any."""
    salt: int
    """Chosen so that the groups fall evenly."""
    order: str
    """Otherwise, the tag by which folds are consecutive periods, if any."""
    edges: Array

    def of_hashes(self, hashes: Array) -> Array:
        return (mixed(hashes + np.uint64(self.salt)) % np.uint64(self.count)).astype(np.int64)

    def of(self, points: PointSet, tags: Table | None) -> Array:
        tags = tags or {}
        if self.order in tags:
            return np.minimum(
                self.edges.searchsorted(as_times(tags[self.order]), "right"), self.count - 1
            )
        if self.order:
            return np.zeros(len(points), np.int64)  # as for a gap
        return self.of_hashes(group_hashes(tags.get(self.groups), point_hashes(points)))
