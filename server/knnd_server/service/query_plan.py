"""One query, from a request to its answer: validate, encode, search, then vote or average."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from knnd.errors import EmptyModel, InvalidInput
from knnd.messages import Neighbors, Output, QueryRequest, QueryResponse
from knnd.settings import checked
from knnd.values import Array, Features, count_rows, take
from knnd_server.insight.conformal_cache import ConformalCache
from knnd_server.insight.density import Density
from knnd_server.models.model import Model
from knnd_server.models.schema import CLASSIFICATION, REGRESSION, SEARCH
from knnd_server.models.tags import checked_predicates
from knnd_server.predict import conformal
from knnd_server.search import PointSet, SearchResult

_PIECE_BYTES = 32 << 20  # of working memory, whatever the size of the batch
_PIECE_ROWS = 1 << 15
_ANY_TASK = (CLASSIFICATION, REGRESSION, SEARCH)
# For each output: the tasks that give it, and how many neighbours it needs besides k.
_NEEDS: dict[int, tuple[tuple[str, ...], int]] = {
    Output.PREDICTION: ((CLASSIFICATION, REGRESSION), 0),
    Output.PROBABILITIES: ((CLASSIFICATION,), 0),
    Output.NEIGHBORS: (_ANY_TASK, 0),
    Output.SET: ((CLASSIFICATION,), conformal.BREADTH),
    Output.INTERVAL: ((REGRESSION,), conformal.BREADTH),
    Output.NOVELTY: (_ANY_TASK, conformal.NOVELTY_NEIGHBORS),
    Output.DENSITY: (_ANY_TASK, 0),
    Output.WITHIN: (_ANY_TASK, 0),
}
_VOTED = {Output.PREDICTION, Output.PROBABILITIES, Output.SET, Output.INTERVAL}
_BY_CLASS = {Output.PROBABILITIES, Output.SET}
_CALIBRATED = {Output.SET, Output.INTERVAL, Output.NOVELTY}


def _checked_outputs(request: QueryRequest, task: str) -> set[int]:
    outputs = set(request.outputs or [Output.NEIGHBORS if task == SEARCH else Output.PREDICTION])
    for output in outputs:
        if output not in _NEEDS:
            raise InvalidInput(f"there is no output number {output}")
        if task not in _NEEDS[output][0]:
            raise InvalidInput(f"a {task} model gives no {Output(output).name.lower()}")
    if Output.WITHIN in outputs and not (
        len(outputs) == 1 and request.radius is not None and request.radius >= 0
    ):
        raise InvalidInput(
            "a radius search needs a radius of at least 0, and gives no other output"
        )
    if request.coverage is not None and not 0 < request.coverage < 1:
        raise InvalidInput(f"coverage must be above 0 and below 1, not {request.coverage}")
    return outputs


class QueryPlan:
    """A checked request, bound to one version for all of its rows."""

    def __init__(self, model: Model, request: QueryRequest, calibrations: ConformalCache) -> None:
        version = self._version = model.version
        schema, self._request, self._monitor = version.schema, request, model.recall
        checked({"k": request.k, "weights": request.weights, "recall": request.recall})
        k = self._k = request.k or schema.settings.k
        self._weighting = request.weights or schema.settings.weights
        predicates = self._predicates = (
            checked_predicates(request.where, schema.tag_kinds) if request.where else ()
        )
        outputs = self._outputs = _checked_outputs(request, schema.task)
        self._width = max(k, *[_NEEDS[output][1] for output in outputs])
        if outputs & _CALIBRATED:
            self._conformal = calibrations.get(
                model, version, k, self._weighting, predicates, request.recall
            )
        if Output.DENSITY in outputs:
            self._density = Density(
                version, predicates, request.method or "gaussian", request.bandwidth, k
            )
        self._classes_key, self._answered = request.classes_key, 0
        per_neighbor = 24 + 8 * math.prod(schema.outputs)
        by_class = 8 * len(version.label_counts) if outputs & _BY_CLASS else 0
        self.row_bytes = per_neighbor * max(min(self._width, version.counters.count), 1) + by_class
        """Roughly what one row's answer takes, while it is worked out and in the reply."""

    def _find(self, queries: PointSet, k: int) -> SearchResult:
        version, predicates, recall = self._version, self._predicates, self._request.recall
        found = version.search(queries, k, predicates, recall)
        if (recall or version.schema.settings.recall) < 1:
            self._monitor.offer(queries, found, lambda some: version.search(some, k, predicates))
        return found

    def answers(
        self, features: Features | None, on_batch: Callable[[int], object]
    ) -> Iterator[QueryResponse]:
        """Answers for the next rows, a bounded piece at a time."""
        if features is None:
            raise InvalidInput("a query needs points")
        version, count = self._version, count_rows(features)
        encoding, scratch = version.schema.encoding, version.parts[0].segment.points.scratch
        step = max(min(_PIECE_BYTES // (self.row_bytes + scratch), _PIECE_ROWS), 1)
        for first in range(0, max(count, 1), step):
            piece = features if count <= step else take(features, slice(first, first + step))
            queries = encoding.encode(
                encoding.select(piece, self._answered), self._answered
            ).as_queries()
            self._answered += len(queries)
            on_batch(len(queries))
            fields = (
                self._within(queries) if Output.WITHIN in self._outputs else self._fields(queries)
            )
            if version.schema.task == CLASSIFICATION:
                fields["classes_key"] = key = version.classes.key
                if key != self._classes_key:
                    fields["classes"], self._classes_key = version.classes.values, key
            yield QueryResponse(revision=version.revision, **fields)

    def _neighbors(self, found: SearchResult) -> Neighbors:
        version = self._version
        ids = version.gather(found.rows, lambda segment: segment.rows.ids)
        answers = version.answers(found.rows)
        if answers is not None and version.schema.task == CLASSIFICATION:
            labels: Any = version.classes.labels(answers)  # spelled out before a user sees them
            return Neighbors(ids, found.distances, labels=labels)
        return Neighbors(ids, found.distances, targets=answers)

    def _fields(self, queries: PointSet) -> dict[str, Any]:
        version, outputs, fields = self._version, self._outputs, dict[str, Any]()
        if Output.DENSITY in outputs:
            fields["log_density"] = self._density.logs(queries)
            if len(outputs) == 1:
                return fields
        found = self._find(queries, self._width)
        if Output.NEIGHBORS in outputs:
            fields["neighbors"] = self._neighbors(found[:, : self._k])
        if Output.NOVELTY in outputs:
            fields["novelty"] = self._conformal.p_values(found.distances)
        if outputs.isdisjoint(_VOTED):
            return fields
        if len(found.rows) and not found.rows.size:
            cause = "no point passes the filter" if self._predicates else "the model has no points"
            raise EmptyModel(f"there is nothing to predict from: {cause}")
        near, coverage = version.neighborhoods(found), self._request.coverage or 0.9
        if Output.PREDICTION in outputs:
            predicted = near.nearest(self._k).predict(self._weighting)
            fields["predictions"] = version.classes.labels(predicted) if near.classes else predicted
        if Output.PROBABILITIES in outputs:
            fields["probabilities"] = near.nearest(self._k).shares(self._weighting)
        if Output.SET in outputs:
            fields["sets"] = self._conformal.sets(near, coverage)
        if Output.INTERVAL in outputs:
            fields["low"], fields["high"] = self._conformal.intervals(near, coverage)
        return fields

    def _within(self, queries: PointSet) -> dict[str, Any]:
        """Asks for ever more neighbours, until the last is outside the radius or one past the
        limit.
        """
        radius, pending, k = self._request.radius, np.arange(len(queries)), 2
        rounds: list[tuple[Array, ...]] = []
        while len(pending) or not rounds:
            k = min(8 * k, self._k + 1)
            found = self._find(queries[pending], k)
            inside = found.distances <= radius
            again = (inside.sum(axis=1) == k) & (k <= self._k)
            owners, ranks = np.nonzero(inside & ~again[:, None])
            rounds.append(
                (pending[owners], ranks, found.rows[owners, ranks], found.distances[owners, ranks])
            )
            pending = pending[again]
        owners, ranks, rows, distances = map(np.concatenate, zip(*rounds, strict=True))
        counts, order = np.bincount(owners, minlength=len(queries)), owners.argsort(kind="stable")
        listed = self._neighbors(SearchResult(rows, distances)[order[ranks[order] < self._k]])
        return {
            "neighbors": listed,
            "counts": np.minimum(counts, self._k),
            "truncated": counts > self._k,
        }
