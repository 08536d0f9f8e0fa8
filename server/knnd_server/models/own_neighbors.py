"""The neighbours of a model's own points, each without itself."""

from collections.abc import Callable

import numpy as np

from knnd.values import Array
from knnd_server.models.version import Version
from knnd_server.search import PointSet, SearchResult
from knnd_server.workspace import spans


def _in_search_order(version: Version, rows: Array) -> Array:
    """Positions among the rows. Points that lie together then prune the same lists together."""
    searcher = version.parts[0].segment.searcher
    order = searcher.order() if searcher and len(version.parts) == 1 else None
    if order is None:
        return np.arange(len(rows))
    places = np.full(len(order), -1)
    places[rows] = np.arange(len(rows))
    return np.asarray((places := places[order])[places >= 0])


def own_neighbors(
    version: Version, rows: Array, k: int, find: Callable[[PointSet, int], SearchResult]
) -> SearchResult:
    """For ascending rows, each of which `find` can return. There must be k others."""
    found = SearchResult(np.empty((len(rows), k), np.int64), np.empty((len(rows), k)))
    order = _in_search_order(version, rows)
    for span in spans(len(rows) if k else 0, version.row_bytes // 2 + 48 * k):
        places = order[span]
        own = find(version.points(rows[places]).as_queries(), k + 1)
        others = own.rows != rows[places, None]
        others[others.all(axis=1), -1] = False  # its copies have crowded the point itself out
        found.rows[places] = own.rows[others].reshape(-1, k)
        found.distances[places] = own.distances[others].reshape(-1, k)
    return found
