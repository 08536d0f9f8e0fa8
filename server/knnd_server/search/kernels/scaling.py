"""The kernel of `Scaler.transform`: centres rows, scales them, and casts them."""

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.jit import kernel, relaxed

FAR = 2.0**40
"""Stored points lie within [-1, 1]. A query farther out than this gets no bounds."""


@relaxed
def _scale_row(row: Array, length: float, centre: Array, scale: float, out: Array) -> float:
    total = 0.0
    for column in range(len(row)):
        value = np.float64(row[column]) if length == 1.0 else row[column] / length
        value = min(max((value - centre[column]) * scale, -FAR), FAR)
        out[column] = value
        total += value * value
    return total


@kernel
def scale_rows(rows: Array, lengths: Array, centre: Array, scale: float, out: Array) -> Array:
    """Fills `out` with (row / length - centre) * scale, and returns its rows' squared lengths."""
    squares = np.empty(len(rows))
    for at in range(len(rows)):
        length = lengths[at] if len(lengths) else 1.0
        squares[at] = _scale_row(rows[at], length, centre, scale, out[at])
    return squares
