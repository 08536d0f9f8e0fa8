"""How much each neighbour counts. Distances are [query, k], nearest first."""

from collections.abc import Callable

import numpy as np

from knnd.values import Array


def _uniform(distances: Array) -> Array:
    return np.ones(distances.shape)


def _inverse(distances: Array) -> Array:
    """1/d, times the nearest distance so that it cannot overflow.

    Points at 0 take all the weight.
    """
    return np.divide(distances[:, :1], distances, out=np.ones(distances.shape), where=distances > 0)


def _adaptive(distances: Array) -> Array:
    """Falls from 1 at the nearest neighbour to exp(-4) at the farthest."""
    beyond = distances - distances[:, :1]
    span = beyond[:, -1:]
    return np.asarray(np.exp(-4 * (beyond / np.where(span > 0, span, 1))))


WEIGHTINGS: dict[str, Callable[[Array], Array]] = {
    "uniform": _uniform,
    "distance": _inverse,
    "adaptive": _adaptive,
}
