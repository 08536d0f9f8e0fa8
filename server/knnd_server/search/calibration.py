"""Finds the cheapest effort that meets a recall, by searching for held-out stored points."""

import bisect
import json
import math
import threading
import time
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.engine import SearchResult, search
from knnd_server.search.indexes.base import Effort, Index, Rough
from knnd_server.search.points import Points

_STANDARD_ERRORS = 2.5
_BRIEF = 0.025  # seconds; a trial this short is too noisy to time just once
_TWINS = 8
_MOST_HIDDEN = 0.02  # of the points at once; among fewer, radii are longer and recall looks better
_ANCHORS = (1, 3, 10, 30, 100)
_ENOUGH = 0.9985  # as near to 1 as this many queries can show


def recalls(found: Array, true: Array) -> Array:
    """For each query, the share of distances no farther than its true k-th."""
    return np.asarray((found <= true[:, -1:]).mean(axis=1))


def hidden_from(points: Points, exact: Index[Points], asked: Array) -> Array:
    """The rows to hide while some stored ones are used as queries.

    A few copies of a query are hidden with it, or it would find them at once. Many copies are how
    this data is, and real queries will find them too.
    """
    found = search(points, exact, points[asked].as_queries(), _TWINS + 1, None)
    copies = (found.distances == 0) & (found.distances[:, -1:] > 0)
    return np.union1d(asked, found.rows[copies])


@dataclass(frozen=True)
class Trial:
    recall: float
    assured: float
    """The recall less a margin for sampling error."""
    seconds: float


@dataclass(frozen=True)
class Choice:
    effort: Effort
    k: int
    """What it was calibrated for. Searching for that many is at least as good for fewer."""
    recall: float


class Calibration:
    """The curve of recall and time against effort. Its points are measured as they are needed."""

    def __init__(
        self, points: Points, exact: Index[Points], rough: Rough, k: int, saved: str | None
    ) -> None:
        self._points, self._exact, self._rough = points, exact, rough
        self._anchors = sorted({*_ANCHORS, k})
        self._trials = {tuple(key): Trial(*trial) for key, trial in json.loads(saved or "[]")}
        self._truths: dict[int, SearchResult] = {}
        self._choices: dict[tuple[int, float, bool], Choice | None] = {}
        self._folds: list[tuple[Points, Array]] = []
        self._sealed = rough.needs_held_out and saved is not None
        self._lock = threading.Lock()

    def state(self) -> str:
        return json.dumps([(key, list(vars(t).values())) for key, t in list(self._trials.items())])

    def seal(self) -> None:
        """Measures the whole curve now, for an index that is about to take in the held-out rows."""
        for k in self._anchors:
            self._trial(k, None)
            for ladder in self._rough.ladders(k):
                next(
                    (effort for effort in ladder if self._trial(k, effort).assured >= _ENOUGH), None
                )
        self._sealed = True

    def choose(self, k: int, recall: float, must_gain: bool) -> Choice | None:
        """None where no effort meets the recall or, with `must_gain`, exact search is as quick."""
        anchor = next((anchor for anchor in self._anchors if anchor >= k), None)
        if anchor is None or recall > _ENOUGH or 8 * anchor > len(self._points):
            return None
        key = anchor, math.ceil(recall * 1000 - 1e-6) / 1000, must_gain
        if key not in self._choices:
            with self._lock:
                self._choices[key] = self._cheapest(*key)
        return self._choices[key]

    def _cheapest(self, k: int, recall: float, must_gain: bool) -> Choice | None:
        best, seconds = None, 0.9 * self._trial(k, None).seconds if must_gain else math.inf
        for whole in self._rough.ladders(k):
            ladder = (
                [effort for effort in whole if (k, *effort) in self._trials]
                if self._sealed
                else whole
            )

            def settled(effort: Effort, limit: float = seconds) -> bool:
                trial = self._trial(k, effort)
                return trial.assured >= recall or trial.seconds > 1.5 * limit

            # Dear efforts take long to try, so come up to the answer from below.
            low, high = 0, max(len(ladder) // 4, 1)
            while high < len(ladder) and not settled(ladder[high - 1]):
                low, high = high, min(high + max(len(ladder) // 4, 1), len(ladder))
            rung = bisect.bisect_left(ladder, True, low, high, key=settled)
            if rung < len(ladder):
                trial = self._trial(k, ladder[rung])
                if trial.assured >= recall and trial.seconds < seconds:
                    best, seconds = Choice(ladder[rung], k, trial.recall), trial.seconds
        return best

    def _trial(self, k: int, effort: Effort | None) -> Trial:
        """With no effort, of exact search."""
        key = (k, *(effort or ()))
        if key not in self._trials:
            if k not in self._truths:
                self._truths[k] = self._search(k, None)[0]
            found, seconds = self._search(k, effort)
            if seconds < _BRIEF:
                seconds = min(seconds, *(self._search(k, effort)[1] for _ in range(2)))
            each = recalls(found.distances, self._truths[k].distances)
            # One more miss than was seen, so that a perfect score still carries a margin.
            error = math.sqrt((each.var() + 1 / (len(each) * k * k)) / len(each))
            self._trials[key] = Trial(each.mean(), each.mean() - _STANDARD_ERRORS * error, seconds)
        return self._trials[key]

    def _fold(self, asked: Array) -> tuple[Points, Array]:
        allowed = np.ones(len(self._points), np.bool_)
        allowed[hidden_from(self._points, self._exact, asked)] = False
        return self._points[asked].as_queries(), allowed

    def _search(self, k: int, effort: Effort | None) -> tuple[SearchResult, float]:
        points = self._points
        if not self._folds:
            count = math.ceil(len(points.reserved) / (_MOST_HIDDEN * len(points)))
            parts = np.array_split(points.reserved, 1 if self._rough.needs_held_out else count)
            self._folds = list(map(self._fold, parts))
        rough, start = effort and self._rough.at(effort, k), time.perf_counter()
        found = [
            search(points, self._exact, queries, k, allowed, rough or None)
            for queries, allowed in self._folds
        ]
        return SearchResult.stack(found), time.perf_counter() - start
