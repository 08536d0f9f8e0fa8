"""The weighting that the server and the scikit-learn estimators share."""

import numpy as np

from knnd.values import Array


def adaptive(distances: Array) -> Array:
    """Falls from 1 at the nearest neighbour to exp(-4) at the farthest."""
    beyond = distances - distances[:, :1]
    span = beyond[:, -1:]
    return np.asarray(np.exp(-4 * (beyond / np.where(span > 0, span, 1))))
