"""Builds the box tree, bottom up, from points in k-d tree order, and searches it."""

import copy
from typing import Self

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.nonblocking import may_block
from knnd_server.search.indexes import base
from knnd_server.search.indexes.base import Candidates, IndexSpec, IndexState
from knnd_server.search.indexes.box_tree.kernels import FAN, Tree, arrange, scan_boxes
from knnd_server.search.kernels.alignment import aligned_copy
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL
from knnd_server.workspace import granted


def _in_runs(rows: Array, filler: float) -> Array:
    """[count, column] as [run, column, 16]."""
    padded = np.pad(rows, ((0, -len(rows) % FAN), (0, 0)), constant_values=filler)
    return padded.reshape(-1, FAN, rows.shape[1]).transpose(0, 2, 1)


def _tree_of(values: Array, rows: Array, power: float) -> Tree:
    """Reorders the scaled values, and their rows."""
    whole = 1 << (len(rows) - 1).bit_length()
    # Parts are arranged side by side.
    part = min(max(whole >> (2 * POOL.size).bit_length(), 4096), 1 << 19)
    while whole > part:
        check_cancelled()
        arrange(values, rows, whole, whole // 2)
        whole //= 2

    def finish(parts: slice) -> None:
        span = slice(parts.start * part, parts.stop * part)
        arrange(values[span], rows[span], part, FAN)

    POOL.map_blocks(finish, -(-len(rows) // part), most=1)
    low, high, levels = values, values, list[tuple[Array, Array]]()
    while len(low) > FAN or not levels:
        firsts = np.arange(0, len(low), FAN)
        low, high = np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)
        levels.insert(0, (_in_runs(low, np.inf), _in_runs(high, np.inf)))
    lows, highs = (aligned_copy(np.concatenate(side)) for side in zip(*levels, strict=True))
    starts = np.cumsum([0, *(len(runs) for runs, _ in levels[:-1])])
    leaves = np.pad(rows, (0, -len(rows) % FAN)).reshape(-1, FAN)
    return aligned_copy(_in_runs(values, np.inf)), lows, highs, starts, leaves, power


class BoxTreeIndex(base.PruningIndex):
    max_batch, max_candidates = 4096, 1 << 18
    values_per_second = 2e9

    def __init__(self, points: Points, spec: IndexSpec, saved: IndexState | None) -> None:
        self._scaler = points.scaler
        values, rows = self._scaler.transform(points)[0], np.arange(len(points), dtype=np.int32)
        self._tree = _tree_of(values, rows, points.metric.power)

    def filtered(self, allowed: Array, passing: int, queries: int) -> Self | None:
        points, *_, rows, power = self._tree
        if 4 * queries * len(allowed) < passing * (passing + len(allowed) // 16):
            return None
        if not granted(passing * (16 * points.shape[1] + 32)):
            return None
        may_block()
        runs, lanes = np.nonzero(allowed[rows] & (points[:, 0] < np.inf))
        few = copy.copy(self)
        few._tree = _tree_of(points[runs, :, lanes], rows[runs, lanes], power)
        return few

    @staticmethod
    def width(k: int, share: float = 1.0) -> int:
        return 4 * k + 56

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        return self._scan(queries, k, width, allowed, base.ANY_DISTANCE)

    def candidates_within(
        self, queries: Points, k: int, width: int, allowed: Array, radii: Array
    ) -> Candidates:
        with np.errstate(over="ignore"):
            return self._scan(queries, k, width, allowed, radii * self._scaler.scale)

    def _scan(
        self, queries: Points, k: int, width: int, allowed: Array, radii: Array
    ) -> Candidates:
        given = self._tree, self._scaler.operand, queries.operand
        rows, bounds, floors, _ = scan_boxes(*given, k, width, allowed, radii)
        return Candidates(rows, floors, 1 / self._scaler.scale, bounds)

    def order(self) -> Array:
        points, *_, rows, _ = self._tree
        return np.asarray(rows[points[:, 0] < np.inf])

    def runs_opened(self, queries: Points) -> float:
        """On average, for ten neighbours."""
        given = self._tree, self._scaler.operand, queries.operand
        *_, opened = scan_boxes(*given, 10, self.width(10), base.EVERY_ROW, base.ANY_DISTANCE)
        return opened / max(len(queries), 1)
