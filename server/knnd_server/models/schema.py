"""What a model expects of its rows, and the checks that hold new rows to it."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd._data import roles
from knnd._data.names import match_name
from knnd.errors import InvalidInput, show
from knnd.messages import Condition
from knnd.settings import Settings, checked
from knnd.values import Array, Column, Rows, Table, kind_of
from knnd_server.features import fitting, tag_values
from knnd_server.features.base import Encoding
from knnd_server.features.column_values import as_words
from knnd_server.limits import MAX_OUTPUTS, MAX_WEIGHT
from knnd_server.models.classes import NO_LABELS, Vocabulary
from knnd_server.models.tags import grown_kinds, mixed_kinds, stored_tag
from knnd_server.models.tasks import ANSWER_FIELDS, MULTILABEL, SEARCH, TASKS, Task, check_present

COUNTED = "counted"
NOT_TUNED = "a sharded model cannot be tuned; tune a sample, and name the settings it finds"
TUNED = "k", "weights", "metric", "scale"
"""The settings that tuning can overrule."""


def check_distinct(ids: Column) -> None:
    if ids.dtype != object and (ids[1:] > ids[:-1]).all():
        return
    seen: set[Any] = set()
    for each in ids.tolist():
        if each in seen:
            raise InvalidInput(f"id {show(each)} is given twice in one call")
        seen.add(each)


def _checked_weights(weights: Array) -> Array:
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise InvalidInput("sample_weight must be one number for each row")
    weights = weights.astype(np.float64, copy=False)
    if not (sound := (weights >= 0) & (weights <= MAX_WEIGHT)).all():
        raise InvalidInput(
            f"the sample weight of row {sound.argmin()} is {weights[sound.argmin()]:g}; weights "
            f"must be from 0 to {MAX_WEIGHT:g}"
        )
    return weights


def settings_from_record(record: dict[str, Any]) -> Settings:
    fields: dict[str, Any] = {
        n: tuple(v) if isinstance(v, list) else v for n, v in record["settings"].items()
    }
    return Settings(**fields)


def _as_known(table: Table | None, known: Collection[str]) -> Table:
    """A name in another letter case means the known one, unless that is given too."""
    found: Table = {}
    for name, column in (table or {}).items():
        own = match_name(name, known) or name
        found[name if own in found or own in (table or ()) else own] = column
    return found


@dataclass(frozen=True)
class Schema:
    settings: Settings
    encoding: Encoding
    task: Task
    outputs: tuple[int, ...]
    """The shape of one row's targets."""
    id_kind: str
    """COUNTED, or the user's `integer` or `text`. Empty until the user has given one."""
    tag_kinds: dict[str, str]
    vocabulary: Vocabulary = NO_LABELS
    tuning: dict[str, Any] | None = None
    """What tuning gained, on rows that it never saw."""
    sharded: bool = False
    """Whether its points belong on a cluster, where the server has one."""
    tag_forms: dict[str, str] = dataclasses.field(default_factory=dict)
    """For tags that were fitted on dates as strings, how those were written."""
    kept_kinds: dict[str, str] = dataclasses.field(default_factory=dict)
    named: tuple[str, ...] = ()
    """The settings that were asked for by name, which tuning leaves alone."""

    @classmethod
    def fit(cls, rows: Rows, options: dict[str, Any]) -> "Schema":
        tasks = [task for field, task in ANSWER_FIELDS.items() if getattr(rows, field) is not None]
        if len(tasks) > 1:
            raise InvalidInput("give labels to classify or targets to regress, not both")
        options = checked(options)
        if options.get("multilabel") or options.get("label_separator"):
            if rows.labels is None:
                raise InvalidInput("multilabel and label_separator need labels")
            tasks, options = [MULTILABEL], options | {"multilabel": True}
            rows = MULTILABEL.spelled(rows, Settings.of(options), MULTILABEL.no_labels)
        encoding, settings = fitting.fit_encoding(rows, options)
        outputs = () if rows.targets is None else rows.targets.shape[1:]
        if len(outputs) > 1 or not all(1 <= size <= MAX_OUTPUTS for size in outputs):
            raise InvalidInput(
                f"targets need 1 to {MAX_OUTPUTS} outputs a row, not the shape {outputs}"
            )
        named = tuple(name for name in TUNED if name in options)
        id_kind = COUNTED if rows.ids is None else ""
        task, forms = (
            tasks[0] if tasks else SEARCH,
            tag_values.date_forms(rows.tags or {}, settings),
        )
        return cls(
            settings,
            encoding,
            task,
            outputs,
            id_kind,
            {},
            task.no_labels,
            tag_forms=forms,
            named=named,
        )

    @property
    def nbytes(self) -> int:
        return self.vocabulary.nbytes + self.encoding.nbytes

    def check_ids(self, ids: Column) -> Column:
        """As int64 or strings, whichever this model uses."""
        check_present(ids, "id")
        if self.settings.id_type == "integer" and kind_of(ids) == "integer":
            ids = as_words(ids)
        kind, wanted = kind_of(ids), "integer" if self.id_kind == COUNTED else self.id_kind
        if len(ids) == 0:
            return ids.astype(object if wanted == "text" else np.int64)
        if kind not in ([wanted] if wanted else ["integer", "text"]):
            raise InvalidInput(
                f"ids must be {wanted or 'integer or text'} values here, not {kind} ones"
            )
        if kind == "integer" and int(ids.max()) >= 2**63:
            raise InvalidInput(
                f"id {ids.max()} does not fit in int64, as the fitted ids did; fit the model "
                "again with such an id, or with strings"
            )
        return ids if kind == "text" else ids.astype(np.int64)

    def _tag_type(self, tag: str) -> tuple[str, str, Settings]:
        return self.tag_kinds.get(tag, ""), self.tag_forms.get(tag, ""), self.settings

    def conditions(self, where: Iterable[Condition]) -> Iterator[Condition]:
        """With their values read as their tags' kinds."""
        for each in where:
            if each.tag not in self.tag_kinds and (tag := match_name(each.tag, self.tag_kinds)):
                each = dataclasses.replace(each, tag=tag)
            if each.values is not None:
                values = tag_values.read_wanted(
                    each.tag, each.values, each.test, *self._tag_type(each.tag)
                )
                each = each if values is each.values else Condition(each.tag, each.test, values)
            yield each

    def completed(self, rows: Rows) -> Rows:
        """With whatever the rows hold as columns under the names that it had at fit."""
        return roles.completed(
            rows, roles.recorded(self.settings, self.task.name), self.settings.decimal
        )

    def typed_kept(self, rows: Rows) -> Rows:
        """With strings read as what their kept columns hold."""
        table = _as_known(rows.kept, self.kept_kinds)
        for name, column in table.items():
            if (kind := self.kept_kinds.get(name)) and column.ndim == 1:
                table[name] = tag_values.read_as(
                    f"kept column {show(name)}", column, kind, self.settings
                )
        return dataclasses.replace(rows, kept=table) if table else rows

    def check(self, rows: Rows, stored: bool = True) -> Rows:
        """The rows in the form that is stored, or a refusal.

        Rows that are only tested need no ids.
        """
        rows = self.check_values(rows)
        if (field := self.task.field) and getattr(rows, field) is None:
            raise InvalidInput(f"this is a {self.task.name} model, so it needs {field}")
        if stored and rows.ids is None and self.id_kind != COUNTED:
            raise InvalidInput("this model was fitted with ids, so every upsert must give ids")
        return dataclasses.replace(rows, points=self.encoding.select(rows.points, 0))

    def check_values(self, rows: Rows) -> Rows:
        """As `check`, of whatever the rows have beside their points."""
        for field in ANSWER_FIELDS:
            if getattr(rows, field) is not None:
                if field != self.task.field:
                    raise InvalidInput(f"this is a {self.task.name} model, so it takes no {field}")
                rows = self.task.spelled(rows, self.settings, self.vocabulary)
                rows = self.task.checked(rows, self.outputs)
        if (ids := rows.ids) is not None:
            check_distinct(ids := self.check_ids(ids))
        if (weights := rows.sample_weight) is not None:
            if not self.task.field:
                raise InvalidInput("a search model has no votes, so it takes no sample_weight")
            weights = _checked_weights(weights)
        tags = {
            name: stored_tag(name, tag_values.read_tag(name, column, *self._tag_type(name)))
            for name, column in _as_known(rows.tags, self.tag_kinds).items()
        }
        return dataclasses.replace(rows, ids=ids, tags=tags or None, sample_weight=weights)

    def grown(self, rows: Rows, with_points: bool = True) -> "Schema":
        """This schema, knowing the labels, tags, categories and words of some checked rows."""
        return dataclasses.replace(
            self,
            encoding=self.encoding.grown(rows.points) if with_points else self.encoding,
            id_kind=self.id_kind
            or (kind_of(rows.ids) if rows.ids is not None and len(rows) else ""),
            tag_kinds=grown_kinds(self.tag_kinds, rows.tags) if rows.tags else self.tag_kinds,
            kept_kinds=self.kept_kinds
            if rows.kept is None
            else mixed_kinds(self.kept_kinds, rows.kept.kinds, "kept column"),
            vocabulary=self.vocabulary
            if rows.labels is None
            else self.vocabulary.grown(rows.labels),
        )

    def to_record(self) -> dict[str, Any]:
        """All but the vocabulary, which the stored labels give again."""
        return {name: value for name, value in vars(self).items() if name != "vocabulary"} | {
            "settings": dataclasses.asdict(self.settings),
            "task": self.task.name,
            "encoding": fitting.to_record(self.encoding),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Schema":
        restored: dict[str, Any] = {
            "settings": settings_from_record(record),
            "encoding": fitting.from_record(record["encoding"]),
            "outputs": tuple(record["outputs"]),
            "named": tuple(record.get("named", ())),
            "task": TASKS[record["task"]],
            "vocabulary": TASKS[record["task"]].no_labels,
        }
        return cls(**record | restored)
