"""Votes and means over neighbours."""

from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.predict.weights import WEIGHTINGS
from knnd_server.search.kernels.jit import kernel

_TIE = 1 + 1e-13  # totals this close differ only by the order in which they were summed


@kernel
def _tally(classes: Array, weights: Array, class_count: int) -> tuple[Array, Array]:
    """The class with the most weight, or among equals the one with the nearest member; and the sum
    of the squares of the classes' weights.
    """
    winners, squares = np.empty(len(classes), np.int64), np.zeros(len(classes))
    totals = np.zeros(class_count)
    for q in range(len(classes)):
        for at in range(classes.shape[1]):
            totals[classes[q, at]] += weights[q, at]
        best = -1.0
        for candidate in classes[q]:
            if totals[candidate] > best * _TIE:
                winners[q], best = candidate, totals[candidate]
            squares[q] += totals[candidate] ** 2
            totals[candidate] = 0.0
    return winners, squares


@dataclass(frozen=True)
class Neighborhoods:
    """Each query's neighbours, nearest first."""

    distances: Array
    """[query, k]."""
    answers: Array
    """Class numbers, or targets that are [query, k] or [query, k, output]."""
    class_weights: Array | None
    """What each class's votes are multiplied by. None in regression."""

    def nearest(self, k: int) -> "Neighborhoods":
        if k >= self.distances.shape[1]:
            return self
        return Neighborhoods(self.distances[:, :k], self.answers[:, :k].copy(), self.class_weights)

    def _weights(self, weighting: str) -> Array:
        weights = WEIGHTINGS[weighting](self.distances)
        if self.class_weights is not None:
            return np.asarray(weights * self.class_weights[self.answers])
        return weights if self.answers.ndim == 2 else weights[:, :, None]

    def predict(self, weighting: str) -> Array:
        """The winning class numbers, or the mean targets."""
        weights = self._weights(weighting)
        if self.class_weights is None:
            return np.asarray((self.answers * weights).sum(axis=1) / weights.sum(axis=1))
        return _tally(self.answers, weights, len(self.class_weights))[0]

    def shares(self, weighting: str) -> Array:
        """Each class's share of the vote: [query, class]."""
        assert self.class_weights is not None
        weights, shape = self._weights(weighting), (len(self.answers), len(self.class_weights))
        cells = self.answers + shape[1] * np.arange(shape[0])[:, None]
        totals = np.bincount(cells.ravel(), weights.ravel(), shape[0] * shape[1]).reshape(shape)
        return np.asarray(totals / weights.sum(axis=1, keepdims=True))

    def share_of(self, classes: Array, weighting: str) -> Array:
        """One given class's share for each query."""
        weights = self._weights(weighting)
        return np.asarray(
            (weights * (self.answers == classes[:, None])).sum(axis=1) / weights.sum(axis=1)
        )

    def spread(self, centres: Array, weighting: str) -> Array:
        """The root mean square distance of the targets from a centre for each query."""
        weights = self._weights(weighting)
        return np.asarray(
            np.sqrt(
                (weights * (self.answers - centres[:, None]) ** 2).sum(axis=1) / weights.sum(axis=1)
            )
        )

    def losses(self, truth: Array, weighting: str) -> tuple[float, float]:
        """The error rate and the Brier score, or else the RMSE and the mean squared error.

        The second of each pair is smooth, so it is the one to tune by. A class of -1 is unknown.
        """
        if self.class_weights is None:
            squared = float(((self.predict(weighting) - truth) ** 2).mean())
            return squared**0.5, squared
        weights = self._weights(weighting)
        winners, squares = _tally(self.answers, weights, len(self.class_weights))
        totals = weights.sum(axis=1)
        brier = (
            1
            - 2 * (weights * (self.answers == truth[:, None])).sum(axis=1) / totals
            + squares / totals**2
        )
        counted = np.append(self.class_weights, 1)[truth]
        return float(np.average(winners != truth, weights=counted)), float(
            np.average(brier, weights=counted)
        )
