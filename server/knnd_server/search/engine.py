"""The one search path: candidates, refine, and widen until the answer is proven."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import ANY_DISTANCE, EVERY_ROW, Candidates, Index
from knnd_server.search.kernels.refine import reaches, refine
from knnd_server.search.points import PointSet, frozen
from knnd_server.search.threads import POOL

_WIDENING = 8
_FEW_PASS = 64  # where under one row in this many is allowed, refining them all beats an index
_NARROW = 0.7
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
        return SearchResult(
            np.vstack([p.rows for p in parts]), np.vstack([p.distances for p in parts])
        )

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
    rough: Index[P] | None = None,
    within: Array = ANY_DISTANCE,
) -> SearchResult:
    """The min(k, allowed rows) nearest of the points. Equal distances go to the earlier row.

    With no index, every allowed row is refined. With a `rough` one, its candidates are taken on
    trust, and the exact index serves only the queries for which it finds too few. Rows farther
    than a query's `within` may be left out, and their places filled with an infinite distance.
    """
    passing = len(points) if allowed is None else int(np.count_nonzero(allowed))
    k = min(k, passing)
    if k == 0 or len(queries) == 0:
        return SearchResult(np.empty((len(queries), k), np.int64), np.empty((len(queries), k)))
    if index and allowed is not None and not rough and passing < _NARROW * len(points):
        fallback = None if passing * _FEW_PASS < len(points) else index
        index = index.narrowed(allowed, passing, len(queries)) or fallback
    mask = EVERY_ROW if allowed is None else frozen(allowed)
    return _Search(points, index, k, mask, passing).run(queries, rough, 1, within)


@dataclass(slots=True)
class _Search[P: PointSet]:
    points: P
    exact: Index[P] | None
    k: int
    allowed: Array
    passing: int

    def run(self, queries: P, rough: Index[P] | None, widened: int, within: Array) -> SearchResult:
        index = rough or self.exact
        width = widened * index.width(self.k, self.passing / len(self.points)) if index else self.k
        if widened == 1 and index and index.prunes:
            width = min(width, self.passing - 1)
        if not self.k < width < self.passing:
            index, width = None, self.k

        found = SearchResult(
            np.empty((len(queries), self.k), np.int64), np.empty((len(queries), self.k))
        )

        def settle(block: P, within: Array, out: SearchResult) -> None:
            unsettled = self._attempt(index, block, width, widened, within, out)
            if index and len(unsettled):
                # Widths grow geometrically, so even a sea of equal distances costs linear time.
                widening = 1 if rough else widened * _WIDENING
                wider = self.run(block[unsettled], None, widening, ANY_DISTANCE)
                out.rows[unsettled], out.distances[unsettled] = wider.rows, wider.distances

        if len(queries) == 1:
            settle(queries, within, found)
            return found
        POOL.map_blocks(
            lambda block: settle(queries[block], within[block], found[block]),
            len(queries),
            most=max(min(index.block, index.room // width), 1) if index else len(queries),
            least=max(min(_THREAD_WORK // self.points.size, 128), 8 if rough else 1),
            alone=index is not None and index.own_threads,
        )
        return found

    def _attempt(
        self,
        index: Index[P] | None,
        queries: P,
        width: int,
        widened: int,
        within: Array,
        out: SearchResult,
    ) -> Array:
        """Fills `out`, and returns the queries whose answers are not proven."""
        if index is None:
            rows = (
                np.flatnonzero(self.allowed) if len(self.allowed) else np.arange(len(self.points))
            )
            everything = Candidates(rows.astype(np.int32)[None], np.array([np.inf]))
            return self._refine(queries, everything, within, out)
        # An index can take two categories for one, and so think k rows nearer than they are.
        k = self.k * widened if self.points.metric.category_weights else self.k
        if len(within):
            radii = reaches(self.points.metric.operand[0], within)
            candidates = index.candidates_within(
                queries.as_vectors(), k, width, self.allowed, radii
            )
        else:
            candidates = index.candidates(queries.as_vectors(), k, width, self.allowed)
        if not index.own_threads:
            return self._refine(queries, candidates, within, out)

        def refine_block(block: slice) -> Array:
            pending = self._refine(queries[block], candidates[block], within[block], out[block])
            return pending + int(block.start)

        return np.concatenate(POOL.map_blocks(refine_block, len(queries), len(queries), 256))

    def _refine(
        self, queries: P, candidates: Candidates, within: Array, out: SearchResult
    ) -> Array:
        points = self.points
        return refine(
            points.metric.operand,
            points.operand,
            queries.operand,
            queries.scratch,
            candidates.operand,
            self.allowed,
            within,
            out.rows,
            out.distances,
        )
