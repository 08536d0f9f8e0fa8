"""Input checks that every encoding shares. Rows and columns are counted from 0."""

from collections.abc import Sequence

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.values import Array, Sparse
from knnd_server.limits import MAX_DIMENSIONS, MAX_MAGNITUDE
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points
from knnd_server.search.sparse_points import owners


def check_width(width: int) -> None:
    if not 1 <= width <= MAX_DIMENSIONS:
        raise InvalidInput(f"points need 1 to {MAX_DIMENSIONS} columns, not {width}")


def check_finite(
    given: Array | Sparse, what: str, first_row: int = 0, names: Sequence[str] = ()
) -> None:
    """Refuses NaN, infinity, and numbers so large that sums of them would overflow."""
    values = given.values if isinstance(given, Sparse) else given
    if values.dtype.kind != "f" or values.size == 0:
        return
    if float(values.min()) >= -MAX_MAGNITUDE and float(values.max()) <= MAX_MAGNITUDE:
        return
    rows, most = values.reshape(len(values), -1), np.float64(MAX_MAGNITUDE)
    row = ((rows.min(axis=1) >= -most) & (rows.max(axis=1) <= most)).argmin()
    column = [(np.abs(rows[row]) <= most).argmin()] if values.ndim > 1 else []
    value = float(values[row, *column])
    if isinstance(given, Sparse):
        row, column = owners(given)[row], [given.columns[row]]
    found = "NaN" if value != value else "infinity" if np.isinf(value) else f"{value:g}"
    place = "".join(f", column {show(names[at]) if names else at}" for at in column)
    rule = f"values must be finite and within ±{MAX_MAGNITUDE:g}"
    raise InvalidInput(f"{what} hold {found} at row {first_row + row}{place}; {rule}")


def refuse_zero_vector(lengths: Array, metric: Metric, first_row: int) -> None:
    if not lengths.all():
        row = first_row + int(lengths.argmin())
        raise InvalidInput(
            f"row {row} is a zero vector, which has no direction for the {metric.kind.name} metric"
        )


def checked_points(values: Array, metric: Metric, first_row: int) -> Points:
    """Finite values as points, if the metric can measure them."""
    if metric.kind.geographic and len(off := np.argwhere(np.abs(values) > [90, 360])):
        row, column = off[0]
        what = ("latitude", "longitude")[column]
        raise InvalidInput(
            f"row {first_row + row} has a {what} of {values[row, column]:g}; {metric.kind.name} "
            "takes degrees, latitude first"
        )
    points = Points.of(values, metric)
    if metric.kind.unit_length:
        refuse_zero_vector(points.lengths, metric, first_row)
    return points
