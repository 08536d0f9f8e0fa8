"""What a model predicts. A task says what each row's answer is, and what a query can ask for."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from knnd.errors import InvalidInput
from knnd.messages import Output
from knnd.settings import Settings
from knnd.values import Array, Column, Rows, kind_of, missing
from knnd_server.features.checks import check_finite
from knnd_server.models.classes import NO_LABELS, Classes, Vocabulary
from knnd_server.models.label_sets import NO_LABEL_SETS, SetVocabulary, as_sets
from knnd_server.predict.label_votes import LabelNeighborhoods
from knnd_server.predict.votes import Neighborhoods
from knnd_server.workspace import claim


def check_present(column: Column, what: str) -> None:
    if column.ndim != 1:
        raise InvalidInput(f"there must be one {what} for each row, not the shape {column.shape}")
    if (gaps := missing(column)).any():
        raise InvalidInput(f"the {what} of row {gaps.argmax()} is missing")


class Task:
    """Search alone, with no answers. The other tasks add to it."""

    name: ClassVar[str] = "search"
    field: ClassVar[str] = ""
    """The field of `Rows`, and of `Neighbors`, that holds the answers."""
    outputs: ClassVar[tuple[Output, ...]] = (
        Output.NEIGHBORS,
        Output.NOVELTY,
        Output.DENSITY,
        Output.WITHIN,
        Output.EXPLANATION,
    )
    """The first is the default."""
    neighborhoods: ClassVar[type[Neighborhoods]] = Neighborhoods
    no_labels: ClassVar[Vocabulary] = NO_LABELS
    label_type: ClassVar[str | None] = None
    """What replies say that their labels stand for."""

    def spelled(self, rows: Rows, settings: Settings, known: Vocabulary) -> Rows:
        """With answers that can be given in several ways put in one, for `checked`."""
        return rows

    def checked(self, rows: Rows, shape: tuple[int, ...]) -> Rows:
        """With answers as they are stored, or a refusal. `shape` is that of one row's answer."""
        return rows

    def for_voting(self, stored: Array, classes: Classes) -> Array:
        """From `Segment.answers`, what `Neighborhoods` takes."""
        return stored

    def for_users(self, voted: Array, classes: Classes) -> Any:
        """From what `Neighborhoods` takes and predicts, the values that users gave."""
        return voted

    def score(self, error: float, settings: Settings) -> tuple[str, float]:
        """The name and value of the score that users know, from `Neighborhoods.losses`' error."""
        return "RMSE", error


class Regression(Task):
    name, field = "regression", "targets"
    outputs = (Output.PREDICTION, Output.INTERVAL, *Task.outputs)

    def checked(self, rows: Rows, shape: tuple[int, ...]) -> Rows:
        assert rows.targets is not None
        if rows.targets.shape[1:] != shape or rows.targets.dtype.kind == "M":
            raise InvalidInput(
                f"targets must be numbers of the shape {(len(rows), *shape)}, not "
                f"{rows.targets.shape}"
            )
        if rows.targets.dtype != np.float64:
            claim(8 * rows.targets.size)
        check_finite(targets := rows.targets.astype(np.float64, copy=False), "the targets")
        return dataclasses.replace(rows, targets=targets)


class Classification(Task):
    name, field = "classification", "labels"
    outputs = (Output.PREDICTION, Output.PROBABILITIES, Output.SET, *Task.outputs)

    def checked(self, rows: Rows, shape: tuple[int, ...]) -> Rows:
        assert rows.labels is not None
        check_present(rows.labels, "label")
        check_finite(rows.labels, "the labels")
        if kind_of(rows.labels) == "time":
            raise InvalidInput("labels must be strings, numbers or booleans, not dates")
        return rows

    def for_voting(self, stored: Array, classes: Classes) -> Array:
        return classes.positions(stored)

    def for_users(self, voted: Array, classes: Classes) -> Any:
        return classes.labels(voted)

    def score(self, error: float, settings: Settings) -> tuple[str, float]:
        return "accuracy" if settings.class_weights == "none" else "balanced accuracy", 1 - error


class Multilabel(Classification):
    name = "multilabel"
    outputs = (Output.PREDICTION, Output.PROBABILITIES, *Task.outputs)
    neighborhoods, no_labels, label_type = LabelNeighborhoods, NO_LABEL_SETS, "list"

    def spelled(self, rows: Rows, settings: Settings, known: Vocabulary) -> Rows:
        assert rows.labels is not None and isinstance(known, SetVocabulary)
        if settings.class_weights != "none":
            raise InvalidInput("class_weights needs one label for each row")
        sets = as_sets(rows.labels, settings.label_separator, known.members.values)
        return dataclasses.replace(rows, labels=sets)

    def score(self, error: float, settings: Settings) -> tuple[str, float]:
        return "micro F1", 1 - error


CLASSIFICATION, REGRESSION, SEARCH = Classification(), Regression(), Task()
MULTILABEL = Multilabel()
TASKS = {task.name: task for task in (CLASSIFICATION, MULTILABEL, REGRESSION, SEARCH)}
ANSWER_FIELDS = {task.field: task for task in (CLASSIFICATION, REGRESSION)}
