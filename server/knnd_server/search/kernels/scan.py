"""The L2 scan: visit cells nearest first, and shortlist the points that survive."""

from typing import Any

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import codes, screen
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.placing import FAR
from knnd_server.search.kernels.products import lined
from knnd_server.search.kernels.queries import NEAR, Effort, Matrices, Queries, prepare
from knnd_server.search.kernels.shortlists import Shortlists, close_list, offer, open_lists
from knnd_server.search.kernels.tiles import TILE, Term, Tiles
from knnd_server.search.kernels.vectors import F32, Emitter, emitted, prefetch, vector

_VISITORS = 128  # queries that go through a cell together, so that their codes stay in the cache
_AHEAD = 2  # tiles


@intrinsic  # type: ignore[untyped-decorator]
def _reached(_: Any, to_cells: Any, reaches: Any, radius: Any) -> Any:
    """A bit for each of TILE cells that a query's radius reaches into."""

    def body(emit: Emitter, to_cells: Any, reaches: Any, radius: Any) -> Any:
        op, wide = emit.ir, vector(F32, TILE)
        reach = op.fadd(emit.load(reaches, kind=wide), emit.splat(radius, TILE))
        return emit.bits(
            op.fcmp_ordered("<=", emit.load(to_cells, kind=wide), op.fmul(reach, reach))
        )

    return emitted(types.int64(to_cells, reaches, types.float32), body)


@inlined
def _fetch(tiles: Tiles, tile: int, stages: int) -> None:
    """Asks the cache for a tile. It lies in too many short runs for the CPU to foresee them."""
    slots, tile = tiles.rows.size, min(tile, len(tiles.terms) - 1)
    for line in range(0, TILE, 16):
        prefetch(tiles.terms[tile], line)
    for stage in range(stages):
        first, width = tiles.edges[stage], tiles.edges[stage + 1] - tiles.edges[stage]
        for line in range(0, 2 * TILE, 16):
            prefetch(tiles.staged[stage, tile], line)
        for line in range(0, TILE * width, 64):
            prefetch(tiles.codes, first * slots + tile * TILE * width + line)


@inlined
def _set_limit(record: Array, radius: Any, error: Any, length: Any) -> None:
    doubt = radius * error + record[screen.ERROR] * length
    record[screen.LIMIT] = np.float32(0.5) * radius * radius + doubt - record[screen.TO_CELL]


@inner
def _visit(
    tiles: Tiles,
    effort: Effort,
    cell: int,
    visitors: Array,
    queries: Queries,
    allowed: Array,
    lists: Shortlists,
    scratch: tuple[Array, Array, Array, Array],
) -> None:
    (entering, live, sums, masks), records = scratch, queries.records
    believed = np.float32(effort.errors)
    stages, depth = effort.stages, 1
    last_tail = codes.stage_start(tiles.edges, stages - 1) + codes.TAIL
    for first in range(0, len(visitors), _VISITORS):
        group = visitors[first : min(first + _VISITORS, len(visitors))]
        for q in group:
            records[q, screen.TO_CELL] = np.float32(0.5) * queries.to_cells[q, cell]
            queries.to_cells[q, cell] = np.inf
        for shell in range(tiles.first_shells[cell], tiles.first_shells[cell + 1]):
            most, count = tiles.shells[shell], np.uint64(0)
            reach, length = most[Term.REACH], most[Term.LENGTH]
            error = most[Term.ERROR] * believed
            for q in group:
                record, radius = records[q], lists.radii[q]
                _set_limit(record, radius, error, length)
                entering[count] = q
                count += np.uint64(np.float32(2) * record[screen.TO_CELL] <= (radius + reach) ** 2)
            if count == 0:
                continue
            for tile in range(tiles.first_tiles[shell], tiles.first_tiles[shell + 1]):
                if first == 0:
                    _fetch(tiles, tile + _AHEAD, depth)
                lasting, depth = screen.screen_tile(
                    tiles, tile, stages, records, entering, np.int64(count), (live, sums, masks)
                )
                points = tiles.terms[tile], tiles.staged[stages - 1, tile], believed
                rows = tiles.rows[tile]
                for at in range(lasting):
                    q = live[at]
                    record = records[q]
                    query = record, len(record), record[last_tail], lists.radii[q]
                    mask = screen.bound_distances(points, query, lists.offered)
                    offer(lists, q, rows, mask, allowed)
                    _set_limit(record, lists.radii[q], error, length)


@kernel
def _group_by_cell(wanted: Array, cells: int) -> tuple[Array, Array]:
    """From the cells that each query wants, the queries that want each cell, and their ranges."""
    bounds = np.zeros(cells + 2, np.int64)
    for q in range(len(wanted)):
        for cell in wanted[q]:
            bounds[min(cell, cells - 1) + 2] += 1
    for cell in range(cells):
        bounds[cell + 2] += bounds[cell + 1]
    visitors = np.empty(wanted.size, np.uint32)
    for q in range(len(wanted)):
        for cell in wanted[q]:
            visitors[bounds[min(cell, cells - 1) + 1]] = q
            bounds[min(cell, cells - 1) + 1] += 1
    return visitors, bounds


@kernel
def scan(
    fields: tuple[tuple[Any, ...], tuple[Any, ...]],
    shares: tuple[Any, ...],
    frame: tuple[Array, float],
    batch: tuple[Array, Array],
    k: int,
    width: int,
    allowed: Array,
    radii: Array,
) -> tuple[Array, Array, Array, Array]:
    """Up to `width` candidates a query, their lower bounds, a floor under all the rest, and the
    queries in order of nearest cell. `radii`, unless empty, is how far each query need look.
    """
    # Plain tuples, since numba takes much longer to recognise named ones on each call.
    tiles, matrices, effort = Tiles(*fields[0]), Matrices(*fields[1]), Effort(*shares)
    count, cells = len(batch[0]), len(tiles.radii)
    queries, lists = prepare(tiles, matrices, effort, batch, frame), open_lists(count, k, width)
    for q in range(len(radii)):
        if radii[q] < FAR / 2:  # a query that is too far out to visit anything is farther than this
            lists.radii[q] = radii[q] * (1 + 1e-6) + 1e-15  # so that the floor clears it
    reaches = np.empty(cells, np.float32)
    for cell in range(cells):
        reaches[cell] = (
            tiles.spreads[cell] * effort.cells if effort.cells < 1 else tiles.radii[cell]
        )
    room = min(count, _VISITORS) + 1
    scratch = (
        np.empty(room, np.uint32),
        np.empty(room, np.uint32),
        lined(room, TILE),
        np.empty(room + screen.RUN, np.int16),
    )
    visitors = np.empty(count, np.uint32)
    asking = np.empty(count, np.uint32)
    masks = np.empty(count, np.int64)

    # Each query's own cell, then its next nearest ones.
    order = np.empty(count, np.int32)
    for first, last in ((0, 1), (1, NEAR)):
        wanting, bounds = _group_by_cell(queries.nearest[:, first:last], cells + 1)
        for at in range(0 if first else count):
            order[at] = wanting[at]
        for cell in range(cells):
            size = 0
            for q in wanting[bounds[cell] : bounds[cell + 1]]:
                visitors[size] = q
                size += queries.to_cells[q, cell] <= (lists.radii[q] + reaches[cell]) ** 2
            if size:
                _visit(tiles, effort, cell, visitors[:size], queries, allowed, lists, scratch)

    # Then all that it still reaches.
    for first in range(0, cells, TILE):
        listed = reached = 0
        for q in range(count):
            mask = _reached(queries.to_cells[q, first:], reaches[first:], lists.radii[q])
            asking[listed], masks[listed] = q, mask
            listed, reached = listed + (mask != 0), reached | mask
        while reached:
            lane, going = trailing_zeros(reached), np.uint64(0)
            reached &= reached - 1
            for at in range(listed):
                visitors[going] = asking[at]
                going += np.uint64(masks[at] >> lane & 1)
            _visit(tiles, effort, first + lane, visitors[:going], queries, allowed, lists, scratch)

    for q in range(count):
        close_list(lists, q)
    return lists.rows, lists.lowers, lists.floors, order
