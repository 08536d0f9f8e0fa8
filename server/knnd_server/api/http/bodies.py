"""The JSON bodies. They check requests, and are the schemas of the OpenAPI description."""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field

from knnd.settings import OPTIONS

_SCALARS = {"type": ["number", "string", "boolean", "null"]}
_LIST = {"type": "array", "items": {"type": ["number", "string"]}}
_ROWS = {
    "type": "array",
    "items": {
        "anyOf": [
            {"type": "array", "items": _SCALARS},
            {"type": "object", "additionalProperties": {"anyOf": [_SCALARS, _LIST]}},
            {"type": "string"},
        ]
    },
}
Scalar = int | float | str | bool | None
Rows = Annotated[
    Raw,
    Meta(
        description="Lists of numbers, records or texts. null is a gap, and a date is ISO 8601.",
        examples=[[[5.1, 3.5]], [{"carat": None, "cut": "Ideal"}], ["some text"]],
        extra_json_schema=_ROWS,
    ),
]
Ids = Annotated[
    list[int | str],
    Meta(description="An integer id can be given as a string, and past 2^53 comes back as one."),
]
Label = Scalar | list[int | str]
Cell = Scalar | list[float | None]
Where = Annotated[
    dict[str, Scalar | list[Scalar] | dict[str, Scalar | list[Scalar]]] | None,
    Meta(
        description="For each tag: a value, a list of values, or a range.",
        examples=[{"tenant": "a", "day": {">=": "2025-01-01"}}],
    ),
]
RequestId = Annotated[
    str,
    Meta(description="A retry with the same id does not write twice. Another write is refused it."),
]


_PRECISION = "Answer only the rows of which at least this share is right. The others get null."
_COVERAGE = "Also give sets or intervals that hold the truth in about this share of rows."


def _option(name: str, **schema: Any) -> Meta:
    """The service checks the range, so that the error is the library's."""
    option = OPTIONS[name]
    return Meta(description=f"{option.help}: {option.expected}.", extra_json_schema=schema or None)


class _Request(Struct, forbid_unknown_fields=True):
    pass


class Query(_Request):
    """Options that are left out are the model's own."""

    rows: Rows
    k: Annotated[int, _option("k", minimum=1)] | None = None
    weights: Annotated[str, _option("weights")] | None = None
    recall: Annotated[float, _option("recall", exclusiveMinimum=0, maximum=1)] | None = None
    where: Where = None


class NeighborQuery(Query):
    """Options that are left out are the model's own."""

    include: Annotated[
        list[str] | bool | None,
        Meta(description="Kept columns, tags or features to return. true is all of them."),
    ] = None


class GraphQuery(NeighborQuery):
    """With no `rows`: each stored point that passes `where`, and its nearest others."""

    rows: Rows = field(default_factory=Raw)


class Predict(Query):
    precision: Annotated[float, Meta(description=_PRECISION)] | None = None
    coverage: Annotated[float, Meta(description=_COVERAGE)] | None = None


class Upsert(_Request):
    """Every list has one value for each row."""

    rows: Rows
    labels: list[Label] | None = None
    targets: list[float | list[float | None] | None] | None = None
    ids: Ids | None = None
    tags: dict[str, list[Scalar]] | list[dict[str, Scalar]] | None = None
    keep: dict[str, list[Cell]] | list[dict[str, Cell]] | None = None
    sample_weight: list[float] | None = None
    request_id: RequestId = ""


class Update(_Request):
    """Every list has one value for each id. null clears a tag or a kept column."""

    ids: Ids
    labels: list[Label] | None = None
    targets: list[float | list[float | None] | None] | None = None
    tags: dict[str, list[Scalar]] | list[dict[str, Scalar]] | None = None
    keep: dict[str, list[Cell]] | list[dict[str, Cell]] | None = None
    sample_weight: list[float] | None = None
    request_id: RequestId = ""


class Delete(_Request):
    """The points that have these ids and pass `where`. Either can be left out."""

    ids: Ids | None = None
    where: Where = None
    request_id: RequestId = ""


class Get(_Request):
    """The points with these ids, or else all that pass `where`, or a sample of those."""

    ids: Ids | None = None
    where: Where = None
    sample: Annotated[int, Meta(ge=0, le=2**31)] = 0


class Predictions(Struct, omit_defaults=True):
    predictions: list[Scalar | list[Scalar]]
    sets: list[list[Scalar]] | None = None
    low: list[Cell] | None = None
    high: list[Cell] | None = None


class Probabilities(Struct):
    """For each row, each class's share of the vote."""

    classes: list[Scalar]
    probabilities: list[list[float]]


class Neighbors(Struct, omit_defaults=True):
    """Rows by neighbours, nearest first."""

    ids: list[Ids]
    distances: list[list[float | None]]
    labels: list[list[Label]] | None = None
    targets: list[list[float | list[float]]] | None = None
    columns: dict[str, list[list[Cell]]] | None = None


class Graph(Neighbors, omit_defaults=True):
    """Where no rows were given, `point_ids` names the stored point that each row stands for."""

    point_ids: Ids | None = None


class Explanation(Neighbors, omit_defaults=True):
    """`weights` are shares of the vote, and `shares` each feature's of the distance."""

    weights: list[list[float]] | None = None
    shares: dict[str, list[list[float | list[float]]]] | None = None
    predictions: list[Scalar | list[Scalar]] | None = None


class Updated(Struct):
    updated: int


class Upserted(Struct):
    ids: Ids


class Deleted(Struct):
    """How many points were removed."""

    deleted: int


class Points(Struct, omit_defaults=True):
    """As they were given. A sparse row is its `columns` and `values`."""

    rows: list[Any]
    ids: Ids
    labels: list[Label] | None = None
    targets: list[float | list[float]] | None = None
    tags: dict[str, list[Scalar]] | None = None
    sample_weight: list[float] | None = None
    keep: dict[str, list[Cell]] | None = None


class Model(Struct):
    """The library's ModelInfo. The fields that are not listed here are as it has them."""

    name: str
    task: str
    count: int
    dimensions: int
    revision: str
    settings: dict[str, Any]
    classes: list[Scalar] | None


class Models(Struct):
    """Without their classes and columns."""

    models: list[Model]


class Health(Struct):
    status: str


class Failure(Struct):
    """`error` is the name of the library's exception."""

    error: str
    message: str
