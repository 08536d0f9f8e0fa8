"""Recall tuning: finds the quickest search parameters that meet a recall on held-out points."""

import bisect
import json
import math
import threading
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import acquired
from knnd_server.search.engine import SearchResult
from knnd_server.search.indexes.base import ApproximateIndex, Index, RegionalIndex, SearchParams
from knnd_server.search.points import Points
from knnd_server.search.region_tuning import RegionTuner
from knnd_server.search.trials import Trials, recalls

ANY_RADIUS = 0.0, math.inf
_STANDARD_ERRORS = 2.5
_BRIEF = 0.025  # seconds; a run this short is too noisy to time just once
_ANCHORS = (1, 3, 10, 30, 100)
_UNUSUAL = 0.004  # of the tuning queries; real ones with a longer radius are searched exactly
_REGION = 100  # queries
_REGION_SLACK = 0.02  # how far the worst region may fall short, for ten neighbours or more
_ENOUGH = 0.9985  # as near to 1 as this many queries can show
_GAIN = 0.9
_MOST_CHOICES = 64


class Measurement(NamedTuple):
    recall: float
    recall_bound: float
    """The recall less a margin for sampling error, or its worst region's plus a slack."""
    seconds: float
    """For all the queries, with an estimate for those that are left to exact search."""
    given_up: float = 0.0
    """Their share."""


@dataclass(frozen=True)
class OperatingPoint:
    params: SearchParams
    k: int
    """What it was tuned for. Searching for that many is at least as good for fewer."""
    run: Measurement
    alone: float
    """The seconds of one query that has no batch. Measured only for a `RegionalIndex`."""
    regions: Array | None
    """The same goes for this table."""
    radii: tuple[float, float]
    """Otherwise, between which the tuning queries had their k-th neighbours, but for a few."""


class RecallTuner:
    """The curve of recall and time against search parameters, measured where it is needed."""

    def __init__(
        self,
        points: Points,
        exact: Index[Points],
        approximate: ApproximateIndex,
        k: int,
        saved: Array | None,
        regions: RegionTuner | None = None,
    ) -> None:
        """A `RegionalIndex` comes with `regions`."""
        self.index, self._count = approximate, len(points)
        self._trials = Trials(points, exact, points.held_out, approximate.needs_held_out)
        self._regions, self._anchors = regions, sorted({*_ANCHORS, k})
        measured, radii, choices = ([], [], []) if saved is None else json.loads(saved.tobytes())
        self._measured = {tuple(key): Measurement(*each) for key, each in measured}
        self._radii: dict[int, tuple[float, float]] = {k: (low, high) for k, (low, high) in radii}
        self._truths: dict[int, Array] = {}
        self._choices: dict[tuple[int, float, bool], OperatingPoint | None] = {
            tuple(key): OperatingPoint(
                tuple(params), key[0], Measurement(*run), alone, np.array(regions), ANY_RADIUS
            )
            for key, params, run, alone, regions in choices
        }
        self._final = approximate.needs_held_out and saved is not None
        self._lock = threading.Lock()

    def state(self) -> Array:
        choices = [
            (key, each.params, each.run, each.alone, each.regions.tolist())
            for key, each in list(self._choices.items())
            if each and each.regions is not None
        ]
        saved = list(self._measured.items()), list(self._radii.items()), choices
        return np.frombuffer(json.dumps(saved).encode(), np.uint8)

    def index_at(self, choice: OperatingPoint) -> Index[Points]:
        if choice.regions is None:
            return self.index.at(choice.params, choice.k)
        return cast(RegionalIndex, self.index).adapted(choice.params, choice.regions)

    def measure_all(self) -> None:
        """Measures the whole curve now, for an index that is about to take in the held-out rows."""
        for k in self._anchors:
            for sweep in self.index.sweeps(k):
                for params in sweep:
                    if self._measure(k, params).recall_bound >= _ENOUGH:
                        break
        self._final = True

    def choose(self, k: int, recall: float, must_gain: bool) -> OperatingPoint | None:
        """None where nothing meets the recall or, with `must_gain`, exact search is as quick."""
        place = bisect.bisect_left(self._anchors, k)
        if place == len(self._anchors) or recall > _ENOUGH:
            return None
        key = self._anchors[place], math.ceil(recall * 1000 - 1e-6) / 1000, must_gain
        try:
            return self._choices[key]
        except KeyError:
            pass
        with acquired(self._lock):
            if key not in self._choices:
                if len(self._choices) >= _MOST_CHOICES:
                    self._choices.popitem()
                self._choices[key] = self._tuned(*key) if 8 * key[0] <= self._count else None
            return self._choices[key]

    def _tuned(self, k: int, recall: float, must_gain: bool) -> OperatingPoint | None:
        if (params := self._cheapest(k, recall, must_gain)) is None:
            return None
        if self._regions is None:
            return OperatingPoint(params, k, self._measure(k, params), 0.0, None, self._radii[k])
        assert isinstance(self.index, RegionalIndex)
        regions = self._regions.table(self.index, params, k, recall)
        run = self._try(k, index := self.index.adapted(params, regions))
        if must_gain and run.seconds >= self._exact_seconds(k):
            return None
        alone = self._trials.seconds_alone(index, k)
        return OperatingPoint(params, k, run, alone, regions, ANY_RADIUS)

    def _cheapest(self, k: int, recall: float, must_gain: bool) -> SearchParams | None:
        """A later sweep does more for each candidate, so it must gain more than timing's noise."""
        best, seconds = None, self._exact_seconds(k) if must_gain else math.inf
        for sweep in self.index.sweeps(k):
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
                if run.recall_bound >= recall and run.seconds < _GAIN * seconds:
                    best, seconds = sweep[level], run.seconds
        return best

    def _exact_seconds(self, k: int) -> float:
        if (k,) not in self._measured:
            self._truth(k)
        return self._measured[k,].seconds

    def _truth(self, k: int) -> Array:
        """Each query's k-th distance, as a column."""
        if k not in self._truths:
            found, seconds = self._search(k, None)
            self._measured.setdefault((k,), Measurement(1.0, 1.0, seconds))
            self._truths[k] = found.distances[:, -1:].copy()
            radii = self._trials.radii(found.distances[:, -1])
            low, high = np.quantile(radii, [_UNUSUAL / 2, 1 - _UNUSUAL]).tolist()
            self._radii[k] = low, high
        return self._truths[k]

    def _measure(self, k: int, params: SearchParams) -> Measurement:
        if (key := (k, *params)) not in self._measured:
            self._measured[key] = self._try(k, self.index.at(params, k))
        return self._measured[key]

    def _try(self, k: int, index: Index[Points]) -> Measurement:
        truth, (found, seconds) = self._truth(k), self._search(k, index)
        each, given_up = recalls(found.distances, truth), float((found.rows[:, 0] < 0).mean())
        # One more miss than was seen, so that a perfect score still carries a margin.
        error = math.sqrt((each.var() + 1 / (len(each) * k * k)) / len(each))
        bound = each.mean() - _STANDARD_ERRORS * error
        if self._regions is None:
            # Dense and sparse regions differ most, so regions go by the k-th neighbour's distance.
            ranked = np.array_split(each[truth[:, 0].argsort()], max(len(each) // _REGION, 1))
            slack = _REGION_SLACK * math.sqrt(max(10 / k, 1))
            bound = min(bound, min(region.mean() for region in ranked) + slack)
        # A few queries share less of a pass over the points than a whole batch does.
        seconds += math.sqrt(given_up) * self._exact_seconds(k)
        return Measurement(each.mean(), bound, seconds, given_up)

    def _search(self, k: int, index: Index[Points] | None) -> tuple[SearchResult, float]:
        """With no index, exactly."""

        def run() -> tuple[SearchResult, float]:
            return self._trials.attempt(index, k) if index else self._trials.truth(k)

        found, seconds = run()
        return found, seconds if seconds >= _BRIEF else min(seconds, run()[1])
