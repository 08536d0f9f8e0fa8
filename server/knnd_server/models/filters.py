"""Applies filters to one segment, at a cost that follows the rows that pass."""

import contextlib
import threading
from dataclasses import dataclass

import numpy as np

from knnd.settings import Settings
from knnd.values import Array, Table
from knnd_server.models.tags import Predicate, TagIndex, tag_index
from knnd_server.nonblocking import may_block
from knnd_server.search import PointSet, Searcher, SearchResult, index_footprint, search_among
from knnd_server.workspace import NO_ROOM, Kept, room_left, scratch

INDEXED_SHARE = 1 / 2
"""Of a segment's rows, the most that its subsets' own indexes hold together."""
_LEAST_ROWS = 4096
"""A smaller segment has no subsets, since a mask over all of it is as quick."""
_FEW = 1 / 16  # the share of the rows that a subset can have
_LEAST_INDEXED = 256  # rows
_WORTH_AN_INDEX = 128  # queries; refining a subset whole this often costs about as much as building
_MASKS_KEPT, _SUBSETS_KEPT = 16, 4096
_EXACT = Settings(device="cpu")


@dataclass(eq=False)
class Subset:
    """The few rows that pass a filter, deleted or not: a tenant's, say."""

    rows: Array
    """int32, ascending."""
    queries: int = 0
    searcher: Searcher | None = None
    memory: Kept | None = None


def _build(subset: Subset, points: PointSet) -> Searcher | None:
    """Only where the memory is free, since the subset can do without."""
    count = len(subset.rows)
    index = index_footprint(_EXACT, points, count)
    size = points.nbytes * count // len(points) + index.held
    if size + index.building < room_left():
        with contextlib.suppress(*NO_ROOM), scratch(index.building):
            memory, searcher = Kept(size), Searcher(points[subset.rows], _EXACT)
            subset.memory = memory
            return searcher
    return None


class Filters:
    """A segment's tag indexes, with the masks and subsets of the filters that were used last."""

    def __init__(self, tags: Table | None, count: int) -> None:
        self._tags, self._count = tags or {}, count
        self._indexes: dict[str, TagIndex] = {}
        self._masks: dict[tuple[Predicate, ...], Array] = {}
        self._subsets: dict[tuple[Predicate, ...], Subset | None] = {}
        self._listed = 0
        self._indexed: dict[Subset, None] = {}
        """The longest unused first."""
        self._lock = threading.Lock()

    def index(self, tag: str) -> TagIndex | None:
        if tag in self._tags and tag not in self._indexes:
            may_block()
            self._indexes[tag] = tag_index(self._tags[tag])
        return self._indexes.get(tag)

    def mask(self, predicates: tuple[Predicate, ...]) -> Array:
        """Which rows pass every predicate, deleted or not."""
        passes = self._masks.get(predicates)
        if passes is None:
            passes = np.ones(self._count, np.bool_)
            for each in predicates:
                index = self.index(each.tag)
                passes &= index is not None and index.passing(index.matching(each))
            if len(self._masks) >= _MASKS_KEPT:
                self._masks.clear()
            self._masks[predicates] = passes
        return passes

    def subset(self, predicates: tuple[Predicate, ...]) -> Subset | None:
        """None where many rows pass."""
        if self._count < _LEAST_ROWS:
            return None
        try:
            return self._subsets[predicates]
        except KeyError:
            rows = self._few_rows(predicates)
        with self._lock:
            if len(self._subsets) >= _SUBSETS_KEPT or self._listed > self._count:
                # Those with an index are in use, and stay.
                self._subsets = {key: s for key, s in self._subsets.items() if s and s.searcher}
                self._listed = 0
            self._listed += 0 if rows is None else len(rows)
            return self._subsets.setdefault(predicates, None if rows is None else Subset(rows))

    def _few_rows(self, predicates: tuple[Predicate, ...]) -> Array | None:
        """The rows of the most selective predicate are listed, and the others tried on them."""
        matches = []
        for each in predicates:
            if (index := self.index(each.tag)) is None:
                return np.empty(0, np.int32)
            matches.append((index, index.matching(each)))
        (index, codes), *others = sorted(matches, key=lambda match: match[0].count(match[1]))
        if index.count(codes) <= _FEW * self._count:
            rows = index.rows(codes)
            for index, codes in others:
                rows = rows[index.passing(codes, rows)]
            return rows
        if others and np.count_nonzero(passes := self.mask(predicates)) <= _FEW * self._count:
            return np.flatnonzero(passes).astype(np.int32)
        return None

    def search(
        self,
        subset: Subset,
        points: PointSet,
        queries: PointSet,
        k: int,
        alive: Array | None,
        within: Array,
    ) -> SearchResult:
        """Exactly. A subset that is much used gets an index of its own."""
        rows, searcher = subset.rows, subset.searcher
        allowed = None if alive is None else alive[rows]
        if searcher is None:
            subset.queries += len(queries)
            if subset.queries >= _WORTH_AN_INDEX and len(rows) >= _LEAST_INDEXED:
                may_block()
                subset.queries = 0  # so that other threads do not build it too
                searcher = _build(subset, points)
            if searcher is None:
                return search_among(
                    points, rows if allowed is None else rows[allowed], queries, k, within
                )
        self._keep(subset, searcher)
        found = searcher.search(queries, k, allowed, 1.0, within)
        return SearchResult(rows.take(found.rows).astype(np.int64), found.distances)

    def _keep(self, subset: Subset, searcher: Searcher) -> None:
        with self._lock:
            new, subset.searcher = subset.searcher is None, searcher
            self._indexed.pop(subset, None)
            self._indexed[subset] = None
            while new and sum(len(s.rows) for s in self._indexed) > INDEXED_SHARE * self._count:
                oldest = next(iter(self._indexed))
                del self._indexed[oldest]
                oldest.searcher = oldest.memory = None
