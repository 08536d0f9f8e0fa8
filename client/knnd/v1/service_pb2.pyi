from knnd.v1 import data_pb2 as _data_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Output(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTPUT_UNSPECIFIED: _ClassVar[Output]
    OUTPUT_PREDICTION: _ClassVar[Output]
    OUTPUT_PROBABILITIES: _ClassVar[Output]
    OUTPUT_NEIGHBORS: _ClassVar[Output]
    OUTPUT_SET: _ClassVar[Output]
    OUTPUT_INTERVAL: _ClassVar[Output]
    OUTPUT_NOVELTY: _ClassVar[Output]
    OUTPUT_DENSITY: _ClassVar[Output]
    OUTPUT_WITHIN: _ClassVar[Output]
    OUTPUT_EXPLANATION: _ClassVar[Output]
OUTPUT_UNSPECIFIED: Output
OUTPUT_PREDICTION: Output
OUTPUT_PROBABILITIES: Output
OUTPUT_NEIGHBORS: Output
OUTPUT_SET: Output
OUTPUT_INTERVAL: Output
OUTPUT_NOVELTY: Output
OUTPUT_DENSITY: Output
OUTPUT_WITHIN: Output
OUTPUT_EXPLANATION: Output

class Settings(_message.Message):
    __slots__ = ("k", "weights", "metric", "scale", "index", "device", "p", "text", "recall", "tune", "class_weights", "shards", "guide", "groups", "order", "ignore", "categorical", "numeric", "date_format", "nbits", "hnsw_m", "nlist", "nprobe", "ef_search", "candidates", "answer_names", "id_name", "tag_names", "free_text", "decimal", "embed", "id_type", "label_type", "kept_names", "weight_name", "multilabel", "label_separator")
    K_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    P_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    TUNE_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    GUIDE_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELD_NUMBER: _ClassVar[int]
    CATEGORICAL_FIELD_NUMBER: _ClassVar[int]
    NUMERIC_FIELD_NUMBER: _ClassVar[int]
    DATE_FORMAT_FIELD_NUMBER: _ClassVar[int]
    NBITS_FIELD_NUMBER: _ClassVar[int]
    HNSW_M_FIELD_NUMBER: _ClassVar[int]
    NLIST_FIELD_NUMBER: _ClassVar[int]
    NPROBE_FIELD_NUMBER: _ClassVar[int]
    EF_SEARCH_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    ANSWER_NAMES_FIELD_NUMBER: _ClassVar[int]
    ID_NAME_FIELD_NUMBER: _ClassVar[int]
    TAG_NAMES_FIELD_NUMBER: _ClassVar[int]
    FREE_TEXT_FIELD_NUMBER: _ClassVar[int]
    DECIMAL_FIELD_NUMBER: _ClassVar[int]
    EMBED_FIELD_NUMBER: _ClassVar[int]
    ID_TYPE_FIELD_NUMBER: _ClassVar[int]
    LABEL_TYPE_FIELD_NUMBER: _ClassVar[int]
    KEPT_NAMES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NAME_FIELD_NUMBER: _ClassVar[int]
    MULTILABEL_FIELD_NUMBER: _ClassVar[int]
    LABEL_SEPARATOR_FIELD_NUMBER: _ClassVar[int]
    k: int
    weights: str
    metric: str
    scale: str
    index: str
    device: str
    p: float
    text: str
    recall: float
    tune: bool
    class_weights: str
    shards: int
    guide: bool
    groups: str
    order: str
    ignore: _containers.RepeatedScalarFieldContainer[str]
    categorical: _containers.RepeatedScalarFieldContainer[str]
    numeric: _containers.RepeatedScalarFieldContainer[str]
    date_format: str
    nbits: int
    hnsw_m: int
    nlist: int
    nprobe: int
    ef_search: int
    candidates: int
    answer_names: _containers.RepeatedScalarFieldContainer[str]
    id_name: str
    tag_names: _containers.RepeatedScalarFieldContainer[str]
    free_text: _containers.RepeatedScalarFieldContainer[str]
    decimal: str
    embed: str
    id_type: str
    label_type: str
    kept_names: _containers.RepeatedScalarFieldContainer[str]
    weight_name: str
    multilabel: bool
    label_separator: str
    def __init__(self, k: _Optional[int] = ..., weights: _Optional[str] = ..., metric: _Optional[str] = ..., scale: _Optional[str] = ..., index: _Optional[str] = ..., device: _Optional[str] = ..., p: _Optional[float] = ..., text: _Optional[str] = ..., recall: _Optional[float] = ..., tune: _Optional[bool] = ..., class_weights: _Optional[str] = ..., shards: _Optional[int] = ..., guide: _Optional[bool] = ..., groups: _Optional[str] = ..., order: _Optional[str] = ..., ignore: _Optional[_Iterable[str]] = ..., categorical: _Optional[_Iterable[str]] = ..., numeric: _Optional[_Iterable[str]] = ..., date_format: _Optional[str] = ..., nbits: _Optional[int] = ..., hnsw_m: _Optional[int] = ..., nlist: _Optional[int] = ..., nprobe: _Optional[int] = ..., ef_search: _Optional[int] = ..., candidates: _Optional[int] = ..., answer_names: _Optional[_Iterable[str]] = ..., id_name: _Optional[str] = ..., tag_names: _Optional[_Iterable[str]] = ..., free_text: _Optional[_Iterable[str]] = ..., decimal: _Optional[str] = ..., embed: _Optional[str] = ..., id_type: _Optional[str] = ..., label_type: _Optional[str] = ..., kept_names: _Optional[_Iterable[str]] = ..., weight_name: _Optional[str] = ..., multilabel: _Optional[bool] = ..., label_separator: _Optional[str] = ...) -> None: ...

class ColumnInfo(_message.Message):
    __slots__ = ("name", "kind", "note", "weight", "warning", "size", "unseen")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    UNSEEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    note: str
    weight: float
    warning: str
    size: int
    unseen: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., note: _Optional[str] = ..., weight: _Optional[float] = ..., warning: _Optional[str] = ..., size: _Optional[int] = ..., unseen: _Optional[int] = ...) -> None: ...

class Tuning(_message.Message):
    __slots__ = ("measure", "rows", "before", "after")
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    measure: str
    rows: int
    before: float
    after: float
    def __init__(self, measure: _Optional[str] = ..., rows: _Optional[int] = ..., before: _Optional[float] = ..., after: _Optional[float] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "task", "count", "dimensions", "settings", "index", "device", "classes", "columns", "tags", "revision", "damage", "measured_recall", "recall_samples", "tuning", "form", "id_kind", "tag_kinds", "kept", "kept_kinds", "guide", "calibration_rows")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    MEASURED_RECALL_FIELD_NUMBER: _ClassVar[int]
    RECALL_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    ID_KIND_FIELD_NUMBER: _ClassVar[int]
    TAG_KINDS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    KEPT_KINDS_FIELD_NUMBER: _ClassVar[int]
    GUIDE_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_ROWS_FIELD_NUMBER: _ClassVar[int]
    name: str
    task: str
    count: int
    dimensions: int
    settings: Settings
    index: str
    device: str
    classes: _data_pb2.Column
    columns: _containers.RepeatedCompositeFieldContainer[ColumnInfo]
    tags: _containers.RepeatedScalarFieldContainer[str]
    revision: str
    damage: str
    measured_recall: float
    recall_samples: int
    tuning: Tuning
    form: str
    id_kind: str
    tag_kinds: _containers.RepeatedScalarFieldContainer[str]
    kept: _containers.RepeatedScalarFieldContainer[str]
    kept_kinds: _containers.RepeatedScalarFieldContainer[str]
    guide: str
    calibration_rows: int
    def __init__(self, name: _Optional[str] = ..., task: _Optional[str] = ..., count: _Optional[int] = ..., dimensions: _Optional[int] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., index: _Optional[str] = ..., device: _Optional[str] = ..., classes: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., columns: _Optional[_Iterable[_Union[ColumnInfo, _Mapping]]] = ..., tags: _Optional[_Iterable[str]] = ..., revision: _Optional[str] = ..., damage: _Optional[str] = ..., measured_recall: _Optional[float] = ..., recall_samples: _Optional[int] = ..., tuning: _Optional[_Union[Tuning, _Mapping]] = ..., form: _Optional[str] = ..., id_kind: _Optional[str] = ..., tag_kinds: _Optional[_Iterable[str]] = ..., kept: _Optional[_Iterable[str]] = ..., kept_kinds: _Optional[_Iterable[str]] = ..., guide: _Optional[str] = ..., calibration_rows: _Optional[int] = ...) -> None: ...

class CreateModelRequest(_message.Message):
    __slots__ = ("model", "rows", "total_rows", "request_id", "settings", "replace")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: _data_pb2.Rows
    total_rows: int
    request_id: str
    settings: Settings
    replace: bool
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., total_rows: _Optional[int] = ..., request_id: _Optional[str] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., replace: _Optional[bool] = ...) -> None: ...

class CreateModelResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ModelInfo
    def __init__(self, info: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class GetModelResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ModelInfo
    def __init__(self, info: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ...) -> None: ...

class RecoverModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class RecoverModelResponse(_message.Message):
    __slots__ = ("info", "lost_commits")
    INFO_FIELD_NUMBER: _ClassVar[int]
    LOST_COMMITS_FIELD_NUMBER: _ClassVar[int]
    info: ModelInfo
    lost_commits: int
    def __init__(self, info: _Optional[_Union[ModelInfo, _Mapping]] = ..., lost_commits: _Optional[int] = ...) -> None: ...

class DeleteModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class DeleteModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Condition(_message.Message):
    __slots__ = ("tag", "test", "values")
    TAG_FIELD_NUMBER: _ClassVar[int]
    TEST_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    tag: str
    test: str
    values: _data_pb2.Column
    def __init__(self, tag: _Optional[str] = ..., test: _Optional[str] = ..., values: _Optional[_Union[_data_pb2.Column, _Mapping]] = ...) -> None: ...

class QueryRequest(_message.Message):
    __slots__ = ("model", "points", "outputs", "k", "weights", "where", "classes_key", "recall", "coverage", "method", "bandwidth", "radius", "include", "stored", "unlimited", "precision")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_KEY_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    RADIUS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    UNLIMITED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    model: str
    points: _data_pb2.Points
    outputs: _containers.RepeatedScalarFieldContainer[Output]
    k: int
    weights: str
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    classes_key: str
    recall: float
    coverage: float
    method: str
    bandwidth: float
    radius: float
    include: _containers.RepeatedScalarFieldContainer[str]
    stored: bool
    unlimited: bool
    precision: float
    def __init__(self, model: _Optional[str] = ..., points: _Optional[_Union[_data_pb2.Points, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[Output, str]]] = ..., k: _Optional[int] = ..., weights: _Optional[str] = ..., where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ..., classes_key: _Optional[str] = ..., recall: _Optional[float] = ..., coverage: _Optional[float] = ..., method: _Optional[str] = ..., bandwidth: _Optional[float] = ..., radius: _Optional[float] = ..., include: _Optional[_Iterable[str]] = ..., stored: _Optional[bool] = ..., unlimited: _Optional[bool] = ..., precision: _Optional[float] = ...) -> None: ...

class Neighbors(_message.Message):
    __slots__ = ("ids", "distances", "labels", "targets", "columns", "weights", "shares")
    IDS_FIELD_NUMBER: _ClassVar[int]
    DISTANCES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    ids: _data_pb2.Column
    distances: _data_pb2.Tensor
    labels: _data_pb2.Column
    targets: _data_pb2.Tensor
    columns: _data_pb2.NeighborColumns
    weights: _data_pb2.Tensor
    shares: _data_pb2.NeighborColumns
    def __init__(self, ids: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., distances: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., labels: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., targets: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., columns: _Optional[_Union[_data_pb2.NeighborColumns, _Mapping]] = ..., weights: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., shares: _Optional[_Union[_data_pb2.NeighborColumns, _Mapping]] = ...) -> None: ...

class QueryResponse(_message.Message):
    __slots__ = ("predictions", "probabilities", "neighbors", "classes", "classes_key", "revision", "sets", "low", "high", "novelty", "log_density", "counts", "truncated", "ids", "sure", "label_type")
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    CLASSES_KEY_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    LOG_DENSITY_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SURE_FIELD_NUMBER: _ClassVar[int]
    LABEL_TYPE_FIELD_NUMBER: _ClassVar[int]
    predictions: _data_pb2.Column
    probabilities: _data_pb2.Tensor
    neighbors: Neighbors
    classes: _data_pb2.Column
    classes_key: str
    revision: str
    sets: _data_pb2.Tensor
    low: _data_pb2.Tensor
    high: _data_pb2.Tensor
    novelty: _data_pb2.Tensor
    log_density: _data_pb2.Tensor
    counts: _data_pb2.Tensor
    truncated: _data_pb2.Tensor
    ids: _data_pb2.Column
    sure: _data_pb2.Tensor
    label_type: str
    def __init__(self, predictions: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., probabilities: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., neighbors: _Optional[_Union[Neighbors, _Mapping]] = ..., classes: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., classes_key: _Optional[str] = ..., revision: _Optional[str] = ..., sets: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., low: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., high: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., novelty: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., log_density: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., counts: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., truncated: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., ids: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., sure: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., label_type: _Optional[str] = ...) -> None: ...

class StreamQueryRequest(_message.Message):
    __slots__ = ("query",)
    QUERY_FIELD_NUMBER: _ClassVar[int]
    query: QueryRequest
    def __init__(self, query: _Optional[_Union[QueryRequest, _Mapping]] = ...) -> None: ...

class StreamQueryResponse(_message.Message):
    __slots__ = ("answer",)
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    answer: QueryResponse
    def __init__(self, answer: _Optional[_Union[QueryResponse, _Mapping]] = ...) -> None: ...

class QuerySessionRequest(_message.Message):
    __slots__ = ("query", "timeout_seconds")
    QUERY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    query: QueryRequest
    timeout_seconds: float
    def __init__(self, query: _Optional[_Union[QueryRequest, _Mapping]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class QueryError(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class QuerySessionResponse(_message.Message):
    __slots__ = ("answer", "error")
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    answer: QueryResponse
    error: QueryError
    def __init__(self, answer: _Optional[_Union[QueryResponse, _Mapping]] = ..., error: _Optional[_Union[QueryError, _Mapping]] = ...) -> None: ...

class UpsertRequest(_message.Message):
    __slots__ = ("model", "rows", "request_id")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: _data_pb2.Rows
    request_id: str
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class UpsertResponse(_message.Message):
    __slots__ = ("first_id",)
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    first_id: int
    def __init__(self, first_id: _Optional[int] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("model", "rows", "request_id")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: _data_pb2.Rows
    request_id: str
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ("updated",)
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    updated: int
    def __init__(self, updated: _Optional[int] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("model", "ids", "request_id", "where")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    model: str
    ids: _data_pb2.Column
    request_id: str
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    def __init__(self, model: _Optional[str] = ..., ids: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., request_id: _Optional[str] = ..., where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class UpsertPointsRequest(_message.Message):
    __slots__ = ("model", "rows", "total_rows", "request_id")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: _data_pb2.Rows
    total_rows: int
    request_id: str
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., total_rows: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class UpsertPointsResponse(_message.Message):
    __slots__ = ("first_id",)
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    first_id: int
    def __init__(self, first_id: _Optional[int] = ...) -> None: ...

class UpdatePointsRequest(_message.Message):
    __slots__ = ("model", "rows", "total_rows", "request_id")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: _data_pb2.Rows
    total_rows: int
    request_id: str
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., total_rows: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class UpdatePointsResponse(_message.Message):
    __slots__ = ("updated",)
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    updated: int
    def __init__(self, updated: _Optional[int] = ...) -> None: ...

class DeletePointsRequest(_message.Message):
    __slots__ = ("model", "ids", "total_rows", "request_id", "where")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    model: str
    ids: _data_pb2.Column
    total_rows: int
    request_id: str
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    def __init__(self, model: _Optional[str] = ..., ids: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., total_rows: _Optional[int] = ..., request_id: _Optional[str] = ..., where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ...) -> None: ...

class DeletePointsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class GetPointsRequest(_message.Message):
    __slots__ = ("model", "ids", "total_rows", "where", "sample")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    model: str
    ids: _data_pb2.Column
    total_rows: int
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    sample: int
    def __init__(self, model: _Optional[str] = ..., ids: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., total_rows: _Optional[int] = ..., where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ..., sample: _Optional[int] = ...) -> None: ...

class GetPointsResponse(_message.Message):
    __slots__ = ("rows", "label_type")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LABEL_TYPE_FIELD_NUMBER: _ClassVar[int]
    rows: _data_pb2.Rows
    label_type: str
    def __init__(self, rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., label_type: _Optional[str] = ...) -> None: ...

class CompactModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class CompactModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class BackupRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class BackupResponse(_message.Message):
    __slots__ = ("path", "data")
    PATH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    path: str
    data: bytes
    def __init__(self, path: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class ExportModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ExportModelResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class LoadModelRequest(_message.Message):
    __slots__ = ("model", "data", "request_id", "settings", "replace")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    model: str
    data: _data_pb2.Tensor
    request_id: str
    settings: Settings
    replace: bool
    def __init__(self, model: _Optional[str] = ..., data: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., request_id: _Optional[str] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., replace: _Optional[bool] = ...) -> None: ...

class LoadModelResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ModelInfo
    def __init__(self, info: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class CopyModelRequest(_message.Message):
    __slots__ = ("source", "model", "request_id", "settings", "replace", "condense")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    CONDENSE_FIELD_NUMBER: _ClassVar[int]
    source: str
    model: str
    request_id: str
    settings: Settings
    replace: bool
    condense: bool
    def __init__(self, source: _Optional[str] = ..., model: _Optional[str] = ..., request_id: _Optional[str] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., replace: _Optional[bool] = ..., condense: _Optional[bool] = ...) -> None: ...

class Condensation(_message.Message):
    __slots__ = ("rows_before", "rows_kept", "accuracy_before", "accuracy_after", "rows_tested")
    ROWS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    ROWS_KEPT_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_BEFORE_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_AFTER_FIELD_NUMBER: _ClassVar[int]
    ROWS_TESTED_FIELD_NUMBER: _ClassVar[int]
    rows_before: int
    rows_kept: int
    accuracy_before: float
    accuracy_after: float
    rows_tested: int
    def __init__(self, rows_before: _Optional[int] = ..., rows_kept: _Optional[int] = ..., accuracy_before: _Optional[float] = ..., accuracy_after: _Optional[float] = ..., rows_tested: _Optional[int] = ...) -> None: ...

class CopyModelResponse(_message.Message):
    __slots__ = ("info", "condensation")
    INFO_FIELD_NUMBER: _ClassVar[int]
    CONDENSATION_FIELD_NUMBER: _ClassVar[int]
    info: ModelInfo
    condensation: Condensation
    def __init__(self, info: _Optional[_Union[ModelInfo, _Mapping]] = ..., condensation: _Optional[_Union[Condensation, _Mapping]] = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("model", "rows", "total_rows", "max_k", "baselines")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_K_FIELD_NUMBER: _ClassVar[int]
    BASELINES_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: _data_pb2.Rows
    total_rows: int
    max_k: int
    baselines: bool
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., total_rows: _Optional[int] = ..., max_k: _Optional[int] = ..., baselines: _Optional[bool] = ...) -> None: ...

class TuneModelRequest(_message.Message):
    __slots__ = ("model", "settings")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    model: str
    settings: Settings
    def __init__(self, model: _Optional[str] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ...) -> None: ...

class TuneModelResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ModelInfo
    def __init__(self, info: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class Baseline(_message.Message):
    __slots__ = ("name", "score", "seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    score: float
    seconds: float
    def __init__(self, name: _Optional[str] = ..., score: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("method", "rows", "k", "weights", "accuracy", "rmse", "mae", "r2", "ks", "weightings", "errors", "best_k", "best_weights", "root_n", "classes", "confusion", "precision", "recall", "support", "duplicates", "unseen_labels", "contrast", "baselines", "notes", "answered", "answered_precision", "micro_f1", "macro_f1", "mistakes", "actual", "predicted", "coverage")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    RMSE_FIELD_NUMBER: _ClassVar[int]
    MAE_FIELD_NUMBER: _ClassVar[int]
    R2_FIELD_NUMBER: _ClassVar[int]
    KS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTINGS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    BEST_K_FIELD_NUMBER: _ClassVar[int]
    BEST_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ROOT_N_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    CONFUSION_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    SUPPORT_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    UNSEEN_LABELS_FIELD_NUMBER: _ClassVar[int]
    CONTRAST_FIELD_NUMBER: _ClassVar[int]
    BASELINES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_PRECISION_FIELD_NUMBER: _ClassVar[int]
    MICRO_F1_FIELD_NUMBER: _ClassVar[int]
    MACRO_F1_FIELD_NUMBER: _ClassVar[int]
    MISTAKES_FIELD_NUMBER: _ClassVar[int]
    ACTUAL_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    method: str
    rows: int
    k: int
    weights: str
    accuracy: float
    rmse: float
    mae: float
    r2: float
    ks: _data_pb2.Tensor
    weightings: _containers.RepeatedScalarFieldContainer[str]
    errors: _data_pb2.Tensor
    best_k: int
    best_weights: str
    root_n: float
    classes: _data_pb2.Column
    confusion: _data_pb2.Tensor
    precision: _data_pb2.Tensor
    recall: _data_pb2.Tensor
    support: _data_pb2.Tensor
    duplicates: int
    unseen_labels: _data_pb2.Column
    contrast: float
    baselines: _containers.RepeatedCompositeFieldContainer[Baseline]
    notes: _containers.RepeatedScalarFieldContainer[str]
    answered: _data_pb2.Tensor
    answered_precision: _data_pb2.Tensor
    micro_f1: float
    macro_f1: float
    mistakes: Mistakes
    actual: _data_pb2.Tensor
    predicted: _data_pb2.Tensor
    coverage: _data_pb2.Tensor
    def __init__(self, method: _Optional[str] = ..., rows: _Optional[int] = ..., k: _Optional[int] = ..., weights: _Optional[str] = ..., accuracy: _Optional[float] = ..., rmse: _Optional[float] = ..., mae: _Optional[float] = ..., r2: _Optional[float] = ..., ks: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., weightings: _Optional[_Iterable[str]] = ..., errors: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., best_k: _Optional[int] = ..., best_weights: _Optional[str] = ..., root_n: _Optional[float] = ..., classes: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., confusion: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., precision: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., recall: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., support: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., duplicates: _Optional[int] = ..., unseen_labels: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., contrast: _Optional[float] = ..., baselines: _Optional[_Iterable[_Union[Baseline, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ..., answered: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., answered_precision: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., micro_f1: _Optional[float] = ..., macro_f1: _Optional[float] = ..., mistakes: _Optional[_Union[Mistakes, _Mapping]] = ..., actual: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., predicted: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., coverage: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Mistakes(_message.Message):
    __slots__ = ("labels", "predictions", "confidences", "ids", "rows")
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    labels: _data_pb2.Column
    predictions: _data_pb2.Column
    confidences: _data_pb2.Tensor
    ids: _data_pb2.Column
    rows: _data_pb2.Tensor
    def __init__(self, labels: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., predictions: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., confidences: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ..., ids: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., rows: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ...) -> None: ...

class CalibrateRequest(_message.Message):
    __slots__ = ("model", "rows", "total_rows")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: _data_pb2.Rows
    total_rows: int
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., total_rows: _Optional[int] = ...) -> None: ...

class CalibrateResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FindSuspectsRequest(_message.Message):
    __slots__ = ("model", "k")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    model: str
    k: int
    def __init__(self, model: _Optional[str] = ..., k: _Optional[int] = ...) -> None: ...

class FindSuspectsResponse(_message.Message):
    __slots__ = ("ids", "labels", "suggested", "shares")
    IDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SUGGESTED_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    ids: _data_pb2.Column
    labels: _data_pb2.Column
    suggested: _data_pb2.Column
    shares: _data_pb2.Tensor
    def __init__(self, ids: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., labels: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., suggested: _Optional[_Union[_data_pb2.Column, _Mapping]] = ..., shares: _Optional[_Union[_data_pb2.Tensor, _Mapping]] = ...) -> None: ...
