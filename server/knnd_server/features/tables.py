"""The encoding of named columns: scaled numbers and dates, and category codes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from knnd.errors import InvalidInput, show_all
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Array, Features, Table, count_rows, factorise, take
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.checks import check_finite, check_width, checked_points
from knnd_server.features.column_values import pick, working_bytes
from knnd_server.features.columns import CATEGORY, IGNORED, ColumnEncoder, fitted
from knnd_server.features.lexicon import Lexicon
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points
from knnd_server.workspace import claim, scratch, spans

_PLAN_BYTES = 1000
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
        with scratch(max(map(working_bytes, table.values()), default=0)):
            encoders = [fitted(each, table[each.name], settings.scale) for each in encoders]
        claim(sum(encoder.categories.nbytes for encoder in encoders))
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
    def _metric(self) -> Metric:
        weights = tuple(encoder.weight for encoder in self._categorical)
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
        selected = {}
        for encoder in self.plans:
            if encoder.kind != IGNORED:
                selected[encoder.name] = encoder.select(column := given[encoder.name], first_row)
                if selected[encoder.name] is not column:
                    claim(8 * len(column))
        return selected

    @cached_property
    def _categorical(self) -> list[ColumnEncoder]:
        return [encoder for encoder in self.used if encoder.kind == CATEGORY]

    @property
    def lexicons(self) -> list[Lexicon]:
        return [encoder.categories for encoder in self._categorical]

    @cached_property
    def nbytes(self) -> int:
        return _PLAN_BYTES * len(self.plans) + sum(lexicon.nbytes for lexicon in self.lexicons)

    def _with(self, lexicons: list[Lexicon]) -> "TableEncoding":
        if lexicons == self.lexicons:
            return self
        named = {e.name: lexicon for e, lexicon in zip(self._categorical, lexicons, strict=True)}
        encoders = [replace(e, categories=named.get(e.name, e.categories)) for e in self.plans]
        return replace(self, plans=encoders)

    def grown(self, selected: Table) -> "TableEncoding":
        return self._with(
            [e.categories.grown(selected[e.name].tolist()) for e in self._categorical]
        )

    def _codes(self, points: Points) -> Array:
        """[category column, row]."""
        return points.values[:, len(self.used) - len(self._categorical) :].T

    def terms_in(self, points: Points) -> list[Array]:
        return [
            np.flatnonzero(np.bincount(own.astype(np.int64))[1:]) for own in self._codes(points)
        ]

    def count_known(self, points: Points) -> Array:
        codes, sizes = self._codes(points).T, [lexicon.size for lexicon in self.lexicons]
        return np.asarray(((codes > 0) & (codes <= sizes)).sum(axis=1))

    def keeping(self, terms: list[Array]) -> "TableEncoding":
        return self._with([a.keeping(b) for a, b in zip(self.lexicons, terms, strict=True)])

    def encode(self, selected: Table, first_row: int) -> Points:
        count, row_bytes = count_rows(selected), 8 * len(self.used)
        claim(count * row_bytes)
        values = np.empty((count, len(self.used)))
        for span in spans(count, row_bytes + 160):
            rows = selected if span.stop - span.start == count else take(selected, span)
            values[span] = self._columns(rows).T
        check_finite(values, "the points", first_row, [encoder.name for encoder in self.used])
        return checked_points(values, self._metric, first_row)

    def _columns(self, selected: Table) -> Array:
        columns = np.empty((len(self.used), count_rows(selected)))
        for out, encoder in zip(columns, self.used, strict=True):
            if encoder.kind == CATEGORY:
                words, places = factorise(selected[encoder.name])
                # A query's unseen category gets the next code, which no stored point has.
                numbers = encoder.categories.numbers(words)
                numbers[numbers < 0] = encoder.categories.size
                out[:] = np.append(numbers + 1, 0)[places]
                continue
            values = encoder.numbers(selected[encoder.name])
            if not self._metric.kind.geographic:  # the mean is no guess at a missing place
                values = np.where(values == values, values, encoder.fill)
            with np.errstate(over="ignore", invalid="ignore"):
                out[:] = (values - encoder.shift) / encoder.spread * encoder.weight
        return columns

    def describe(self) -> tuple[ColumnInfo, ...]:
        return tuple(
            ColumnInfo(e.name, e.kind, e.note, 0.0 if e.kind == IGNORED else e.weight)
            for e in self.plans
        )
