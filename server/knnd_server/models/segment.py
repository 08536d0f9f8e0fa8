"""An immutable run of rows, in the order that they were stored, and what is derived from it."""

import dataclasses
import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from knnd.settings import Settings
from knnd.values import Array, Column, Rows, size_in_bytes
from knnd_server.models.schema import Schema
from knnd_server.models.tags import TagIndex, Test
from knnd_server.search import indexes
from knnd_server.search.indexes.base import Index, State
from knnd_server.search.points import Points

TAIL_ROWS = 256
"""A segment of fewer rows has no index: refining them all is as quick."""
_FILTERS_KEPT = 16


@dataclass(eq=False)
class Segment:
    rows: Rows
    """Raw values, with ids."""
    sequence: Array
    """Ascending. A row keeps its number for life, and an overwrite is a new row."""
    points: Points
    label_numbers: Array | None
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    index: Index | None = None

    def __post_init__(self) -> None:
        self._building = threading.Lock()
        self._tags: dict[str, TagIndex] = {}
        self._filters: dict[tuple[Test, ...], Array] = {}

    @classmethod
    def of(cls, rows: Rows, sequence: Array, schema: Schema) -> "Segment":
        """From checked rows that the schema has grown to know."""
        numbers = None
        if rows.labels is not None:
            numbers = schema.vocabulary.number(rows.labels)
            # Rows then share one object for each string, and one type for all numbers.
            rows = dataclasses.replace(rows, labels=schema.vocabulary.values[numbers])
        return cls(rows, sequence, schema.encoding.encode(rows.points, 0), numbers)

    def __len__(self) -> int:
        return len(self.sequence)

    @property
    def _unencoded(self) -> bool:
        """Whether the points are the raw values themselves, held once."""
        raw = self.rows.points
        return isinstance(raw, np.ndarray) and np.may_share_memory(raw, self.points.values)

    def __getitem__(self, chosen: Array) -> "Segment":
        rows = self.rows[chosen]
        points = self.points.take(chosen, rows.points if self._unencoded else None)  # type: ignore[arg-type]
        numbers = None if self.label_numbers is None else self.label_numbers[chosen]
        return Segment(rows, self.sequence[chosen], points, numbers)

    @staticmethod
    def join(segments: Sequence["Segment"]) -> "Segment":
        segments = [segment for segment in segments if len(segment)] or segments[:1]
        if len(segments) == 1:
            return segments[0]
        rows, first = Rows.join([segment.rows for segment in segments]), segments[0]
        numbers = [s.label_numbers for s in segments if s.label_numbers is not None]
        return Segment(
            rows,
            np.concatenate([segment.sequence for segment in segments]),
            Points.join([s.points for s in segments], rows.points if first._unencoded else None),  # type: ignore[arg-type]
            np.concatenate(numbers) if numbers else None,
        )

    @cached_property
    def size(self) -> int:
        """Roughly the bytes held, with an index."""
        encoded = self.points.values.nbytes
        return size_in_bytes(self.rows) + (0 if self._unencoded else encoded) + encoded // 2

    @property
    def awaits_index(self) -> bool:
        return self.index is None and len(self) >= TAIL_ROWS

    def build_index(self, settings: Settings, saved: State | None = None) -> None:
        """Builds the index once, however many threads ask."""
        with self._building:
            if self.awaits_index:
                self.index = indexes.build(
                    indexes.choose(settings, self.points), self.points, saved
                )

    @cached_property
    def _by_id(self) -> tuple[Column, Array]:
        assert self.rows.ids is not None
        order = np.argsort(self.rows.ids, kind="stable")
        return self.rows.ids[order], order

    def find(self, ids: Column) -> Array:
        """The last row that has each id, or -1. An earlier one has been overwritten."""
        if len(self) == 0:
            return np.full(len(ids), -1)
        known, order = self._by_id
        places = known.searchsorted(ids, side="right") - 1
        return np.where(known[places] == ids, order[places], -1)

    def passing(self, tests: tuple[Test, ...]) -> Array:
        """Which rows pass every test, deleted or not."""
        passes = self._filters.get(tests)
        if passes is None:
            passes = np.ones(len(self), np.bool_)
            for test in tests:
                column = (self.rows.tags or {}).get(test.tag)
                if column is not None and test.tag not in self._tags:
                    self._tags[test.tag] = TagIndex(column)
                passes &= column is not None and self._tags[test.tag].passing(test)
            if len(self._filters) >= _FILTERS_KEPT:
                self._filters.clear()
            self._filters[tests] = passes
        return passes
