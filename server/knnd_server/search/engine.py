"""The one search path: candidates, refine, and widen until the answer is proven."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import EVERY_ROW, Candidates, Index
from knnd_server.search.kernels.refine import refine
from knnd_server.search.points import frozen
from knnd_server.search.sparse_points import AnyPoints
from knnd_server.search.threads import POOL

_WIDENING = 8
_FEW_PASS = 64  # where under one row in this many is allowed, refining them all beats an index
_BLOCK_CANDIDATES = 1 << 21
_THREAD_WORK = 1 << 25  # stored values x queries; less than this is not worth waking a thread for


@dataclass(frozen=True)
class Found:
    """Each query's neighbours, nearest first. Both arrays are [query, k]."""

    rows: Array
    distances: Array

    def __getitem__(self, part: slice | Array | tuple[slice | Array, ...]) -> "Found":
        return Found(self.rows[part], self.distances[part])

    @staticmethod
    def stack(parts: Sequence["Found"]) -> "Found":
        """For consecutive queries, as one."""
        if len(parts) == 1:
            return parts[0]
        return Found(np.vstack([p.rows for p in parts]), np.vstack([p.distances for p in parts]))

    @staticmethod
    def merge(parts: Sequence["Found"], starts: Array, k: int) -> "Found":
        """The nearest k over consecutive runs of rows, each numbered on from its start."""
        if len(parts) == 1:
            return parts[0]
        rows = np.hstack([part.rows + start for part, start in zip(parts, starts, strict=False)])
        distances = np.hstack([part.distances for part in parts])
        # A stable sort leaves equal distances in stored order.
        nearest = distances.argsort(axis=1, kind="stable")[:, :k]
        return Found(rows, distances)[np.arange(len(rows))[:, None], nearest]


def search(
    points: AnyPoints,
    index: Index | None,
    queries: AnyPoints,
    k: int,
    allowed: Array | None,
    rough: Index | None = None,
) -> Found:
    """The min(k, allowed rows) nearest of the points. Equal distances go to the earlier row.

    With no index, every allowed row is refined. With a `rough` one, its candidates are taken on
    trust, and the exact index serves only the queries for which it finds too few.
    """
    passing = len(points) if allowed is None else int(np.count_nonzero(allowed))
    k = min(k, passing)
    if k == 0 or len(queries) == 0:
        return Found(np.empty((len(queries), k), np.int64), np.empty((len(queries), k)))
    if passing * _FEW_PASS < len(points):
        index = rough = None
    mask = EVERY_ROW if allowed is None else frozen(allowed)
    order = index.arrangement(queries) if index and not rough else None
    found = _Search(points, index, k, mask, passing).run(
        queries if order is None else queries[order], rough, 1
    )
    if order is None:
        return found
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return Found(found.rows.take(back, axis=0), found.distances.take(back, axis=0))


@dataclass(slots=True)
class _Search:
    points: AnyPoints
    exact: Index | None
    k: int
    allowed: Array
    passing: int

    def run(self, queries: AnyPoints, rough: Index | None, widened: int) -> Found:
        index = rough or self.exact
        width = widened * index.width(self.k, self.passing / len(self.points)) if index else self.k
        if index is None or width >= self.passing:
            index, width = None, self.k

        def settle(block: AnyPoints) -> Found:
            found, unsettled = self._attempt(index, block, width, widened)
            if index and len(unsettled):
                # Widths grow geometrically, so even a sea of equal distances costs linear time.
                wider = self.run(block[unsettled], None, 1 if rough else widened * _WIDENING)
                found.rows[unsettled], found.distances[unsettled] = wider.rows, wider.distances
            return found

        if len(queries) == 1:
            return settle(queries)
        blocks = POOL.map_blocks(
            lambda block: settle(queries[block]),
            len(queries),
            most=max(min(index.block if index else len(queries), _BLOCK_CANDIDATES // width), 1),
            least=max(min(_THREAD_WORK // self.points.size, 128), 8 if rough else 1),
            alone=index is not None and index.own_threads,
        )
        return Found.stack(blocks)

    def _attempt(
        self, index: Index | None, queries: AnyPoints, width: int, widened: int
    ) -> tuple[Found, Array]:
        if index is None:
            rows = (
                np.flatnonzero(self.allowed) if len(self.allowed) else np.arange(len(self.points))
            )
            return self._refine(
                queries, Candidates(rows.astype(np.int32)[None], np.array([np.inf]))
            )
        # An index can take two categories for one, and so think k rows nearer than they are.
        k = self.k * widened if self.points.metric.heights else self.k
        candidates = index.candidates(queries.plain(), k, width, self.allowed)
        if not index.own_threads:
            return self._refine(queries, candidates)

        def refine_block(block: slice) -> tuple[Found, Array]:
            found, unsettled = self._refine(queries[block], candidates[block])
            return found, unsettled + block.start

        found, unsettled = zip(
            *POOL.map_blocks(refine_block, len(queries), len(queries), 256), strict=True
        )
        return Found.stack(found), np.concatenate(unsettled)

    def _refine(self, queries: AnyPoints, candidates: Candidates) -> tuple[Found, Array]:
        rows, distances, unsettled = refine(
            self.points.metric.rule,
            self.points.operand,
            queries.operand,
            (len(queries), queries.scratch, self.k),
            (
                candidates.rows,
                candidates.bounds,
                candidates.floors,
                candidates.unit,
                candidates.order,
            ),
            self.allowed,
        )
        return Found(rows, distances), unsettled
