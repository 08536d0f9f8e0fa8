"""Builds the graph: the scan finds each point's neighbours, and some of them become its edges."""

import time

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import ANY_DISTANCE, EVERY_ROW, SearchParams
from knnd_server.search.indexes.graph.kernels import (
    HEAD,
    RUN,
    Graph,
    fill_nodes,
    link,
    with_reverse,
)
from knnd_server.search.indexes.ivf.index import IvfScanIndex
from knnd_server.search.indexes.sizes import GRAPH_DEGREE
from knnd_server.search.kernels.alignment import aligned
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL

_NEAR, _KEPT = 32, 24  # neighbours of each point, and the most of them that get an edge
_SLACK = 1.15  # Vamana's alpha, squared
_FOUND = 0.7  # of the true neighbours; a walk makes up for the rest
_MARGINS = 0.06, 0.09, 0.12, 0.16, 0.2, 0.25, 0.3, 0.4, 0.55, 0.75, 1.0
_SAMPLE = 128
_MOST_SECONDS = 0.6e-6  # for each stored value


def _near(scan: IvfScanIndex, points: Points, params: SearchParams) -> Array:
    """Rows, nearest first by their codes, and -1 where there are too few."""
    queries = points.as_queries()
    rows = scan.candidates(queries, _NEAR, 4 * _NEAR, EVERY_ROW, ANY_DISTANCE, params).rows
    return np.where(np.minimum.accumulate(rows[:, :_NEAR], axis=1) < 0, -1, rows[:, :_NEAR])


def _rough_params(scan: IvfScanIndex, points: Points, block: Array) -> SearchParams | None:
    """None where even a rough search of a block of rows takes too long: such points have no
    structure for a graph to follow either.
    """
    sample = points[points.held_out[:_SAMPLE]]
    true = _near(scan, sample, ())
    for margin in _MARGINS:
        params = margin, 0.24, 0.1, len(scan.tiles.edges) - 1
        if (true[:, :, None] == _near(scan, sample, params)[:, None]).any(axis=2).mean() >= _FOUND:
            break
    start = time.thread_time()
    _near(scan, points[block], params)
    return params if time.thread_time() - start < _MOST_SECONDS * points[block].size else None


def build_graph(scan: IvfScanIndex, points: Points) -> Graph | None:
    (rows, sizes), count = scan.members(), len(points)
    # In order of list, so that a block's queries probe the same few lists.
    step = min(scan.max_batch, points.chunk_rows, 2048)
    if (params := _rough_params(scan, points, rows[count // 2 :][:step])) is None:
        return None
    columns, panels = -(-int(scan.tiles.edges[-1]) // RUN) * RUN, scan.matrices.centroids
    centroids = np.zeros((len(sizes), columns), np.float32)
    centroids[:, : panels.shape[1]] = panels.transpose(0, 2, 1).reshape(len(sizes), -1)
    nodes = aligned((count, HEAD + columns // 4), np.int32)
    slots, list_nos = np.flatnonzero(scan.tiles.rows >= 0), np.repeat(np.arange(len(sizes)), sizes)

    def fill(part: slice) -> None:
        fill_nodes(tuple(scan.tiles), centroids, slots[part], list_nos[part], nodes[part])

    POOL.map_blocks(fill, count, 1 << 15)
    node_of, forward = np.full(count + 1, -1, np.int32), np.empty((count, _KEPT), np.uint32)
    node_of[rows] = np.arange(count)

    def connect(part: slice) -> None:
        near = node_of[_near(scan, points[rows[part]], params)]
        link(nodes, centroids, part.start, near, _SLACK, forward[part])

    POOL.map_blocks(connect, count, step)
    edges = aligned((count, GRAPH_DEGREE), np.uint32)
    with_reverse(forward, edges)
    return Graph(nodes, edges, np.append(0, sizes.cumsum()))
