"""The IVF scan's main loop: probes lists nearest first, and shortlists what it cannot prune."""

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import probing, prune, sq8
from knnd_server.search.indexes.ivf.kernels.queries import (
    NEAR,
    Matrices,
    Queries,
    ScanParams,
    prepare,
)
from knnd_server.search.indexes.ivf.kernels.tiles import TILE, Term, Tiles
from knnd_server.search.kernels import regions, shortlists
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.matmul import aligned_matrix
from knnd_server.search.kernels.scaling import FAR
from knnd_server.search.kernels.simd import prefetch

_VISITORS = 128  # queries that go through a list together, so that their codes stay in the cache
_AHEAD = 2  # tiles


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
    work: tuple[Array, Array, Array, Array, Array],
) -> None:
    (rules, entering, live, sums, masks), records = work, queries.records
    fraction, blocks, depth = np.float32(params.errors), params.blocks, 1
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
                    if len(rules):
                        tails = rules[q, probing.TAILS]
                        probing.set_tails(record, tiles.edges, blocks - 1, tails, best.radii[q])
                    _set_limit(record, best.radii[q], error, length)


@inlined
def _take(claims: Array, list_no: int, shared: Array, own: Array) -> bool:
    """Whether a list is this thread's to probe. Any thread's radius holds for all of them, so a
    write that is lost in a race only leaves one looser.
    """
    if own[0] < shared[0]:
        shared[0] = own[0]
    own[0] = min(own[0], shared[0])
    return probing.claim(claims, list_no)  # type: ignore[no-any-return]


@inner
def least_trusted(
    tiles: Tiles, params: ScanParams, tails: float, record: Array, spread: float
) -> float:
    """Approximate search passes over most of the last tail and of the quantisation error. That is
    sound only while the neighbours are farther than this.
    """
    tail = record[sq8.block_start(tiles.edges, params.blocks - 1) + sq8.WHOLE_TAIL]
    noise = record[prune.ERROR] / params.errors * spread / math.sqrt(tiles.dimensions)
    return math.sqrt(max(2 * (1 - tails) * tail * tail, 40 * noise))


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
    tuned: Array,
    scaler: tuple[Array, float],
    batch: tuple[Array, Array],
    k: int,
    width: int,
    allowed: Array,
    radii: Array,
    claims: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Up to `width` candidates a query, their lower bounds, a floor under all the rest, the queries
    in order of nearest list, and `Candidates.least`.

    `tuned` has a row for each list, as `regions` describes. `radii`, unless empty, is how far each
    query need look. Threads that share one query share its radius through it, and `claims`, which
    has a zero for each list.
    """
    # Plain tuples, since numba takes much longer to recognise named ones on each call.
    tiles, matrices, params = Tiles(*fields[0]), Matrices(*fields[1]), ScanParams(*fractions)
    count, nlist = len(batch[0]), len(tiles.radii)
    queries = prepare(tiles, matrices, params, batch, scaler)
    best = shortlists.open_all(count, k, width)
    shortlists.narrow(best, radii, FAR / 2)  # a query too far out to visit anything is past that
    exact = params.margin == np.inf
    sizes = tiles.radii if exact else tiles.spreads
    rules, least = np.empty((0 if exact else count, 3), np.float32), np.empty(0 if exact else count)
    for q in range(len(rules)):
        home, record = min(queries.nearest[q, 0], nlist - 1), queries.records[q]
        effort, nearest, farthest = regions.of_list(tuned, home)
        probing.set_rule(rules[q], params, effort, queries.to_centroids[q], sizes, home)
        tails = rules[q, probing.TAILS]
        probing.open_tails(record, tiles.edges, params.blocks, tails)
        least[q] = least_trusted(tiles, params, np.float64(tails), record, sizes[home])
        least[q] = max(least[q], nearest * scaler[1])
        if farthest == 0:  # it will be searched again, so it need find nothing
            best.radii[q] = 0.0
    room = min(count, _VISITORS) + 1
    entering, live = np.empty(room, np.uint32), np.empty(room, np.uint32)
    work = rules, entering, live, aligned_matrix(room, TILE), np.empty(room + prune.RUN, np.int16)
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
                terms = probing.terms(rules, q, best.radii[q])
                size += probing.reaches_one(queries.to_centroids[q], sizes, list_no, terms)
            if size and (len(claims) == 0 or _take(claims, list_no, radii, best.radii)):
                _probe(tiles, params, list_no, visitors[:size], queries, allowed, best, work)

    # Then all that it still reaches.
    for first in range(0, nlist, TILE):
        listed = reached = 0
        for q in range(count):
            terms = probing.terms(rules, q, best.radii[q])
            mask = probing.reached(queries.to_centroids[q], sizes, first, terms)
            asking[listed], masks[listed] = q, mask
            listed, reached = listed + (mask != 0), reached | mask
        while reached:
            lane, going = trailing_zeros(reached), np.uint64(0)
            reached &= reached - 1
            for at in range(listed):
                visitors[going] = asking[at]
                going += np.uint64(masks[at] >> lane & 1)
            list_no = first + lane
            if len(claims) == 0 or _take(claims, list_no, radii, best.radii):
                _probe(tiles, params, list_no, visitors[:going], queries, allowed, best, work)

    for q in range(count):
        shortlists.close(best, q)
        if not exact:  # what it left out is given up, unless that was for want of room
            farthest = regions.of_list(tuned, queries.nearest[q, 0])[regions.FARTHEST]
            best.floors[q] = 0.0 if shortlists.crowded(best, q) else farthest * scaler[1]
    return best.rows, best.lowers, best.floors, order, least


@kernel
def joined(rows: Array, lowers: Array, others: Array, other_lowers: Array) -> tuple[Array, Array]:
    """Two threads' closed shortlists for one query, as one."""
    room = rows.shape[1] + others.shape[1]
    both, bounds, a, b = np.empty((1, room), np.int32), np.empty((1, room), np.float32), 0, 0
    while rows[0, a] >= 0 or others[0, b] >= 0:
        if others[0, b] < 0 or (rows[0, a] >= 0 and lowers[0, a] <= other_lowers[0, b]):
            both[0, a + b], bounds[0, a + b], a = rows[0, a], lowers[0, a], a + 1
        else:
            both[0, a + b], bounds[0, a + b], b = others[0, b], other_lowers[0, b], b + 1
    both[0, a + b] = -1
    return both, bounds
