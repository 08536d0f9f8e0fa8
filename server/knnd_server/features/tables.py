"""The encoding of named columns, each by its own encoder.

A point is its dense coordinates, then a code for each category column. Beside a bag of words it is
sparse instead: the dense coordinates, then one-hot categories and words. Those take turns, so that
column `dense + code * lexicons + lexicon` stays the same however the lexicons grow.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from knnd.errors import InvalidInput, show_all
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import POINTS, Array, Features, Sparse, Table, count_rows, take
from knnd_server.cancellation import check_cancelled
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.blocks import EmbeddedColumn, VectorColumn, WordsColumn
from knnd_server.features.checks import check_finite, check_width, checked_points
from knnd_server.features.column_values import pick, working_bytes
from knnd_server.features.columns import (
    CategoryColumn,
    ColumnEncoder,
    DateColumn,
    NumberColumn,
    TermsColumn,
)
from knnd_server.features.embedders import embedder
from knnd_server.features.lexicon import Lexicon
from knnd_server.features.sparse import in_pieces
from knnd_server.features.text import text_bytes
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points, PointSet
from knnd_server.search.sparse_points import SparsePoints, owners
from knnd_server.workspace import claim, scratch, spans

_PLAN_BYTES, _ENTRY_BYTES = 1000, 120
_SLOTS, _ALL_SLOTS = 48, 384  # one-hot columns that an index sees, for one column and for all
_ENCODERS = {
    kind.kind: kind
    for kind in (ColumnEncoder, NumberColumn, DateColumn, CategoryColumn, VectorColumn, WordsColumn)
}


@dataclass(frozen=True)
class TableEncoding(Encoding):
    metric: str
    p: float
    plans: list[ColumnEncoder]
    slots: list[int]
    """For each category column, how many one-hot columns an index sees."""

    @classmethod
    def fit(cls, selected: Table, encoders: list[ColumnEncoder], settings: Settings) -> Self:
        plans = []
        for encoder in encoders:
            if encoder.used:
                check_cancelled()
                with scratch(working_bytes(column := selected[encoder.name])):
                    encoder = encoder.fitted(column, settings)
                claim(encoder.lexicon.nbytes if isinstance(encoder, TermsColumn) else 0)
            plans.append(encoder)
        check_width(sum(max(plan.size, 1) for plan in plans if plan.used))
        sizes = [len(plan.categories) + 2 for plan in plans if isinstance(plan, CategoryColumn)]
        most = max(min(_SLOTS, _ALL_SLOTS // max(len(sizes), 1)), 4)
        return cls(settings.metric, settings.p, plans, [min(size, most) for size in sizes])

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"plans": [plan.to_record() for plan in self.plans]}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        plans = [
            (EmbeddedColumn if "embedder" in plan else _ENCODERS[plan["kind"]]).from_record(plan)
            for plan in record["plans"]
        ]
        return super().from_record(record | {"plans": plans})

    @cached_property
    def _dense(self) -> list[ColumnEncoder]:
        return [plan for plan in self.plans if plan.size]

    @cached_property
    def _categorical(self) -> list[CategoryColumn]:
        return [plan for plan in self.plans if isinstance(plan, CategoryColumn)]

    @cached_property
    def _bags(self) -> list[WordsColumn]:
        return [plan for plan in self.plans if isinstance(plan, WordsColumn)]

    @cached_property
    def _embedded(self) -> list[EmbeddedColumn]:
        return [plan for plan in self.plans if isinstance(plan, EmbeddedColumn)]

    @cached_property
    def is_one_text(self) -> bool:
        """Then a list of strings will do for a table. Fitted on one, its name is empty."""
        return len(self.used) == len(self._embedded) == 1

    @cached_property
    def _numbered(self) -> list[TermsColumn]:
        return [*self._categorical, *self._bags]

    @cached_property
    def used(self) -> list[ColumnEncoder]:
        """In the order of the encoded columns."""
        return [*self._dense, *self._numbered]

    @cached_property
    def _width(self) -> int:
        """Of the dense coordinates."""
        return sum(plan.size for plan in self._dense)

    @cached_property
    def _metric(self) -> Metric:
        if self._bags:
            return Metric.named(self.metric, self.p)
        weights = tuple(encoder.weight for encoder in self._categorical)
        return Metric.named(self.metric, self.p, weights, tuple(self.slots))

    @property
    def dimensions(self) -> int:
        return len(self.used)

    @cached_property
    def has_blocks(self) -> bool:
        """Whether any column is a vector or a text, whose scale holds under one metric only."""
        return not all(isinstance(plan, NumberColumn | CategoryColumn) for plan in self.used)

    def weighted(self, metric: str, weights: Array) -> "TableEncoding":
        """With another metric, and a weight for each of the `used` columns."""
        by_name = {e.name: float(weight) for e, weight in zip(self.used, weights, strict=True)}
        encoders = [replace(e, weight=by_name.get(e.name, 1.0)) for e in self.plans]
        return replace(self, metric=metric, plans=encoders)

    def scalars(self, selected: Table) -> list[Array | None]:
        """For each of the `used` columns, a number or code for each row. None for a block."""
        return [
            plan.codes(selected[plan.name])
            if isinstance(plan, CategoryColumn)
            else plan.coordinates(selected[plan.name])
            if isinstance(plan, NumberColumn)
            else None
            for plan in self.used
        ]

    def select(self, features: Features, first_row: int) -> Table:
        plans = [plan for plan in self.plans if plan.used]
        names = [plan.name for plan in plans]
        if self.is_one_text and isinstance(features, np.ndarray) and features.dtype == object:
            features = {names[0]: features}
        elif names == [""] and isinstance(features, dict) and len(features) == 1:
            features = {"": next(iter(features.values()))}
        if not isinstance(features, dict):
            if count_rows(features):
                wanted = "texts" if self.is_one_text else f"the named columns {show_all(names)}"
                raise InvalidInput(f"this model takes {wanted}, not {form_of(features)}")
            features = dict.fromkeys(names, np.empty(0))
        given, selected = pick(features, names), {}
        for plan in plans:
            selected[plan.name] = plan.select(column := given[plan.name], first_row)
            if selected[plan.name] is not column:
                claim(8 * len(column))
        for text in self._embedded:
            selected[text.stored] = text.vectors(selected[text.name], features.get(text.stored))
        return selected

    def embedded(self, features: Features) -> Features:
        return self.select(features, 0) if self._embedded else features

    def load_embedder(self) -> None:
        for text in self._embedded:
            embedder(text.embedder, text.revision)

    def shown(self, selected: Features) -> Features:
        assert isinstance(selected, dict)
        if self.is_one_text and "" in selected:
            return selected[""]
        hidden = {text.stored for text in self._embedded}
        return {name: column for name, column in selected.items() if name not in hidden}

    # Terms

    @property
    def lexicons(self) -> list[Lexicon]:
        return [plan.lexicon for plan in self._numbered]

    @cached_property
    def nbytes(self) -> int:
        terms = sum(plan.categories.nbytes for plan in self._categorical)
        words = sum(plan.bag.nbytes for plan in self._bags)
        return _PLAN_BYTES * len(self.plans) + 40 * self._width + terms + words

    def _with(self, numbered: list[TermsColumn]) -> "TableEncoding":
        if all(new is old for new, old in zip(numbered, self._numbered, strict=True)):
            return self
        named = {plan.name: plan for plan in numbered}
        return replace(self, plans=[named.get(plan.name, plan) for plan in self.plans])

    def grown(self, selected: Table) -> "TableEncoding":
        return self._with([plan.grown(selected[plan.name]) for plan in self._numbered])

    def keeping(self, terms: list[Array]) -> "TableEncoding":
        return self._with([a.keeping(b) for a, b in zip(self._numbered, terms, strict=True)])

    def _codes(self, points: PointSet) -> list[tuple[Array, Array]]:
        """For each lexicon, the codes that some points hold, and the row of each."""
        values = points.values
        if not isinstance(values, Sparse):
            rows = np.arange(len(values))
            return [(own.astype(np.int64), rows) for own in values[:, self._width :].T]
        coded, count = values.columns >= self._width, len(self._numbered)
        codes, lexicons = np.divmod(values.columns[coded] - self._width, count)
        rows = owners(values)[coded]
        return [(codes[lexicons == at], rows[lexicons == at]) for at in range(count)]

    def terms_in(self, points: PointSet) -> list[Array]:
        return [np.flatnonzero(np.bincount(codes)[1:]) for codes, _ in self._codes(points)]

    def count_known(self, points: PointSet) -> Array:
        known = np.zeros(len(points), np.int64)
        for (codes, rows), lexicon in zip(self._codes(points), self.lexicons, strict=True):
            known += np.bincount(rows[(codes > 0) & (codes <= lexicon.size)], None, len(points))
        return known

    def count_unseen(self, points: PointSet) -> dict[str, int]:
        if not self._categorical:
            return {}
        sizes = [plan.categories.size for plan in self._categorical]
        if isinstance(points, Points):
            counts = (points.values[:, self._width :] > sizes).sum(axis=0).tolist()
        else:
            pairs = zip(self._codes(points), sizes, strict=False)
            counts = [int((codes > size).sum()) for (codes, _), size in pairs]
        return {plan.name: n for plan, n in zip(self._categorical, counts, strict=True) if n}

    # Points

    def encode(self, selected: Table, first_row: int) -> PointSet:
        count, width = count_rows(selected), self._width + len(self._categorical)
        if self._bags:
            ends = np.arange(1, count + 1) * width * _ENTRY_BYTES
            for plan in self._bags:
                ends += 2 * text_bytes(selected[plan.name].tolist())
            return in_pieces(
                ends, lambda span: self._sparse(take(selected, span), first_row + span.start)
            )
        if self.is_one_text:  # the stored vectors themselves, with no wider copy
            check_finite(vectors := selected[self.used[0].stored], "the points", first_row)
            return checked_points(vectors, self._metric, first_row)
        claim(8 * count * width)
        values = np.empty((count, width))
        for span in spans(count, 16 * width + 160):
            rows = selected if span.stop - span.start == count else take(selected, span)
            self._fill(values[span], rows, first_row + span.start)
        return checked_points(values, self._metric, first_row)

    def _fill(self, out: Array, selected: Table, first_row: int) -> None:
        """With the dense coordinates and the category codes."""
        # Narrow columns are quicker to write as rows, and to transpose in one go.
        columns, at = out.T if self.has_blocks else np.empty(out.shape[::-1]), 0
        with np.errstate(over="ignore", invalid="ignore"):
            for plan in self._dense:
                column = selected[plan.stored]
                # The mean is no guess at a missing place, so that is refused.
                found = column if self._metric.kind.geographic else plan.coordinates(column)
                columns[at : at + plan.size], at = found.T, at + plan.size
        for row, category in zip(columns[at:], self._categorical, strict=True):
            row[:] = category.codes(selected[category.name])
        if not self.has_blocks:
            out[:] = columns.T
        check_finite(out, "the points", first_row, self._names)

    @cached_property
    def _names(self) -> list[str]:
        """For each dense coordinate, its column's name."""
        return [plan.name for plan in self._dense for _ in range(plan.size)]

    def _sparse(self, selected: Table, first_row: int) -> SparsePoints:
        count, width, lexicons = count_rows(selected), self._width, len(self._numbered)
        dense = np.empty((count, width + len(self._categorical)))
        self._fill(dense, selected, first_row)
        every = np.arange(count)
        coded = [
            (every, codes.astype(np.int64), np.full(count, plan.weight))
            for plan, codes in zip(self._categorical, dense[:, width:].T, strict=True)
        ] + [plan.entries(selected[plan.name]) for plan in self._bags]
        parts = [(every.repeat(width), np.tile(np.arange(width), count), dense[:, :width].ravel())]
        parts += [(r, width + c * lexicons + at, v) for at, (r, c, v) in enumerate(coded)]
        rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
        total = width + lexicons * (max(lexicon.size for lexicon in self.lexicons) + 2)
        order = (rows * total + columns).argsort(kind="stable")
        offsets = rows[order].searchsorted(np.arange(count + 1))
        return SparsePoints.of(Sparse(offsets, columns[order], values[order], total), self._metric)

    def owners(self, coordinates: Array) -> tuple[list[str], Array]:
        ends, beyond = np.cumsum([plan.size for plan in self._dense]), coordinates - self._width
        coded = len(self._dense) + beyond % max(len(self._numbered), 1)
        owners = np.where(beyond < 0, ends.searchsorted(coordinates, side="right"), coded)
        return [plan.name or POINTS for plan in self.used], owners

    def describe(self) -> tuple[ColumnInfo, ...]:
        if self.is_one_text and not self.used[0].name:
            return ()
        return tuple(plan.describe() for plan in self.plans)
