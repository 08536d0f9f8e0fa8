"""Selective classification: answering only the rows where a given precision holds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnd.values import Array

_DOUBT = 0.1  # the bound on precision is a one-sided 90% one
_STEPS = 20


@dataclass(frozen=True)
class Selection:
    """Of some rows with known labels."""

    confidences: Array
    """Each one's share of the vote for its predicted class."""
    right: Array

    def _levels(self) -> tuple[Array, Array, Array]:
        """Each distinct confidence, descending, with how many rows reach it and are right."""
        order = np.argsort(-self.confidences)
        descending = self.confidences[order]
        ends = np.flatnonzero(np.diff(descending, append=-1))
        return descending[ends], ends + 1, np.cumsum(self.right[order])[ends]

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """Ascending levels, and the highest Clopper-Pearson bound at each or below it."""
        from scipy.special import betaincinv

        levels, counts, right = (each[::-1] for each in self._levels())
        bounds = np.where(
            right > 0, betaincinv(np.maximum(right, 1), counts - right + 1, _DOUBT), 0
        )
        bounds = np.maximum.accumulate(bounds)
        rises = np.diff(bounds, prepend=-1) > 0
        return np.append(levels[rises], np.inf), bounds[rises]

    def least_confidence(self, precision: float) -> float:
        """The lowest at which that precision holds. Infinite if it holds nowhere."""
        levels, bounds = self._bounds
        return float(levels[bounds.searchsorted(precision)])

    def curve(self) -> tuple[Array, Array]:
        """Shares of the rows that are answered, the surest first, and the precision at each."""
        _, counts, right = self._levels()
        steps = np.unique(counts.searchsorted(np.linspace(0, counts[-1], _STEPS + 1)[1:]))
        return counts[steps] / counts[-1], right[steps] / counts[steps]
