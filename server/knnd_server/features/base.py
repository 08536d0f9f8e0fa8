"""`Encoding`: a model's fitted preprocessing, like a scikit-learn transformer."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from knnd.errors import show
from knnd.messages import ColumnInfo
from knnd.values import POINTS, Array, Features, Rows, Sparse
from knnd_server.features.lexicon import Lexicon
from knnd_server.search.points import PointSet


class Encoding(ABC):
    """Frozen when a model is fitted, so that no write moves the points already stored.

    `first_row` is where the features start within the caller's batch, for error messages.
    """

    metric: str

    @property
    @abstractmethod
    def dimensions(self) -> int:
        """How many columns a query needs."""

    @abstractmethod
    def select(self, features: Features, first_row: int) -> Features:
        """The raw values that this model stores, from any form that it accepts."""

    @abstractmethod
    def encode(self, selected: Any, first_row: int) -> PointSet: ...

    def encode_stored(self, rows: Rows) -> PointSet:
        """Of checked rows whose answers the encoding may have learned from."""
        return self.encode(rows.points, 0)

    @property
    def plain(self) -> "Encoding":
        """Without what was learned from answers, besides column weights."""
        return self

    @property
    def guide_name(self) -> str:
        """What kind of model guides it, if any does."""
        return ""

    def embedded(self, features: Features) -> Features:
        """With the slow part of `select` done, so that it need not be done under a lock."""
        return features

    def load_embedder(self) -> None:  # noqa: B027
        """So that no caller has to wait for it."""

    def shown(self, selected: Features) -> Features:
        """Stored values as they were given."""
        return selected

    def grown(self, selected: Any) -> Self:
        """This encoding, knowing any categories or words that these new points bring."""
        return self

    @property
    def lexicons(self) -> list[Lexicon]:
        """Its terms: the words, or each category column's categories."""
        return []

    @property
    def nbytes(self) -> int:
        """Roughly what it holds."""
        return 0

    def terms_in(self, points: Any) -> list[Array]:
        """For each lexicon, the numbers of the terms that some encoded points have."""
        return []

    def count_known(self, points: Any) -> Array:
        """For each encoded point, how many of its terms are in the lexicons."""
        return np.zeros(len(points), np.int64)

    def count_unseen(self, points: Any) -> dict[str, int]:
        """For each column where any do, how many encoded queries have an unknown category."""
        return {}

    def keeping(self, terms: list[Array]) -> Self:
        """This encoding, with every other term erased."""
        return self

    def describe(self) -> tuple[ColumnInfo, ...]:
        return ()

    def owners(self, coordinates: Array) -> tuple[list[str], Array]:
        """The names of the features, and for each of some coordinates, the one that it encodes."""
        names = [column.name for column in self.describe() if column.kind != "ignored"]
        return names if len(names) == 1 else [POINTS], np.zeros(len(coordinates), np.int64)

    def to_record(self) -> dict[str, Any]:
        """As JSON can hold it."""
        return {own.name: getattr(self, own.name) for own in dataclasses.fields(self)}  # type: ignore[arg-type]

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(**record)


def form_of(features: Features) -> str:
    """For messages."""
    if isinstance(features, dict):
        if list(features) == list(map(str, range(len(features)))):  # they were given as lists
            for name, column in features.items():
                for row, cell in enumerate(column if column.dtype == object else ()):
                    if isinstance(cell, str):
                        return f"lists with the string {show(cell)} in row {row}, column {name}"
        return "named columns"
    if isinstance(features, Sparse):
        return "a sparse matrix"
    return "texts" if features.dtype == object else "an array"
