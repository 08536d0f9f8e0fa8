"""The euclidean scan: code the queries, visit cells nearest first, and shortlist the survivors."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from knnd.values import Array
from knnd_server.search.kernels import codes, screen
from knnd_server.search.kernels.codes import TILE, Tiles
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.placing import FAR, place
from knnd_server.search.kernels.products import BLOCK, multiply
from knnd_server.search.kernels.shortlists import (
    Shortlists,
    close_lists,
    insert,
    offer,
    open_lists,
    to_bits,
)
from knnd_server.search.kernels.vectors import prefetch

_VISITORS = 128  # queries that go through a cell together, so that their codes stay in the cache
_AHEAD = 2  # tiles
_NEAR = 6  # cells visited in order of distance; after them the radius is close to final


class Effort(NamedTuple):
    """The share of each part of the bound that is believed. With all at 1, the scan is exact."""

    cells: float
    """Of a cell's radius."""
    tails: float
    errors: float
    stages: int
    """How many stages are multiplied. The rest count as tail."""


class Queries(NamedTuple):
    """A batch of queries, ready for the screen."""

    coded: tuple[Array, Array, Array]
    to_cells: Array
    """At most each squared distance to each cell's centre. Infinite once the cell is visited."""
    rounding: Array


@inner
def _encode(
    tiles: Tiles, effort: Effort, head: Array, square: float, queries: Queries, q: int
) -> None:
    query_codes, terms, openings = queries.coded
    edges, own = tiles.edges[: effort.stages + 1], query_codes[q]
    dropped = codes.dropped_square(head[: edges[-1]], tiles.dimensions, square, tiles.slack)
    error, _ = codes.quantise(
        head, edges, dropped, codes.QUERY_PEAK, codes.QUERY_LIMIT, own, terms[q, screen.STAGES :]
    )
    terms[q, screen.ERROR] = error * effort.errors
    for stage in range(effort.stages):
        terms[q, screen.STAGES + 2 * stage + 1] *= effort.tails
        openings[q, stage] = codes.opening_sum(own[edges[stage] : edges[stage + 1]])
    rounding = tiles.slack * square + codes.UNDERFLOW
    queries.rounding[q] = rounding
    to_cells = queries.to_cells[q]  # holds the products with the centres
    for cell in range(len(tiles.radii)):
        to_cells[cell] = square - rounding + tiles.centre_squares[cell] - 2.0 * to_cells[cell]
    if square >= FAR * FAR:  # visit nothing, so that the search falls back to true distances
        for cell in range(len(tiles.radii)):
            to_cells[cell] = np.inf


@kernel
def _prepare(
    tiles: Tiles, effort: Effort, rows: Array, lengths: Array, centre: Array, scale: float
) -> Queries:
    count, width, stages = len(rows), tiles.edges[effort.stages], effort.stages
    basis = tiles.basis[: (max(width, tiles.centres.shape[1]) + TILE - 1) // TILE]
    queries = Queries(
        (
            np.empty((count, width), np.int8),
            np.empty((count, screen.STAGES + 2 * stages), np.float32),
            np.empty((count, stages), np.int32),
        ),
        np.empty((count, len(tiles.centres) * TILE), np.float32),
        np.empty(count, np.float32),
    )
    placed = np.zeros((min(count, BLOCK), max(rows.shape[1], tiles.edges[-1])), np.float32)
    heads = np.empty((len(placed), len(basis) * TILE), np.float32)
    if len(basis) == 0:
        heads = placed
    for first in range(0, count, BLOCK):
        last = min(first + BLOCK, count)
        squares = place(rows[first:last], lengths[first:last], centre, scale, placed)
        if len(basis):
            multiply(placed[: last - first], basis, heads)
        multiply(heads[: last - first], tiles.centres, queries.to_cells[first:last])
        for q in range(first, last):
            _encode(tiles, effort, heads[q - first], squares[q - first], queries, q)
    return queries


@inlined
def _set_radius(terms: Array, q: int, radius: float, effort: Effort) -> None:
    terms[q, screen.RADIUS] = radius * effort.errors
    terms[q, screen.HALF_SQUARE] = np.float32(0.5) * radius * radius


@inlined
def _reaching(
    tiles: Tiles,
    effort: Effort,
    cell: int,
    queries: Queries,
    lists: Shortlists,
    asking: Array,
    out: Array,
) -> int:
    """Lists those of the asking queries whose radius reaches into a cell that they have not
    visited.
    """
    reach = np.float32(
        tiles.spreads[cell] * effort.cells if effort.cells < 1 else tiles.radii[cell]
    )
    count = 0
    for q in asking:
        out[count] = q
        count += queries.to_cells[q, cell] <= (lists.radii[q] + reach) ** 2
    return count


@inlined
def _fetch(tiles: Tiles, tile: int, stages: int) -> None:
    """Asks the cache for a tile. It lies in too many short runs for the CPU to foresee them."""
    slots, slot = len(tiles.rows), min(tile * TILE, len(tiles.rows) - TILE)
    for term in range(codes.STAGES + 2 * stages):
        prefetch(tiles.terms[term], slot)
    for stage in range(stages):
        first, width = tiles.edges[stage], tiles.edges[stage + 1] - tiles.edges[stage]
        for line in range(0, TILE * width, 64):
            prefetch(tiles.codes, first * slots + slot * width + line)


@inner
def _visit(
    tiles: Tiles,
    effort: Effort,
    cell: int,
    visitors: Array,
    queries: Queries,
    allowed: Array,
    lists: Shortlists,
    survivors: tuple[Array, Array, Array],
) -> None:
    terms, points, count = queries.coded[1], tiles.terms, len(visitors)
    last_tail = codes.STAGES + 2 * effort.stages - 1
    (live, masks, partials), depth = survivors, 1
    for first in range(0, count, _VISITORS):
        group = visitors[first : min(first + _VISITORS, count)]
        for q in group:
            terms[q, screen.TO_CELL] = np.float32(0.5) * queries.to_cells[q, cell]
            queries.to_cells[q, cell] = np.inf
            _set_radius(terms, q, lists.radii[q], effort)
        for tile in range(tiles.starts[cell], tiles.starts[cell + 1]):
            if first == 0:
                _fetch(tiles, tile + _AHEAD, depth)
            lasting, depth = screen.screen_tile(tiles, tile, queries.coded, group, survivors)
            for at in range(lasting):
                q, mask = live[at], masks[at]
                while mask:
                    lane = trailing_zeros(mask)
                    mask &= mask - 1
                    slot = tile * TILE + lane
                    if len(allowed) and not allowed[tiles.rows[slot]]:
                        continue
                    # The squared distance to the coded point is within `doubt` above `least`.
                    error = points[codes.ERROR, slot]
                    tails = terms[q, -1] * points[last_tail, slot]
                    least = 2 * (partials[at, lane] - tails) + error * error
                    error *= np.float32(effort.errors)
                    doubt = 4 * (tails + terms[q, screen.ERROR] * points[codes.LENGTH, slot])
                    doubt += 2 * (queries.rounding[q] + points[codes.ROUNDING, slot])
                    lower = np.float32(math.sqrt(max(least, 0.0)) - error)
                    upper = np.float32(math.sqrt(max(least + doubt, 0.0)) + error)
                    offer(lists, q, tiles.rows[slot], lower, upper)
                _set_radius(terms, q, lists.radii[q], effort)


@kernel
def _nearest_cells(to_cells: Array, cells: int, count: int) -> Array:
    """Roughly: the last bits of each distance make way for the cell's number."""
    nearest, keys = np.empty((len(to_cells), count), np.int32), np.empty(16, np.int32)
    low = 1
    while low < cells:
        low *= 2
    for q in range(len(to_cells)):
        keys[:] = 2**31 - 1
        for cell in range(cells):
            insert(keys, 16, np.int32(to_bits(to_cells[q, cell]) & -low | cell))
        for at in range(count):
            nearest[q, at] = keys[at] & (low - 1)
    return nearest


@kernel
def _group_by_cell(wanted: Array, cells: int) -> tuple[Array, Array]:
    """From the cells that each query wants, the queries that want each cell, and their ranges."""
    bounds = np.zeros(cells + 2, np.int64)
    for q in range(len(wanted)):
        for cell in wanted[q]:
            bounds[cell + 2] += 1
    for cell in range(cells):
        bounds[cell + 2] += bounds[cell + 1]
    visitors = np.empty(wanted.size, np.int32)
    for q in range(len(wanted)):
        for cell in wanted[q]:
            visitors[bounds[cell + 1]] = q
            bounds[cell + 1] += 1
    return visitors, bounds


@kernel
def scan(
    fields: tuple[Any, ...],
    shares: tuple[Any, ...],
    rows: Array,
    lengths: Array,
    centre: Array,
    scale: float,
    k: int,
    width: int,
    allowed: Array,
) -> tuple[Array, Array, Array, Array]:
    """Up to `width` candidates a query, their lower bounds, a floor under all the rest, and the
    queries in order of nearest cell.
    """
    # Plain tuples, since numba takes much longer to recognise named ones on each call.
    tiles, effort = Tiles(*fields), Effort(*shares)
    count, cells = len(rows), len(tiles.radii)
    queries = _prepare(tiles, effort, rows, lengths, centre, scale)
    lists = open_lists(count, k, width)
    room = _VISITORS + screen.GROUP
    survivors = (
        np.empty(room, np.int32),
        np.empty(room, np.int64),
        np.zeros((room, TILE), np.float32),
    )

    near = min(_NEAR, cells)
    nearest = _nearest_cells(queries.to_cells, cells, near)
    order, _ = _group_by_cell(nearest[:, :1], cells)
    everyone, visitors = np.arange(count).astype(np.int32), np.empty(count, np.int32)
    # Three rounds: each query's own cell, its next nearest ones, and all that it still reaches.
    for first, last in ((0, 1), (1, near), (near, near)):
        wanting, bounds = _group_by_cell(nearest[:, first:last], cells)
        for cell in range(cells):
            asking = wanting[bounds[cell] : bounds[cell + 1]] if first < last else everyone
            reaching = _reaching(tiles, effort, cell, queries, lists, asking, visitors)
            if reaching > 0:
                _visit(tiles, effort, cell, visitors[:reaching], queries, allowed, lists, survivors)

    floors = np.empty(count)
    close_lists(lists, floors)
    return lists.rows, lists.lowers, floors, order
