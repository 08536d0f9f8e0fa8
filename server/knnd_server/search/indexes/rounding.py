"""Floors for indexes that rank by rounded distances.

Such an index returns the rows with the lowest computed distances, so every row left out has a
computed distance of at least the last one's. Undoing the worst possible rounding turns that into a
floor on true distances. All lengths here are between scaled vectors.
"""

import math

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.scaling import FAR

FLOAT32 = 2.0**-24
_UNDERFLOW = 1e-30


def float32_error(dimensions: int) -> float:
    """Of |q|^2 + |x|^2 - 2 q.x in float32, summed in any order, relative to |q|^2 + |x|^2."""
    return 2.02 * (dimensions + 8) * FLOAT32


def unless_far(floors: Array, squares: Array) -> Array:
    """Scaling clips a query that is far enough out, so nothing is proven of it."""
    return np.where(squares < FAR * FAR, floors, 0.0)


def l2_floors(last: Array, squares: Array, error: float) -> Array:
    """From the last squared distance, wrong by at most error x (|q|^2 + |x|^2).

    A row at distance D has |x|^2 <= 1.25 |q|^2 + 5 D^2, so a far outlier loosens nobody's floor.
    """
    least = np.maximum(last - 2.25 * error * squares - _UNDERFLOW, 0) / (1 + 5 * error)
    return unless_far(np.sqrt(least), squares)


def direct_floors(last: Array, squares: Array, dimensions: int, power: float) -> Array:
    """From the last distance by float32 differences. Casting moved q and x by FLOAT32 of each."""
    sizes = np.sqrt(squares * (dimensions if power == 1 else 1))
    least = last - 2.02 * FLOAT32 * sizes - math.sqrt(_UNDERFLOW)
    return unless_far(least / (1 + float32_error(dimensions)), squares)


def down(bounds: Array) -> Array:
    """As float32, never rounded up."""
    return (np.maximum(bounds, 0) * (1 - 4 * FLOAT32)).astype(np.float32)
