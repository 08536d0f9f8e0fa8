"""Answers brief queries on the event loop. Handing one to a thread costs more than its search."""

import asyncio
from collections.abc import Hashable
from typing import Any

from knnd._transport import merging
from knnd.messages import QueryRequest, QueryResponse
from knnd_server.api.admission import Admission
from knnd_server.service.queries import Queries

MAX_INLINE_BYTES = 1 << 16
"""A longer request is decoded on a thread."""
_TURN_SECONDS = 0.02  # of expected work in one turn of the loop; the rest goes to threads


class InlineQueries:
    """A lone query is answered at once. Those that arrive together are searched together."""

    def __init__(self, queries: Queries, admission: Admission) -> None:
        self._queries, self._admission = queries, admission
        self._loop = asyncio.get_running_loop()
        self._batches: dict[Hashable, list[tuple[QueryRequest, asyncio.Future[Any]]]] = {}
        self._arrivals, self._seconds, self._crowded = 0, 0.0, False

    async def answer(self, request: QueryRequest) -> QueryResponse | None:
        """None where the query is not known to be brief, and must go to a thread."""
        key = merging.likeness(request)
        seconds = self._queries.brief_seconds(key, request) if key else None
        if seconds is None or self._seconds > _TURN_SECONDS:
            return None
        self._admission.check()
        self._arrivals += 1
        self._seconds += seconds
        if self._arrivals == 1:
            self._loop.call_soon(self._end_turn)
            if not self._crowded:
                return self._queries.answer_at_once(key, [request])[0]
        future = self._loop.create_future()
        self._batches.setdefault(key, []).append((request, future))
        return await future  # type: ignore[no-any-return]

    def _end_turn(self) -> None:
        batches, self._crowded = self._batches, self._arrivals > 1
        self._batches, self._arrivals, self._seconds = {}, 0, 0.0
        for key, batch in batches.items():
            try:
                answers = self._queries.answer_at_once(key, [request for request, _ in batch])
            except Exception:  # each then meets its own error on a thread
                answers = [None] * len(batch)
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.done():
                    future.set_result(answer)
