"""Each route: the call of the service that its body stands for, and the body of its reply."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd import messages as m
from knnd._data import inputs, stand_ins
from knnd._data.json_values import write_rows, write_values
from knnd.errors import InvalidInput, show_all
from knnd.values import Column, Rows, kind_of, objects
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


def _conditions(
    where: dict[str, Any] | None, schema: Schema, read: Any = inputs.as_conditions
) -> Any:
    def typed(tag: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {test: typed(tag, values) for test, values in value.items()}
        cells = value if isinstance(value, list) else [value]
        return read_values(cells, schema.tag_kinds.get(tag, ""), f"tag {tag!r}")

    return () if where is None else read({tag: typed(tag, v) for tag, v in where.items()})


def _ids(ids: list[Any] | None, schema: Schema) -> Column | None:
    kind = "integer" if schema.id_kind == COUNTED else schema.id_kind
    return None if ids is None else inputs.as_column(read_values(ids, kind, "ids"), "ids")


def _query(output: m.Output) -> Callable[[str, bodies.Query, Schema], m.QueryRequest]:
    def read(name: str, body: bodies.Query, schema: Schema) -> m.QueryRequest:
        stored, where = len(body.rows) == 0, _conditions(body.where, schema)
        points = None if stored else read_rows(body.rows, schema.encoding)
        k, weights, recall = body.k, body.weights, body.recall
        wanted = getattr(body, "include", None)
        include = inputs.as_names(output is m.Output.EXPLANATION if wanted is None else wanted)
        coverage = getattr(body, "coverage", None)
        covering = m.Output.SET if schema.task.field == "labels" else m.Output.INTERVAL
        return m.QueryRequest(
            name,
            points,
            (output,) if coverage is None else (output, covering),
            k,
            weights,
            where,
            recall=recall,
            include=include,
            stored=stored,
            coverage=coverage,
            precision=getattr(body, "precision", None),
        )

    return read


def _columns(given: Any, kinds: dict[str, str], noun: str, overwriting: bool) -> Any:
    """Tags or kept columns, from a list for each or a record for each row."""
    if isinstance(given, list):
        names = dict.fromkeys(name for record in given for name in record)
        for row, record in enumerate(given if overwriting else ()):
            # In a column it would be null, which clears what an overwrite should keep.
            if absent := [name for name in names if name not in record]:
                raise InvalidInput(
                    f"row {row} lacks the {noun} {show_all(absent)}, which other rows give; with "
                    f"ids, every row must name the same {noun}s, and null clears one"
                )
        given = {name: [record.get(name) for record in given] for name in names}
    return (
        None
        if not given
        else {
            name: read_values(cells, kinds.get(name, ""), f"{noun} {name!r}")
            for name, cells in given.items()
        }
    )


def _values(body: bodies.Upsert | bodies.Update, schema: Schema) -> dict[str, Any]:
    labels, known, overwriting = body.labels, schema.vocabulary.values, body.ids is not None
    if labels is not None and not schema.settings.multilabel:
        labels = read_values(labels, kind_of(known) if len(known) else "", "labels")
    return {
        "multilabel": schema.settings.multilabel,
        "labels": labels,
        "targets": body.targets,
        "tags": _columns(body.tags, schema.tag_kinds, "tag", overwriting),
        "keep": _columns(body.keep, schema.kept_kinds, "kept column", overwriting),
        "sample_weight": body.sample_weight,
    }


def _upsert(name: str, body: bodies.Upsert, schema: Schema) -> m.UpsertPointsRequest:
    points, ids = read_rows(body.rows, schema.encoding), _ids(body.ids, schema)
    rows = inputs.as_rows(points, ids=ids, **_values(body, schema))
    return m.UpsertPointsRequest(name, schema.completed(rows), len(rows), body.request_id)


def _update(name: str, body: bodies.Update, schema: Schema) -> m.UpdatePointsRequest:
    rows = inputs.as_changes(_ids(body.ids, schema), **_values(body, schema))
    return m.UpdatePointsRequest(name, rows, len(rows), body.request_id)


def _upserted(request: m.UpsertPointsRequest, replies: list[Any]) -> bodies.Upserted:
    assert request.rows is not None
    if (ids := request.rows.ids) is None:
        ids = np.arange(len(request.rows)) + (replies[0].first_id or 0)
    return bodies.Upserted(write_values(ids))


def _delete(name: str, body: bodies.Delete, schema: Schema) -> m.DeletePointsRequest:
    ids, where = _ids(body.ids, schema), _conditions(body.where, schema, inputs.as_removal)
    return m.DeletePointsRequest(name, ids, len(body.ids or ()), body.request_id, where)


def _get(name: str, body: bodies.Get, schema: Schema) -> m.GetPointsRequest:
    ids, where = _ids(body.ids, schema), _conditions(body.where, schema)
    return m.GetPointsRequest(name, ids, len(body.ids or ()), where, body.sample)


def _points(_: Any, replies: list[m.GetPointsResponse]) -> bodies.Points:
    rows = Rows.join([reply.rows for reply in replies])
    labels = _answers(rows.labels, replies[0])
    values = rows.ids, labels, rows.targets, rows.tags, rows.sample_weight, rows.kept
    return bodies.Points(write_rows(rows.points), *map(_written, values))


def _answers(values: Any, reply: Any) -> Any:
    """Lists of labels are made ready for JSON here, and anything else is left for `_written`."""
    if reply.label_type is None or values is None:
        return values
    lists = stand_ins.restored(values, reply.label_type)
    cells = [write_values(inputs.as_column(each, "labels")) for each in lists.ravel()]
    return objects(cells).reshape(lists.shape).tolist()


def _written(value: Any) -> Any:
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return {name: write_values(column) for name, column in value.items()} or None
    return write_values(value)


def _neighbors(_: Any, replies: list[Any]) -> bodies.Graph:
    found = replies[0].neighbors
    labels = _answers(found.labels, replies[0])
    values = found.ids, found.distances, labels, found.targets, found.columns
    return bodies.Graph(*map(_written, (*values, replies[0].ids)))


def _explanation(_: Any, replies: list[Any]) -> bodies.Explanation:
    found, predictions = replies[0].neighbors, _answers(replies[0].predictions, replies[0])
    values = *(vars(found) | {"labels": _answers(found.labels, replies[0])}).values(), predictions
    return bodies.Explanation(*map(_written, values))


def _described(info: m.ModelInfo) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(info, classes=None))
    return fields | {"classes": write_values(info.classes)}


def _predictions(_: Any, replies: list[Any]) -> bodies.Predictions:
    reply, sets = replies[0], None
    found = _written(_answers(reply.predictions, reply))
    if reply.sure is not None:
        found = [own if sure else None for own, sure in zip(found, reply.sure, strict=True)]
    if reply.sets is not None:
        classes = write_values(reply.classes)
        sets = [list(itertools.compress(classes, inside)) for inside in reply.sets.tolist()]
    return bodies.Predictions(found, sets, _written(reply.low), _written(reply.high))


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
        bodies.Predict,
        bodies.Predictions,
        _query(m.Output.PREDICTION),
        _predictions,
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
        "Gives each row's nearest stored points or, with no rows, each stored point's.",
        m.QUERY,
        bodies.GraphQuery,
        bodies.Graph,
        _query(m.Output.NEIGHBORS),
        _neighbors,
    ),
    MODELS + "/{name}/explain": Route(
        "Gives each row's prediction, and the neighbours behind it.",
        m.QUERY,
        bodies.NeighborQuery,
        bodies.Explanation,
        _query(m.Output.EXPLANATION),
        _explanation,
    ),
    MODELS + "/{name}/upsert": Route(
        "Adds points, or overwrites those whose ids exist.",
        m.UPSERT_POINTS,
        bodies.Upsert,
        bodies.Upserted,
        _upsert,
        _upserted,
    ),
    MODELS + "/{name}/update": Route(
        "Changes what is stored with existing points.",
        m.UPDATE_POINTS,
        bodies.Update,
        bodies.Updated,
        _update,
        lambda _, replies: bodies.Updated(replies[0].updated),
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
