"""Raises the effort in each region where the tuned search parameters fall short of the recall.

The held-out points speak for the whole, but a region of 1% has only ten of them. So every IVF list
lends some of its points as queries. A list is judged by all the queries whose true neighbours it
holds: in continuous data that pools it with the lists around, and an isolated one stands alone.
"""

import math
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import Index, RegionalIndex, SearchParams
from knnd_server.search.kernels.regions import EFFORT, FARTHEST, MOST_EFFORT, NEAREST, uniform
from knnd_server.search.points import Points
from knnd_server.search.trials import Trials, recalls

_MOST_QUERIES, _MOST_VALUES = 8000, 1 << 23
_FEWEST_EACH, _MOST_EACH = 4, 16  # queries from each list
_VOTES = 10  # neighbours of each query, whose lists it speaks for
_SLACK = 0.005  # for ten neighbours or more
_HOPELESS = 0.02  # still this far short at the most effort, a region is searched exactly


@dataclass(frozen=True)
class _Truth:
    last: Array
    """[query, 1]: the k-th neighbour's distance."""
    lists: Array
    """[query, vote]: its own list, and those of its neighbours."""


class RegionTuner:
    """Serves any index that has the same regions as this one."""

    def __init__(self, points: Points, exact: Index[Points], index: RegionalIndex) -> None:
        self._points, self._exact, self._index = points, exact, index
        self._trials: Trials | None = None
        self._truths: dict[int, _Truth] = {}

    def table(self, index: RegionalIndex, params: SearchParams, k: int, recall: float) -> Array:
        """As `kernels.regions` describes."""
        trials, truth = self._prepared(k)
        lists, noise = truth.lists, math.sqrt(max(10 / k, 1))
        table = self._radii(trials.radii(truth.last[:, 0]), lists)

        def votes(weights: Array) -> Array:
            return np.bincount(lists.ravel(), weights.repeat(lists.shape[1]), len(table))

        missed, answered = np.ones(len(trials)), np.ones(len(trials), np.bool_)
        everyone = votes(answered)
        short = everyone > 0
        for effort in range(MOST_EFFORT + 1):
            table[short, EFFORT] = effort
            if (again := (missed > 0) & short[lists].any(axis=1)).any():
                found, _ = trials.attempt(index.adapted(params, uniform(effort)), k, again)
                missed[again] = 1 - recalls(found.distances, truth.last[again])
                answered[again] = found.rows[:, 0] >= 0
            slack = _SLACK if effort < MOST_EFFORT else _HOPELESS
            short &= votes(missed) > votes(answered) * (1 - recall + slack * noise)
        # Where the index gave up on most queries, too little is known of the rest.
        table[short | (votes(answered) < everyone / 2), FARTHEST] = 0.0
        return table

    def _radii(self, radii: Array, lists: Array) -> Array:
        """A table that trusts each list somewhat past the radii that its queries had."""
        table = np.zeros((self._count, 3))
        low, high = np.full(self._count, radii.max()), np.full(self._count, radii.min())
        np.minimum.at(low, lists, radii[:, None])
        np.maximum.at(high, lists, radii[:, None])
        table[:, NEAREST] = low * (low / np.maximum(high, low))  # radii are never quite 0
        table[:, FARTHEST] = np.where(low <= high, high + 0.5 * (high - low), 0.0)
        return table

    def _prepared(self, k: int) -> tuple[Trials, _Truth]:
        if self._trials is None or k not in self._truths:
            rows, sizes = self._index.members()
            self._count, list_of = len(sizes), np.empty(len(rows), np.int32)
            list_of[rows] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
            most = min(_MOST_QUERIES, _MOST_VALUES // self._points.dimensions)
            each = min(max(most // len(sizes), _FEWEST_EACH), _MOST_EACH)
            # Evenly from each centroid to the edge of its list.
            places = (sizes[:, None] * (np.arange(each) + 0.5) / each).astype(np.int64)
            asked = rows[np.unique(((sizes.cumsum() - sizes)[:, None] + places)[sizes > 0])]
            self._trials = self._trials or Trials(self._points, self._exact, asked)
            found, _ = self._trials.truth(max(k, _VOTES))
            near = found.rows[:, np.linspace(0, max(k, _VOTES) - 1, _VOTES, dtype=int)]
            voted = list_of[np.column_stack([asked, near])]
            self._truths[k] = _Truth(found.distances[:, k - 1 : k].copy(), voted)
        return self._trials, self._truths[k]
