"""`Encoding`: a model's fitted preprocessing, like a scikit-learn transformer."""

from abc import ABC, abstractmethod
from typing import Any, Self

from knnd.messages import ColumnInfo
from knnd.values import Features, Sparse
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

    def grown(self, selected: Any) -> Self:
        """This encoding, knowing any categories or words that these new points bring."""
        return self

    def describe(self) -> tuple[ColumnInfo, ...]:
        return ()


def form_of(features: Features) -> str:
    """For messages."""
    if isinstance(features, dict):
        return "named columns"
    if isinstance(features, Sparse):
        return "a sparse matrix"
    return "texts" if features.dtype == object else "an array"
