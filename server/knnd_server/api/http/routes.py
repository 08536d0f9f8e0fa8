"""Each route: the call of the service that its body stands for, and the body of its reply."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd import messages as m
from knnd._data import inputs
from knnd._data.json_values import write_rows, write_values
from knnd.errors import InvalidInput, show_all
from knnd.values import Column, Rows, kind_of
from knnd_server.api.http import bodies
from knnd_server.api.http.values import read_rows, read_values
from knnd_server.models.schema import COUNTED, Schema

MODELS = "/v1/models"


@dataclass(frozen=True)
class Route:
    summary: str
    rpc: m.Rpc
    body: type | None
    """A route with a body is a POST, and one without is a GET."""
    reply: type
    read: Callable[[str, Any, Schema], Any]
    """From the model's name, the body and the model's schema, to the service's request."""
    write: Callable[[Any, list[Any]], Any]
    """From that request and the service's replies, to the reply's body."""


def _conditions(where: dict[str, Any] | None, schema: Schema) -> tuple[m.Condition, ...]:
    def typed(tag: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {test: typed(tag, values) for test, values in value.items()}
        cells = value if isinstance(value, list) else [value]
        return read_values(cells, schema.tag_kinds.get(tag, ""), f"tag {tag!r}")

    return inputs.as_conditions({tag: typed(tag, v) for tag, v in where.items()}) if where else ()


def _ids(ids: list[Any] | None, schema: Schema) -> Column | None:
    kind = "integer" if schema.id_kind == COUNTED else schema.id_kind
    return None if ids is None else inputs.as_column(read_values(ids, kind, "ids"), "ids")


def _query(output: m.Output) -> Callable[[str, bodies.Query, Schema], m.QueryRequest]:
    def read(name: str, body: bodies.Query, schema: Schema) -> m.QueryRequest:
        points, where = read_rows(body.rows, schema.encoding), _conditions(body.where, schema)
        k, weights, recall = body.k, body.weights, body.recall
        return m.QueryRequest(name, points, (output,), k, weights, where, recall=recall)

    return read


def _upsert(name: str, body: bodies.Upsert, schema: Schema) -> m.UpsertPointsRequest:
    labels, known = body.labels, schema.vocabulary.values
    if labels is not None:
        labels = read_values(labels, kind_of(known) if len(known) else "", "labels")
    tags: Any = body.tags
    if isinstance(tags, list):
        names = dict.fromkeys(tag for record in tags for tag in record)
        for row, record in enumerate(tags if body.ids is not None else ()):
            # In a column it would be null, which clears a tag that an overwrite should keep.
            if absent := [tag for tag in names if tag not in record]:
                raise InvalidInput(
                    f"row {row} lacks the tag {show_all(absent)}, which other rows give; with ids, "
                    "every row must name the same tags, and null clears one"
                )
        tags = {tag: [record.get(tag) for record in tags] for tag in names}
    if tags is not None:
        kinds = schema.tag_kinds
        tags = {t: read_values(cells, kinds.get(t, ""), f"tag {t!r}") for t, cells in tags.items()}
    rows = inputs.as_rows(
        read_rows(body.rows, schema.encoding),
        labels=labels,
        targets=body.targets,
        ids=_ids(body.ids, schema),
        tags=tags,
    )
    return m.UpsertPointsRequest(name, schema.completed(rows), len(rows), body.request_id)


def _upserted(request: m.UpsertPointsRequest, replies: list[Any]) -> bodies.Upserted:
    assert request.rows is not None
    if (ids := request.rows.ids) is None:
        ids = np.arange(len(request.rows)) + (replies[0].first_id or 0)
    return bodies.Upserted(write_values(ids))


def _delete(name: str, body: bodies.Delete, schema: Schema) -> m.DeletePointsRequest:
    return m.DeletePointsRequest(name, _ids(body.ids, schema), len(body.ids), body.request_id)


def _get(name: str, body: bodies.Get, schema: Schema) -> m.GetPointsRequest:
    ids, where = _ids(body.ids, schema), _conditions(body.where, schema)
    return m.GetPointsRequest(name, ids, len(body.ids or ()), where, body.sample)


def _points(_: Any, replies: list[m.GetPointsResponse]) -> bodies.Points:
    rows = Rows.join([reply.rows for reply in replies])
    tags = {tag: write_values(column) for tag, column in (rows.tags or {}).items()}
    ids, labels, targets = map(write_values, (rows.ids, rows.labels, rows.targets))
    return bodies.Points(write_rows(rows.points), ids, labels, targets, tags or None)


def _described(info: m.ModelInfo) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(info, classes=None))
    return fields | {"classes": write_values(info.classes)}


def _probabilities(_: Any, replies: list[Any]) -> bodies.Probabilities:
    return bodies.Probabilities(write_values(replies[0].classes), replies[0].probabilities.tolist())


ROUTES = {
    MODELS: Route(
        "Lists every model.",
        m.LIST_MODELS,
        None,
        bodies.Models,
        lambda *_: m.Empty(),
        lambda _, replies: {"models": [_described(info) for info in replies[0].models]},
    ),
    MODELS + "/{name}": Route(
        "Describes a model.",
        m.GET_MODEL,
        None,
        bodies.Model,
        lambda name, *_: m.ModelRequest(name),
        lambda _, replies: _described(replies[0].info),
    ),
    MODELS + "/{name}/predict": Route(
        "Gives each row's label or target.",
        m.QUERY,
        bodies.Query,
        bodies.Predictions,
        _query(m.Output.PREDICTION),
        lambda _, replies: bodies.Predictions(write_values(replies[0].predictions)),
    ),
    MODELS + "/{name}/predict_proba": Route(
        "Gives each class's share of each row's vote.",
        m.QUERY,
        bodies.Query,
        bodies.Probabilities,
        _query(m.Output.PROBABILITIES),
        _probabilities,
    ),
    MODELS + "/{name}/neighbors": Route(
        "Gives each row's nearest stored points.",
        m.QUERY,
        bodies.Query,
        bodies.Neighbors,
        _query(m.Output.NEIGHBORS),
        lambda _, replies: bodies.Neighbors(
            *map(write_values, vars(replies[0].neighbors).values())
        ),
    ),
    MODELS + "/{name}/upsert": Route(
        "Adds points, or overwrites those whose ids exist.",
        m.UPSERT_POINTS,
        bodies.Upsert,
        bodies.Upserted,
        _upsert,
        _upserted,
    ),
    MODELS + "/{name}/delete": Route(
        "Removes points.",
        m.DELETE_POINTS,
        bodies.Delete,
        bodies.Deleted,
        _delete,
        lambda _, replies: bodies.Deleted(replies[0].deleted),
    ),
    MODELS + "/{name}/get": Route(
        "Reads points back.", m.GET_POINTS, bodies.Get, bodies.Points, _get, _points
    ),
}
