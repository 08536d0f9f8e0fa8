"""Reads a peer's speed off its own curve of speed against recall."""

import bisect
import functools
import math
from dataclasses import dataclass

import numpy as np

from benchmarks import harness
from benchmarks.harness import timed

SCREENED = 300  # queries that a ladder is tried on, before any is timed in full
_STRIDE = 4  # rungs that a screening climbs at once
_HOPELESS = 2  # a ladder is left once it is this much slower than the peer's best so far
_LEVEL = 0.05  # or once a stride gains less than this share of the recall that it lacks
_CLOSE = 1.2  # the runner-up is timed in full too, if it is this close


@dataclass(frozen=True)
class Judge:
    """Queries, with the rows and distances of their float64 neighbours."""

    train: np.ndarray
    queries: np.ndarray
    rows: np.ndarray
    distances: np.ndarray

    def recall(self, found):
        """`harness.recall` on the first queries, sparing the distances of rows known to be hits."""
        hits = 0
        for at, own in enumerate(np.asarray(found, np.int64).tolist()):
            given = set(own) - {-1}
            others = list(given.difference(self.rows[at].tolist()))
            hits += len(given) - len(others)
            if others:  # they count if they tie with the k-th neighbour
                distances = harness.distances_to(self.train, self.queries[at, None], [others])
                hits += int((distances <= self.distances[at, -1] * (1 + 1e-12)).sum())
        return hits / found.size


@dataclass(frozen=True)
class Bracket:
    """The rungs of a ladder on either side of a recall, each with its share in the reading.

    There is one rung where even the ladder's cheapest reaches the recall.
    """

    ladder: tuple[str, str]
    shares: dict[int, float]

    def read(self, seconds_of):
        return math.prod(seconds_of(rung) ** share for rung, share in self.shares.items())


def share_of_upper(lower, upper, recall):
    """How far a recall lies between two others, by the logarithm of the share that is missed.

    Against that, the logarithm of the time is nearly straight. A straight line between the plain
    times would pass above the curve, and make a peer look slower than it is.
    """
    lower, upper, recall = (math.log(1 - each + 1e-5) for each in (lower, upper, recall))
    return (recall - lower) / (upper - lower)


class Curves:
    """One peer's ladders at one k. `indexes` is an `Indexes`, or a worker that holds one."""

    def __init__(self, indexes, judge):
        self.indexes, self._judge, self._points = indexes, judge, {}
        self._rungs = timed(lambda: indexes.load(judge.rows.shape[1])).result

    def brackets(self, recall):
        """The one or two fastest ways to a recall, on all queries. Empty if none reaches it."""
        ranked = self._screen(recall)
        close = [each[1:] for each in ranked[:2] if each[0] <= _CLOSE * ranked[0][0]]
        if found := [each for start in close if (each := self._settle(*start, recall))]:
            return found
        # The sample misled, or no ladder reached the recall on it.
        ladder = max(self._points, key=lambda key: self._points[key][1])[0]
        starts = [*(each[1:] for each in ranked), (ladder, self._rungs[ladder] - 1)]
        settled = (self._settle(*start, recall) for start in starts)
        return next(([each] for each in settled if each), [])

    def highest_recall(self):
        everything = len(self._judge.queries)
        return max(own for key, (_, own) in self._points.items() if key[2] == everything)

    def _point(self, ladder, rung, count):
        """Seconds and recall on the first queries. Brief work counts at its best of three."""
        if (key := (ladder, rung, count)) not in self._points:
            work = functools.partial(self.indexes.search, ladder, rung, self._judge.queries[:count])
            seconds, found = timed(work)
            if count == SCREENED and seconds < 0.05:
                seconds = min(seconds, timed(work).seconds, timed(work).seconds)
            self._points[key] = seconds, self._judge.recall(found)
        return self._points[key]

    def _bracket(self, ladder, upper, count, recall):
        if upper == 0:
            return Bracket(ladder, {0: 1.0})
        below, above = (self._point(ladder, rung, count)[1] for rung in (upper - 1, upper))
        share = share_of_upper(below, above, recall)
        return Bracket(ladder, {upper - 1: 1 - share, upper: share})

    def _screen(self, recall):
        """Seconds, ladder and rung at the recall, on a sample of the queries, fastest first."""
        ranked = []
        for ladder in self._rungs:
            limit = _HOPELESS * min(ranked)[0] if ranked else math.inf
            if reached := self._climb(ladder, recall, limit):
                ranked.append(reached)
        return sorted(ranked)

    def _climb(self, ladder, recall, limit):
        point = functools.partial(self._point, ladder, count=SCREENED)
        rungs, first, before = range(self._rungs[ladder]), 0, 0.0
        for rung in (*rungs[:-1:_STRIDE], rungs[-1]):
            seconds, reached = point(rung)
            if reached >= recall:
                upper = bisect.bisect_left(rungs, recall, first, rung, key=lambda r: point(r)[1])
                bracket = self._bracket(ladder, upper, SCREENED, recall)
                return bracket.read(lambda each: point(each)[0]), ladder, upper
            if seconds > limit or reached - before < _LEVEL * (recall - reached):
                break
            first, before = rung + 1, reached
        return None

    def _settle(self, ladder, upper, recall):
        """Moves from a rung to the pair that brackets the recall on all the queries."""
        count = len(self._judge.queries)
        while self._point(ladder, upper, count)[1] < recall:
            upper += 1
            if upper == self._rungs[ladder]:
                return None
        while upper and self._point(ladder, upper - 1, count)[1] >= recall:
            upper -= 1
        return self._bracket(ladder, upper, count, recall)
