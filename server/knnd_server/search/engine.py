"""The one search path: get candidates, refine them, and widen until the answer is proven."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.nonblocking import may_block
from knnd_server.search.indexes.base import ANY_DISTANCE, EVERY_ROW, Candidates, Index
from knnd_server.search.kernels.refine import reaches, refine
from knnd_server.search.points import PointSet, frozen
from knnd_server.search.threads import POOL
from knnd_server.workspace import spans

_NO_FLOOR = np.array([np.inf])
_WIDENING = 8
_TRUST = 4  # how much larger first blocks are, where the last batch was far from the worst case
_FEW_PASS = 64  # where under one row in this many is allowed, refining them all beats an index
_FILTER_BELOW = 0.7  # the share of allowed rows under which an index of them alone may pay
_BLOCK_VALUES = 1 << 23  # of the queries in a block, which indexes copy
_REFINED_PER_SECOND = 3e7  # values, under the slowest metric
_THREAD_WORK = 1 << 25  # stored values x queries; less than this is not worth waking a thread for


@dataclass(slots=True)
class SearchResult:
    """Each query's neighbours, nearest first. Both arrays are [query, k]."""

    rows: Array
    distances: Array

    def __getitem__(self, part: slice | Array | tuple[slice | Array, ...]) -> "SearchResult":
        return SearchResult(self.rows[part], self.distances[part])

    @staticmethod
    def stack(parts: Sequence["SearchResult"]) -> "SearchResult":
        """For consecutive queries, as one."""
        if len(parts) == 1:
            return parts[0]
        rows, distances = [p.rows for p in parts], [p.distances for p in parts]
        return SearchResult(np.vstack(rows), np.vstack(distances))

    @staticmethod
    def merge(parts: Sequence["SearchResult"], starts: Array, k: int) -> "SearchResult":
        """The nearest k over consecutive runs of rows, each numbered on from its start."""
        if len(parts) == 1:
            return parts[0]
        rows = np.hstack([part.rows + start for part, start in zip(parts, starts, strict=False)])
        distances = np.hstack([part.distances for part in parts])
        # A stable sort leaves equal distances in stored order.
        nearest = distances.argsort(axis=1, kind="stable")[:, :k]
        return SearchResult(rows, distances)[np.arange(len(rows))[:, None], nearest]


def search[P: PointSet](
    points: P,
    index: Index[P] | None,
    queries: P,
    k: int,
    allowed: Array | None,
    approximate: Index[P] | None = None,
    within: Array = ANY_DISTANCE,
) -> SearchResult:
    """The min(k, allowed rows) nearest of the points. Equal distances go to the earlier row.

    With no index, every allowed row is refined. An `approximate` one proves nothing, and the exact
    index serves only the queries that it gives up on. Rows farther than a query's `within`
    may be left out, and their places filled with an infinite distance.
    """
    count = len(points)
    passing = count if allowed is None else int(np.count_nonzero(allowed))
    k = min(k, passing)
    if k == 0 or len(queries) == 0:
        return SearchResult(np.empty((len(queries), k), np.int64), np.empty((len(queries), k)))
    if allowed is not None and index and passing < _FILTER_BELOW * count and not approximate:
        fallback = None if passing * _FEW_PASS < count else index
        index = index.filtered(allowed, passing, len(queries)) or fallback
    mask = EVERY_ROW if allowed is None else frozen(allowed)
    return _Search(points, index, k, mask, passing).run(queries, approximate, 1, within)


def attempt[P: PointSet](
    points: P, approximate: Index[P], queries: P, k: int, allowed: Array | None
) -> SearchResult:
    """Approximate search alone. A query that it gives up on gets rows of -1, at a distance of 0."""
    passing = len(points) if allowed is None else int(np.count_nonzero(allowed))
    mask = EVERY_ROW if allowed is None else frozen(allowed)
    trial = _Search(points, None, min(k, passing), mask, passing, persists=False)
    return trial.run(queries, approximate, 1, ANY_DISTANCE)


def search_among[P: PointSet](
    points: P, rows: Array, queries: P, k: int, within: Array = ANY_DISTANCE
) -> SearchResult:
    """The same among a few rows, as int32, which are all refined."""
    if len(rows) == 0 or len(queries) == 0:
        return search(points, None, queries, min(k, len(rows)), None)
    return _Search(points, None, min(k, len(rows)), EVERY_ROW, len(rows), rows).run(
        queries, None, 1, within
    )


@dataclass(slots=True)
class _Search[P: PointSet]:
    points: P
    exact: Index[P] | None
    k: int
    allowed: Array
    passing: int
    listed: Array | None = None
    """The allowed rows, where they are known without a mask."""
    persists: bool = True
    """Whether unproven queries are searched again."""

    def run(
        self, queries: P, approximate: Index[P] | None, widened: int, within: Array
    ) -> SearchResult:
        """`widened` multiplies the count of candidates that the index would choose."""
        index, shape = approximate or self.exact, (len(queries), self.k)
        width = widened * index.width(self.k, self.passing / len(self.points)) if index else self.k
        if widened == 1 and index and index.prunes:
            width = min(width, self.passing - 1)
        if not self.k < width < self.passing:
            index, width = None, self.k
        if index and index.own_threads:
            may_block()
        found = SearchResult(np.empty(shape, np.int64), np.empty(shape))
        if shape[0] == 1:
            unproven = self._fill(index, queries, width, widened, within, found)
        else:
            unproven = self._fill_in_blocks(index, queries, width, widened, within, found)
        if index and len(unproven) and not self.persists:
            found.rows[unproven], found.distances[unproven] = -1, 0.0
        elif index and len(unproven):
            # After an approximate search, this is its fallback, or else the first exact one.
            # Widths grow geometrically, so even a sea of equal distances costs linear time.
            further = 1 if approximate else widened * _WIDENING
            radii = within[unproven] if len(within) and approximate else ANY_DISTANCE
            for part in spans(len(unproven), 8 * queries.scratch + 16 * self.k):
                own = unproven[part]
                wider = self.run(queries[own], index.fallback, further, radii[part])
                found.rows[own], found.distances[own] = wider.rows, wider.distances
        return found

    def _fill_in_blocks(
        self,
        index: Index[P] | None,
        queries: P,
        width: int,
        widened: int,
        within: Array,
        out: SearchResult,
    ) -> Array:
        """The unproven queries are gathered, so that they share one more pass over the points."""
        count, unproven = len(queries), [np.empty(0, np.int64)]

        def fill(part: slice) -> None:
            own = self._fill(index, queries[part], width, widened, within[part], out[part])
            unproven.append(own + part.start)

        most = min(index.max_batch, index.max_candidates // width) if index else count
        columns = self.points.metric.vector_width(self.points.scratch) or 1
        least = max(
            min(_THREAD_WORK // self.points.size, 128),
            8 if index and index is not self.exact else 1,
        )
        overlapped = index.overlapped if index else 0
        worst, start = self._worst_seconds(index, width), time.perf_counter()
        POOL.run_paced(
            fill,
            count,
            most=max(min(most, _BLOCK_VALUES // columns), 1),
            row_seconds=worst / _TRUST if index and index.pruned_well else worst,
            least=overlapped or least,
            alone=index is not None and index.own_threads and not overlapped,
        )
        if index:
            index.pruned_well = time.perf_counter() - start < count * worst / _TRUST**2
        return np.sort(np.concatenate(unproven))

    def _worst_seconds(self, index: Index[P] | None, width: int) -> float:
        """For one query, if nothing is pruned."""
        refined = (width if index else self.passing) * self.points.size / len(self.points)
        if index is None:
            return refined / _REFINED_PER_SECOND
        refined *= self.k / width if index.prunes else 1
        return self.points.size / index.values_per_second + refined / Index.values_per_second

    def _fill(
        self,
        index: Index[P] | None,
        queries: P,
        width: int,
        widened: int,
        within: Array,
        out: SearchResult,
    ) -> Array:
        """From `width` candidates each. Returns the queries whose answers are not proven."""
        points, allowed = self.points, self.allowed
        # An index can take two categories for one, and so think k rows nearer than they are.
        k = self.k * widened if points.metric.category_weights else self.k
        if index is None:
            if self.listed is None:
                rows = np.flatnonzero(allowed) if len(allowed) else np.arange(len(points))
                self.listed = rows.astype(np.int32)
            candidates = Candidates(self.listed[None], _NO_FLOOR)
        elif len(within):
            radii = reaches(points.metric.operand[0], within)
            candidates = index.candidates_within(queries.as_vectors(), k, width, allowed, radii)
        else:
            candidates = index.candidates(queries.as_vectors(), k, width, allowed)
        if index and index.own_threads:
            return self._refine_in_parts(queries, candidates, within, out)
        return self._refine(queries, candidates, within, out)

    def _refine_in_parts(
        self, queries: P, found: Candidates, within: Array, out: SearchResult
    ) -> Array:
        def refine_part(part: slice) -> Array:
            pending = self._refine(queries[part], found[part], within[part], out[part])
            return pending + int(part.start)

        return np.concatenate(POOL.map_blocks(refine_part, len(queries), len(queries), 256))

    def _refine(self, queries: P, found: Candidates, within: Array, out: SearchResult) -> Array:
        """Fills `out`, and returns the queries whose answers are not proven."""
        given = self.points.metric.operand, self.points.operand, queries.operand, queries.scratch
        return refine(*given, found.operand, self.allowed, within, out.rows, out.distances)
