"""The `scan` index in few dimensions."""

import copy
from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.search.alignment import aligned_copy
from knnd_server.search.indexes.base import EVERY_ROW, Candidates, IndexState, Recipe, Screen
from knnd_server.search.kernels.boxes import FAN, Tree, arrange, scan_boxes
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL


def _in_runs(rows: Array, filler: float) -> Array:
    """[count, column] as [run, column, 16]."""
    padded = np.pad(rows, ((0, -len(rows) % FAN), (0, 0)), constant_values=filler)
    return padded.reshape(-1, FAN, rows.shape[1]).transpose(0, 2, 1)


def _tree_of(values: Array, rows: Array, power: float) -> Tree:
    """Reorders the placed values, and their rows."""
    whole = 1 << (len(rows) - 1).bit_length()
    part = max(whole >> (2 * POOL.size).bit_length(), 4096)  # parts are arranged side by side
    arrange(values, rows, whole, part)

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
    return (
        aligned_copy(_in_runs(values, np.inf)),
        lows,
        highs,
        starts,
        np.pad(rows, (0, -len(rows) % FAN)).reshape(-1, FAN),
        power,
    )


class BoxIndex(Screen):
    block, room = 4096, 1 << 18

    def __init__(self, points: Points, recipe: Recipe, saved: IndexState | None) -> None:
        self._frame = points.frame
        values, rows = self._frame.place(points)[0], np.arange(len(points), dtype=np.int32)
        self._tree = _tree_of(values, rows, points.metric.power)

    def narrowed(self, allowed: Array, passing: int, queries: int) -> "BoxIndex | None":
        points, *_, rows, power = self._tree
        if 4 * queries * len(allowed) < passing * (passing + len(allowed) // 16):
            return None
        runs, lanes = np.nonzero(allowed[rows] & (points[:, 0] < np.inf))
        few = copy.copy(self)
        few._tree = _tree_of(points[runs, :, lanes], rows[runs, lanes], power)
        return few

    def width(self, k: int, share: float) -> int:
        return 4 * k + 56

    def _scan(self, queries: Points, k: int, width: int, allowed: Array) -> tuple[Any, ...]:
        return scan_boxes(self._tree, self._frame.operand, queries.operand, k, width, allowed)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        rows, bounds, floors, _ = self._scan(queries, k, width, allowed)
        return Candidates(rows, floors, 1 / self._frame.scale, bounds)

    def runs_opened(self, queries: Points) -> float:
        """On average, for ten neighbours."""
        return float(
            self._scan(queries, 10, self.width(10, 1), EVERY_ROW)[-1] / max(len(queries), 1)
        )
