"""Gathers a stream of requests into one, in memory that the server owns."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Column, Rows, Sparse, join, size_in_bytes
from knnd_server.features.arrays import kernel_type
from knnd_server.limits import MAX_POINTS, MAX_REQUEST_ID, MemoryBudget

_HELD_PER_BYTE = 1.5  # the rows and their index
_HELD_PER_ROW = 64


def first_of(requests: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """A stream's first request, and the whole stream."""
    rest = iter(requests)
    for first in rest:
        if len(getattr(first, "request_id", "")) > MAX_REQUEST_ID:
            raise InvalidInput(f"a request id can have {MAX_REQUEST_ID} characters")
        return first, itertools.chain([first], rest)
    raise InvalidInput("the stream holds no message")


def _counted(parts: Iterable[Any], total: int, declared: bool) -> Iterator[Any]:
    """gRPC can report a broken stream as a finished one, so only the count proves it whole."""
    received = 0
    for part in parts:
        if part is None:
            raise InvalidInput("every message of an upload must hold its rows or ids")
        received += len(part)
        if received > total:
            raise InvalidInput(f"the stream holds more rows than its total_rows of {total}")
        yield part
        if declared and received == total:  # waiting for the stream to end would cost a round trip
            return
    if received < total:
        raise InvalidInput(f"the stream ended after {received} of its {total} rows")


def _total(first: Any, part: Any) -> int:
    total: int = first.total_rows or (0 if part is None else len(part))
    if not 0 <= total <= MAX_POINTS:
        raise InvalidInput(f"total_rows must be from 0 to {MAX_POINTS:,}, not {total:,}")
    return total


def _layout(value: Any) -> Any:
    """What must be the same in every message of an upload."""
    if isinstance(value, np.ndarray):
        return value.shape[1:], value.dtype if value.ndim == 2 else None
    if isinstance(value, Sparse):
        return value.width
    if value is None:
        return None
    return {n: _layout(v) for n, v in (value if isinstance(value, dict) else vars(value)).items()}


def _own(value: Any) -> Any:
    """A copy, since an embedded caller may change its arrays afterwards."""
    if isinstance(value, dict):
        return {name: _own(column) for name, column in value.items()}
    if isinstance(value, Rows | Sparse):
        return type(value)(*map(_own, vars(value).values()))
    return value.copy() if isinstance(value, np.ndarray) else value


def _checked_rows(first: Any, requests: Iterable[Any], total: int) -> Iterator[Rows]:
    for part in _counted((request.rows for request in requests), total, bool(first.total_rows)):
        part.check_lengths()
        if _layout(part) != _layout(first.rows):
            raise InvalidInput("every message of an upload must hold the same columns and types")
        yield part


@contextlib.contextmanager
def gathered_rows(first: Any, requests: Iterable[Any], budget: MemoryBudget) -> Iterator[Rows]:
    """All the rows of an upload. Their memory stays reserved while the block runs."""
    opening, total = first.rows, _total(first, first.rows)
    if opening is None or (total and not len(opening)):
        raise InvalidInput("the first message of an upload must hold rows")
    points, per_row = opening.points, size_in_bytes(opening) / max(len(opening), 1)
    dense = isinstance(points, np.ndarray) and points.ndim == 2
    if dense:
        widening = np.dtype(kernel_type(points.dtype)).itemsize - points.itemsize
        per_row += widening * points.shape[1]
    with budget.reserve(int(total * (per_row * _HELD_PER_BYTE + _HELD_PER_ROW))):
        # A matrix is filled in place, so that it is never held twice.
        matrix = np.empty((total, points.shape[1]), kernel_type(points.dtype)) if dense else None
        parts, filled = [], 0
        for part in _checked_rows(first, requests, total):
            if matrix is not None:
                matrix[filled : filled + len(part)] = part.points
                filled += len(part)
                part = dataclasses.replace(part, points=np.empty((len(part), 0)))
            parts.append(part)
        rows = _own(parts[0]) if len(parts) == 1 else Rows.join(parts)
        del parts
        yield rows if matrix is None else dataclasses.replace(rows, points=matrix)


def pieces_of(first: Any, requests: Iterable[Any], budget: MemoryBudget) -> Iterator[Rows]:
    """An upload's rows as they come, for a model that keeps their points elsewhere."""
    total = _total(first, first.rows)
    with budget.reserve(total * _HELD_PER_ROW):
        yield from _checked_rows(first, requests, total)


def gathered_ids(first: Any, requests: Iterable[Any], budget: MemoryBudget) -> Column:
    total = _total(first, first.ids)
    with budget.reserve(total * _HELD_PER_ROW):
        parts = list(_counted((request.ids for request in requests), total, bool(first.total_rows)))
        if any(part.ndim != 1 for part in parts):
            raise InvalidInput("ids must have one dimension")
        return join(parts)  # type: ignore[no-any-return]
