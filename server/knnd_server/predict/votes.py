"""Votes and means over neighbours."""

from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.predict.weights import WEIGHTINGS, multiplied
from knnd_server.search import kernel

_TIE = 1 + 1e-13  # totals this close differ only by the order in which they were summed
_EQUAL = np.empty((0, 0))


@kernel
def _tally(classes: Array, weights: Array, class_count: int) -> tuple[Array, Array]:
    """The class with the most weight, or among equals the one with the nearest member; and the sum
    of the squares of the classes' weights. With no weights, each vote counts 1.
    """
    winners, squares = np.empty(len(classes), np.int64), np.empty(len(classes))
    totals = np.zeros(class_count)
    for q in range(len(classes)):
        for at in range(classes.shape[1]):
            totals[np.uint32(classes[q, at])] += weights[q, at] if len(weights) else 1.0
        winner, best, square = np.uint32(0), -1.0, 0.0
        for at in range(classes.shape[1]):
            candidate = np.uint32(classes[q, at])
            total, totals[candidate] = totals[candidate], 0.0
            winner, best = (candidate, total) if total > best * _TIE else (winner, best)
            square += total * total
        winners[q], squares[q] = winner, square
    return winners, squares


@dataclass(slots=True)
class Neighborhoods:
    """Each query's neighbours, nearest first."""

    distances: Array
    """[query, k]."""
    answers: Array
    """Class numbers, or targets that are [query, k] or [query, k, output]."""
    classes: int
    """How many there are. 0 in regression."""
    class_weights: Array | None = None
    """What each class's votes are multiplied by, unless they are all equal."""
    sample_weights: Array | None = None
    """[query, k]: what each neighbour's vote is multiplied by, unless they are all 1."""

    def nearest(self, k: int) -> "Neighborhoods":
        if k >= self.distances.shape[1]:
            return self
        own = None if self.sample_weights is None else self.sample_weights[:, :k]
        return type(self)(
            self.distances[:, :k], self.answers[:, :k].copy(), self.classes, self.class_weights, own
        )

    def _votes(self, weighting: str) -> Array:
        """[query, k]."""
        weights = WEIGHTINGS[weighting](self.distances)
        if self.sample_weights is not None:
            weights = multiplied(weights, self.sample_weights, self.distances)
        if self.class_weights is not None:
            weights *= self.class_weights.take(self.answers)
        return weights

    def vote_shares(self, weighting: str) -> Array:
        """Each neighbour's share of the vote: [query, k]."""
        weights = self._votes(weighting)
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _weights(self, weighting: str) -> Array:
        weights = self._votes(weighting)
        return weights if self.answers.ndim == 2 else weights[:, :, None]

    def predict(self, weighting: str) -> Array:
        """The winning class numbers, or the mean targets."""
        equal = (
            weighting == "uniform" and self.class_weights is None and self.sample_weights is None
        )
        if self.classes:
            return _tally(
                self.answers, _EQUAL if equal else self._weights(weighting), self.classes
            )[0]
        if equal:
            return np.asarray(np.einsum("ij...->i...", self.answers) / self.answers.shape[1])
        weights = self._weights(weighting)
        return np.asarray((self.answers * weights).sum(axis=1) / weights.sum(axis=1))

    def shares(self, weighting: str) -> Array:
        """Each class's share of the vote: [query, class]."""
        weights, shape = self._weights(weighting), (len(self.answers), self.classes)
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
        weights, squares = self._weights(weighting), self.answers - centres[:, None]
        squares *= squares
        squares *= weights
        return np.asarray(np.sqrt(squares.sum(axis=1) / weights.sum(axis=1)))

    def loss_sums(self, truth: Array, weighting: str) -> tuple[float, float, float]:
        """The errors and the Brier scores, or else the squared errors twice; and what to divide
        those sums by. A class of -1 is unknown.
        """
        if not self.classes:
            squared = float(((self.predict(weighting) - truth) ** 2).sum())
            return squared, squared, truth.size
        weights = self._weights(weighting)
        winners, squares = _tally(self.answers, weights, self.classes)
        totals = weights.sum(axis=1)
        brier = (
            1
            - 2 * (weights * (self.answers == truth[:, None])).sum(axis=1) / totals
            + squares / totals**2
        )
        counted = np.ones(len(truth))
        if self.class_weights is not None:
            counted[truth >= 0] = self.class_weights[truth[truth >= 0]]
        return float((counted * (winners != truth)).sum()), (counted * brier).sum(), counted.sum()
