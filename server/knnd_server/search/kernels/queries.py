"""Gets a batch of queries ready for the scan: turned, coded, and measured against each cell."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import codes, screen
from knnd_server.search.kernels.coded_products import multiply_roughly
from knnd_server.search.kernels.jit import inner, kernel
from knnd_server.search.kernels.placing import FAR, place
from knnd_server.search.kernels.products import BLOCK, LINE, lined, multiply
from knnd_server.search.kernels.tiles import TILE, Tiles
from knnd_server.search.kernels.vectors import I32, Emitter, emitted, vector

NEAR = 6
"""Cells visited in order of distance. After them the radius is close to final."""


class Effort(NamedTuple):
    """The share of each part of the bound that is believed. With all at 1, the scan is exact."""

    cells: float
    """Of a cell's radius."""
    tails: float
    errors: float
    stages: int
    """How many stages are multiplied. The rest count as tail."""


class Matrices(NamedTuple):
    """What queries are multiplied by."""

    basis: Array
    """The kept directions, as `products.panels`. Empty when columns are used as they are."""
    centres: Array
    """Cell centres, as `products.panels`. They may stop short of the last stages."""
    plain_edges: Array
    basis_codes: Array
    basis_staged: Array
    centre_codes: Array
    centre_staged: Array
    """The same two coded as points are, the basis in stages of the plain columns. Approximate
    search multiplies by these, which is three times as quick.
    """


class Queries(NamedTuple):
    records: Array
    to_cells: Array
    """At most each squared distance to each cell's centre. Infinite once the cell is visited."""
    nearest: Array
    """[query, NEAR] cells."""


@intrinsic  # type: ignore[untyped-decorator]
def _find_nearest(_: Any, distances: Any, tiles: Any, low_bits: Any, out: Any) -> Any:
    """Roughly: a distance's last bits make way for the cell's number, and of the cells that share
    a lane only two can be chosen. The first is the nearest, but for those bits.
    """

    def body(emit: Emitter, distances: Any, tiles: Any, low_bits: Any, out: Any) -> None:
        op, ints = emit.ir, vector(I32, TILE)
        low, last = op.trunc(low_bits, I32), ints([2**31 - 1] * TILE)
        with emit.repeat(tiles, [last, last, ints(list(range(TILE)))]) as (tile, state):
            first, second, numbers = state
            keys = emit.load(distances, emit.times(tile, TILE), kind=ints)
            keys = op.or_(op.and_(keys, emit.splat(op.not_(low), TILE)), numbers)
            state[0] = emit.math("smin", first, keys)
            state[1] = emit.math("smin", second, emit.math("smax", first, keys))
            state[2] = op.add(numbers, ints([TILE] * TILE))
        first, second, _ = state
        for at in range(NEAR):
            least = emit.reduce("smin", first)
            emit.store(op.and_(least, low), out, at)
            chosen = op.icmp_signed("==", first, emit.splat(least, TILE))
            first, second = op.select(chosen, second, first), op.select(chosen, last, second)

    return emitted(types.none(distances, types.int64, types.int64, out), body)


@inner
def _encode(tiles: Tiles, effort: Effort, head: Array, square: float, record: Array) -> None:
    edges = tiles.edges[: effort.stages + 1]
    dropped = codes.dropped_square(head[: edges[-1]], tiles.dimensions, square, tiles.slack)
    error, _ = codes.quantise(head, edges, dropped, codes.QUERY, record)
    record[screen.ERROR] = error * effort.errors
    record[screen.ROUNDING] = tiles.slack * square + codes.UNDERFLOW
    for stage in range(effort.stages):
        record[codes.stage_start(edges, stage) + codes.TAIL] *= effort.tails


@inner
def _measure(tiles: Tiles, square: float, to_cells: Array, nearest: Array) -> None:
    """`to_cells` comes holding the products with the centres."""
    # A query that is too far out visits nothing, so that its search falls back to true distances.
    least = square * (1 - tiles.slack) - codes.UNDERFLOW if square < FAR * FAR else np.inf
    squares = tiles.centre_squares
    for cell in range(len(to_cells)):
        to_cells[cell] = least + squares[cell] - 2.0 * to_cells[cell]
    low_bits = 1
    while low_bits < len(to_cells):
        low_bits = 2 * low_bits + 1
    _find_nearest(to_cells, len(to_cells) // TILE, low_bits, nearest)


@inner
def _prepare_block(
    tiles: Tiles,
    matrices: Matrices,
    effort: Effort,
    squares: Array,
    queries: Queries,
    work: tuple[Any, ...],
) -> None:
    (placed, heads, plain, scratch), (records, to_cells, nearest) = work, queries
    size, rough = len(squares), effort.errors < 1
    if len(matrices.basis) and rough:
        for at in range(size):
            codes.quantise(placed[at], matrices.plain_edges, 0.0, codes.QUERY, plain[at])
        coded = matrices.basis_codes, matrices.basis_staged
        multiply_roughly(plain[:size], matrices.plain_edges, coded, scratch, heads)
    elif len(matrices.basis):
        multiply(placed[:size], matrices.basis, heads)
    for at in range(size):
        _encode(tiles, effort, heads[at], squares[at], records[at])
    if rough:
        coded = matrices.centre_codes, matrices.centre_staged
        multiply_roughly(records, tiles.edges, coded, scratch, to_cells)
    else:
        multiply(heads[:size], matrices.centres, to_cells)
    for at in range(size):
        _measure(tiles, squares[at], to_cells[at], nearest[at])


@kernel
def prepare(
    tiles: Tiles,
    matrices: Matrices,
    effort: Effort,
    batch: tuple[Array, Array],
    frame: tuple[Array, float],
) -> Queries:
    (rows, lengths), count, room = batch, len(batch[0]), min(len(batch[0]), BLOCK)
    words = (codes.stage_start(tiles.edges, effort.stages) + LINE - 1) // LINE * LINE
    records = lined(count, words + TILE)
    to_cells = lined(count, len(matrices.centres) * TILE)
    nearest = np.empty((count, NEAR), np.int32)
    placed = np.zeros((room, max(matrices.plain_edges[-1], tiles.edges[-1])), np.float32)
    turned = (tiles.edges[effort.stages] + TILE - 1) // TILE * TILE
    heads = lined(room, turned) if len(matrices.basis) else placed
    plain = np.empty(
        (room, codes.stage_start(matrices.plain_edges, len(matrices.plain_edges) - 1)), np.float32
    )
    everyone = np.empty(room, np.uint32)
    for at in range(room):
        everyone[at] = at
    work = placed, heads, plain, (everyone, lined(room, TILE))
    for first in range(0, count, BLOCK):
        block = slice(first, first + BLOCK)
        squares = place(rows[block], lengths[block], frame[0], frame[1], placed)
        _prepare_block(
            tiles,
            matrices,
            effort,
            squares,
            Queries(records[block], to_cells[block], nearest[block]),
            work,
        )
    return Queries(records, to_cells, nearest)
