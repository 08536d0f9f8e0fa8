"""Estimates of memory, for the account in `knnd_server.memory`."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from knnd.settings import Settings
from knnd.values import Array, Rows
from knnd_server.features.arrays import kernel_type
from knnd_server.search import index_footprint
from knnd_server.workspace import beyond_a_piece

if TYPE_CHECKING:
    from knnd_server.models.version import Part

MODEL_BYTES = 32 << 10
"""What even an empty model takes, in Python objects."""
ROW_BYTES = 48
"""A row's sequence number and label number, and its places in the lookup of ids and in masks."""
TAG_BYTES = 24
"""A row's place in the index of one tag."""
_ARRAY_BYTES = 128
_FEW = 256  # objects


def _objects_bytes(column: Array) -> int:
    """An object that many rows share counts once."""
    cells = column.ravel()
    if len(cells) <= _FEW:
        return sum(map(sys.getsizeof, {id(cell): cell for cell in cells.tolist()}.values()))
    _, firsts = np.unique(np.fromiter(map(id, cells), np.int64, len(cells)), return_index=True)
    return sum(map(sys.getsizeof, cells[firsts])) + 8 * len(firsts)  # sizes are rounded up to 16


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif not (value is None or isinstance(value, int | tuple)):
        for part in (value if isinstance(value, dict) else vars(value)).values():
            yield from _arrays(part)


def array_bytes(value: Any) -> int:
    """What a copy of rows, features or a column takes, since it shares their Python objects."""
    return sum(array.nbytes for array in _arrays(value))


def held_bytes(value: Any) -> int:
    """Of rows, features or a column, with the Python objects that they refer to."""
    return sum(
        _ARRAY_BYTES + array.nbytes + (_objects_bytes(array) if array.dtype == object else 0)
        for array in _arrays(value)
    )


def segment_bytes(rows: Rows) -> int:
    """What raw rows take in a segment, before any encoding or index."""
    size, points = held_bytes(rows) + 2 * _ARRAY_BYTES, rows.points  # it gets ids and a sequence
    if isinstance(points, np.ndarray) and points.ndim == 2:
        size += points.size * np.dtype(kernel_type(points.dtype)).itemsize - points.nbytes
    return size + (ROW_BYTES + TAG_BYTES * len(rows.tags or ())) * len(rows)


def checking_bytes(rows: Rows) -> int:
    """What it takes for a moment to tell their ids, or any column of strings, apart."""
    hashed = rows.ids is not None or any(array.dtype == object for array in _arrays(rows))
    return 64 * len(rows) if hashed else 0


def saving_bytes(rows: Rows) -> int:
    """What writing them to a file takes. Only strings are copied for it."""
    strings = [array for array in _arrays(rows) if array.dtype == object]
    return checking_bytes(rows) + 2 * sum(map(held_bytes, strings))


def merge_bytes(parts: Sequence["Part"], settings: Settings) -> int:
    """What merging takes, beside the parts themselves."""
    count, largest = sum(part.count for part in parts), max(parts, key=lambda part: part.count)
    index = index_footprint(settings, largest.segment.points, count)
    if len(parts) == 1 and largest.alive is None:  # it only gets its index, which is counted
        return beyond_a_piece(index.building) if largest.segment.awaits_index else 0
    shares = [part.segment.size * part.count // max(len(part.segment), 1) for part in parts]
    # Parts with deleted rows are copied without them, and then all are joined.
    copied = sum(size for size, part in zip(shares, parts, strict=True) if part.alive is not None)
    building = index.held + beyond_a_piece(index.building)
    return sum(shares) + max(copied if len(parts) > 1 else 0, building)
