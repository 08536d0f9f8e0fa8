"""Duplicate points: hiding a query's own copies, and searching without the copies past k."""

import contextlib
import threading
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import acquired
from knnd_server.search import footprint, indexes
from knnd_server.search.indexes.base import Index, IndexSpec
from knnd_server.search.points import Points
from knnd_server.workspace import NO_ROOM, Kept, scratch

_SAMPLE = 2048
_WORTHWHILE = 0.05  # the share of a sample that repeats within it
_FEW_ENOUGH = 0.7  # the most of the rows that are worth a second index without the other copies


def copies_to_hide(distances: Array, most: int) -> Array:
    """For stored points used as queries, which of their neighbours to leave out with them.

    A group of up to `most` equal points is copies, which a new query would not find. A larger one
    is how this data is. A group that fills a row stays too, or nothing would be left.
    """
    equal = distances == 0
    return np.asarray(equal & (equal.sum(axis=1, keepdims=True) <= min(most, equal.shape[1] - 1)))


def _hashes(points: Points) -> Array:
    words = np.dtype(f"u{min(points.values.itemsize, 4)}")
    count = points.values[:1].nbytes // words.itemsize
    factors = np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64)
    return np.concatenate([part.values.view(words) @ factors for part in points.chunks()])


def copy_ranks(points: Points) -> Array | None:
    """For each row, how many earlier ones equal it. None where too few do to matter."""
    sample = points.sample(min(_SAMPLE, points.chunk_rows))
    if len(np.unique(_hashes(sample))) > (1 - _WORTHWHILE) * len(sample):
        return None
    order = _hashes(points).argsort(kind="stable")
    new = np.ones(len(order), np.bool_)
    for first in range(0, len(order), points.chunk_rows):  # equal hashes are only a hint
        rows = points.values[order[first : first + points.chunk_rows + 1]]
        new[first + 1 : first + len(rows)] = (rows[1:] != rows[:-1]).any(axis=1)
    places, ranks = np.arange(len(order)), np.empty(len(order), np.int32)
    ranks[order] = places - np.maximum.accumulate(np.where(new, places, 0))
    return ranks


@dataclass(frozen=True)
class Deduplicated:
    """Some rows, with an index of their own."""

    rows: Array
    points: Points
    index: Index[Points] | None
    memory: Kept


class Duplicates:
    """Past its first k copies, a point can be nobody's neighbour."""

    def __init__(self, points: Points, spec: IndexSpec, ranks: Array) -> None:
        self._points, self._spec, self._ranks = points, spec, ranks
        self._built: dict[int, Deduplicated | None] = {}
        self._lock = threading.Lock()

    def deduplicated(self, k: int) -> Deduplicated | None:
        """The points with at least their first k copies. None where that leaves most of them, or
        there is no room for them.
        """
        copies = 1 << max(k - 1, 7).bit_length()
        if copies not in self._built:
            with acquired(self._lock), contextlib.suppress(*NO_ROOM):
                if copies not in self._built:
                    self._built[copies] = self._build(copies)
        return self._built.get(copies)

    def _build(self, copies: int) -> Deduplicated | None:
        count = int(np.count_nonzero(self._ranks < copies))
        if count > _FEW_ENOUGH * len(self._ranks):
            return None
        index = footprint.of_spec(self._spec, self._points, count)
        size = self._points.nbytes * count // len(self._points)
        memory = Kept(size + index.held + 8 * count)
        with scratch(index.building):
            points = self._points[rows := np.flatnonzero(self._ranks < copies)]
            return Deduplicated(rows, points, indexes.build(self._spec, points.to_index()), memory)
