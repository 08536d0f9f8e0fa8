"""The methods of a fitted model: predict, neighbors, upsert, delete, evaluate and the rest."""

import functools
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from knnd import messages as m
from knnd import results
from knnd._data import inputs, roles, stand_ins
from knnd._data.outputs import merge, presented
from knnd._files.exports import destination, write_export
from knnd._transport.calls import Call, operation, single
from knnd.errors import InvalidInput, show
from knnd.messages import ModelInfo, Neighbors, Output, QueryResponse
from knnd.results import Explanation, Within
from knnd.settings import OPTIONS, checked
from knnd.values import Array, Rows, count_rows, size_in_bytes

Where = Mapping[str, Any] | None

# A small query goes as one message, which is quicker than opening a stream.
_UNARY_ROWS, _UNARY_BYTES, _UNARY_NEIGHBORS = 256, 1 << 20, 1 << 16


_UNARY_INCLUDED = 256  # neighbours, whose columns can be of any size
_EXTRAS = {
    "coverage": float,
    "bandwidth": float,
    "radius": float,
    "precision": float,
    "method": str,
}


def _plain(name: str, value: Any) -> Any:
    try:
        return None if value is None else _EXTRAS[name](value)
    except (TypeError, ValueError):
        raise InvalidInput(f"{name} must be a number, not {show(value)}") from None


def request_id() -> str:
    return m.RANDOM_ID + secrets.token_hex(12)


def _restoring(run: Callable[[Call[Any]], Any], types: tuple[str, str], call: Call[Any]) -> Any:
    """Makes a call whose ids and labels come back in the types that they were given in."""

    def finish(replies: Iterable[Any]) -> Any:
        return call.finish(stand_ins.restored_reply(reply, *types) for reply in replies)

    return run(Call(call.rpc, call.request, finish))


def _output(given: Any) -> Output:
    try:
        return Output[given.upper()] if isinstance(given, str) else Output(given)
    except (KeyError, ValueError):
        names = ", ".join(output.name.lower() for output in Output)
        raise InvalidInput(f"there is no output {show(given)}; the outputs are {names}") from None


class BaseModel:
    """The methods of `knnd.Model` and `knnd.aio.Model`.

    `X` and `Q` are arrays, tables with named columns or lists of strings, one point to a row.
    Queries take these options:

    k, weights, recall
        Override the model's settings for this call.
    where
        Only points whose tags pass can be neighbours. A tag takes a value, a list of values, or a
        range such as `{">=": 10, "<": 20}`.
    include
        Where neighbours are returned: kept columns, tags or features to return with them, as
        `columns`. True stands for all, and "points" for features that have no names.
    """

    def __init__(self, run: Callable[[Call[Any]], Any], info: ModelInfo) -> None:
        self._send, self._settings = run, info.settings
        self._names = roles.recorded(info.settings, info.task)
        self._multilabel = info.settings.multilabel
        types = (
            info.settings.id_type,
            stand_ins.LIST if self._multilabel else info.settings.label_type,
        )
        self._run = functools.partial(_restoring, run, types) if any(types) else run
        info = stand_ins.restored_reply(info, *types) if any(types) else info
        self.name, self._k = info.name, info.settings.k
        self._columns = [column.name for column in info.columns if column.kind != "ignored"]
        self.revision = info.revision
        """The revision of the data that gave the latest reply."""
        self.condensation: m.Condensation | None = None
        """On the handle that `condense` returns."""
        self._classes: tuple[str, Array | None] = "", presented(info.classes)

    def __repr__(self) -> str:
        return f"<knnd model {self.name!r}>"

    @property
    def classes(self) -> Array | None:
        """The sorted labels, as of the latest reply. None unless the model classifies."""
        return self._classes[1]

    def _rows(self, X: Any, **given: Any) -> Rows:
        """What is not given is looked for among the columns, under the names that it had at fit."""
        return roles.read(
            X, given, self._names, self._settings.decimal, self._columns, self._multilabel
        )[0]

    def _query[Result](
        self,
        Q: Any,
        outputs: tuple[int, ...],
        options: dict[str, Any],
        pick: Callable[[QueryResponse], Result],
    ) -> Call[Result]:
        where = inputs.as_conditions(options.pop("where", None))
        extras = {name: _plain(name, options.pop(name)) for name in _EXTRAS if name in options}
        if "include" in options:
            extras["include"] = inputs.as_names(options.pop("include"))
        if Output.WITHIN in outputs and "limit" in options:
            options["k"] = limit = options.pop("limit")
            if limit is not None:
                OPTIONS["k"].check("limit, unless it is None,", limit)
            extras["unlimited"] = limit is None
        for name in options.keys() - {"k", "weights", "recall"}:
            raise InvalidInput(f"a query takes k, weights, recall, where and include, not {name!r}")
        key, classes = self._classes
        if Q is None and outputs == (Output.NEIGHBORS,):
            points, extras["stored"] = None, True
        else:
            points = inputs.as_features(Q, self._columns)
        request = m.QueryRequest(
            self.name, points, outputs, where=where, classes_key=key, **checked(options), **extras
        )
        wide = request.include or Output.EXPLANATION in outputs
        small = (
            points is not None
            and (count := count_rows(points)) <= _UNARY_ROWS
            and not request.unlimited
            and Output.DENSITY not in outputs
            and count * (request.k or self._k) <= (_UNARY_INCLUDED if wide else _UNARY_NEIGHBORS)
            and size_in_bytes(points) <= _UNARY_BYTES
        )

        def finish(replies: Iterable[QueryResponse]) -> Result:
            reply = merge(list(replies))
            current = classes if reply.classes_key == key else presented(reply.classes)
            self._classes, self.revision = (reply.classes_key, current), reply.revision
            if current is not reply.classes:
                reply = QueryResponse(**vars(reply) | {"classes": current})
            return pick(reply)

        return Call(m.QUERY if small else m.STREAM_QUERY, request, finish)

    @operation
    def predict(self, /, Q: Any, **options: Any) -> Call[Array]:
        """Each row's label or target: shape (rows,), or (rows, outputs) for several outputs.

        precision
            Answer only the rows of which at least this share is right. The result is then a
            NumPy masked array, masked where the model is unsure.

        With several labels for a row, each row gets a list of those with half the vote or more.
        """
        if self._multilabel:
            return self._query(Q, (Output.PREDICTION,), options, results.label_lists_in)
        return self._query(Q, (Output.PREDICTION,), options, results.predictions_in)

    @operation
    def predict_proba(self, /, Q: Any, **options: Any) -> Call[Array]:
        """Each class's share of the vote: shape (rows, classes), in the order of `classes`."""
        return self._query(
            Q, (Output.PROBABILITIES,), options, lambda r: presented(r.probabilities)
        )

    @operation
    def neighbors(self, /, Q: Any = None, k: int | None = None, **options: Any) -> Call[Neighbors]:
        """Each row's min(k, matching points) nearest stored points, nearest first.

        With no rows, a `Graph`: for each stored point that passes `where`, its nearest others.
        """
        options["k"] = k
        return self._query(Q, (Output.NEIGHBORS,), options, results.neighbors_in)

    @operation
    def explain(self, /, Q: Any, k: int | None = None, **options: Any) -> Call[Explanation]:
        """Each row's `predictions`, and the neighbours behind it.

        `weights` is each one's share of the vote, `columns` has their values as they were given
        (all, unless `include` names some), and `shares` has each feature's share of the distance.
        """
        return self._query(
            Q, (Output.EXPLANATION,), {"include": True, "k": k} | options, results.explanation_in
        )

    @operation
    def within(
        self, /, Q: Any, radius: float, limit: int | None = 1000, **options: Any
    ) -> Call[list[Within]]:
        """For each row, the stored points within the radius: the nearest `limit`. None is all."""
        options |= {"limit": limit, "radius": radius}
        return self._query(Q, (Output.WITHIN,), options, results.lists_in)

    @operation
    def predict_set(
        self, /, Q: Any, coverage: float = 0.9, **options: Any
    ) -> Call[list[list[Any]]]:
        """For each row, labels that include the true one in about this share of rows."""

        def pick(reply: QueryResponse) -> list[list[Any]]:
            return [reply.classes[inside].tolist() for inside in reply.sets]  # type: ignore[index,union-attr]

        return self._query(Q, (Output.SET,), options | {"coverage": coverage}, pick)

    @operation
    def predict_interval(
        self, /, Q: Any, coverage: float = 0.9, **options: Any
    ) -> Call[tuple[Array, Array]]:
        """(low, high), which hold the true target in about this share of rows."""
        options["coverage"] = coverage
        return self._query(
            Q, (Output.INTERVAL,), options, lambda r: (presented(r.low), presented(r.high))
        )

    @operation
    def novelty(self, /, Q: Any, **options: Any) -> Call[Array]:
        """A p-value for each row. A small one means that it is unlike the stored points."""
        return self._query(Q, (Output.NOVELTY,), options, lambda r: presented(r.novelty))

    @operation
    def density(
        self,
        /,
        Q: Any,
        method: str = "gaussian",
        bandwidth: float | None = None,
        log: bool = False,
        **options: Any,
    ) -> Call[Array]:
        """The density at each row, by `gaussian`, `naive`, `histogram` or `knn`.

        The bandwidth defaults to Scott's rule. In many dimensions only the log stays in range.
        """

        def pick(reply: QueryResponse) -> Array:
            logs: Array = presented(reply.log_density)
            return logs if log else np.exp(logs)

        return self._query(
            Q, (Output.DENSITY,), options | {"method": method, "bandwidth": bandwidth}, pick
        )

    @operation
    def evaluate(
        self,
        /,
        X: Any = None,
        *,
        labels: Any = None,
        targets: Any = None,
        max_k: int = 0,
        baselines: bool = False,
    ) -> Call[m.Evaluation]:
        """How well the model predicts these rows or, with none, its own by leave-one-out.

        max_k
            How far to follow the error against k. Default: a little past the root of the count.
        baselines
            Whether to try scikit-learn's other learners too, on one split.
        """
        rows = None if X is None else self._rows(X, labels=labels, targets=targets)
        request = m.EvaluateRequest(self.name, rows, len(rows or ()), int(max_k), bool(baselines))
        return single(m.EVALUATE, request, presented)

    @operation
    def calibrate(
        self, /, X: Any, *, labels: Any = None, targets: Any = None, tags: Any = None
    ) -> Call[None]:
        """Has sets, intervals, precision and novelty rest on these held-out rows.

        Under a filter, those whose tags pass it are used. None restores leave-one-out.
        """
        rows = None if X is None else self._rows(X, labels=labels, targets=targets, tags=tags)
        return single(
            m.CALIBRATE, m.CalibrateRequest(self.name, rows, len(rows or ())), lambda _: None
        )

    @operation
    def tune(self, /, **options: Any) -> Call[ModelInfo]:
        """Tunes the model again, on the points that it holds now, while it serves.

        Settings that were named at fit stay. Options can name k and weights, turn the guide off or
        on, and name tags as groups and order.
        """

        def finish(reply: m.ModelResponse) -> ModelInfo:
            self._settings, self._k = reply.info.settings, reply.info.settings.k
            self.revision = reply.info.revision
            return presented(reply.info)  # type: ignore[no-any-return]

        return single(m.TUNE_MODEL, m.TuneModelRequest(self.name, checked(options)), finish)

    @operation
    def suspects(self, /, k: int | None = None) -> Call[m.Suspects]:
        """Stored points that are probably mislabelled, judged by k neighbours (default 7)."""
        return single(
            m.FIND_SUSPECTS, m.FindSuspectsRequest(self.name, **checked({"k": k})), presented
        )

    def _copy(self, name: str, replace: bool, condense: bool, options: dict[str, Any]) -> Call[Any]:
        def finish(reply: m.CopyModelResponse) -> Any:
            copy = type(self)(self._send, reply.info)
            copy.condensation = reply.condensation
            return copy

        request = m.CopyModelRequest(
            self.name, str(name), request_id(), checked(options), replace, condense
        )
        return single(m.COPY_MODEL, request, finish)

    @operation
    def copy(self, /, name: str, *, replace: bool = False, **options: Any) -> Call[Any]:
        """A new model with the same points and encoding.

        Options can change k, weights and the index.
        """
        return self._copy(name, replace, False, options)

    @operation
    def export(self, /, file: str | os.PathLike[str]) -> Call[None]:
        """Writes the model as it stands to one file on this machine, for `Client.load`."""
        path = destination(file)
        return Call(m.EXPORT_MODEL, m.ModelRequest(self.name), lambda r: write_export(r, path))

    @operation
    def condense(self, /, name: str, *, replace: bool = False, **options: Any) -> Call[Any]:
        """A new model of only the points that the decisions need.

        Its `condensation` says what was lost.
        """
        return self._copy(name, replace, True, options)

    @operation
    def query(
        self, /, Q: Any, outputs: Iterable[Output | str] | Output | str, **options: Any
    ) -> Call[QueryResponse]:
        """Several outputs from one search, with the classes and revision that gave them."""
        several = [outputs] if isinstance(outputs, str | int) else outputs
        return self._query(Q, tuple(map(_output, several)), options, presented)

    @operation
    def upsert(
        self,
        /,
        X: Any,
        *,
        labels: Any = None,
        targets: Any = None,
        ids: Any = None,
        tags: Any = None,
        keep: Any = None,
        sample_weight: Any = None,
    ) -> Call[Array]:
        """Adds points, or overwrites those whose ids exist. Returns the ids, once durable.

        An overwritten point keeps the tags, kept columns and weight that are not named here.
        None clears a tag or a kept column.
        """
        rows = self._rows(
            X,
            labels=labels,
            targets=targets,
            ids=ids,
            tags=tags,
            keep=keep,
            sample_weight=sample_weight,
        )

        def finish(reply: m.UpsertPointsResponse) -> Array:
            if rows.ids is not None:
                given = stand_ins.restored(rows.ids.copy(), self._settings.id_type)
                return presented(given)  # type: ignore[no-any-return]
            return np.arange(len(rows)) + (reply.first_id or 0)

        request = m.UpsertPointsRequest(self.name, rows, len(rows), request_id())
        return single(m.UPSERT_POINTS, request, finish)

    @operation
    def update(
        self,
        /,
        ids: Any,
        *,
        labels: Any = None,
        targets: Any = None,
        tags: Any = None,
        keep: Any = None,
        sample_weight: Any = None,
    ) -> Call[int]:
        """Changes what is named here of the points with these ids, and returns how many they are.

        Give a value for each id, or one for all. None clears a tag or a kept column. If an id is
        unknown, nothing changes.
        """
        rows = inputs.as_changes(
            ids,
            self._multilabel,
            labels=labels,
            targets=targets,
            tags=tags,
            keep=keep,
            sample_weight=sample_weight,
        )
        request = m.UpdatePointsRequest(self.name, rows, len(rows), request_id())
        return single(m.UPDATE_POINTS, request, lambda reply: reply.updated)

    @operation
    def delete(self, /, ids: Any = None, *, where: Where = None) -> Call[int]:
        """Removes the points that have these ids and pass `where`, and returns how many they were.

        Either can be left out.
        """
        listed = None if ids is None else inputs.as_values(ids, "ids")
        conditions = () if where is None else inputs.as_removal(where)
        count = 0 if listed is None else len(listed)
        request = m.DeletePointsRequest(self.name, listed, count, request_id(), conditions)
        return single(m.DELETE_POINTS, request, lambda reply: reply.deleted)

    @operation
    def get(self, /, ids: Any = None, *, where: Where = None, sample: int = 0) -> Call[Rows]:
        """Points as they were given: those with these ids, or all that pass `where`, or a sample of
        those.
        """
        listed = None if ids is None else inputs.as_values(ids, "ids")
        count = 0 if listed is None else len(listed)
        request = m.GetPointsRequest(
            self.name, listed, count, inputs.as_conditions(where), int(sample)
        )
        return Call(
            m.GET_POINTS, request, lambda replies: presented(Rows.join([r.rows for r in replies]))
        )

    @operation
    def compact(self) -> Call[None]:
        """Rewrites the model now, so that deleted points leave the disk.

        It also happens by itself.
        """
        return single(m.COMPACT_MODEL, m.ModelRequest(self.name), lambda _: None)

    @operation
    def info(self) -> Call[ModelInfo]:
        """The model as it stands."""

        def finish(reply: m.ModelResponse) -> ModelInfo:
            info: ModelInfo = presented(reply.info)
            self._classes, self.revision = ("", info.classes), info.revision
            return info

        return single(m.GET_MODEL, m.ModelRequest(self.name), finish)
