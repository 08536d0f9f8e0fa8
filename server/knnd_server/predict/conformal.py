"""Sets, intervals and p-values, by ranking a query's score among those of calibration rows.

If a query is exchangeable with n calibration rows, its score is at most their ceil((n + 1) c)-th
smallest with probability at least c. Nothing else is assumed.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Array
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


@dataclass(frozen=True)
class Conformal:
    """Calibration rows' neighbours and true answers, for a model with this k and weighting."""

    distances: Array
    near: Neighborhoods | None
    truth: Array | None
    k: int
    weighting: str

    @cached_property
    def _strange(self) -> Array:
        return np.sort(_strangeness(self.distances))

    def p_values(self, distances: Array) -> Array:
        """The share of calibration rows, with the query itself, that are at least as strange."""
        count = len(self._strange)
        return np.asarray(
            (count + 1 - self._strange.searchsorted(_strangeness(distances))) / (count + 1)
        )

    @cached_property
    def _doubts(self) -> Array:
        assert self.near is not None and self.truth is not None
        return np.sort(1 - self.near.nearest(BREADTH).share_of(self.truth, "adaptive"))

    def sets(self, near: Neighborhoods, coverage: float) -> Array:
        """Booleans, [query, class]. The predicted class is always in."""
        doubt = _quantile(self._doubts, coverage)
        if doubt >= 1:
            most = math.floor(1000 * (self._doubts < 1).sum() / (len(self._doubts) + 1)) / 1000
            raise InvalidInput(
                f"this data supports a coverage of up to {most:g}, not {coverage:g}: beyond that, "
                f"the true label is too often absent from the {BREADTH} nearest points"
            )
        shares = near.nearest(BREADTH).shares("adaptive")
        inside = (1 - shares <= doubt + 1e-12) & (shares > 0)
        inside[np.arange(len(inside)), near.nearest(self.k).predict(self.weighting)] = True
        return np.asarray(inside)

    def _centre_and_spread(self, near: Neighborhoods) -> tuple[Array, Array]:
        centres = near.nearest(self.k).predict(self.weighting)
        return centres, near.nearest(BREADTH).spread(centres, "adaptive")

    @cached_property
    def _residuals(self) -> tuple[Array, Array]:
        """In units of each row's spread, ascending; and a floor that keeps spreads above 0."""
        assert self.near is not None and self.truth is not None
        centres, spreads = self._centre_and_spread(self.near)
        misses = np.abs(self.truth - centres)
        floor = 0.02 * misses.mean(axis=0) + 1e-300
        return np.sort(misses / (spreads + floor), axis=0), floor

    def intervals(self, near: Neighborhoods, coverage: float) -> tuple[Array, Array]:
        (residuals, floor), (centres, spreads) = self._residuals, self._centre_and_spread(near)
        reach = _quantile(residuals, coverage) * (spreads + floor)
        return centres - reach, centres + reach
