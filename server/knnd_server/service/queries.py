"""Schedules queries: small ones are merged into batches, and large ones take turns."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator

from knnd._data.outputs import merge
from knnd._transport import merging
from knnd._transport.batcher import Batcher
from knnd.errors import InvalidInput
from knnd.messages import QueryRequest, QueryResponse
from knnd.values import count_rows
from knnd_server.cancellation import check_cancelled, shielded
from knnd_server.insight.conformal_cache import ConformalCache
from knnd_server.limits import MAX_REPLY_BYTES
from knnd_server.memory import in_units
from knnd_server.models.catalog import Catalog
from knnd_server.search import POOL, working_alone
from knnd_server.service.query_plan import QueryPlan

_LARGE_AT_ONCE = 2


class Queries:
    def __init__(self, catalog: Catalog) -> None:
        self.on_batch: Callable[[int], object] = lambda rows: None
        self._catalog, self._conformal = catalog, ConformalCache()
        # Half the cores search. Calls take the others, and batches grow while they wait.
        self._small = Batcher(self._answer_together, lanes=max(POOL.size // 2, 1))
        self._large = threading.Semaphore(_LARGE_AT_ONCE)

    def answer(self, request: QueryRequest) -> QueryResponse:
        if like := merging.likeness(request):  # these never queue behind large ones
            return self._small.submit(like, request) or self._answer(request)
        with self._large, self._catalog.using(request.model):
            check_cancelled()
            return self._answer(request)

    def stream(
        self, first: QueryRequest, requests: Iterable[QueryRequest]
    ) -> Iterator[QueryResponse]:
        with self._catalog.using(first.model) as model:
            plan = QueryPlan(model, first, self._conformal)
            for request in requests:
                for piece in plan.pieces(request.points):
                    self.on_batch(count_rows(piece))
                    with self._large:  # not held while the caller is sending or reading
                        check_cancelled()
                        answer = plan.answer(piece)
                    yield answer

    def _answer(self, request: QueryRequest) -> QueryResponse:
        plan = QueryPlan(self._catalog.get(request.model), request, self._conformal)
        size = 0 if request.points is None else plan.row_bytes * count_rows(request.points)
        if size > MAX_REPLY_BYTES:
            raise InvalidInput(
                f"the reply would take about {in_units(size)}, and one message is limited to "
                f"{in_units(MAX_REPLY_BYTES)}; use StreamQuery, or fewer rows"
            )
        answers = []
        for piece in plan.pieces(request.points):
            self.on_batch(count_rows(piece))
            answers.append(plan.answer(piece))
        return answers[0] if len(answers) == 1 else merge(answers)

    def _answer_together(
        self, _: Hashable, requests: list[QueryRequest]
    ) -> list[QueryResponse | None]:
        if len(requests) == 1:
            return [self._answer(requests[0])]
        with working_alone(), shielded():
            return merging.together(requests, self._answer)
