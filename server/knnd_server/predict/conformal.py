"""Sets, intervals and p-values, by ranking a query's score among those of calibration rows.

If a query is exchangeable with n calibration rows, its score is at most their ceil((n + 1) c)-th
smallest with probability at least c. Nothing else is assumed.
"""

import math
from dataclasses import dataclass

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Array
from knnd_server.predict.selective import Selection
from knnd_server.predict.votes import Neighborhoods

BREADTH = 50
"""Neighbours behind a set or an interval. Shares among a handful are too coarse to rank."""
NOVELTY_NEIGHBORS = 3


def _strangeness(distances: Array) -> Array:
    return np.asarray(distances[:, :NOVELTY_NEIGHBORS].mean(axis=1))


def _quantile(ascending: Array, coverage: float) -> Array:
    count = len(ascending)
    rank = math.ceil((count + 1) * coverage - 1e-9)
    if rank > count:
        raise InvalidInput(
            f"a coverage of {coverage:g} needs at least "
            f"{math.ceil(coverage / (1 - coverage) - 1e-9):,} calibration rows, and there are "
            f"{count:,}"
        )
    return np.asarray(ascending[max(rank, 1) - 1])


def _centre_and_spread(near: Neighborhoods, k: int, weighting: str) -> tuple[Array, Array]:
    centres = near.nearest(k).predict(weighting)
    return centres, near.nearest(BREADTH).spread(centres, "adaptive")


def confidence(near: Neighborhoods, predicted: Array) -> Array:
    return near.nearest(BREADTH).share_of(predicted, "adaptive")


@dataclass(frozen=True)
class Conformal:
    """Calibration rows' scores, each kind ascending, for a model with this k and weighting."""

    k: int
    weighting: str
    strangeness: Array
    scores: Array
    """The doubt of each true class, or each output's residual in units of its row's spread."""
    floor: Array
    """In regression, what keeps each output's spreads above 0."""
    selection: Selection

    def sure(self, near: Neighborhoods, predicted: Array, precision: float) -> Array:
        """Which predictions to give, so that at least that share of them is right."""
        return confidence(near, predicted) >= self.selection.least_confidence(precision)

    def p_values(self, distances: Array) -> Array:
        """The share of calibration rows, with the query itself, that are at least as strange."""
        count = len(self.strangeness)
        return np.asarray(
            (count + 1 - self.strangeness.searchsorted(_strangeness(distances))) / (count + 1)
        )

    def sets(self, near: Neighborhoods, coverage: float) -> Array:
        """Booleans, [query, class]. The predicted class is always in."""
        doubt = _quantile(self.scores, coverage)
        if doubt >= 1:
            most = math.floor(1000 * (self.scores < 1).sum() / (len(self.scores) + 1)) / 1000
            raise InvalidInput(
                f"this data supports a coverage of up to {most:g}, not {coverage:g}: beyond that, "
                f"the true label is too often absent from the {BREADTH} nearest points"
            )
        shares = near.nearest(BREADTH).shares("adaptive")
        inside = (1 - shares <= doubt + 1e-12) & (shares > 0)
        inside[np.arange(len(inside)), near.nearest(self.k).predict(self.weighting)] = True
        return np.asarray(inside)

    def intervals(self, near: Neighborhoods, coverage: float) -> tuple[Array, Array]:
        centres, spreads = _centre_and_spread(near, self.k, self.weighting)
        reach = _quantile(self.scores, coverage) * (spreads + self.floor)
        return centres - reach, centres + reach


class Calibration:
    """Scores calibration rows a span at a time, and keeps none of their neighbours."""

    def __init__(self, count: int, k: int, weighting: str) -> None:
        self._k, self._weighting, self._strangeness = k, weighting, np.empty(count)
        self._scores = self._spreads = np.empty(0)
        self._selection = Selection(np.empty(0), np.empty(0, np.bool_))

    def add_distances(self, span: slice, distances: Array) -> None:
        self._strangeness[span] = _strangeness(distances)

    def add_answers(self, span: slice, near: Neighborhoods, truth: Array) -> None:
        if len(self._scores) == 0:
            self._scores = np.empty((len(self._strangeness), *truth.shape[1:]))
            if near.classes:
                self._selection = Selection(
                    np.empty_like(self._scores), np.empty(len(self._scores), bool)
                )
            else:
                self._spreads = np.empty_like(self._scores)
        if near.classes:
            predicted = near.nearest(self._k).predict(self._weighting)
            self._selection.confidences[span] = confidence(near, predicted)
            self._selection.right[span] = predicted == truth
            self._scores[span] = 1 - near.nearest(BREADTH).share_of(truth, "adaptive")
        else:
            centres, self._spreads[span] = _centre_and_spread(near, self._k, self._weighting)
            self._scores[span] = np.abs(truth - centres)

    def ranked(self) -> Conformal:
        """Once every row has been added. It uses up this object's arrays."""
        floor = np.zeros(())
        if len(self._spreads):
            floor = 0.02 * self._scores.mean(axis=0) + 1e-300
            self._spreads += floor
            self._scores /= self._spreads
        self._scores.sort(axis=0)
        self._strangeness.sort()
        return Conformal(
            self._k, self._weighting, self._strangeness, self._scores, floor, self._selection
        )
