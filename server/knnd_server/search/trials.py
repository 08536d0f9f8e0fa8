"""Stored points that stand for new queries, hidden from the index while they are asked."""

import math
import time
from collections.abc import Callable

import numpy as np

from knnd.values import Array
from knnd_server.search.duplicates import copies_to_hide
from knnd_server.search.engine import SearchResult, attempt, search
from knnd_server.search.indexes.base import Index
from knnd_server.search.kernels.refine import reaches
from knnd_server.search.points import Points

_MOST_COPIES = 8
_MOST_HIDDEN = 0.02  # of the points at once; among fewer, radii are longer and recall looks better
_TIMED_ALONE = 24  # queries


def recalls(found: Array, true: Array) -> Array:
    """For each query, the share of distances no farther than its true k-th."""
    return np.asarray((found <= true[:, -1:]).mean(axis=1))


def hidden_from(points: Points, exact: Index[Points], rows: Array) -> Array:
    """The rows to hide while some stored ones are used as queries: those, and their copies."""
    queries, here = points[rows].as_queries(), np.zeros(len(rows))
    found = search(points, exact, queries, _MOST_COPIES + 1, None, within=here)
    return np.union1d(rows, found.rows[copies_to_hide(found.distances, _MOST_COPIES)])


class Trials:
    """Some rows as queries. They are hidden in folds, unless the index is built without them."""

    def __init__(
        self, points: Points, exact: Index[Points], rows: Array, at_once: bool = False
    ) -> None:
        self._points, self._exact, self._rows = points, exact, rows
        self._count = 1 if at_once else math.ceil(len(rows) / (_MOST_HIDDEN * len(points)))
        self._hidden: list[Array] = []

    def __len__(self) -> int:
        return len(self._rows)

    def truth(self, k: int) -> tuple[SearchResult, float]:
        """By exact search, with its seconds."""
        points, exact = self._points, self._exact
        return self._run(lambda queries, allowed: search(points, exact, queries, k, allowed), None)

    def attempt(
        self, index: Index[Points], k: int, chosen: Array | None = None
    ) -> tuple[SearchResult, float]:
        """As `engine.attempt`, for all the queries or those of a mask, with its seconds."""
        points = self._points
        return self._run(lambda some, allowed: attempt(points, index, some, k, allowed), chosen)

    def seconds_alone(self, index: Index[Points], k: int) -> float:
        """What one query takes when it has no batch. A pause of the thread is not counted."""
        seconds = []
        for row in self._rows[:_TIMED_ALONE, None]:
            query, start = self._points[row].as_queries(), time.perf_counter()
            attempt(self._points, index, query, k, None)
            seconds.append(time.perf_counter() - start)
        return float(np.mean(sorted(seconds)[:-3]))

    def radii(self, distances: Array) -> Array:
        """Distances as indexes measure them."""
        return reaches(self._points.metric.operand[0], distances.copy())

    def _run(
        self, work: Callable[[Points, Array], SearchResult], chosen: Array | None
    ) -> tuple[SearchResult, float]:
        points, rows, count = self._points, self._rows, self._count
        if not self._hidden:
            self._hidden = [hidden_from(points, self._exact, rows[n::count]) for n in range(count)]
        asked = np.arange(len(rows)) if chosen is None else np.flatnonzero(chosen)
        folds, found, seconds = asked % count, [], 0.0
        for fold, hidden in enumerate(self._hidden):
            allowed = np.ones(len(points), np.bool_)
            allowed[hidden] = False
            queries, start = points[rows[asked[folds == fold]]].as_queries(), time.perf_counter()
            found.append(work(queries, allowed))
            seconds += time.perf_counter() - start
        return SearchResult.stack(found)[folds.argsort(kind="stable").argsort()], seconds
