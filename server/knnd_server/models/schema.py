"""What a model expects of its rows, and the checks that hold new rows to it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.settings import Settings, checked
from knnd.values import Column, Rows, kind_of, missing
from knnd_server.features import fitting
from knnd_server.features.base import Encoding
from knnd_server.features.checks import check_finite
from knnd_server.limits import MAX_OUTPUTS
from knnd_server.models.labels import Vocabulary
from knnd_server.models.tags import grown_kinds, stored_tag

CLASSIFICATION, REGRESSION, SEARCH = "classification", "regression", "search"
COUNTED = "counted"


def _check_present(column: Column, what: str) -> None:
    if column.ndim != 1:
        raise InvalidInput(f"there must be one {what} for each row, not the shape {column.shape}")
    if (gaps := missing(column)).any():
        raise InvalidInput(f"the {what} of row {gaps.argmax()} is missing")


def first_repeat(ids: Column) -> Any:
    if ids.dtype != object and (ids[1:] > ids[:-1]).all():
        return None
    seen: set[Any] = set()
    return next((each for each in ids.tolist() if each in seen or seen.add(each)), None)  # type: ignore[func-returns-value]


def settings_from_record(record: dict[str, Any]) -> Settings:
    fields: dict[str, Any] = {
        n: tuple(v) if isinstance(v, list) else v for n, v in record["settings"].items()
    }
    return Settings(**fields)


@dataclass(frozen=True)
class Schema:
    settings: Settings
    encoding: Encoding
    task: str
    outputs: tuple[int, ...]
    """The shape of one row's targets."""
    id_kind: str
    """COUNTED, or the user's `integer` or `text`. Empty until the user has given one."""
    tag_kinds: dict[str, str]
    vocabulary: Vocabulary
    tuning: dict[str, Any] | None = None
    """What tuning gained, on rows that it never saw."""
    sharded: bool = False
    """Whether its points belong on a cluster, where the server has one."""

    @classmethod
    def fit(cls, rows: Rows, options: dict[str, Any]) -> "Schema":
        if rows.labels is not None and rows.targets is not None:
            raise InvalidInput("give labels to classify or targets to regress, not both")
        encoding, settings = fitting.fit_encoding(rows.points, checked(options))
        outputs = () if rows.targets is None else rows.targets.shape[1:]
        if len(outputs) > 1 or not all(1 <= size <= MAX_OUTPUTS for size in outputs):
            raise InvalidInput(
                f"targets need 1 to {MAX_OUTPUTS} outputs a row, not the shape {outputs}"
            )
        task = SEARCH if rows.targets is None else REGRESSION
        return cls(
            settings,
            encoding,
            task if rows.labels is None else CLASSIFICATION,
            outputs,
            COUNTED if rows.ids is None else "",
            {},
            Vocabulary(np.empty(0, np.int64)),
        )

    def check_ids(self, ids: Column) -> Column:
        """As int64 or strings, whichever this model uses."""
        _check_present(ids, "id")
        kind, wanted = kind_of(ids), "integer" if self.id_kind == COUNTED else self.id_kind
        if len(ids) == 0:
            return ids.astype(object if wanted == "text" else np.int64)
        if kind not in ([wanted] if wanted else ["integer", "text"]):
            raise InvalidInput(
                f"ids must be {wanted or 'integer or text'} values here, not {kind} ones"
            )
        if kind == "integer" and int(ids.max()) >= 2**63:
            raise InvalidInput(f"id {ids.max()} does not fit in int64")
        return ids if kind == "text" else ids.astype(np.int64)

    def check(self, rows: Rows, stored: bool = True) -> Rows:
        """The rows in the form that is stored, or a refusal.

        Rows that are only tested need no ids.
        """
        labels, targets, ids = rows.labels, rows.targets, rows.ids
        for what, given, task in (
            ("labels", labels, CLASSIFICATION),
            ("targets", targets, REGRESSION),
        ):
            if (given is None) == (self.task == task):
                verb = "needs" if given is None else "takes no"
                raise InvalidInput(f"this is a {self.task} model, so it {verb} {what}")
        if labels is not None:
            _check_present(labels, "label")
            check_finite(labels, "the labels")
            if kind_of(labels) == "time":
                raise InvalidInput("labels must be strings, numbers or booleans, not dates")
        if targets is not None:
            if targets.shape[1:] != self.outputs or targets.dtype.kind == "M":
                raise InvalidInput(
                    f"targets must be numbers of the shape {(len(rows), *self.outputs)}, not "
                    f"{targets.shape}"
                )
            check_finite(targets := targets.astype(np.float64), "the targets")
        if ids is not None:
            if (repeat := first_repeat(ids := self.check_ids(ids))) is not None:
                raise InvalidInput(f"id {show(repeat)} is given twice in one call")
        elif stored and self.id_kind != COUNTED:
            raise InvalidInput("this model was fitted with ids, so every upsert must give ids")
        tags = {name: stored_tag(name, column) for name, column in (rows.tags or {}).items()}
        return Rows(self.encoding.select(rows.points, 0), labels, targets, ids, tags or None)

    def grown(self, rows: Rows, with_points: bool = True) -> "Schema":
        """This schema, knowing the labels, tags, categories and words of some checked rows."""
        return Schema(
            self.settings,
            self.encoding.grown(rows.points) if with_points else self.encoding,
            self.task,
            self.outputs,
            self.id_kind or (kind_of(rows.ids) if rows.ids is not None and len(rows) else ""),
            grown_kinds(self.tag_kinds, rows.tags) if rows.tags else self.tag_kinds,
            self.vocabulary if rows.labels is None else self.vocabulary.grown(rows.labels),
            self.tuning,
            self.sharded,
        )

    def to_record(self) -> dict[str, Any]:
        """All but the vocabulary, which the stored labels give again."""
        return {name: value for name, value in vars(self).items() if name != "vocabulary"} | {
            "settings": dataclasses.asdict(self.settings),
            "encoding": fitting.to_record(self.encoding),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Schema":
        restored: dict[str, Any] = {
            "settings": settings_from_record(record),
            "encoding": fitting.from_record(record["encoding"]),
            "outputs": tuple(record["outputs"]),
            "vocabulary": Vocabulary(np.empty(0, np.int64)),
        }
        return cls(**record | restored)
