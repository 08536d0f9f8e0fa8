"""How much each neighbour counts. Distances are [query, k], nearest first."""

from collections.abc import Callable

import numpy as np

from knnd._options.weights import adaptive
from knnd.values import Array


def _uniform(distances: Array) -> Array:
    return np.ones(distances.shape)


def _inverse(distances: Array) -> Array:
    """1/d, times the nearest distance so that it cannot overflow.

    Points at 0 take all the weight.
    """
    return np.divide(distances[:, :1], distances, out=np.ones(distances.shape), where=distances > 0)


def multiplied(weights: Array, sample_weights: Array, distances: Array) -> Array:
    """Weights times the neighbours' own, and scaled so that their squares stay in range.

    Neighbours that all weigh 0 count alike, since some answer must be given.
    """
    heaviest = sample_weights.max(axis=1, keepdims=True, initial=0)
    own = np.divide(sample_weights, heaviest, out=np.ones(weights.shape), where=heaviest > 0)
    product = weights * own
    # Under 1/d a point at 0 takes all the weight, but not if it has none of its own.
    if len(lost := np.flatnonzero(~product.any(axis=1))) and product.size:
        counted = np.where(own[lost] > 0, distances[lost], np.inf)
        product[lost] = own[lost] * (counted.min(axis=1, keepdims=True) / counted)
    return np.asarray(product / product.max(axis=1, keepdims=True, initial=0))


WEIGHTINGS: dict[str, Callable[[Array], Array]] = {
    "uniform": _uniform,
    "distance": _inverse,
    "adaptive": adaptive,
}
