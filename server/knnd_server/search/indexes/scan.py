"""The `scan` index: picks the IVF scan, the box tree, the L1 grid or the inverted index."""

__lazy_modules__ = [
    "knnd_server.search.indexes.box_tree.index",
    "knnd_server.search.indexes.inverted.index",
    "knnd_server.search.indexes.ivf.index",
    "knnd_server.search.indexes.l1_grid.index",
]

import math
from typing import Any

from knnd_server.search.indexes.base import Index, IndexSpec, IndexState
from knnd_server.search.indexes.box_tree.index import BoxTreeIndex
from knnd_server.search.indexes.inverted.index import InvertedIndex
from knnd_server.search.indexes.ivf.index import IvfScanIndex
from knnd_server.search.indexes.l1_grid.index import L1GridIndex
from knnd_server.search.indexes.sizes import ALWAYS_BOXES, MAX_NORM_BOXES, tries_boxes
from knnd_server.search.points import Points
from knnd_server.search.sparse_points import SparsePoints


def _boxes_win(boxes: BoxTreeIndex, points: Points) -> bool:
    """A box tree's work depends on how many dimensions the points really fill, so it is counted.

    The costs are nanoseconds on one core; only their ratios matter.
    """
    opened = boxes.runs_opened(points[points.held_out[:100]].as_queries())
    if points.metric.power == 1:
        return bool(opened * (25 + points.dimensions) < 8000 + points.size / 50)
    return bool(opened * (25 + 3 * points.dimensions) < 2000 + 0.25 * len(points))


def build_scan(
    points: Points | SparsePoints, spec: IndexSpec, saved: IndexState | None
) -> Index[Any] | None:
    """None where none of them serves the norm, and every row is refined."""
    power = points.metric.power
    if isinstance(points, SparsePoints):
        return InvertedIndex(points, spec, saved) if power in (1, 2) else None
    if power == math.inf and points.dimensions <= MAX_NORM_BOXES:
        return BoxTreeIndex(points, spec, saved)
    if power not in (1, 2):
        return None
    if tries_boxes(len(points), points.dimensions, power) and saved is None:
        boxes = BoxTreeIndex(points, spec, saved)
        if points.dimensions <= ALWAYS_BOXES or _boxes_win(boxes, points):
            return boxes
        del boxes
    return (L1GridIndex if power == 1 else IvfScanIndex)(points, spec, saved)
