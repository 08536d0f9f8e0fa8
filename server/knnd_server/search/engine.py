"""The one search path: candidates, refine, and widen until the answer is proven."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import Candidates, Index
from knnd_server.search.kernels.refine import refine
from knnd_server.search.points import METRIC_CODES, Points, frozen
from knnd_server.search.threads import POOL

EVERY_ROW = frozen(np.empty(0, np.bool_))
_WIDENING = 8
_FEW_PASS = 64  # where under one row in this many is allowed, refining them all beats an index
_BLOCK_CANDIDATES = 1 << 21
_THREAD_WORK = 1 << 25  # stored values x queries; less than this is not worth waking a thread for


@dataclass(frozen=True)
class Found:
    """Each query's neighbours, nearest first. Both arrays are [query, k]."""

    rows: Array
    distances: Array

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
        nearest = np.arange(len(rows))[:, None], distances.argsort(axis=1, kind="stable")[:, :k]
        return Found(rows[nearest], distances[nearest])


def search(
    points: Points, index: Index | None, queries: Points, k: int, allowed: Array | None
) -> Found:
    """The min(k, allowed rows) nearest of the points. Equal distances go to the earlier row.

    With no index, every allowed row is refined.
    """
    passing = len(points) if allowed is None else int(np.count_nonzero(allowed))
    k = min(k, passing)
    if k == 0 or len(queries) == 0:
        return Found(np.empty((len(queries), k), np.int64), np.empty((len(queries), k)))
    mask = EVERY_ROW if allowed is None else frozen(allowed)
    few = passing * _FEW_PASS < len(points)
    width = passing if index is None or few else index.width(k, passing / len(points))
    return _Search(points, index, k, mask, passing).run(queries, width)


@dataclass(frozen=True)
class _Search:
    points: Points
    index: Index | None
    k: int
    allowed: Array
    passing: int

    def run(self, queries: Points, width: int) -> Found:
        index = self.index if width < self.passing else None
        most = (
            min(index.block, _BLOCK_CANDIDATES // width) if index else _BLOCK_CANDIDATES // self.k
        )
        blocks = POOL.map_blocks(
            lambda block: self._settle(index, queries[block], width),
            len(queries),
            most=max(most, 1),
            least=max(min(_THREAD_WORK // self.points.values.size, 128), 1),
            alone=index is not None and index.own_threads,
        )
        return Found.stack(blocks)

    def _settle(self, index: Index | None, queries: Points, width: int) -> Found:
        if index is None:
            return self._refine(queries, self._everything(), None)
        candidates = index.candidates(queries, self.k, width, self.allowed)
        if not index.own_threads:
            return self._refine(queries, candidates, width)
        blocks = POOL.map_blocks(
            lambda block: self._refine(queries[block], candidates[block], width),
            len(queries),
            most=len(queries),
            least=256,
        )
        return Found.stack(blocks)

    def _refine(self, queries: Points, candidates: Candidates, width: int | None) -> Found:
        rows, distances, unsettled = refine(
            METRIC_CODES[self.points.metric],
            self.points.values,
            self.points.lengths,
            queries.values,
            queries.lengths,
            candidates.rows,
            candidates.bounds,
            candidates.floors,
            candidates.unit,
            self.allowed,
            self.k,
        )
        if width and len(unsettled):
            # Widths grow geometrically, so even a sea of equal distances costs linear time.
            wider = self.run(queries[unsettled], width * _WIDENING)
            rows[unsettled], distances[unsettled] = wider.rows, wider.distances
        return Found(rows, distances)

    def _everything(self) -> Candidates:
        rows = np.flatnonzero(self.allowed) if len(self.allowed) else np.arange(len(self.points))
        return Candidates(rows.astype(np.int32)[None], np.array([np.inf]))
