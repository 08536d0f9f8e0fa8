"""Searches heavily duplicated points.

Past its first k copies, a point can be nobody's neighbour.
"""

import threading
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search import indexes
from knnd_server.search.engine import SearchResult, search
from knnd_server.search.indexes.base import Index, Recipe
from knnd_server.search.points import Points

_SAMPLE = 2048
_WORTHWHILE = 0.05  # the share of a sample that repeats within it
_THIN_ENOUGH = 0.7  # the most of the rows that are worth a second index without the other copies


def _hashes(points: Points) -> Array:
    words = np.dtype(f"u{min(points.values.itemsize, 4)}")
    factors = np.random.default_rng(0).integers(
        2**63, size=points.values[:1].nbytes // words.itemsize, dtype=np.uint64
    )
    return np.concatenate([part.values.view(words) @ factors for part in points.blocks()])


def _ranks(points: Points) -> Array | None:
    """For each row, how many earlier ones equal it. None where too few do to matter."""
    sample = points.sample(min(_SAMPLE, points.block))
    if len(np.unique(_hashes(sample))) > (1 - _WORTHWHILE) * len(sample):
        return None
    order = _hashes(points).argsort(kind="stable")
    new = np.ones(len(order), np.bool_)
    for first in range(0, len(order), points.block):  # equal hashes are only a hint
        rows = points.values[order[first : first + points.block + 1]]
        new[first + 1 : first + len(rows)] = (rows[1:] != rows[:-1]).any(axis=1)
    places, ranks = np.arange(len(order)), np.empty(len(order), np.int32)
    ranks[order] = places - np.maximum.accumulate(places * new)
    return ranks


@dataclass(frozen=True)
class Thinned:
    """Some rows, with an index of their own."""

    rows: Array
    points: Points
    index: Index[Points] | None

    def search(self, queries: Points, k: int) -> SearchResult:
        found = search(self.points, self.index, queries, k, None)
        return SearchResult(self.rows[found.rows], found.distances)


class Copies:
    def __init__(self, points: Points, recipe: Recipe) -> None:
        self._points, self._recipe, self._ranks = points, recipe, _ranks(points)
        self._thinned: dict[int, Thinned | None] = {}
        self._lock = threading.Lock()

    def thinned(self, k: int) -> Thinned | None:
        """The points with at least their first k copies. None where that leaves most of them."""
        if self._ranks is None:
            return None
        copies = 1 << max(k - 1, 7).bit_length()
        with self._lock:
            if copies not in self._thinned:
                rows, self._thinned[copies] = np.flatnonzero(self._ranks < copies), None
                if len(rows) <= _THIN_ENOUGH * len(self._ranks):
                    points = self._points[rows]
                    index = indexes.build(self._recipe, points.as_vectors())
                    self._thinned[copies] = Thinned(rows, points, index)
            return self._thinned[copies]
