"""A handle on one model."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from knnd import inputs
from knnd import messages as m
from knnd.calls import Call, operation, single
from knnd.errors import InvalidInput
from knnd.messages import ModelInfo, Neighbors, Output, QueryResponse
from knnd.outputs import merge, presented
from knnd.settings import checked
from knnd.values import Array, Rows, count_rows, size_in_bytes

Result = TypeVar("Result")
Where = Mapping[str, Any] | None

# A small query goes as one message, which is quicker than opening a stream.
_UNARY_ROWS, _UNARY_BYTES, _UNARY_NEIGHBORS = 256, 1 << 20, 1 << 16


def request_id() -> str:
    return secrets.token_hex(12)


class BaseModel:
    """The methods of `knnd.Model` and `knnd.aio.Model`.

    `X` and `Q` are arrays, tables with named columns or lists of strings, one point to a row.
    Queries take these options:

    k, weights, recall
        Override the model's settings for this call.
    where
        Only points whose tags pass can be neighbours. A tag takes a value, a list of values, or a
        range such as `{">=": 10, "<": 20}`.
    """

    def __init__(self, run: Callable[[Call[Any]], Any], info: ModelInfo) -> None:
        self._run = run
        self.name, self._k = info.name, info.settings.k
        self.revision = info.revision
        """The revision of the data that gave the latest reply."""
        self._classes: tuple[str, Array | None] = "", presented(info.classes)

    def __repr__(self) -> str:
        return f"<knnd model {self.name!r}>"

    @property
    def classes(self) -> Array | None:
        """The sorted labels, as of the latest reply. None unless the model classifies."""
        return self._classes[1]

    def _query(
        self,
        Q: Any,
        outputs: tuple[int, ...],
        options: dict[str, Any],
        pick: Callable[[QueryResponse], Result],
    ) -> Call[Result]:
        where = inputs.as_conditions(options.pop("where", None))
        for name in options.keys() - {"k", "weights", "recall"}:
            raise InvalidInput(f"a query takes k, weights, recall and where, not {name!r}")
        points, (key, classes) = inputs.as_features(Q), self._classes
        request = m.QueryRequest(
            self.name, points, outputs, where=where, classes_key=key, **checked(options)
        )
        count = count_rows(points)
        small = (
            count <= _UNARY_ROWS
            and count * (request.k or self._k) <= _UNARY_NEIGHBORS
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
    def predict(self, Q: Any, **options: Any) -> Call[Array]:
        """Each row's label or target: shape (rows,), or (rows, outputs) for several outputs."""
        return self._query(Q, (Output.PREDICTION,), options, lambda r: presented(r.predictions))

    @operation
    def predict_proba(self, Q: Any, **options: Any) -> Call[Array]:
        """Each class's share of the vote: shape (rows, classes), in the order of `classes`."""
        return self._query(
            Q, (Output.PROBABILITIES,), options, lambda r: presented(r.probabilities)
        )

    @operation
    def neighbors(self, Q: Any, k: int | None = None, **options: Any) -> Call[Neighbors]:
        """Each row's min(k, matching points) nearest stored points, nearest first."""
        options["k"] = k
        return self._query(Q, (Output.NEIGHBORS,), options, lambda r: presented(r.neighbors))

    @operation
    def query(self, Q: Any, outputs: Iterable[Output], **options: Any) -> Call[QueryResponse]:
        """Several outputs from one search, with the classes and revision that gave them."""
        return self._query(Q, tuple(outputs), options, presented)

    @operation
    def upsert(
        self, X: Any, *, labels: Any = None, targets: Any = None, ids: Any = None, tags: Any = None
    ) -> Call[Array]:
        """Adds points, or overwrites those whose ids exist. Returns the ids, once durable."""
        rows = inputs.as_rows(X, labels, targets, ids, tags)

        def finish(reply: m.UpsertPointsResponse) -> Array:
            if rows.ids is not None:
                return presented(rows.ids.copy())  # type: ignore[no-any-return]
            return np.arange(len(rows)) + (reply.first_id or 0)

        request = m.UpsertPointsRequest(self.name, rows, len(rows), request_id())
        return single(m.UPSERT_POINTS, request, finish)

    @operation
    def delete(self, ids: Any) -> Call[int]:
        """Removes points, and returns how many of the ids existed."""
        listed = inputs.as_values(ids, "ids")
        request = m.DeletePointsRequest(self.name, listed, len(listed), request_id())
        return single(m.DELETE_POINTS, request, lambda reply: reply.deleted)

    @operation
    def get(self, ids: Any = None, *, where: Where = None) -> Call[Rows]:
        """Points as they were given: those with these ids, or all that pass `where`."""
        listed = None if ids is None else inputs.as_values(ids, "ids")
        count = 0 if listed is None else len(listed)
        request = m.GetPointsRequest(self.name, listed, count, inputs.as_conditions(where))
        return Call(
            m.GET_POINTS, request, lambda replies: presented(Rows.join([r.rows for r in replies]))
        )

    @operation
    def compact(self) -> Call[None]:
        """Rewrites the model now, so that deleted points leave the disk. It also happens by itself."""
        return single(m.COMPACT_MODEL, m.ModelRequest(self.name), lambda _: None)

    @operation
    def info(self) -> Call[ModelInfo]:
        """The model as it stands."""

        def finish(reply: m.ModelResponse) -> ModelInfo:
            info: ModelInfo = presented(reply.info)
            self._classes, self.revision = ("", info.classes), info.revision
            return info

        return single(m.GET_MODEL, m.ModelRequest(self.name), finish)
