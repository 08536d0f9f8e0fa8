"""Schedules queries: small ones are merged into batches, and large ones take turns."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

from knnd._data.outputs import merge, rows_of
from knnd._transport import merging
from knnd._transport.batcher import Batcher
from knnd.errors import InvalidInput
from knnd.messages import QueryRequest, QueryResponse
from knnd.values import count_rows
from knnd_server.cancellation import acquired, shielded
from knnd_server.features.embedders import check_allowed
from knnd_server.insight.conformal_cache import ConformalCache
from knnd_server.limits import MAX_REPLY_BYTES
from knnd_server.memory import in_units
from knnd_server.models.catalog import Catalog
from knnd_server.models.model import Model
from knnd_server.nonblocking import THIS_THREAD, WouldBlock
from knnd_server.search import POOL, working_alone
from knnd_server.service.brief import BriefQueries
from knnd_server.service.query_plan import QueryPlan
from knnd_server.service.replies import COPIES, SMALL_REPLY, reserved_for_sending
from knnd_server.workspace import NO_ROOM, PIECE_BYTES, uneven_spans

_LARGE_AT_ONCE = 2


def _bounded(answer: QueryResponse) -> Iterator[QueryResponse]:
    """In parts, where a radius search has found more than its piece was sized for."""
    if answer.counts is None or 16 * answer.counts.sum() <= PIECE_BYTES:
        yield answer
        return
    for rows, _ in uneven_spans(16 * answer.counts.cumsum()):
        part = rows_of(answer, rows)
        yield dataclasses.replace(part, classes=None) if rows.start else part


class Queries:
    def __init__(self, catalog: Catalog, embedders: Collection[str] | None) -> None:
        self._embedders = embedders
        self.on_batch: Callable[[int], object] = lambda rows: None
        self._catalog, self.conformal = catalog, ConformalCache()
        self._memory = catalog.memory
        # Half the cores search. Calls take the others, and batches grow while they wait.
        self._small = Batcher(self._answer_together, lanes=max(POOL.size // 2, 1))
        self._brief = BriefQueries()
        self._large = threading.Semaphore(_LARGE_AT_ONCE)

    def answer(self, request: QueryRequest) -> QueryResponse:
        # Ctrl-C can stop the main thread anywhere, and a batch that it led would never end.
        if threading.get_ident() == threading.main_thread().ident and merging.is_small_query(
            request
        ):
            return self._answer(request)
        if like := merging.likeness(request):  # these never queue behind large ones
            return self._small.submit(like, request) or self._answer(request)
        with acquired(self._large):
            return self._answer(request)

    def brief_seconds(self, key: Hashable, request: QueryRequest) -> float | None:
        """How long a small query should take. None unless it is known to be brief."""
        if request.points is None or (model := self._catalog.peek(request.model)) is None:
            return None
        return self._brief.seconds(key, model.version, count_rows(request.points))

    def answer_at_once(
        self, key: Hashable, requests: list[QueryRequest]
    ) -> list[QueryResponse | None]:
        """For the event loop. None stands for each request that must go to a thread after all."""
        THIS_THREAD.forbidden = True
        try:
            with working_alone():  # a helper thread would not know that it must not block
                return self._answer_together(key, requests)
        except WouldBlock:
            self._brief.forget(key)
            return [None] * len(requests)
        finally:
            THIS_THREAD.forbidden = False

    def stream(
        self, first: QueryRequest, requests: Iterable[QueryRequest]
    ) -> Iterator[QueryResponse]:
        with self._catalog.using(first.model) as model:
            plan = self._plan(model, first)
            for request in requests:
                for piece in plan.pieces(request.points):
                    self.on_batch(count_rows(piece))
                    with acquired(self._large):  # not held while the caller is sending or reading
                        answer = plan.answer(piece)
                    yield from _bounded(answer)

    def _plan(self, model: Model, request: QueryRequest) -> QueryPlan:
        check_allowed(model.version.schema.settings.embed, self._embedders)
        return QueryPlan(model, request, self.conformal, self._memory)

    def _answer(self, request: QueryRequest) -> QueryResponse:
        model = self._catalog.get(request.model)
        with model.in_use():  # or it might be unloaded to make room for its own query
            return self._reply(self._plan(model, request), request)

    def _reply(self, plan: QueryPlan, request: QueryRequest) -> QueryResponse:
        rows = plan.count(request.points)
        if rows * (plan.working_bytes + plan.text_bytes) <= SMALL_REPLY:
            return self._whole(plan, request)
        if (size := rows * plan.reply_bytes) > MAX_REPLY_BYTES:
            raise InvalidInput(
                f"the reply would take about {in_units(size)}, and one message is limited to "
                f"{in_units(MAX_REPLY_BYTES)}; use StreamQuery, or fewer rows"
            )
        piece = min(rows * plan.working_bytes, PIECE_BYTES)  # any number of these may run at once
        with self._memory.reserve(max(COPIES * size, piece), essential=True):
            reply = self._whole(plan, request)
        return reserved_for_sending(reply, self._memory)

    def _whole(self, plan: QueryPlan, request: QueryRequest) -> QueryResponse:
        answers = []
        for piece in plan.pieces(request.points):
            self.on_batch(count_rows(piece))
            answers.append(plan.answer(piece))
        return answers[0] if len(answers) == 1 else merge(answers)

    def _answer_together(
        self, key: Hashable, requests: list[QueryRequest]
    ) -> list[QueryResponse | None]:
        version = self._catalog.get(requests[0].model).version
        THIS_THREAD.blocked, start = False, time.thread_time()
        answers: list[QueryResponse | None] = [None] * len(requests)
        if len(requests) == 1:
            answers = [self._answer(requests[0])]
        else:
            with working_alone(), shielded(), contextlib.suppress(*NO_ROOM):  # each may fit alone
                answers = merging.together(requests, self._answer)
        if answers[0] is not None and not THIS_THREAD.blocked:
            rows = sum(count_rows(each.points) for each in requests if each.points is not None)
            self._brief.record(key, version, rows, time.thread_time() - start)
        return answers
