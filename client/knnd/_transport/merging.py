"""Merges small requests into one, and splits the reply. Both clients and servers do this."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from knnd._data.outputs import rows_of
from knnd.errors import EmptyModel, InvalidInput
from knnd.messages import STREAM_QUERY, QueryRequest, Rpc, UpsertPointsRequest, UpsertPointsResponse
from knnd.values import Features, Rows, count_rows, join, signature, size_in_bytes

_SMALL_ROWS, _SMALL_BYTES = 16, 1 << 17
REFUSALS = (InvalidInput, EmptyModel)
"""When a merged request meets one of these, its parts are sent again alone, and fail alone."""


def _small(points: Features) -> bool:
    return 0 < count_rows(points) <= _SMALL_ROWS and size_in_bytes(points) <= _SMALL_BYTES


def is_small_query(request: Any) -> bool:
    return type(request) is QueryRequest and request.points is not None and _small(request.points)


def likeness(request: Any) -> Hashable | None:
    """Equal for small requests that can be merged. None for any other."""
    if type(request) is UpsertPointsRequest and request.rows is not None:
        return (request.model, signature(request.rows)) if _small(request.rows.points) else None
    if not is_small_query(request):
        return None
    fields = vars(request).copy()
    fields["points"] = signature(request.points)
    if request.where:
        fields["where"] = tuple(
            (c.tag, c.test, signature(c.values), repr(c.values is None or c.values.tolist()))
            for c in request.where
        )
    return tuple(fields.values())


def likeness_of_call(rpc: Rpc, request: Any) -> Hashable | None:
    """A streamed query has a large reply, in several parts, however few its rows are."""
    return None if rpc is STREAM_QUERY else likeness(request)


def joined(requests: list[Any]) -> Any:
    first = requests[0]
    if len(requests) == 1:
        return first
    if isinstance(first, QueryRequest):
        return dataclasses.replace(first, points=join([request.points for request in requests]))
    rows = Rows.join([request.rows for request in requests])
    return UpsertPointsRequest(first.model, rows, len(rows), first.request_id)


def parted(requests: list[Any], reply: Any) -> list[Any]:
    """The reply to `joined(requests)`, as one for each."""
    if len(requests) == 1:
        return [reply]
    querying = isinstance(requests[0], QueryRequest)
    sizes = (count_rows(each.points if querying else each.rows.points) for each in requests)
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    if querying:
        return [rows_of(reply, slice(*span)) for span in spans]
    return [
        UpsertPointsResponse(None if reply.first_id is None else reply.first_id + start)
        for start, _ in spans
    ]


def together(requests: list[Any], send: Callable[[Any], Any]) -> list[Any]:
    """Each one's reply, or None where it must be sent alone."""
    try:
        return parted(requests, send(joined(requests)))
    except REFUSALS:
        if len(requests) == 1:
            raise
        return [None] * len(requests)
