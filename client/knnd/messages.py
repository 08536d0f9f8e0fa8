"""The API's messages as Python values. Names and fields follow protos/knnd/v1, which explains them.

The server takes and returns these. In embedded mode they are passed as they are.
"""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from knnd._data.display import Tabular, beside
from knnd.settings import OPTIONS, Settings
from knnd.values import Array, Column, Features, Rows, Table, objects, spelled

RANDOM_ID = "knnd-random-"
"""Starts the library's own request ids. None is ever reused, so a server need not check."""


@dataclass(frozen=True)
class ColumnInfo:
    """What a model does with one named column."""

    name: str = ""
    kind: str = ""
    note: str = ""
    weight: float = 0.0
    warning: str = ""
    size: int = 0
    unseen: int = 0


@dataclass(frozen=True)
class Tuning:
    """A score before and after tuning, on rows that tuning never saw."""

    measure: str = ""
    rows: int = 0
    before: float = 0.0
    after: float = 0.0


@dataclass(frozen=True, repr=False)
class ModelInfo(Tabular):
    """A model as it stands. Its settings can be read directly too, as in `info.k`."""

    name: str = ""
    task: str = ""
    count: int = 0
    dimensions: int = 0
    settings: Settings = field(default_factory=Settings)
    index: str = ""
    device: str = ""
    classes: Column | None = None
    columns: tuple[ColumnInfo, ...] = ()
    tags: tuple[str, ...] = ()
    revision: str = ""
    damage: str = ""
    measured_recall: float | None = None
    recall_samples: int = 0
    tuning: Tuning | None = None
    form: str = ""
    id_kind: str = ""
    tag_kinds: tuple[str, ...] = ()
    guide: str = ""
    calibration_rows: int = 0
    kept: tuple[str, ...] = ()
    kept_kinds: tuple[str, ...] = ()

    def _headline(self) -> dict[str, Any]:
        names = "name", "task", "count", "dimensions", "k", "metric", "index", "tags", "kept"
        shown = {name: getattr(self, name) for name in (*names, "damage")}
        return {name: value for name, value in shown.items() if value not in ("", ())}

    def _table(self) -> dict[str, Any]:
        """A line for each column."""
        names = "name", "kind", "weight", "note"
        return {name: np.array([getattr(c, name) for c in self.columns]) for name in names}

    def __getattr__(self, name: str) -> Any:
        if name not in OPTIONS:
            raise AttributeError(f"ModelInfo has no attribute {name!r}")
        return getattr(self.settings, name)


@dataclass(frozen=True)
class CreateModelRequest:
    model: str = ""
    rows: Rows | None = None
    total_rows: int = 0
    request_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    replace: bool = False


@dataclass(frozen=True)
class ModelRequest:
    """Stands for each request that only names a model."""

    model: str = ""


@dataclass(frozen=True)
class ModelResponse:
    """Stands for each response that only describes a model."""

    info: ModelInfo


@dataclass(frozen=True)
class Empty:
    """Stands for each message with no fields."""


@dataclass(frozen=True)
class ListModelsResponse:
    models: tuple[ModelInfo, ...] = ()


class Output(enum.IntEnum):
    PREDICTION = 1
    PROBABILITIES = 2
    NEIGHBORS = 3
    SET = 4
    INTERVAL = 5
    NOVELTY = 6
    DENSITY = 7
    WITHIN = 8
    EXPLANATION = 9


@dataclass(frozen=True)
class Condition:
    tag: str = ""
    test: str = ""
    values: Column | None = None


@dataclass(frozen=True)
class QueryRequest:
    model: str = ""
    points: Features | None = None
    outputs: tuple[int, ...] = ()
    k: int | None = None
    weights: str | None = None
    where: tuple[Condition, ...] = ()
    classes_key: str = ""
    recall: float | None = None
    coverage: float | None = None
    method: str | None = None
    bandwidth: float | None = None
    radius: float | None = None
    include: tuple[str, ...] = ()
    stored: bool = False
    unlimited: bool = False
    precision: float | None = None


@dataclass(frozen=True, repr=False)
class Neighbors(Tabular):
    """Arrays of [query, neighbour], nearest first."""

    ids: Column
    distances: Array
    labels: Column | None = None
    targets: Array | None = None
    columns: Table | None = None
    """Those that `include` named."""
    weights: Array | None = None
    """In an explanation, each one's share of the vote."""
    shares: Table | None = None
    """In an explanation, each feature's share of each one's distance."""

    def _by_row(self) -> dict[str, Any]:
        return {}

    def _table(self) -> dict[str, Any]:
        """A line for each neighbour. Ranks count from 0, as rows do."""
        axes, count = self.distances.ndim, self.distances.size
        *rows, ranks = np.indices(self.distances.shape).reshape(axes, count)
        places = {"row": rows[0] if rows else None, "rank": ranks}
        own = {"id": self.ids, "distance": self.distances, "label": self.labels}
        own |= {"target": self.targets, "weight": self.weights}
        shares = {f"{name}_share": share for name, share in (self.shares or {}).items()}
        columns = beside(own, self.columns, shares).items()
        flat = {n: spelled(c).reshape(count, *spelled(c).shape[axes:]) for n, c in columns}
        return beside(places | {n: c[rows[0]] for n, c in self._by_row().items()}, flat)


@dataclass(frozen=True, repr=False)
class QueryResponse(Tabular):
    predictions: Column | None = None
    probabilities: Array | None = None
    neighbors: Neighbors | None = None
    classes: Column | None = None
    classes_key: str = ""
    revision: str = ""
    sets: Array | None = None
    low: Array | None = None
    high: Array | None = None
    novelty: Array | None = None
    log_density: Array | None = None
    counts: Array | None = None
    truncated: Array | None = None
    ids: Column | None = None
    sure: Array | None = None
    label_type: str | None = None

    def _table(self) -> dict[str, Any]:
        """A line for each row. The neighbours have a table of their own."""
        own = {"prediction": self.predictions, "low": self.low, "high": self.high}
        own |= {"novelty": self.novelty, "log_density": self.log_density, "count": self.counts}
        if (classes := self.classes) is not None and self.sets is not None:
            own["set"] = objects([classes[inside].tolist() for inside in self.sets])
        if classes is not None and self.probabilities is not None:
            pairs = zip(classes, self.probabilities.T, strict=True)
            own |= {f"probability_{label}": shares for label, shares in pairs}
        return beside(own) or (self.neighbors._table() if self.neighbors else {})


@dataclass(frozen=True)
class UpsertPointsRequest:
    model: str = ""
    rows: Rows | None = None
    total_rows: int = 0
    request_id: str = ""


@dataclass(frozen=True)
class UpsertPointsResponse:
    first_id: int | None = None


@dataclass(frozen=True)
class UpdatePointsRequest(UpsertPointsRequest):
    pass


@dataclass(frozen=True)
class UpdatePointsResponse:
    updated: int = 0


@dataclass(frozen=True)
class DeletePointsRequest:
    model: str = ""
    ids: Column | None = None
    total_rows: int = 0
    request_id: str = ""
    where: tuple[Condition, ...] = ()


@dataclass(frozen=True)
class DeletePointsResponse:
    deleted: int = 0


@dataclass(frozen=True)
class GetPointsRequest:
    model: str = ""
    ids: Column | None = None
    total_rows: int = 0
    where: tuple[Condition, ...] = ()
    sample: int = 0


@dataclass(frozen=True)
class GetPointsResponse:
    rows: Rows
    label_type: str | None = None


@dataclass(frozen=True)
class RecoverModelResponse:
    info: ModelInfo
    lost_commits: int = 0


@dataclass(frozen=True)
class BackupResponse:
    path: str = ""
    data: bytes = b""


@dataclass(frozen=True)
class ExportModelResponse:
    data: bytes = b""


@dataclass(frozen=True)
class LoadModelRequest:
    model: str = ""
    data: Array | None = None
    request_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    replace: bool = False


@dataclass(frozen=True)
class CopyModelRequest:
    source: str = ""
    model: str = ""
    request_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    replace: bool = False
    condense: bool = False


@dataclass(frozen=True)
class TuneModelRequest:
    model: str = ""
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Condensation:
    """What condensing kept, and the accuracy with and without it on rows that played no part."""

    rows_before: int = 0
    rows_kept: int = 0
    accuracy_before: float = 0.0
    accuracy_after: float = 0.0
    rows_tested: int = 0


@dataclass(frozen=True)
class CopyModelResponse:
    info: ModelInfo
    condensation: Condensation | None = None


@dataclass(frozen=True)
class CalibrateRequest:
    model: str = ""
    rows: Rows | None = None
    total_rows: int = 0


@dataclass(frozen=True)
class EvaluateRequest(CalibrateRequest):
    max_k: int = 0
    baselines: bool = False


@dataclass(frozen=True)
class Baseline:
    """Another learner's accuracy or RMSE."""

    name: str = ""
    score: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True, repr=False)
class Mistakes(Tabular):
    """A few wrong predictions for each class, the worst class first and its surest first."""

    labels: Column
    predictions: Column
    confidences: Array
    ids: Column | None = None
    rows: Array | None = None
    """In place of `ids`, where the rows were given: their positions, from 0."""

    def __len__(self) -> int:
        return len(self.labels)

    def _table(self) -> dict[str, Any]:
        own = {"label": self.labels, "prediction": self.predictions, "confidence": self.confidences}
        return beside({"id": self.ids, "row": self.rows} | own)


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """How well a model predicts. docs/insight.md explains each field."""

    method: str = ""
    rows: int = 0
    k: int = 0
    weights: str = ""
    accuracy: float | None = None
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None
    ks: Array | None = None
    weightings: tuple[str, ...] = ()
    errors: Array | None = None
    best_k: int = 0
    best_weights: str = ""
    root_n: float = 0.0
    classes: Column | None = None
    confusion: Array | None = None
    precision: Array | None = None
    recall: Array | None = None
    support: Array | None = None
    duplicates: int = 0
    unseen_labels: Column | None = None
    contrast: float | None = None
    baselines: tuple[Baseline, ...] = ()
    notes: tuple[str, ...] = ()
    answered: Array | None = None
    answered_precision: Array | None = None
    micro_f1: float | None = None
    macro_f1: float | None = None
    mistakes: Mistakes | None = None
    actual: Array | None = None
    predicted: Array | None = None
    coverage: Array | None = None

    def _headline(self) -> dict[str, Any]:
        names = (
            "method",
            "rows",
            "k",
            "weights",
            "accuracy",
            "micro_f1",
            "macro_f1",
            "rmse",
            "mae",
            "r2",
        )
        shown = {name: getattr(self, name) for name in (*names, "best_k", "best_weights")}
        return shown | {"notes": self.notes or None}

    def _table(self) -> dict[str, Any]:
        """A line for each class or, in regression, each k's RMSE under each weighting."""
        if self.classes is None and self.errors is not None:
            return {"k": self.ks} | dict(zip(self.weightings, self.errors, strict=True))
        own = {"precision": self.precision, "recall": self.recall, "support": self.support}
        return beside({"class": self.classes} | own)


@dataclass(frozen=True)
class FindSuspectsRequest:
    model: str = ""
    k: int | None = None


@dataclass(frozen=True, repr=False)
class Suspects(Tabular):
    """Points whose neighbours vote for another label, the most doubtful first."""

    ids: Column
    labels: Column
    suggested: Column
    shares: Array
    """Of the vote, for the label that each has."""

    def __len__(self) -> int:
        return len(self.ids)

    def _table(self) -> dict[str, Any]:
        return dict(zip(("id", "label", "suggested", "share"), vars(self).values(), strict=True))


@dataclass(frozen=True, eq=False)
class Rpc:
    """One call of KnnService."""

    name: str
    request: type
    response: type
    upload: str = ""
    """Where the requests are a stream, the field that is spread over them."""
    writes: bool = False
    slow: bool = False
    """Whether its time grows with the data, so that it gets the long default deadline."""


CREATE_MODEL = Rpc("CreateModel", CreateModelRequest, ModelResponse, "rows", writes=True, slow=True)
GET_MODEL = Rpc("GetModel", ModelRequest, ModelResponse)
LIST_MODELS = Rpc("ListModels", Empty, ListModelsResponse)
DELETE_MODEL = Rpc("DeleteModel", ModelRequest, Empty, writes=True)
QUERY = Rpc("Query", QueryRequest, QueryResponse)
STREAM_QUERY = Rpc("StreamQuery", QueryRequest, QueryResponse, "points", slow=True)
UPSERT_POINTS = Rpc(
    "UpsertPoints", UpsertPointsRequest, UpsertPointsResponse, "rows", writes=True, slow=True
)
UPDATE_POINTS = Rpc(
    "UpdatePoints", UpdatePointsRequest, UpdatePointsResponse, "rows", writes=True, slow=True
)
DELETE_POINTS = Rpc("DeletePoints", DeletePointsRequest, DeletePointsResponse, "ids", writes=True)
GET_POINTS = Rpc("GetPoints", GetPointsRequest, GetPointsResponse, "ids", slow=True)
COMPACT_MODEL = Rpc("CompactModel", ModelRequest, Empty, writes=True, slow=True)
RECOVER_MODEL = Rpc("RecoverModel", ModelRequest, RecoverModelResponse, writes=True, slow=True)
BACKUP = Rpc("Backup", Empty, BackupResponse, slow=True)
EXPORT_MODEL = Rpc("ExportModel", ModelRequest, ExportModelResponse, slow=True)
LOAD_MODEL = Rpc("LoadModel", LoadModelRequest, ModelResponse, "data", writes=True, slow=True)
COPY_MODEL = Rpc("CopyModel", CopyModelRequest, CopyModelResponse, writes=True, slow=True)
TUNE_MODEL = Rpc("TuneModel", TuneModelRequest, ModelResponse, writes=True, slow=True)
EVALUATE = Rpc("Evaluate", EvaluateRequest, Evaluation, "rows", slow=True)
CALIBRATE = Rpc("Calibrate", CalibrateRequest, Empty, "rows", writes=True, slow=True)
FIND_SUSPECTS = Rpc("FindSuspects", FindSuspectsRequest, Suspects, slow=True)
RPCS = [value for value in list(globals().values()) if isinstance(value, Rpc)]


class Transport(Protocol):
    """Carries calls to a service: over gRPC, or by being the service itself."""

    def call(self, rpc: Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        """The replies to a call. Where the call takes or returns one message, there is one."""

    def close(self) -> None: ...
