"""The graph's kernels: making nodes, choosing their edges, and walking them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import sq8
from knnd_server.search.indexes.ivf.kernels.queries import Matrices, ScanParams, prepare
from knnd_server.search.indexes.ivf.kernels.scan import least_trusted
from knnd_server.search.indexes.ivf.kernels.tiles import TILE, Term, Tiles
from knnd_server.search.kernels import regions
from knnd_server.search.kernels.jit import inlined, inner, kernel, relaxed
from knnd_server.search.kernels.matmul import aligned_matrix
from knnd_server.search.kernels.shortlists import from_bits, to_bits
from knnd_server.search.kernels.simd import F32, I8, I32, Emitter, emitted, prefetch, vector

# A node is these 32-bit words, and then the signed 8-bit codes of its offset from its centroid.
HEAD = 4
BASE, SCALE, LIST, ROW = range(HEAD)
RUN = 16
"""Codes that are multiplied at once."""
_ENTRIES = 4  # nodes that a walk starts from, in each of the nearest lists
_MOST_SEEN = 1 << 20  # bits; in a larger graph nodes share them, and a walk misses about 1 in 1,000
_NONE = 2**63 - 1


class Graph(NamedTuple):
    nodes: Array
    """int32 [node, word], in order of list."""
    edges: Array
    """uint32 [node, place]. Spare places hold the node itself."""
    first_nodes: Array
    """Each list's, and the count of nodes."""


@intrinsic  # type: ignore[untyped-decorator]
def _product(_: Any, query: Any, node: Any, runs: Any) -> Any:
    """Of float32 values and a node's codes. A walk waits on memory, so floats are quick enough."""

    def body(emit: Emitter, query: Any, node: Any, runs: Any) -> Any:
        op, floats = emit.ir, vector(F32, RUN)
        with emit.repeat(runs, [floats(None)]) as (run, totals):
            codes = emit.load(node, HEAD, emit.times(run, RUN // 4), kind=vector(I8, RUN))
            values = emit.load(query, emit.times(run, RUN), kind=floats)
            totals[0] = emit.math("fmuladd", op.sitofp(codes, floats), values, totals[0])
        total = totals[0]
        while (half := total.type.count // 2) > 0:
            total = op.fadd(emit.pick(total, range(half)), emit.pick(total, range(half, 2 * half)))
        return op.extract_element(total, I32(0))

    return emitted(types.float32(query, node, types.int64), body)


@kernel
def fill_nodes(
    fields: tuple[Any, ...], centroids: Array, slots: Array, list_nos: Array, nodes: Array
) -> None:
    """Copies points out of their tiles' slots, with one scale for all of a point's blocks."""
    tiles = Tiles(*fields)
    offset, codes = np.zeros(centroids.shape[1], np.float32), nodes.view(np.int8)
    for at, slot in enumerate(slots):
        (tile, lane), largest = divmod(slot, TILE), np.float32(1e-30)
        for block in range(len(tiles.edges) - 1):
            first, size = tiles.edges[block], tiles.edges[block + 1] - tiles.edges[block]
            stored = tiles.codes[first * tiles.rows.size + tile * TILE * size + 4 * lane :]
            scale, own = tiles.block_terms[block, tile, sq8.SCALE, lane], offset[first:]
            for column in range(size):
                code = np.float32(stored[(column >> 2) * 4 * TILE + (column & 3)])
                own[column] = scale * (code - np.float32(sq8.OFFSET))
                largest = max(largest, abs(own[column]))
        scale, centroid, shift = largest / np.float32(127), centroids[list_nos[at]], np.float32(0)
        for column in range(len(offset)):
            code = np.rint(offset[column] / scale)
            codes[at, 4 * HEAD + column] = np.int8(code)
            shift += centroid[column] * (code * scale - offset[column])
        # With the shift, this rounding costs in proportion to the query's offset, not its length.
        nodes[at, BASE] = np.float32(tiles.terms[tile, Term.BASE, lane] + shift).view(np.int32)
        nodes[at, SCALE] = np.float32(scale).view(np.int32)
        nodes[at, LIST], nodes[at, ROW] = list_nos[at], tiles.rows[tile, lane]


@relaxed
def _decode(node: Array, codes: Array, centroids: Array, out: Array) -> None:
    scale, centroid = from_bits(node[SCALE]), centroids[node[LIST]]
    for column in range(len(out)):
        out[column] = centroid[column] + scale * np.float32(codes[column])


@relaxed
def _square(a: Array, b: Array) -> Any:
    total = np.float32(0)
    for column in range(len(a)):
        total += (a[column] - b[column]) * (a[column] - b[column])
    return total


@inlined
def _fetch(table: Array, row: Any) -> None:
    first = np.int64(row) * table.shape[1]
    for word in range(0, table.shape[1] - 1, 16):
        prefetch(table, first + word)
    prefetch(table, first + table.shape[1] - 1)


@kernel
def link(
    nodes: Array, centroids: Array, first: int, near: Array, slack: float, edges: Array
) -> None:
    """Gives the nodes from `first` on their edges, from lists of near nodes that a -1 may end.

    As in HNSW and Vamana, a neighbour gets no edge where a nearer one that has an edge leads to it.
    """
    codes = nodes.view(np.int8)
    points = aligned_matrix(near.shape[1] + 1, centroids.shape[1])
    squares, kept = np.empty(near.shape[1], np.float32), np.empty(edges.shape[1], np.int64)
    for at in range(len(near)):
        node, others, own, count, size = first + at, near[at], points[-1], 0, 0
        _decode(nodes[node], codes[node, 4 * HEAD :], centroids, own)
        for other in near[min(at + 1, len(near) - 1)]:
            _fetch(nodes, max(other, 0))
        while count < len(others) and others[count] >= 0:
            other = others[count]
            _decode(nodes[other], codes[other, 4 * HEAD :], centroids, points[count])
            squares[count] = _square(own, points[count])
            count += 1
        for place in np.argsort(squares[:count]):
            led = others[place] == node
            for earlier in kept[:size]:
                led = led or slack * _square(points[earlier], points[place]) <= squares[place]
            if not led and size < len(kept):
                kept[size], edges[at, size] = place, others[place]
                size += 1
        edges[at, size:] = node


@kernel
def with_reverse(forward: Array, edges: Array) -> None:
    """Each edge is also added the other way while there is room: every node's shortest first."""
    degree, sizes = edges.shape[1], np.zeros(len(forward), np.uint8)
    for node in range(len(forward)):
        edges[node] = node
        for place in range(forward.shape[1]):
            edges[node, place] = forward[node, place]
            sizes[node] += forward[node, place] != node
    for place in range(forward.shape[1]):
        for node in range(len(forward)):
            other = forward[node, place]
            if other != node and sizes[other] < degree:
                present = False
                for each in range(degree):
                    present |= edges[other, each] == node
                if not present:
                    edges[other, sizes[other]] = node
                    sizes[other] += 1


# A walk keeps each node as one key: the bits of its squared distance, and then its number.


@inlined
def _push(heap: Array, size: int, key: Any) -> None:
    at = np.uint64(size + 1)
    while heap[at >> np.uint64(1)] > key:  # the first place is below every key
        heap[at] = heap[at >> np.uint64(1)]
        at >>= np.uint64(1)
    heap[at] = key


@inlined
def _pop(heap: Array, size: int) -> None:
    key, at, child = heap[size], np.uint64(1), np.uint64(2)
    heap[size] = _NONE
    while child < np.uint64(size):
        child += np.uint64(heap[child + np.uint64(1)] < heap[child])
        if heap[child] >= key:
            break
        heap[at], at, child = heap[child], child, child + child
    if size > 1:
        heap[at] = key


@inlined
def _insert(best: Array, key: Any) -> None:
    at = np.uint64(len(best) - 1)
    while at and best[at - np.uint64(1)] > key:
        best[at] = best[at - np.uint64(1)]
        at -= np.uint64(1)
    best[at] = key


@inlined
def _unseen(seen: Array, others: Array, waiting: Array, count: int) -> int:
    """Adds to `waiting` those that the walk has not met yet, without a branch."""
    last, size = np.uint64(len(seen) - 1), np.uint64(count)
    for other in others:
        word, bit = np.uint64(other) >> np.uint64(6) & last, np.uint64(other) & np.uint64(63)
        waiting[size] = other
        size += ~seen[word] >> bit & np.uint64(1)
        seen[word] |= np.uint64(1) << bit
    return np.int64(size)  # type: ignore[return-value]


@inner
def _walk(
    graph: Graph,
    query: tuple[Array, Array],
    rule: tuple[int, Any],
    allowed: Array,
    count: int,
    work: tuple[Array, Array, Array, Array],
) -> bool:
    """From the `count` nodes that wait, follows the edges of each node that is within a factor of
    the squared distance of the rank-th nearest so far. Returns whether it had room to finish.
    """
    (values, to_centroids), (rank, factor), (seen, waiting, frontier, best) = query, rule, work
    nodes, runs, room = graph.nodes, len(values) // RUN, len(waiting) - graph.edges.shape[1]
    limit, size, measured = np.int64(_NONE), 0, 0
    while count < room:
        # The next node's neighbours are fetched while the last one's are measured.
        ready = count
        if size and frontier[1] < limit:
            count = _unseen(seen, graph.edges[np.uint32(frontier[1])], waiting, count)
            _pop(frontier, size)
            size -= 1
            for other in waiting[ready:count]:
                _fetch(nodes, other)
        elif measured == count:
            return True
        for other in waiting[measured:ready]:
            node = nodes[other]
            if len(allowed) and not allowed[node[ROW]]:
                continue
            half = from_bits(node[BASE]) - from_bits(node[SCALE]) * _product(values, node, runs)
            square = to_centroids[np.uint32(node[LIST])] + np.float32(2) * half
            key = np.int64(to_bits(square)) << 32 | np.int64(other)
            if key < limit:
                _push(frontier, size, key)
                size += 1
                _fetch(graph.edges, other)
            if key < best[-1]:
                _insert(best, key)
                if best[rank] < _NONE:
                    limit = np.int64(to_bits(from_bits(best[rank] >> 32) * factor) + 1) << 32
        measured = ready
    return False


@inlined
def _decode_query(record: Array, codes: Array, edges: Array, out: Array) -> None:
    for block in range(len(edges) - 1):
        start, own = sq8.block_start(edges, block), out[edges[block] : edges[block + 1]]
        theirs, scale = codes[4 * (start + sq8.HEAD) :], record[start + sq8.SCALE]
        for column in range(len(own)):
            own[column] = scale * np.float32(theirs[column])


@kernel
def walk(
    fields: tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]],
    rule: tuple[int, float, int],
    tuned: Array,
    scaler: tuple[Array, float],
    batch: tuple[Array, Array],
    width: int,
    allowed: Array,
) -> tuple[Array, Array, Array]:
    """Each query's `width` nearest rows by their codes, and `Candidates.floors` and `least`.

    The rule is a rank, how much farther than that neighbour a walk looks, and the most nodes that
    it measures. `tuned` has a row for each list, as `regions` describes.
    """
    tiles, matrices, graph = Tiles(*fields[0]), Matrices(*fields[1]), Graph(*fields[2])
    params, count = ScanParams(0.0, 0.0, 0.1, len(tiles.edges) - 1), len(batch[0])
    queries = prepare(tiles, matrices, params, batch, scaler)
    rows, floors, least = np.full((count, width), -1, np.int32), np.zeros(count), np.zeros(count)
    values = aligned_matrix(1, 4 * (graph.nodes.shape[1] - HEAD))[0]
    values[:], codes, words = 0, queries.records.view(np.int8), 1
    while 64 * words < min(len(graph.nodes), _MOST_SEEN):
        words *= 2
    seen, waiting = np.empty(words, np.uint64), np.empty(rule[2], np.uint32)
    frontier, entries = np.empty(rule[2] + 2, np.int64), np.empty(_ENTRIES, np.uint32)
    best, frontier[0] = np.empty(max(2 * rule[0], width), np.int64), -1
    for q in range(count):
        home, started = min(queries.nearest[q, 0], len(tiles.radii) - 1), 0
        (effort, nearest, farthest), record = regions.of_list(tuned, home), queries.records[q]
        if farthest == 0 or not math.isfinite(queries.to_centroids[q, home]):
            continue
        seen[:] = 0
        for list_no in queries.nearest[q]:
            if list_no < len(tiles.radii):
                first, last = graph.first_nodes[list_no], graph.first_nodes[list_no + 1]
                for at in range(_ENTRIES if last > first else 0):
                    entries[at] = first + (last - first) * at // _ENTRIES
                    _fetch(graph.nodes, entries[at])
                started = _unseen(seen, entries[: _ENTRIES * (last > first)], waiting, started)
        _decode_query(record, codes[q], tiles.edges, values)
        rank = int(rule[0] * (1 + effort / regions.MOST_EFFORT))
        factor = np.float32((1 + rule[1] * (1 + 0.1 * effort) + 0.002 * effort * effort) ** 2)
        own = best[: max(rank, width)]
        own[:] = _NONE
        query, work = (values, queries.to_centroids[q]), (seen, waiting, frontier, own)
        if _walk(graph, query, (rank - 1, factor), allowed, started, work):
            floors[q] = farthest * scaler[1]
        trusted = least_trusted(tiles, params, 0.0, record, tiles.spreads[home])
        least[q] = max(trusted, nearest * scaler[1])
        for at in range(width):
            if own[at] < _NONE:
                rows[q, at] = graph.nodes[np.uint32(own[at]), ROW]
    return rows, floors, least
