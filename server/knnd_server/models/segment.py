"""An immutable run of rows, in the order that they were stored, and what is derived from it."""

import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from knnd.settings import Settings
from knnd.values import Array, Column, Rows, kind_of
from knnd_server.cancellation import acquired
from knnd_server.features.base import Encoding
from knnd_server.models.filters import Filters
from knnd_server.models.footprint import ROW_BYTES, TAG_BYTES, held_bytes
from knnd_server.models.lookup import Lookup
from knnd_server.models.schema import Schema
from knnd_server.search import (
    ANY_DISTANCE,
    Footprint,
    IndexState,
    Lists,
    PointSet,
    Searcher,
    SearchResult,
    index_footprint,
    search,
    search_within,
)
from knnd_server.workspace import NO_ROOM, PIECE_BYTES, scratch

TAIL_ROWS = 256
"""A segment of fewer rows gets an index only for a large batch. Refining them all is as quick."""
_FEWEST_ROWS, _WORTH_A_SMALL_INDEX = 32, 100_000  # the second is rows x queries
_SLOW_LOOKUPS = 50_000  # rows
_WORTH_AN_INDEX = 32  # queries; fewer do not wait for an index that is still being built


def negatives(rows: Rows | None) -> Array:
    """Whether any of the rows' targets is negative, for each output."""
    targets = None if rows is None else rows.targets
    return np.asarray(targets is not None and targets.min(axis=0, initial=0) < 0)


@dataclass(eq=False)
class Segment:
    rows: Rows
    """Raw values, with ids."""
    sequence: Array
    """Ascending. A row keeps its number for life, and an overwrite is a new row."""
    points: PointSet
    label_numbers: Array | None
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    file: str = ""
    searcher: Searcher | None = None
    index_cached: bool = False
    remote: ClassVar[bool] = False
    """Whether its points are on a cluster."""

    def __post_init__(self) -> None:
        self._building = threading.Lock()
        self._ids: Lookup | None = None
        self._terms: list[Array] | None = None

    @classmethod
    def of(cls, rows: Rows, sequence: Array, schema: Schema) -> "Segment":
        """From checked rows that the schema has grown to know."""
        numbers = None
        if rows.labels is not None:
            numbers = schema.vocabulary.number(rows.labels)
            # Rows then share one object for each string, and one type for all numbers.
            rows = dataclasses.replace(rows, labels=schema.vocabulary.values[numbers])
        return cls(rows, sequence, schema.encoding.encode_stored(rows), numbers)

    def __len__(self) -> int:
        return len(self.sequence)

    @property
    def answers(self) -> Array | None:
        """Label numbers or targets."""
        return self.rows.targets if self.label_numbers is None else self.label_numbers

    @cached_property
    def unit_weights(self) -> Array:
        return np.ones(len(self))

    @property
    def sample_weight(self) -> Array:
        return self.unit_weights if self.rows.sample_weight is None else self.rows.sample_weight

    @cached_property
    def kept_bytes(self) -> int:
        """What its kept columns take, wherever they are."""
        return 0 if self.rows.kept is None else int(self.rows.kept.stored_bytes)

    @cached_property
    def has_negative_targets(self) -> Array:
        """For each output."""
        return negatives(self.rows)

    def encoded(self, encoding: Encoding) -> "Segment":
        """The same rows under another encoding, with no file or index yet."""
        points = encoding.encode_stored(self.rows)
        return Segment(self.rows, self.sequence, points, self.label_numbers)

    @cached_property
    def _unencoded(self) -> bool:
        """Whether the points are the raw values themselves, held once."""
        raw, values = self.rows.points, self.points.values
        return isinstance(raw, np.ndarray) and raw.ndim == 2 and np.may_share_memory(raw, values)

    def _around(self, points: PointSet) -> dict[str, Any]:
        """Fields for `Rows` such that values that were held once stay held once."""
        return {"points": points.values} if self._unencoded else {}

    @property
    def _beside_points(self) -> Rows:
        return (
            dataclasses.replace(self.rows, points=self.sequence) if self._unencoded else self.rows
        )

    def __getitem__(self, chosen: Array) -> "Segment":
        points = self.points[chosen]
        rows = dataclasses.replace(self._beside_points[chosen], **self._around(points))
        numbers = None if self.label_numbers is None else self.label_numbers[chosen]
        return Segment(rows, self.sequence[chosen], points, numbers)

    @staticmethod
    def join(segments: Sequence["Segment"]) -> "Segment":
        segments = [segment for segment in segments if len(segment)] or segments[:1]
        if len(segments) == 1:
            return segments[0]
        points = segments[0].points.join([segment.points for segment in segments])
        rows = Rows.join([segment._beside_points for segment in segments])
        numbers = [s.label_numbers for s in segments if s.label_numbers is not None]
        return Segment(
            dataclasses.replace(rows, **segments[0]._around(points)),
            np.concatenate([segment.sequence for segment in segments]),
            points,
            np.concatenate(numbers) if numbers else None,
        )

    @cached_property
    def size(self) -> int:
        """Roughly the bytes held, without an index."""
        lookups = (ROW_BYTES + TAG_BYTES * len(self.rows.tags or ())) * len(self)
        return held_bytes(self._beside_points) + self.points.nbytes + lookups

    def filed(self, file: str, rows: Rows) -> None:
        """It has been written, and these rows read their kept columns from there."""
        self.file = file
        if rows is not self.rows:
            self.rows = rows
            vars(self).pop("size", None)

    def index_footprint(self, settings: Settings) -> Footprint:
        count = len(self.points)
        return index_footprint(settings, self.points, count if count >= _FEWEST_ROWS else 0)

    @cached_property
    def longest_text(self) -> int:
        """The length of the longest id or label that is a string."""
        columns = (each for each in (self.rows.ids, self.rows.labels) if each is not None)
        texts = (each for each in columns if kind_of(each) == "text")
        return max((max(map(len, each), default=0) for each in texts), default=0)

    @property
    def awaits_index(self) -> bool:
        return self.searcher is None and len(self) >= TAIL_ROWS

    def build_index(
        self, settings: Settings, saved: IndexState | None = None, always: bool = False
    ) -> None:
        """Builds the index once, however many threads ask."""
        with acquired(self._building):
            if self.awaits_index or (
                always and self.searcher is None and len(self) >= _FEWEST_ROWS
            ):
                with scratch(0 if saved else self.index_footprint(settings).building):
                    self.searcher = Searcher(self.points, settings, saved)

    def expected_recall(self) -> float | None:
        return self.searcher.expected_recall() if self.searcher else 1.0

    def submit(
        self, queries: PointSet, k: int, allowed: Array | None, recall: float | None
    ) -> Callable[[], SearchResult]:
        """Starts a remote segment's search, and returns what waits for its result."""
        raise NotImplementedError

    def search(
        self,
        settings: Settings,
        queries: PointSet,
        k: int,
        allowed: Array | None,
        recall: float | None,
        within: Array = ANY_DISTANCE,
    ) -> SearchResult:
        """Rows farther than a query's `within` may be left out."""
        if self.searcher is None:
            self._index_for(settings, len(queries))
        if self.searcher is None:
            return search(self.points, None, queries, k, allowed, within=within)
        return self.searcher.search(queries, k, allowed, recall, within)

    def within(
        self, settings: Settings, queries: PointSet, radius: float, most: int, allowed: Array | None
    ) -> Lists:
        """Exactly, each query's nearest `most` within the radius."""
        if self.searcher is None:
            self._index_for(settings, len(queries))
        if self.searcher is None:
            return search_within(self.points, None, queries, radius, most, allowed)
        return self.searcher.within(queries, radius, most, allowed)

    def _index_for(self, settings: Settings, queries: int) -> None:
        if queries >= _WORTH_AN_INDEX:
            with contextlib.suppress(*NO_ROOM):  # then every row is refined
                self.build_index(settings, always=queries * len(self) >= _WORTH_A_SMALL_INDEX)

    def pieces(self, chosen: Array) -> Iterator["Segment"]:
        """The rows of a mask, as segments of bounded size."""
        rows, step = np.flatnonzero(chosen), max(len(self) * PIECE_BYTES // max(self.size, 1), 1)
        return (self[rows[first : first + step]] for first in range(0, len(rows), step))

    def terms(self, encoding: Encoding) -> list[Array]:
        """As `Encoding.terms_in`. Terms keep their numbers, so any version's will do."""
        if self._terms is None:
            self._terms = encoding.terms_in(self.points)
        return self._terms

    def build_lookups(self) -> None:
        """Those over many strings, which the first caller to need them would wait for."""
        if len(self) >= _SLOW_LOOKUPS:
            _ = self.longest_text
            if self.rows.ids is not None and self.rows.ids.dtype == object:
                self.find(self.rows.ids[:0])
            for tag, column in (self.rows.tags or {}).items():
                if column.dtype == object:
                    self.filters.index(tag)

    def find(self, ids: Column) -> Array:
        """The last row that has each id, or -1. An earlier one has been overwritten."""
        if self._ids is None:
            assert self.rows.ids is not None
            self._ids = Lookup(self.rows.ids)
        return self._ids.find(ids)

    @cached_property
    def filters(self) -> Filters:
        return Filters(self.rows.tags, len(self))
