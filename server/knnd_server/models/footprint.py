"""Estimates of memory, for the account in `knnd_server.memory`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from knnd.values import Rows, kind_of
from knnd_server.features.arrays import kernel_type

if TYPE_CHECKING:
    from knnd_server.models.version import Part

MODEL_BYTES = 32 << 10
"""What even an empty model takes, in Python objects."""
ROW_BYTES = 64
"""A row's sequence number, id and label number, and its places in the lookups."""
_WITH_INDEX = 1.5


def held_bytes(value: Any) -> int:
    """Of rows, features or a column, with the Python objects that they refer to."""
    if isinstance(value, np.ndarray):
        if value.dtype != object or kind_of(value) == "boolean":
            return value.nbytes
        return value.nbytes + sum(map(sys.getsizeof, set(value.ravel().tolist())))
    if value is None or isinstance(value, int):
        return 0
    return sum(map(held_bytes, (value if isinstance(value, dict) else vars(value)).values()))


def segment_bytes(rows: Rows) -> int:
    """What raw rows will take once they are encoded and indexed."""
    size, points = held_bytes(rows), rows.points
    if isinstance(points, np.ndarray) and points.ndim == 2:
        size += points.size * np.dtype(kernel_type(points.dtype)).itemsize - points.nbytes
    return int(size * _WITH_INDEX) + ROW_BYTES * len(rows)


def merge_bytes(parts: Sequence["Part"]) -> int:
    """What merging takes, beside the parts themselves."""
    if len(parts) == 1 and parts[0].alive is None:
        return 0  # it only gets its index, which is counted already
    return sum(part.segment.size * part.count // max(len(part.segment), 1) for part in parts)
