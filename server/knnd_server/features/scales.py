"""Standard, min-max and robust scaling: a value becomes (value - shift) / spread."""

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Array
from knnd_server.cancellation import check_cancelled


def fit_scale(column: Array, scale: str) -> tuple[float, float]:
    """The shift and spread of a column with no gaps. A constant column keeps its units."""
    if scale == "none":
        return 0.0, 1.0
    if len(column) == 0:
        raise InvalidInput("scales cannot be fitted on no rows; give some, or set scale to none")
    check_cancelled()
    column = column.astype(np.float64)
    low, high = float(column.min()), float(column.max())
    if low == high:
        return low, 1.0
    if scale == "minmax":
        return low, high - low
    if scale == "robust":
        first, median, third = map(float, np.quantile(column, [0.25, 0.5, 0.75]))
        if third > first:
            return median, third - first
    # Standard, and robust where most values are equal. Dividing first keeps the squares in range.
    within = (column - low) / (high - low)
    return low + float(within.mean()) * (high - low), float(within.std()) * (high - low) or 1.0
