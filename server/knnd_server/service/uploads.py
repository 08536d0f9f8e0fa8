"""Gathers a stream of requests into one, in memory that the server owns."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Column, Rows, Sparse, join, size_in_bytes
from knnd_server.cancellation import check_cancelled
from knnd_server.features.arrays import kernel_type
from knnd_server.limits import MAX_POINTS, MAX_REQUEST_ID
from knnd_server.memory import MemoryAccount, Reservation
from knnd_server.models.footprint import ROW_BYTES, array_bytes, held_bytes, segment_bytes
from knnd_server.workspace import beyond_a_piece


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
        check_cancelled()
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


def _without_kept(rows: Rows) -> Rows:
    return dataclasses.replace(rows, kept=None)


def gathered_rows(
    first: Any,
    requests: Iterable[Any],
    room: Reservation,
    beside: int = 0,
    pack: Callable[[Rows], Rows] = _without_kept,
) -> Rows:
    """All the rows of an upload. `room` grows as they arrive, and `pack` stores their kept columns.

    An upload that could not fit `beside` its model is refused on its first message.
    """
    opening, total = first.rows, _total(first, first.rows)
    if opening is None or (total and not len(opening)):
        raise InvalidInput("the first message of an upload must hold rows")
    # Shared strings and arrays' headers make a short message a poor guide to the rest.
    least = size_in_bytes(_without_kept(opening)) + ROW_BYTES * len(opening)
    room.account.require(least * total // max(len(opening), 1), beside)
    # Matrices are filled in place, so that they are never held twice. Their pages cost nothing yet.
    matrices: dict[str, Any] = {}
    if isinstance(points := opening.points, np.ndarray) and points.ndim == 2:
        matrices["points"] = np.empty((total, points.shape[1]), kernel_type(points.dtype))
    if (
        (targets := opening.targets) is not None
        and targets.ndim == 2
        and targets.dtype.kind in "biuf"
    ):
        matrices["targets"] = np.empty((total, targets.shape[1]))
    parts, filled, joined = [], 0, 0
    for part in map(pack, _checked_rows(first, requests, total)):
        blanks: dict[str, Any] = dict.fromkeys(matrices, np.empty((len(part), 0)))
        rest = dataclasses.replace(part, **blanks)
        span, size = slice(filled, filled + len(part)), segment_bytes(rest)
        room.resize(room.size + size + sum(matrix[span].nbytes for matrix in matrices.values()))
        for field, matrix in matrices.items():
            matrix[span] = getattr(part, field)
        parts.append(rest)
        filled, joined = span.stop, joined + array_bytes(rest)
    with room.account.reserve(beyond_a_piece(joined)):
        return dataclasses.replace(
            _own(parts[0]) if len(parts) == 1 else Rows.join(parts), **matrices
        )


def pass_over(first: Any, requests: Iterable[Any]) -> None:
    """Reads an upload to its end, and keeps none of it."""
    for _ in _checked_rows(first, requests, _total(first, first.rows)):
        pass


def pieces_of(
    first: Any, requests: Iterable[Any], room: Reservation, pack: Callable[[Rows], Rows]
) -> Iterator[Rows]:
    """An upload's rows as they come, for a model that keeps their points elsewhere."""
    for part in map(pack, _checked_rows(first, requests, _total(first, first.rows))):
        room.resize(
            room.size + segment_bytes(dataclasses.replace(part, points=np.empty((len(part), 0))))
        )
        yield part


@contextlib.contextmanager
def gathered_ids(first: Any, requests: Iterable[Any], memory: MemoryAccount) -> Iterator[Column]:
    total, parts = _total(first, first.ids), []
    with memory.reserve(0, essential=True) as room:
        for part in _counted((request.ids for request in requests), total, bool(first.total_rows)):
            if part.ndim != 1:
                raise InvalidInput("ids must have one dimension")
            room.resize(room.size + held_bytes(part) + ROW_BYTES * len(part))
            parts.append(part)
        yield join(parts)
