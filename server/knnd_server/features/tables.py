"""Models fitted on named columns: numbers, dates and categories."""

import dataclasses
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnd.errors import InvalidInput, show_all
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Array, Features, Table, count_rows, factorise
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.cells import pick
from knnd_server.features.checks import check_finite, check_width, measured
from knnd_server.features.columns import CATEGORY, IGNORED, Plan, fitted
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points

_SLOTS, _ALL_SLOTS = 48, 384  # one-hot columns that an index sees, for one column and for all


@dataclass(frozen=True)
class TableEncoding(Encoding):
    """A row becomes its scaled numbers, then a code for each category: 0 if it is missing."""

    metric: str
    p: float
    plans: list[Plan]
    slots: list[int]

    @classmethod
    def fit(cls, table: Table, plans: list[Plan], settings: Settings) -> "TableEncoding":
        plans = [fitted(plan, table[plan.name], settings.scale) for plan in plans]
        check_width(sum(plan.kind != IGNORED for plan in plans))
        sizes = [len(plan.categories) + 2 for plan in plans if plan.kind == CATEGORY]
        most = max(min(_SLOTS, _ALL_SLOTS // max(len(sizes), 1)), 4)
        return cls(settings.metric, settings.p, plans, [min(size, most) for size in sizes])

    @cached_property
    def used(self) -> list[Plan]:
        """In the order of the encoded columns."""
        return sorted(
            (p for p in self.plans if p.kind != IGNORED), key=lambda p: p.kind == CATEGORY
        )

    @cached_property
    def _codes(self) -> dict[str, dict[str, int]]:
        return {
            p.name: dict(zip(p.categories, itertools.count(1)))
            for p in self.used
            if p.kind == CATEGORY
        }

    @cached_property
    def _metric(self) -> Metric:
        weights = tuple(plan.weight for plan in self.used if plan.kind == CATEGORY)
        return Metric.named(self.metric, self.p, weights, tuple(self.slots))

    @property
    def dimensions(self) -> int:
        return len(self.used)

    def weighted(self, metric: str, weights: Array) -> "TableEncoding":
        """With another metric, and a weight for each of the `used` columns."""
        by_name = {
            plan.name: float(weight) for plan, weight in zip(self.used, weights, strict=True)
        }
        plans = [dataclasses.replace(p, weight=by_name.get(p.name, 1.0)) for p in self.plans]
        return dataclasses.replace(self, metric=metric, plans=plans)

    def select(self, features: Features, first_row: int) -> Table:
        names = [plan.name for plan in self.plans if plan.kind != IGNORED]
        if not isinstance(features, dict):
            if count_rows(features):
                raise InvalidInput(
                    f"this model takes the named columns {show_all(names)}, not {form_of(features)}"
                )
            features = dict.fromkeys(names, np.empty(0))
        given = pick(features, names)
        return {p.name: p.select(given[p.name], first_row) for p in self.plans if p.kind != IGNORED}

    def grown(self, selected: Table) -> "TableEncoding":
        new = {
            name: words
            for name, known in self._codes.items()
            if (
                words := [
                    w
                    for w in dict.fromkeys(selected[name].tolist())
                    if w is not None and w not in known
                ]
            )
        }
        if not new:
            return self
        plans = [
            dataclasses.replace(p, categories=p.categories + new.get(p.name, []))
            for p in self.plans
        ]
        return dataclasses.replace(self, plans=plans)

    def encode(self, selected: Table, first_row: int) -> Points:
        columns = np.empty((len(self.used), count_rows(selected)))
        for out, plan in zip(columns, self.used, strict=True):
            if plan.kind == CATEGORY:
                known, (words, places) = self._codes[plan.name], factorise(selected[plan.name])
                # A query's unseen category gets the next code, which no stored point has.
                out[:] = np.array([*(known.get(word, len(known) + 1) for word in words), 0])[places]
                continue
            values = plan.numbers(selected[plan.name])
            if not self._metric.kind.geographic:  # the mean is no guess at a missing place
                values = np.where(values == values, values, plan.fill)
            with np.errstate(over="ignore", invalid="ignore"):
                out[:] = (values - plan.shift) / plan.spread * plan.weight
        check_finite(columns.T, "the points", first_row, [plan.name for plan in self.used])
        return measured(columns.T, self._metric, first_row)

    def describe(self) -> tuple[ColumnInfo, ...]:
        return tuple(
            ColumnInfo(p.name, p.kind, p.note, p.weight * (p.kind != IGNORED)) for p in self.plans
        )
