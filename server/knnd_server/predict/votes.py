"""Votes and means. Each argument is [query, k], nearest first; classes are numbered from 0."""

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.jit import kernel

_TIE = 1 + 1e-13  # totals this close differ only by the order in which they were summed


@kernel
def winners(classes: Array, weights: Array, class_count: int) -> Array:
    """The class with the most weight. Among equals, the one with the nearest member."""
    found = np.empty(len(classes), np.int64)
    totals = np.zeros(class_count)
    for q in range(len(classes)):
        for at in range(classes.shape[1]):
            totals[classes[q, at]] += weights[q, at]
        best = -1.0
        for candidate in classes[q]:
            if totals[candidate] > best * _TIE:
                found[q], best = candidate, totals[candidate]
            totals[candidate] = 0.0
    return found


def shares(classes: Array, weights: Array, class_count: int) -> Array:
    """Each class's share of the weight: [query, class]."""
    cells = classes + class_count * np.arange(len(classes))[:, None]
    totals = np.bincount(cells.ravel(), weights.ravel(), len(classes) * class_count)
    return np.asarray(
        totals.reshape(len(classes), class_count) / weights.sum(axis=1, keepdims=True)
    )


def means(targets: Array, weights: Array) -> Array:
    """Weighted means of targets that are [query, k] or [query, k, output]."""
    spread = weights if targets.ndim == 2 else weights[:, :, None]
    return np.asarray((targets * spread).sum(axis=1) / spread.sum(axis=1))
