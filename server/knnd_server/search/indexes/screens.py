"""Which form the `scan` index takes, for given points."""

import math
from typing import Any

from knnd_server.search.indexes.base import Index, IndexState, Recipe
from knnd_server.search.indexes.boxes import BoxIndex
from knnd_server.search.indexes.grid import GridIndex
from knnd_server.search.indexes.inverted import InvertedIndex
from knnd_server.search.indexes.scan import ScanIndex
from knnd_server.search.points import Points
from knnd_server.search.sparse_points import SparsePoints

_ALWAYS_BOXES, _EVER_BOXES, _MAX_NORM_BOXES = 5, 20, 128  # dimensions


def _boxes_win(boxes: BoxIndex, points: Points) -> bool:
    """Their work depends on how many dimensions the points really fill, so it is counted.

    The costs are nanoseconds on one core; only their ratios matter.
    """
    opened = boxes.runs_opened(points[points.reserved[:100]].as_queries())
    return bool(opened * (25 + 3 * points.dimensions) < 2000 + 0.25 * len(points))


def scan_for(
    points: Points | SparsePoints, recipe: Recipe, saved: IndexState | None
) -> Index[Any] | None:
    """None where the metric has no screen, and every row is refined."""
    power = points.metric.power
    if isinstance(points, SparsePoints):
        return InvertedIndex(points, recipe, saved) if power in (1, 2) else None
    if power == math.inf and points.dimensions <= _MAX_NORM_BOXES:
        return BoxIndex(points, recipe, saved)
    if power not in (1, 2):
        return None
    if points.dimensions <= _EVER_BOXES and saved is None:
        boxes = BoxIndex(points, recipe, saved)
        if points.dimensions <= _ALWAYS_BOXES or _boxes_win(boxes, points):
            return boxes
    return (GridIndex if power == 1 else ScanIndex)(points, recipe, saved)
