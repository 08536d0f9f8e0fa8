"""Recall tuning: finds the quickest search parameters that meet a recall on held-out points."""

import bisect
import json
import math
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import acquired
from knnd_server.search.duplicates import copies_to_hide
from knnd_server.search.engine import SearchResult, search
from knnd_server.search.indexes.base import ApproximateIndex, Index, SearchParams
from knnd_server.search.kernels.refine import reaches
from knnd_server.search.points import Points

_STANDARD_ERRORS = 2.5
_BRIEF = 0.025  # seconds; a run this short is too noisy to time just once
_MOST_COPIES = 8
_MOST_HIDDEN = 0.02  # of the points at once; among fewer, radii are longer and recall looks better
_ANCHORS = (1, 3, 10, 30, 100)
_UNUSUAL = 0.004  # of the tuning queries; real ones with a longer radius are searched exactly
_REGION = 100  # queries
_REGION_SLACK = 0.02  # how far the worst region may fall short, for ten neighbours or more
_ENOUGH = 0.9985  # as near to 1 as this many queries can show


def recalls(found: Array, true: Array) -> Array:
    """For each query, the share of distances no farther than its true k-th."""
    return np.asarray((found <= true[:, -1:]).mean(axis=1))


def hidden_from(points: Points, exact: Index[Points], rows: Array) -> Array:
    """The rows to hide while some stored ones are used as queries: those, and their copies."""
    found = search(points, exact, points[rows].as_queries(), _MOST_COPIES + 1, None)
    return np.union1d(rows, found.rows[copies_to_hide(found.distances, _MOST_COPIES)])


class Measurement(NamedTuple):
    recall: float
    recall_bound: float
    """The recall less a margin for sampling error, or its worst region's plus a slack."""
    seconds: float


@dataclass(frozen=True)
class OperatingPoint:
    params: SearchParams
    k: int
    """What it was tuned for. Searching for that many is at least as good for fewer."""
    recall: float
    radii: tuple[float, float]
    """Between which the tuning queries had their k-th neighbours, but for a few."""


class RecallTuner:
    """The curve of recall and time against search parameters, measured where it is needed."""

    def __init__(
        self,
        points: Points,
        exact: Index[Points],
        approximate: ApproximateIndex,
        k: int,
        saved: str | None,
    ) -> None:
        self._points, self._exact, self._approximate = points, exact, approximate
        self._anchors = sorted({*_ANCHORS, k})
        measured, radii = json.loads(saved or "[[], []]")
        self._measured = {tuple(key): Measurement(*each) for key, each in measured}
        self._radii: dict[int, tuple[float, float]] = {k: (low, high) for k, (low, high) in radii}
        self._truths: dict[int, SearchResult] = {}
        self._choices: dict[tuple[int, float, bool], OperatingPoint | None] = {}
        self._folds: list[tuple[Points, Array]] = []
        self._final = approximate.needs_held_out and saved is not None
        self._lock = threading.Lock()

    def state(self) -> str:
        return json.dumps([list(self._measured.items()), list(self._radii.items())])

    def measure_all(self) -> None:
        """Measures the whole curve now, for an index that is about to take in the held-out rows."""
        for k in self._anchors:
            self._measure(k, None)
            for sweep in self._approximate.sweeps(k):
                for params in sweep:
                    if self._measure(k, params).recall_bound >= _ENOUGH:
                        break
        self._final = True

    def choose(self, k: int, recall: float, must_gain: bool) -> OperatingPoint | None:
        """None where nothing meets the recall or, with `must_gain`, exact search is as quick."""
        anchor = next((anchor for anchor in self._anchors if anchor >= k), None)
        if anchor is None or recall > _ENOUGH or 8 * anchor > len(self._points):
            return None
        key = anchor, math.ceil(recall * 1000 - 1e-6) / 1000, must_gain
        if key not in self._choices:
            with acquired(self._lock):
                self._choices[key] = self._cheapest(*key)
        return self._choices[key]

    def _cheapest(self, k: int, recall: float, must_gain: bool) -> OperatingPoint | None:
        best, seconds = None, 0.9 * self._measure(k, None).seconds if must_gain else math.inf
        for sweep in self._approximate.sweeps(k):
            if self._final:
                sweep = [params for params in sweep if (k, *params) in self._measured]

            def settled(params: SearchParams, limit: float = seconds) -> bool:
                run = self._measure(k, params)
                return run.recall_bound >= recall or run.seconds > 1.5 * limit

            # High levels take long to try, so come up to the answer from below.
            low, high = 0, max(len(sweep) // 4, 1)
            while high < len(sweep) and not settled(sweep[high - 1]):
                low, high = high, min(high + max(len(sweep) // 4, 1), len(sweep))
            level = bisect.bisect_left(sweep, True, low, high, key=settled)
            if level < len(sweep):
                run = self._measure(k, sweep[level])
                if run.recall_bound >= recall and run.seconds < seconds:
                    best, seconds = (
                        OperatingPoint(sweep[level], k, run.recall, self._radii[k]),
                        run.seconds,
                    )
        return best

    def _measure(self, k: int, params: SearchParams | None) -> Measurement:
        """With no parameters, of exact search."""
        key = (k, *(params or ()))
        if key not in self._measured:
            if k not in self._truths:
                self._truths[k] = self._search(k, None)[0]
                radii = reaches(
                    self._points.metric.operand[0], self._truths[k].distances[:, -1].copy()
                )
                low, high = np.quantile(radii, [_UNUSUAL / 2, 1 - _UNUSUAL]).tolist()
                self._radii[k] = low, high
            found, seconds = self._search(k, params)
            if seconds < _BRIEF:
                seconds = min(seconds, *(self._search(k, params)[1] for _ in range(2)))
            each = recalls(found.distances, self._truths[k].distances)
            # One more miss than was seen, so that a perfect score still carries a margin.
            error = math.sqrt((each.var() + 1 / (len(each) * k * k)) / len(each))
            # Dense and sparse regions differ most, so regions go by the k-th neighbour's distance.
            ranked = each[self._truths[k].distances[:, -1].argsort()]
            regions = np.array_split(ranked, max(len(each) // _REGION, 1))
            worst = min(region.mean() for region in regions) + _REGION_SLACK * math.sqrt(
                max(10 / k, 1)
            )
            bound = min(each.mean() - _STANDARD_ERRORS * error, worst)
            self._measured[key] = Measurement(each.mean(), bound, seconds)
        return self._measured[key]

    def _fold(self, rows: Array) -> tuple[Points, Array]:
        allowed = np.ones(len(self._points), np.bool_)
        allowed[hidden_from(self._points, self._exact, rows)] = False
        return self._points[rows].as_queries(), allowed

    def _search(self, k: int, params: SearchParams | None) -> tuple[SearchResult, float]:
        points = self._points
        if not self._folds:
            count = math.ceil(len(points.held_out) / (_MOST_HIDDEN * len(points)))
            count = 1 if self._approximate.needs_held_out else count
            self._folds = list(map(self._fold, np.array_split(points.held_out, count)))
        index, start = self._approximate.at(params, k) if params else None, time.perf_counter()
        found = [search(points, self._exact, q, k, allowed, index) for q, allowed in self._folds]
        return SearchResult.stack(found), time.perf_counter() - start
