"""One query, from a request to its answer: validate, encode, search, then vote or average."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from knnd.errors import EmptyModel, InvalidInput
from knnd.messages import Neighbors, Output, QueryRequest, QueryResponse
from knnd.settings import OPTIONS
from knnd.values import Array, Features, count_rows, take
from knnd_server.insight import explanation
from knnd_server.insight.conformal_cache import ConformalCache, Purpose
from knnd_server.insight.density import Density
from knnd_server.memory import MemoryAccount
from knnd_server.models.model import Model
from knnd_server.models.own_neighbors import own_neighbors
from knnd_server.models.tags import checked_predicates
from knnd_server.models.tasks import CLASSIFICATION, Task
from knnd_server.predict import conformal
from knnd_server.search import NEIGHBOR_BYTES, PointSet, SearchResult, by_widening
from knnd_server.service.included import Included
from knnd_server.workspace import PIECE_BYTES, Workspace, claim, spans

_PIECE_ROWS, _UNLIMITED_ROWS = 1 << 15, 1 << 13
# The outputs that rest on conformal calibration, and the neighbours that each needs besides k.
_LEAST_NEIGHBORS: dict[int, int] = {
    Output.SET: conformal.BREADTH,
    Output.INTERVAL: conformal.BREADTH,
    Output.NOVELTY: conformal.NOVELTY_NEIGHBORS,
}
_VOTED = {Output.PREDICTION, Output.PROBABILITIES, Output.SET, Output.INTERVAL}
_LISTED = {Output.NEIGHBORS, Output.WITHIN}
_BY_CLASS = {Output.PROBABILITIES, Output.SET}


def _checked_outputs(request: QueryRequest, task: Task) -> set[int]:
    outputs = set(request.outputs or ([Output.NEIGHBORS] if request.stored else task.outputs[:1]))
    for output in outputs.difference(task.outputs):
        if output not in Output:
            raise InvalidInput(f"there is no output number {output}")
        raise InvalidInput(f"a {task.name} model gives no {Output(output).name.lower()}")
    if Output.WITHIN in outputs and not (
        len(outputs) == 1 and request.radius is not None and request.radius >= 0
    ):
        raise InvalidInput(
            "a radius search needs a radius of at least 0, and gives no other output"
        )
    if request.unlimited and (Output.WITHIN not in outputs or request.k):
        raise InvalidInput("unlimited stands in place of k, in a radius search")
    if request.stored and (request.points is not None or outputs != {Output.NEIGHBORS}):
        raise InvalidInput("stored stands in place of points, and gives only neighbours")
    if Output.EXPLANATION in outputs:
        outputs |= {Output.NEIGHBORS, task.outputs[0]}
    if request.include and outputs.isdisjoint(_LISTED):
        raise InvalidInput("include adds columns to neighbours; ask for neighbors, or explain")
    if request.coverage is not None and not 0 < request.coverage < 1:
        raise InvalidInput(f"coverage must be above 0 and below 1, not {request.coverage}")
    if request.precision is not None:
        if task is not CLASSIFICATION or Output.PREDICTION not in outputs:
            raise InvalidInput("precision is for predictions of one label for each row")
        if not 0 < request.precision < 1:
            raise InvalidInput(f"precision must be above 0 and below 1, not {request.precision}")
    return outputs


class QueryPlan:
    """A checked request, bound to one version for all of its rows."""

    def __init__(
        self,
        model: Model,
        request: QueryRequest,
        calibrations: ConformalCache,
        memory: MemoryAccount,
    ) -> None:
        self._workspace = Workspace(memory)
        version = self._version = model.version
        schema, self._request, self._monitor = version.schema, request, model.recall
        self._unseen = model.unseen
        for option in ("k", "weights", "recall"):
            if (value := getattr(request, option)) is not None:
                OPTIONS[option].check(option, value)
        k = request.k or schema.settings.k
        k = self._k = max(version.counters.count, 1) if request.unlimited else k
        self._weighting = request.weights or schema.settings.weights
        predicates = self._predicates = (
            checked_predicates(schema.conditions(request.where), schema.tag_kinds)
            if request.where
            else ()
        )
        outputs = self._outputs = _checked_outputs(request, schema.task)
        if request.stored:
            self._stored = version.live_rows(predicates)
        # A precision rests on what a set does.
        resting = outputs if request.precision is None else outputs | {Output.SET}
        self._width = max(k, *[_LEAST_NEIGHBORS.get(output, 0) for output in resting])
        if not resting.isdisjoint(_LEAST_NEIGHBORS):
            answers = Output.SET in resting or Output.INTERVAL in resting
            purpose = Purpose(k, self._weighting, predicates, request.recall, answers)
            with self._workspace:
                self._conformal = calibrations.get(model, version, purpose)
        if Output.DENSITY in outputs:
            self._density = Density(
                version, predicates, request.method or "gaussian", request.bandwidth, k
            )
        self._classes_key, self._answered, self._listed = request.classes_key, 0, 0
        width, answer = (
            max(min(self._width, version.counters.count), 1),
            8 * version.answer_size,
        )
        by_class = 8 * len(version.classes.values) if outputs & _BY_CLASS else 0
        listing = Output.NEIGHBORS in outputs or Output.WITHIN in outputs
        self._included = Included(version, request.include) if request.include else None
        extra = self._included.row_bytes if self._included else 0
        if Output.EXPLANATION in outputs:
            extra += 8 + 8 * (version.parts[0].segment.points.scratch or schema.encoding.dimensions)
        self.reply_bytes = (width if listing else 3) * (16 + answer + extra) + by_class
        """Roughly the most that one row takes in the reply, besides strings."""
        self.text_bytes = 2 * (width if listing else 1) * version.longest_text
        """The most characters of ids and labels in one row of the reply."""
        neighbor = (
            2 * answer + (NEIGHBOR_BYTES + 32 if Output.WITHIN in outputs else 32) + 3 * extra
        )
        if Output.EXPLANATION in outputs:
            neighbor += explanation.working_bytes(version)
        self._neighbor_bytes = neighbor
        self.working_bytes = width * neighbor + 3 * by_class + self.reply_bytes
        """Roughly what one row takes while it is answered."""

    def _find(self, queries: PointSet, k: int) -> SearchResult:
        version, predicates, recall = self._version, self._predicates, self._request.recall
        if (recall or version.schema.settings.recall) < 1:
            return self._monitor.search(version, queries, k, predicates, recall)
        return version.search(queries, k, predicates)

    def count(self, features: Features | None) -> int:
        """How many rows the answer has."""
        if features is None:
            return len(self._stored) if self._request.stored else 0
        return count_rows(features)

    def pieces(self, features: Features | None) -> Iterable[Features]:
        """The rows, cut so that each piece takes a bounded amount of working memory.

        Each must be answered before the next is taken. Of stored points, they are row numbers.
        """
        if self._request.stored:
            if features is not None or self._answered:
                raise InvalidInput("a query of the stored points is one message, with no points")
            rows = self._stored
            return [rows[span] for span in spans(len(rows), self.working_bytes)] or [rows]
        if features is None:
            raise InvalidInput("a query needs points")
        count, scratch = count_rows(features), self._version.parts[0].segment.points.scratch
        # Any other form of points is first copied as floats.
        ready = type(features) is np.ndarray and features.dtype.kind == "f"
        row_bytes = self.working_bytes + (scratch if ready else 8 * scratch)
        step = max(min(PIECE_BYTES // row_bytes, _PIECE_ROWS), 1)
        if count <= step:
            return [features]
        if self._request.unlimited:
            return self._by_experience(features, step, row_bytes - self.working_bytes)
        return [take(features, slice(first, first + step)) for first in range(0, count, step)]

    def _by_experience(self, features: Features, step: int, point_bytes: int) -> Iterator[Features]:
        """Any row might list every point, but few do. So pieces go by the rows answered so far."""
        first, step = 0, max(step, 32)
        while first < count_rows(features):
            yield take(features, slice(first, first + step))
            usual = self._neighbor_bytes * self._listed // self._answered + point_bytes
            most = min(32 * step, _UNLIMITED_ROWS)
            first, step = first + step, max(min(2 * PIECE_BYTES // (usual + 1), most), 1)

    def answer(self, piece: Features) -> QueryResponse:
        """Pieces must come in order."""
        with self._workspace:
            # The piece is then one row. A radius search claims what it finds.
            if self.working_bytes > PIECE_BYTES and not self._request.unlimited:
                claim(self.working_bytes)
            return self._answer(piece)

    def _answer(self, piece: Features) -> QueryResponse:
        first, encoding = self._answered, self._version.schema.encoding
        if self._request.stored:
            self._answered += len(piece)
            return self._response(self._own(cast(Array, piece)))
        queries = encoding.encode(encoding.select(piece, first), first).as_queries()
        self._answered += len(queries)
        fields = self._within(queries) if Output.WITHIN in self._outputs else self._fields(queries)
        if unseen := encoding.count_unseen(queries):
            self._unseen.update(unseen)
        return self._response(fields)

    def _response(self, fields: dict[str, Any]) -> QueryResponse:
        version = self._version
        if version.schema.task.field == "labels":
            fields["label_type"] = version.schema.task.label_type
            fields["classes_key"] = key = version.classes.key
            if key != self._classes_key:
                fields["classes"], self._classes_key = version.classes.values, key
        return QueryResponse(revision=version.revision, **fields)

    def _neighbors(self, found: SearchResult) -> Neighbors:
        version, task, answers = self._version, self._version.schema.task, dict[str, Any]()
        if self._included:
            answers["columns"] = self._included.columns(found.rows)
        if task.field:
            answers[task.field] = task.for_users(version.answers(found.rows), version.classes)
        return Neighbors(version.gather(found.rows, "rows.ids"), found.distances, **answers)

    def _explained(self, listed: Neighbors, queries: PointSet, found: SearchResult) -> Neighbors:
        version, weights = self._version, None
        if version.schema.task.field:
            weights = version.neighborhoods(found).vote_shares(self._weighting)
        shares = explanation.distance_shares(version, queries, found.rows)
        return dataclasses.replace(listed, weights=weights, shares=shares)

    def _fields(self, queries: PointSet) -> dict[str, Any]:
        version, outputs = self._version, self._outputs
        fields: dict[str, Any] = {}
        if Output.DENSITY in outputs:
            fields["log_density"] = self._density.logs(queries)
            if len(outputs) == 1:
                return fields
        found = self._find(queries, self._width)
        if Output.NEIGHBORS in outputs:
            listed = found if self._width == self._k else found[:, : self._k]
            fields["neighbors"] = self._neighbors(listed)
        if Output.EXPLANATION in outputs:
            fields["neighbors"] = self._explained(fields["neighbors"], queries, found[:, : self._k])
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
            fields["predictions"] = version.schema.task.for_users(predicted, version.classes)
            if (precision := self._request.precision) is not None:
                fields["sure"] = self._conformal.sure(near, predicted, precision)
        if Output.PROBABILITIES in outputs:
            fields["probabilities"] = near.nearest(self._k).shares(self._weighting)
        if Output.SET in outputs:
            fields["sets"] = self._conformal.sets(near, coverage)
        if Output.INTERVAL in outputs:
            low, fields["high"] = self._conformal.intervals(near, coverage)
            fields["low"] = np.where(version.has_negative_targets, low, np.maximum(low, 0))
        return fields

    def _within(self, queries: PointSet) -> dict[str, Any]:
        version, radius, most = self._version, self._request.radius or 0.0, self._k + 1
        if (self._request.recall or version.schema.settings.recall) < 1:
            found = by_widening(self._find, queries, radius, most)
        else:
            found = version.within(queries, radius, most, self._predicates)
        truncated, found = found.counts > self._k, found.nearest(self._k)
        self._listed += len(found.rows)
        claim(len(found.rows) * (self._neighbor_bytes - NEIGHBOR_BYTES))
        listed = self._neighbors(SearchResult(found.rows, found.distances))
        return {"neighbors": listed, "counts": found.counts, "truncated": truncated}

    def _own(self, rows: Array) -> dict[str, Any]:
        version, k = self._version, max(min(self._k, len(self._stored) - 1), 0)
        found = own_neighbors(version, rows, k, self._find)
        return {"neighbors": self._neighbors(found), "ids": version.gather(rows, "rows.ids")}
