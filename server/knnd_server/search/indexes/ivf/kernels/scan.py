"""The IVF scan's main loop: probes lists nearest first, and shortlists what it cannot prune."""

from typing import Any

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import prune, sq8
from knnd_server.search.indexes.ivf.kernels.queries import (
    NEAR,
    Matrices,
    Queries,
    ScanParams,
    prepare,
)
from knnd_server.search.indexes.ivf.kernels.tiles import TILE, Term, Tiles
from knnd_server.search.kernels import shortlists
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.matmul import aligned_matrix
from knnd_server.search.kernels.scaling import FAR
from knnd_server.search.kernels.simd import F32, Emitter, emitted, prefetch, vector

_VISITORS = 128  # queries that go through a list together, so that their codes stay in the cache
_AHEAD = 2  # tiles


@intrinsic  # type: ignore[untyped-decorator]
def _reached(_: Any, to_centroids: Any, reaches: Any, radius: Any) -> Any:
    """A bit for each of TILE lists that a query's radius reaches into."""

    def body(emit: Emitter, to_centroids: Any, reaches: Any, radius: Any) -> Any:
        op, wide = emit.ir, vector(F32, TILE)
        reach = op.fadd(emit.load(reaches, kind=wide), emit.splat(radius, TILE))
        squares = emit.load(to_centroids, kind=wide)
        return emit.bits(op.fcmp_ordered("<=", squares, op.fmul(reach, reach)))

    return emitted(types.int64(to_centroids, reaches, types.float32), body)


@inlined
def _fetch(tiles: Tiles, tile: int, blocks: int) -> None:
    """Asks the cache for a tile. It lies in too many short runs for the CPU to foresee them."""
    slots, tile = tiles.rows.size, min(tile, len(tiles.terms) - 1)
    for line in range(0, TILE, 16):
        prefetch(tiles.terms[tile], line)
    for block in range(blocks):
        first, width = tiles.edges[block], tiles.edges[block + 1] - tiles.edges[block]
        for line in range(0, 2 * TILE, 16):
            prefetch(tiles.block_terms[block, tile], line)
        for line in range(0, TILE * width, 64):
            prefetch(tiles.codes, first * slots + tile * TILE * width + line)


@inlined
def _set_limit(record: Array, radius: Any, error: Any, length: Any) -> None:
    doubt = radius * error + record[prune.ERROR] * length
    record[prune.LIMIT] = np.float32(0.5) * radius * radius + doubt - record[prune.TO_CENTROID]


@inner
def _probe(
    tiles: Tiles,
    params: ScanParams,
    list_no: int,
    visitors: Array,
    queries: Queries,
    allowed: Array,
    best: shortlists.Shortlists,
    scratch: tuple[Array, Array, Array, Array],
) -> None:
    (entering, live, sums, masks), records = scratch, queries.records
    fraction = np.float32(params.errors)
    blocks, depth = params.blocks, 1
    last_tail = sq8.block_start(tiles.edges, blocks - 1) + sq8.TAIL
    for first in range(0, len(visitors), _VISITORS):
        group = visitors[first : min(first + _VISITORS, len(visitors))]
        for q in group:
            records[q, prune.TO_CENTROID] = np.float32(0.5) * queries.to_centroids[q, list_no]
            queries.to_centroids[q, list_no] = np.inf
        for band in range(tiles.first_bands[list_no], tiles.first_bands[list_no + 1]):
            most, count = tiles.bands[band], np.uint64(0)
            reach, length = most[Term.REACH], most[Term.LENGTH]
            error = most[Term.ERROR] * fraction
            for q in group:
                record, radius = records[q], best.radii[q]
                _set_limit(record, radius, error, length)
                entering[count] = q
                square = np.float32(2) * record[prune.TO_CENTROID]
                count += np.uint64(square <= (radius + reach) ** 2)
            if count == 0:
                continue
            for tile in range(tiles.first_tiles[band], tiles.first_tiles[band + 1]):
                if first == 0:
                    _fetch(tiles, tile + _AHEAD, depth)
                lasting, depth = prune.prune_tile(
                    tiles, tile, blocks, records, entering, np.int64(count), (live, sums, masks)
                )
                points = tiles.terms[tile], tiles.block_terms[blocks - 1, tile], fraction
                rows = tiles.rows[tile]
                for at in range(lasting):
                    q = live[at]
                    record = records[q]
                    query = record, len(record), record[last_tail], best.radii[q]
                    mask = prune.bound_distances(points, query, best.offered)
                    shortlists.offer(best, q, rows, mask, allowed)
                    _set_limit(record, best.radii[q], error, length)


@kernel
def _group_by_list(wanted: Array, nlist: int) -> tuple[Array, Array]:
    """From the lists that each query wants, the queries that want each list, and their ranges."""
    bounds = np.zeros(nlist + 2, np.int64)
    for q in range(len(wanted)):
        for list_no in wanted[q]:
            bounds[min(list_no, nlist - 1) + 2] += 1
    for list_no in range(nlist):
        bounds[list_no + 2] += bounds[list_no + 1]
    visitors = np.empty(wanted.size, np.uint32)
    for q in range(len(wanted)):
        for list_no in wanted[q]:
            visitors[bounds[min(list_no, nlist - 1) + 1]] = q
            bounds[min(list_no, nlist - 1) + 1] += 1
    return visitors, bounds


@kernel
def scan(
    fields: tuple[tuple[Any, ...], tuple[Any, ...]],
    fractions: tuple[Any, ...],
    scaler: tuple[Array, float],
    batch: tuple[Array, Array],
    k: int,
    width: int,
    allowed: Array,
    radii: Array,
) -> tuple[Array, Array, Array, Array]:
    """Up to `width` candidates a query, their lower bounds, a floor under all the rest, and the
    queries in order of nearest list. `radii`, unless empty, is how far each query need look.
    """
    # Plain tuples, since numba takes much longer to recognise named ones on each call.
    tiles, matrices, params = Tiles(*fields[0]), Matrices(*fields[1]), ScanParams(*fractions)
    count, nlist = len(batch[0]), len(tiles.radii)
    queries = prepare(tiles, matrices, params, batch, scaler)
    best = shortlists.open_all(count, k, width)
    for q in range(len(radii)):
        if radii[q] < FAR / 2:  # a query that is too far out to visit anything is farther than this
            best.radii[q] = radii[q] * (1 + 1e-6) + 1e-15  # so that the floor clears it
    reaches = np.empty(nlist, np.float32)
    for list_no in range(nlist):
        reduced = tiles.spreads[list_no] * params.radius
        reaches[list_no] = reduced if params.radius < 1 else tiles.radii[list_no]
    room = min(count, _VISITORS) + 1
    entering, live = np.empty(room, np.uint32), np.empty(room, np.uint32)
    scratch = entering, live, aligned_matrix(room, TILE), np.empty(room + prune.RUN, np.int16)
    visitors = np.empty(count, np.uint32)
    asking = np.empty(count, np.uint32)
    masks = np.empty(count, np.int64)

    # Each query's own list, then its next nearest ones.
    order = np.empty(count, np.int32)
    for first, last in ((0, 1), (1, NEAR)):
        wanting, bounds = _group_by_list(queries.nearest[:, first:last], nlist + 1)
        for at in range(0 if first else count):
            order[at] = wanting[at]
        for list_no in range(nlist):
            size = 0
            for q in wanting[bounds[list_no] : bounds[list_no + 1]]:
                visitors[size] = q
                size += queries.to_centroids[q, list_no] <= (best.radii[q] + reaches[list_no]) ** 2
            if size:
                _probe(tiles, params, list_no, visitors[:size], queries, allowed, best, scratch)

    # Then all that it still reaches.
    for first in range(0, nlist, TILE):
        listed = reached = 0
        for q in range(count):
            mask = _reached(queries.to_centroids[q, first:], reaches[first:], best.radii[q])
            asking[listed], masks[listed] = q, mask
            listed, reached = listed + (mask != 0), reached | mask
        while reached:
            lane, going = trailing_zeros(reached), np.uint64(0)
            reached &= reached - 1
            for at in range(listed):
                visitors[going] = asking[at]
                going += np.uint64(masks[at] >> lane & 1)
            _probe(tiles, params, first + lane, visitors[:going], queries, allowed, best, scratch)

    for q in range(count):
        shortlists.close(best, q)
    return best.rows, best.lowers, best.floors, order
