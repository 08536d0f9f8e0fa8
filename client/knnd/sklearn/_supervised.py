"""The classifiers and regressors."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.neighbors._base import _get_weights
from sklearn.utils._param_validation import StrOptions

from knnd._options.weights import adaptive
from knnd.sklearn._base import ByCount
from knnd.sklearn._radius import ByRadius
from knnd.values import Array

_WEIGHTS = {"weights": [StrOptions({"uniform", "distance", "adaptive"}), callable, None]}
_MOST_VOTES = 1 << 24  # rows x classes, at once


def _votes(labels: Array, weights: Array | None, classes: int) -> Array:
    """From each neighbour's class, as (rows, k), to each class's total, as (rows, classes)."""
    cells = labels + classes * np.arange(len(labels))[:, None]
    flat = None if weights is None else weights.ravel()
    return np.bincount(cells.ravel(), flat, len(labels) * classes).reshape(-1, classes)


@dataclass(eq=False, repr=False)
class KNeighborsClassifier(ByCount, neighbors.KNeighborsClassifier):  # type: ignore[misc]
    """Classifies by the vote of the nearest training rows. `weights` can also be "adaptive"."""

    n_neighbors: int = 5
    _: KW_ONLY
    weights: Any = "uniform"
    radius = None
    _parameter_constraints = neighbors.KNeighborsClassifier._parameter_constraints | _WEIGHTS

    def _ballots(self, X: Any) -> list[tuple[Array, Array | None, Array]]:
        """For each column of labels: the neighbours' classes, their weights, and the classes."""
        distances, rows = self.kneighbors(X)
        weights = _get_weights(distances, adaptive if self.weights == "adaptive" else self.weights)
        if not self.outputs_2d_:
            return [(self._y[rows], weights, self.classes_)]
        return [(self._y[rows, at], weights, own) for at, own in enumerate(self.classes_)]

    def _counts_votes(self) -> bool:
        """scikit-learn's own count is slow for a few rows, and its brute force searches itself."""
        return not callable(self.weights) and (self._knnd is not None or self.weights == "adaptive")

    def predict_proba(self, X: Any) -> Any:
        """(rows, classes) in the order of `classes_`, or a list of those for several label columns.

        With None, each training row is judged by the others.
        """
        if not self._counts_votes():
            return super().predict_proba(X)
        votes = (_votes(labels, weights, len(own)) for labels, weights, own in self._ballots(X))
        shares = [each / each.sum(axis=1, keepdims=True) for each in votes]
        return shares if self.outputs_2d_ else shares[0]

    def predict(self, X: Any) -> Any:
        """The argmax of `predict_proba`, so that equal votes go to the first class."""
        if not self._counts_votes():
            return super().predict(X)
        columns = []
        for labels, weights, classes in self._ballots(X):
            best, step = np.empty(len(labels), np.intp), max(_MOST_VOTES // len(classes), 1)
            for first in range(0, len(labels), step):
                part = slice(first, first + step)
                votes = _votes(
                    labels[part], None if weights is None else weights[part], len(classes)
                )
                best[part] = votes.argmax(axis=1)
            columns.append(classes[best])
        return np.column_stack(columns) if self.outputs_2d_ else columns[0]


@dataclass(eq=False, repr=False)
class KNeighborsRegressor(ByCount, neighbors.KNeighborsRegressor):  # type: ignore[misc]
    """Predicts the mean target of the nearest training rows. `weights` can also be "adaptive"."""

    n_neighbors: int = 5
    _: KW_ONLY
    weights: Any = "uniform"
    radius = None
    _parameter_constraints = neighbors.KNeighborsRegressor._parameter_constraints | _WEIGHTS

    def predict(self, X: Any) -> Any:
        """(rows,) or (rows, outputs), as y was. With None, each training row's from the others."""
        voter = self._with(weights=adaptive) if self.weights == "adaptive" else self
        return super(KNeighborsRegressor, voter).predict(X)


@dataclass(eq=False, repr=False)
class RadiusNeighborsClassifier(ByRadius, neighbors.RadiusNeighborsClassifier):  # type: ignore[misc]
    """Classifies by the vote of the training rows within a radius."""

    radius: float = 1.0
    _: KW_ONLY
    weights: Any = "uniform"
    outlier_label: Any = None
    n_neighbors = None

    def predict_proba(self, X: Any) -> Any:
        """(rows, classes) in the order of `classes_`, or a list of those for several label columns.

        With None, each training row is judged by the others.
        """
        # For "uniform", scikit-learn would search by itself. None means the same.
        voter = self._with(weights=None) if self._knnd and self.weights == "uniform" else self
        return super(RadiusNeighborsClassifier, voter).predict_proba(X)


@dataclass(eq=False, repr=False)
class RadiusNeighborsRegressor(ByRadius, neighbors.RadiusNeighborsRegressor):  # type: ignore[misc]
    """Predicts the mean target of the training rows within a radius."""

    radius: float = 1.0
    _: KW_ONLY
    weights: Any = "uniform"
    n_neighbors = None
