"""Standard, min-max and robust scaling: a value becomes (value - shift) / spread."""

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.workspace import spans


def _rounding(column: Array, largest: float) -> float:
    """The gap that rounding alone can open between values this large, as in 0.3 and 0.1 + 0.2."""
    if (column == column.round()).all():
        return 0.0
    with np.errstate(over="ignore"):
        single = (column == column.astype(np.float32)).all()
    return largest * (2.0**-22 if single else 2.0**-46)


def fit_scale(column: Array, scale: str) -> tuple[float, float]:
    """The shift and spread of a column with no gaps. A constant column keeps its units.

    So does one that varies only by rounding, which scaling would blow up to rule all others.
    """
    if scale == "none":
        return 0.0, 1.0
    if len(column) == 0:
        raise InvalidInput("scales cannot be fitted on no rows; give some, or set scale to none")
    check_cancelled()
    column = column.astype(np.float64)
    low, high = float(column.min()), float(column.max())
    noise = _rounding(column, max(-low, high))
    if high - low <= noise:
        return low, 1.0
    if scale == "minmax":
        return low, high - low
    if scale == "robust":
        first, median, third = map(float, np.quantile(column, [0.25, 0.5, 0.75]))
        if third - first > noise * abs(median) / max(-low, high):
            return median, third - first
    # Standard, and robust where most values are equal. Dividing first keeps the squares in range.
    within = (column - low) / (high - low)
    return low + float(within.mean()) * (high - low), float(within.std()) * (high - low) or 1.0


def fit_block_scale(vectors: Array, gaps: Array, power: float) -> tuple[Array, float]:
    """The mean vector, and the Lp norm of the coordinates' standard deviations."""
    count, mean = len(vectors) - int(gaps.sum()), np.zeros(vectors.shape[1])
    pieces = list(spans(len(vectors), 32 * vectors.shape[1]))
    largest = 0.0
    for span in pieces:
        present = vectors[span][~gaps[span]].astype(np.float64)
        mean += (present / max(count, 1)).sum(axis=0)
        largest = max(largest, float(np.abs(present).max(initial=0)))
    squares = np.zeros_like(mean)
    for span in pieces:  # dividing first keeps the squares in range
        squares += (((vectors[span][~gaps[span]] - mean) / (largest or 1)) ** 2).sum(axis=0)
    deviations = np.sqrt(squares / max(len(vectors), 1))
    if deviations.max() <= 2.0**-40:
        return mean, 1.0
    norm = np.linalg.norm(deviations / deviations.max(), power) * deviations.max()
    return mean, float(norm) * largest
