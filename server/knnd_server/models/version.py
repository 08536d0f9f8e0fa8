"""One immutable state of a model, and the search across its segments."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from knnd.settings import Settings
from knnd.values import Array, Column, Rows, take
from knnd_server.models.classes import Classes
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment, negatives
from knnd_server.models.tags import Predicate
from knnd_server.predict.votes import Neighborhoods
from knnd_server.search import ANY_DISTANCE, Lists, PointSet, SearchResult, by_widening
from knnd_server.storage import Counters
from knnd_server.workspace import claim, scratch

_MEANING = ("k", "weights", "metric", "p", "class_weights", "device", "groups", "order")
"""The settings, less the index's."""


@dataclass(frozen=True, eq=False)
class Part:
    """A segment, less its deleted rows."""

    segment: Segment
    alive: Array | None = None

    @cached_property
    def count(self) -> int:
        return len(self.segment) if self.alive is None else int(np.count_nonzero(self.alive))

    def allowed(self, predicates: tuple[Predicate, ...]) -> Array | None:
        """The live rows that pass. None stands for all."""
        if not predicates:
            return self.alive
        passes = self.segment.filters.mask(predicates)
        return passes if self.alive is None else passes & self.alive

    def mask(self, predicates: tuple[Predicate, ...] = ()) -> Array:
        allowed = self.allowed(predicates)
        return np.ones(len(self.segment), np.bool_) if allowed is None else allowed

    def without(self, rows: Array) -> "Part":
        alive = self.mask().copy()
        alive[rows] = False
        return Part(self.segment, alive)

    @staticmethod
    def join(parts: Sequence["Part"]) -> "Part":
        """Deleted rows stay, masked: only a merge drops them, and it erases what they leave."""
        if len(parts) == 1:
            return parts[0]
        alive = np.concatenate([part.mask() for part in parts])
        return Part(Segment.join([part.segment for part in parts]), None if alive.all() else alive)

    def compacted(self) -> Segment:
        return self.segment if self.alive is None else self.segment[np.flatnonzero(self.alive)]

    def deleted(self) -> Array:
        """Sequence numbers."""
        return (
            self.segment.sequence[:0] if self.alive is None else self.segment.sequence[~self.alive]
        )


@dataclass(frozen=True, eq=False)
class Version:
    """Rows are numbered on through the parts, which is also the order that they were stored in."""

    fit: str
    """Tells this fit from others of the same name."""
    schema: Schema
    parts: tuple[Part, ...]
    """Never empty."""
    counters: Counters
    label_counts: Array
    held_out: Rows | None = None
    """The rows given to `calibrate`."""

    @classmethod
    def of(cls, schema: Schema, segments: Sequence[Segment], counters: Counters) -> "Version":
        """Of a fit that has no id yet."""
        version = cls("", schema, (), dataclasses.replace(counters, count=0), np.empty(0, np.int64))
        for segment in segments:
            version = version.adding(segment, schema)
        return version

    @property
    def revision(self) -> str:
        return f"{self.fit}.{self.counters.revision}"

    @cached_property
    def classes(self) -> Classes:
        return self.schema.vocabulary.classes(self.label_counts)

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0, *(len(part.segment) for part in self.parts)])

    @cached_property
    def size(self) -> int:
        """Roughly the bytes that its segments, their indexes and its schema hold."""
        segments, settings = [part.segment for part in self.parts], self.schema.settings
        return self.schema.nbytes + sum(s.size + s.index_footprint(settings).held for s in segments)

    @cached_property
    def row_bytes(self) -> int:
        """Roughly what a copy of one row takes."""
        here = sum(part.segment.size for part in self.parts) // max(int(self.starts[-1]), 1)
        remote = any(part.segment.remote for part in self.parts)
        return here + (8 * self.parts[0].segment.points.scratch if remote else 0)

    @cached_property
    def kept_bytes(self) -> int:
        """What one row's kept columns take, on average."""
        return sum(part.segment.kept_bytes for part in self.parts) // max(int(self.starts[-1]), 1)

    @cached_property
    def has_negative_targets(self) -> Array:
        """For each output, among calibration rows and stored rows not yet erased."""
        own = (part.segment.has_negative_targets for part in self.parts)
        return functools.reduce(np.logical_or, own, negatives(self.held_out))

    @cached_property
    def longest_text(self) -> int:
        """As `Segment.longest_text`."""
        return max(part.segment.longest_text for part in self.parts)

    def search(
        self,
        queries: PointSet,
        k: int,
        predicates: tuple[Predicate, ...] = (),
        recall: float | None = 1.0,
    ) -> SearchResult:
        """With a recall of None, at the model's own setting."""
        settings, within = self.schema.settings, ANY_DISTANCE
        found: list[SearchResult] = []
        pending = {  # remote segments all work at once
            part: part.segment.submit(queries, k, part.allowed(predicates), recall)
            for part in self.parts
            if part.segment.remote
        }
        for part in self.parts:
            if len(found) == 1 and found[0].rows.shape[1] == k:
                # Later parts are smaller, and need look no farther than the first's k-th neighbour.
                within = found[0].distances[:, -1].copy()
            segment = part.segment
            if segment.remote:
                own = pending[part]()
            elif predicates and (subset := segment.filters.subset(predicates)):
                own = segment.filters.search(subset, segment.points, queries, k, part.alive, within)
            else:
                own = segment.search(settings, queries, k, part.allowed(predicates), recall, within)
            found.append(own)
        return SearchResult.merge(found, self.starts, k) if len(found) > 1 else found[0]

    def within(
        self, queries: PointSet, radius: float, most: int, predicates: tuple[Predicate, ...] = ()
    ) -> Lists:
        """Exactly, each query's nearest `most` within the radius."""
        segments = [part.segment for part in self.parts]
        if any(s.remote or (predicates and s.filters.subset(predicates)) for s in segments):
            return by_widening(lambda q, k: self.search(q, k, predicates), queries, radius, most)
        found = [
            part.segment.within(
                self.schema.settings, queries, radius, most, part.allowed(predicates)
            )
            for part in self.parts
        ]
        return Lists.merge(found, self.starts).nearest(most)

    def gather(self, rows: Array, field: str) -> Array:
        """A per-row attribute of the segments, for row numbers of any shape."""
        read: Callable[[Segment], Array] = operator.attrgetter(field)
        if len(self.parts) == 1:
            return read(self.parts[0].segment).take(rows, axis=0)
        fields = [read(part.segment) for part in self.parts]
        filled = [values for values in fields if len(values)] or fields
        out = np.empty(rows.shape + filled[0].shape[1:], np.result_type(*filled))
        owners = self.starts.searchsorted(rows, side="right") - 1
        for at, values in enumerate(fields):
            if (own := owners == at).any():
                out[own] = values[rows[own] - self.starts[at]]
        return out

    def answers(self, rows: Array) -> Array:
        """The rows' positions in `classes`, or their targets."""
        return self.schema.task.for_voting(self.gather(rows, "answers"), self.classes)

    @cached_property
    def _class_weights(self) -> Array | None:
        sizes = self.classes.sizes
        if len(sizes) == 0 or self.schema.settings.class_weights == "none":
            return None
        return np.asarray(sizes.sum() / (len(sizes) * sizes))

    @cached_property
    def answer_size(self) -> int:
        """The most numbers in one row's answer."""
        return max(math.prod(self.schema.outputs), getattr(self.schema.vocabulary, "widest", 1))

    @cached_property
    def weighted(self) -> bool:
        return any(part.segment.rows.sample_weight is not None for part in self.parts)

    def neighborhoods(self, found: SearchResult) -> Neighborhoods:
        answers, classes = self.answers(found.rows), len(self.classes.values)
        weights = self.gather(found.rows, "sample_weight") if self.weighted else None
        return self.schema.task.neighborhoods(
            found.distances, answers, classes, self._class_weights, weights
        )

    def find(self, ids: Column) -> Array:
        """The live row that has each id, or -1."""
        found = np.full(len(ids), -1)
        for part, start in zip(self.parts, self.starts, strict=False):
            rows = part.segment.find(ids)
            live = rows >= 0
            if live.any():
                live &= part.alive is None or part.alive[rows]
                found[live] = rows[live] + start
        return found

    def live_rows(self, predicates: tuple[Predicate, ...] = ()) -> Array:
        return np.flatnonzero(np.concatenate([part.mask(predicates) for part in self.parts]))

    def _segment_of(self, rows: Array) -> Segment:
        """Of ascending rows."""
        runs = np.split(rows, rows.searchsorted(self.starts[1:-1]))
        pieces = zip(self.parts, runs, self.starts, strict=False)
        return Segment.join([part.segment[run - start] for part, run, start in pieces])

    def read(self, rows: Array) -> Rows:
        """Raw rows, in the order asked for."""
        order = rows.argsort()
        found = self._segment_of(rows[order]).rows
        return found if (np.diff(order) == 1).all() else found[order.argsort()]

    def raw(self, rows: Array) -> Rows:
        """As `read`, with only their points and answers, which is quicker."""
        if len(rows) == 0 or any(part.segment.remote for part in self.parts):
            return self.read(rows)
        return self.values(rows, "points", "labels", "targets")

    def points(self, rows: Array) -> PointSet:
        """Of ascending rows, or of any where there is one part and it is here."""
        if len(self.parts) == 1 and not self.parts[0].segment.remote:
            return self.parts[0].segment.points[rows]
        return self._segment_of(rows).points

    def _exact(self, schema: Schema) -> Schema:
        """Versions made for tuning and evaluation search exactly, with no approximate index."""
        settings = schema.settings
        plain = Settings(**{name: getattr(settings, name) for name in _MEANING})
        return dataclasses.replace(schema, settings=plain, sharded=False)

    def subset(self, rows: Array, schema: Schema | None = None) -> "Version":
        """A new version of some ascending rows, with the same encoding."""
        schema, size = schema or self._exact(self.schema), len(rows) * self.row_bytes
        claim(size)
        with scratch(size if len(self.parts) > 1 else 0):
            segment = self._segment_of(rows)
        claim(segment.index_footprint(schema.settings).held)
        return Version.of(schema, [segment], self.counters)

    def of_only(self, segment: Segment) -> "Version":
        """A version of some other rows, with the same encoding."""
        return Version.of(self._exact(self.schema), [segment], self.counters)

    def values(self, rows: Array, *fields: str) -> Rows:
        """Some fields of rows in any order, as far as any has them. A row of -1 has gaps."""
        owners = self.starts.searchsorted(rows, side="right") - 1
        if len(rows) and (at := owners[0]) >= 0 and (owners == at).all():
            return self._values_in(self.parts[at], rows - self.starts[at], fields)
        order = rows.argsort()
        absent, *runs = np.split(rows[order], rows[order].searchsorted(self.starts[:-1]))
        pieces = [
            self._values_in(part, run - start, fields)
            for part, run, start in zip(self.parts, runs, self.starts, strict=False)
            if len(run)
        ]
        if len(absent) or not pieces:
            pieces.insert(0, Rows(absent))
        return Rows.join(pieces)[order.argsort()]

    @staticmethod
    def _values_in(part: Part, rows: Array, fields: Sequence[str]) -> Rows:
        own = part.segment.rows
        found: Any = {field: take(getattr(own, field), rows) for field in fields}
        return Rows(**{"points": rows} | found)

    def encoded(self, schema: Schema, exact: bool = True) -> "Version":
        """A version of one whole segment, under another encoding."""
        (segment,) = (part.segment for part in self.parts)
        if schema.encoding is self.schema.encoding:
            again = Segment(segment.rows, segment.sequence, segment.points, segment.label_numbers)
        else:
            again = segment.encoded(schema.encoding)
        schema = self._exact(schema) if exact else schema
        claim(again.index_footprint(schema.settings).held)
        return Version.of(schema, [again], self.counters)

    def adding(self, segment: Segment, schema: Schema) -> "Version":
        counts = self.label_counts
        if segment.label_numbers is not None:
            counts = np.bincount(segment.label_numbers, minlength=len(schema.vocabulary.values))
            counts[: len(self.label_counts)] += self.label_counts
        parts = tuple(part for part in self.parts if len(part.segment))
        counters = dataclasses.replace(self.counters, count=self.counters.count + len(segment))
        return Version(self.fit, schema, (*parts, Part(segment)), counters, counts, self.held_out)

    def removing(self, rows: Array) -> "Version":
        """Without some distinct live rows."""
        if len(rows) == 0:
            return self
        counts = self.label_counts
        if len(counts):
            counts = counts - np.bincount(self.gather(rows, "label_numbers"), None, len(counts))
        parts = []
        for part, start, end in zip(self.parts, self.starts, self.starts[1:], strict=False):
            own = rows[(rows >= start) & (rows < end)]
            parts.append(part.without(own - start) if len(own) else part)
        counters = dataclasses.replace(self.counters, count=self.counters.count - len(rows))
        return Version(self.fit, self.schema, tuple(parts), counters, counts, self.held_out)
