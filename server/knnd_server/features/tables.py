"""Models fitted on named columns of numbers."""

from dataclasses import dataclass

import numpy as np

from knnd.errors import InvalidInput, show, show_all
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Features, Table
from knnd_server.features.arrays import ArrayEncoding
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.checks import check_finite, check_width
from knnd_server.search.points import Points


def _matrix(table: Table, first_row: int) -> np.ndarray:
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            raise InvalidInput(f"column {show(name)} must hold numbers")
    matrix = np.column_stack(list(table.values())).astype(np.float64)
    check_finite(matrix, "the points", first_row, list(table))
    return matrix


@dataclass(frozen=True)
class TableEncoding(Encoding):
    metric: str
    names: list[str]
    scales: list[tuple[float, float]]

    @classmethod
    def fit(cls, table: Table, settings: Settings) -> "TableEncoding":
        check_width(len(table))
        return cls(
            settings.metric, list(table), ArrayEncoding.fit(_matrix(table, 0), settings).scales
        )

    @property
    def dimensions(self) -> int:
        return len(self.names)

    def select(self, features: Features, first_row: int) -> Table:
        if not isinstance(features, dict):
            raise InvalidInput(
                f"this model takes the named columns {show_all(self.names)}, not {form_of(features)}"
            )
        if absent := [name for name in self.names if name not in features]:
            raise InvalidInput(f"missing column {show_all(absent)}; got {show_all(features)}")
        return {name: features[name] for name in self.names}

    def encode(self, selected: Table, first_row: int) -> Points:
        numbers = ArrayEncoding(self.metric, len(self.names), self.scales)
        return numbers.encode(_matrix(selected, first_row), first_row)

    def describe(self) -> tuple[ColumnInfo, ...]:
        return tuple(
            ColumnInfo(name, "number", "scaled" if self.scales else "") for name in self.names
        )
