"""One query, from a request to its answer: validate, encode, search, then vote or average."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from knnd.errors import EmptyModel, InvalidInput
from knnd.messages import Neighbors, Output, QueryRequest, QueryResponse
from knnd.settings import checked
from knnd.values import Features, count_rows, take
from knnd_server.models.model import Model
from knnd_server.models.recall import RecallMonitor
from knnd_server.models.schema import CLASSIFICATION, REGRESSION, SEARCH
from knnd_server.models.tags import Test, checked_tests
from knnd_server.models.version import Version
from knnd_server.predict import votes
from knnd_server.predict.weights import WEIGHTINGS
from knnd_server.search.engine import Found
from knnd_server.search.sparse_points import AnyPoints

_PIECE_BYTES = 32 << 20  # of working memory, whatever the size of the batch
_PIECE_ROWS = 1 << 15
_NEEDS = {
    Output.PREDICTION: (CLASSIFICATION, REGRESSION),
    Output.PROBABILITIES: (CLASSIFICATION,),
    Output.NEIGHBORS: (CLASSIFICATION, REGRESSION, SEARCH),
}


@dataclass(frozen=True)
class Search:
    """Queries that agree on all of this can be searched as one batch."""

    version: Version
    k: int
    tests: tuple[Test, ...]
    recall: float | None
    monitor: RecallMonitor

    def run(self, queries: AnyPoints) -> Found:
        found = self.version.search(queries, self.k, self.tests, self.recall)
        if (self.recall or self.version.schema.settings.recall) < 1:
            self.monitor.offer(queries, found, lambda some: self.version.search(some, self.k, self.tests))
        return found


class Question:
    """A checked request, bound to one version for all of its rows."""

    def __init__(self, model: Model, request: QueryRequest) -> None:
        version = model.version
        schema = version.schema
        given = checked({"k": request.k, "weights": request.weights, "recall": request.recall})
        tests = checked_tests(request.where, schema.tag_kinds) if request.where else ()
        self._version, self._task = version, schema.task
        self._search = Search(version, given.get("k", schema.settings.k), tests, request.recall, model.recall)
        self._weigh = WEIGHTINGS[given.get("weights", schema.settings.weights)]
        default = Output.NEIGHBORS if schema.task == SEARCH else Output.PREDICTION
        self._outputs = request.outputs or (default,)
        for output in self._outputs:
            if output not in _NEEDS:
                raise InvalidInput(f"there is no output number {output}")
            if schema.task not in _NEEDS[Output(output)]:
                raise InvalidInput(f"a {schema.task} model gives no {Output(output).name.lower()}")
        self._classes_key = request.classes_key
        self._answered = 0

    def row_bytes(self) -> int:
        """Roughly what one row's answer takes, while it is worked out and in the reply."""
        version = self._version
        per_neighbor = 24 + 8 * (version.schema.outputs or (1,))[0]
        shares = 8 * len(version.label_counts) * (Output.PROBABILITIES in self._outputs)
        return per_neighbor * max(min(self._search.k, version.counters.count), 1) + shares

    def answers(
        self, features: Features | None, find: Callable[[Search, AnyPoints], Found]
    ) -> Iterator[QueryResponse]:
        """Answers for the next rows, a bounded piece at a time."""
        if features is None:
            raise InvalidInput("a query needs points")
        encoding, count = self._version.schema.encoding, count_rows(features)
        step = max(min(_PIECE_BYTES // (self.row_bytes() + encoding.dimensions), _PIECE_ROWS), 1)
        for first in range(0, max(count, 1), step):
            piece = features if count <= step else take(features, slice(first, first + step))
            queries = encoding.encode(encoding.select(piece, self._answered), self._answered)
            self._answered += len(queries)
            yield self._answer(find(self._search, queries.as_queries()))

    def _answer(self, found: Found) -> QueryResponse:
        version, outputs = self._version, self._outputs
        predictions = probabilities = neighbors = labels = targets = classes = None
        key = ""
        if self._task == CLASSIFICATION:
            ranks = version.classes.ranks[version.gather(found.rows, lambda s: s.label_numbers)]
            names, key = version.classes.values, version.classes.key
            classes, self._classes_key = (None if key == self._classes_key else names), key
        elif self._task == REGRESSION:
            targets = version.gather(found.rows, lambda segment: segment.rows.targets)
        if Output.PREDICTION in outputs or Output.PROBABILITIES in outputs:
            if len(found.rows) and not found.rows.size:
                cause = (
                    "no point passes the filter"
                    if self._search.tests
                    else "the model has no points"
                )
                raise EmptyModel(f"there is nothing to predict from: {cause}")
            weights = self._weigh(found.distances)
            if targets is not None:
                predictions = votes.means(targets, weights)
            elif Output.PREDICTION in outputs:
                predictions = names[votes.winners(ranks, weights, len(names))]
            if Output.PROBABILITIES in outputs:
                probabilities = votes.shares(ranks, weights, len(names))
        if Output.NEIGHBORS in outputs:
            labels = names[ranks] if self._task == CLASSIFICATION else None
            ids = version.gather(found.rows, lambda segment: segment.rows.ids)
            neighbors = Neighbors(ids, found.distances, labels, targets)
        return QueryResponse(predictions, probabilities, neighbors, classes, key, version.revision)


def search_together(search: Search, batches: list[AnyPoints]) -> list[Found]:
    found = search.run(batches[0].join(batches))
    if len(batches) == 1:
        return [found]
    ends = np.cumsum([len(batch) for batch in batches]).tolist()
    return [found[first:last] for first, last in itertools.pairwise([0, *ends])]
