"""The encoding of named columns: scaled numbers and dates, and category codes."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from knnd.errors import InvalidInput, show_all
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Array, Features, Table, count_rows, factorise
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.checks import check_finite, check_width, checked_points
from knnd_server.features.column_values import pick
from knnd_server.features.columns import CATEGORY, IGNORED, ColumnEncoder, fitted
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points

_SLOTS, _ALL_SLOTS = 48, 384  # one-hot columns that an index sees, for one column and for all


@dataclass(frozen=True)
class TableEncoding(Encoding):
    """A row becomes its scaled numbers, then a code for each category: 0 if it is missing."""

    metric: str
    p: float
    plans: list[ColumnEncoder]
    slots: list[int]
    """For each category column, how many one-hot columns an index sees."""

    @classmethod
    def fit(cls, table: Table, encoders: list[ColumnEncoder], settings: Settings) -> Self:
        encoders = [fitted(encoder, table[encoder.name], settings.scale) for encoder in encoders]
        check_width(sum(encoder.kind != IGNORED for encoder in encoders))
        sizes = [len(encoder.categories) + 2 for encoder in encoders if encoder.kind == CATEGORY]
        most = max(min(_SLOTS, _ALL_SLOTS // max(len(sizes), 1)), 4)
        return cls(settings.metric, settings.p, encoders, [min(size, most) for size in sizes])

    @cached_property
    def used(self) -> list[ColumnEncoder]:
        """In the order of the encoded columns."""
        used = (e for e in self.plans if e.kind != IGNORED)
        return sorted(used, key=lambda e: e.kind == CATEGORY)

    @cached_property
    def _codes(self) -> dict[str, dict[str, int]]:
        categorical = (e for e in self.used if e.kind == CATEGORY)
        return {e.name: dict(zip(e.categories, itertools.count(1))) for e in categorical}

    @cached_property
    def _metric(self) -> Metric:
        weights = tuple(encoder.weight for encoder in self.used if encoder.kind == CATEGORY)
        return Metric.named(self.metric, self.p, weights, tuple(self.slots))

    @property
    def dimensions(self) -> int:
        return len(self.used)

    def weighted(self, metric: str, weights: Array) -> "TableEncoding":
        """With another metric, and a weight for each of the `used` columns."""
        by_name = {e.name: float(weight) for e, weight in zip(self.used, weights, strict=True)}
        encoders = [replace(e, weight=by_name.get(e.name, 1.0)) for e in self.plans]
        return replace(self, metric=metric, plans=encoders)

    def select(self, features: Features, first_row: int) -> Table:
        names = [encoder.name for encoder in self.plans if encoder.kind != IGNORED]
        if not isinstance(features, dict):
            if count_rows(features):
                raise InvalidInput(
                    f"this model takes the named columns {show_all(names)}, not {form_of(features)}"
                )
            features = dict.fromkeys(names, np.empty(0))
        given = pick(features, names)
        return {e.name: e.select(given[e.name], first_row) for e in self.plans if e.kind != IGNORED}

    def grown(self, selected: Table) -> "TableEncoding":
        new = {}
        for name, known in self._codes.items():
            seen = dict.fromkeys(selected[name].tolist())
            new[name] = [word for word in seen if word is not None and word not in known]
        if not any(new.values()):
            return self
        encoders = [replace(e, categories=e.categories + new.get(e.name, [])) for e in self.plans]
        return replace(self, plans=encoders)

    def encode(self, selected: Table, first_row: int) -> Points:
        columns = np.empty((len(self.used), count_rows(selected)))
        for out, encoder in zip(columns, self.used, strict=True):
            if encoder.kind == CATEGORY:
                known = self._codes[encoder.name]
                words, places = factorise(selected[encoder.name])
                # A query's unseen category gets the next code, which no stored point has.
                out[:] = np.array([*(known.get(word, len(known) + 1) for word in words), 0])[places]
                continue
            values = encoder.numbers(selected[encoder.name])
            if not self._metric.kind.geographic:  # the mean is no guess at a missing place
                values = np.where(values == values, values, encoder.fill)
            with np.errstate(over="ignore", invalid="ignore"):
                out[:] = (values - encoder.shift) / encoder.spread * encoder.weight
        check_finite(columns.T, "the points", first_row, [encoder.name for encoder in self.used])
        return checked_points(columns.T, self._metric, first_row)

    def describe(self) -> tuple[ColumnInfo, ...]:
        return tuple(
            ColumnInfo(e.name, e.kind, e.note, 0.0 if e.kind == IGNORED else e.weight)
            for e in self.plans
        )
