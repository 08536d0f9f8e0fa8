"""Prepares a batch for the IVF scan: rotates and quantises it, and ranks the centroids."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import prune, sq8
from knnd_server.search.indexes.ivf.kernels.sq8_products import multiply_quantised
from knnd_server.search.indexes.ivf.kernels.tiles import TILE, Tiles
from knnd_server.search.kernels.jit import inner, kernel
from knnd_server.search.kernels.matmul import LINE, ROW_CHUNK, aligned_matrix, multiply
from knnd_server.search.kernels.scaling import FAR, scale_rows
from knnd_server.search.kernels.simd import I32, Emitter, emitted, vector

NEAR = 6
"""Lists visited in order of distance. After them the radius is close to final."""


class ScanParams(NamedTuple):
    """With an infinite margin, both fractions at 1 and every block, the scan is exact."""

    margin: float
    """How far past the best list others are probed. See `probing`."""
    tails: float
    errors: float
    """The fractions of these two terms of the bound that are used."""
    blocks: int
    """How many blocks are multiplied. The rest count as tail."""


class Matrices(NamedTuple):
    """What queries are multiplied by."""

    basis: Array
    """The kept directions, as `matmul.panels`. Empty when columns are used as they are."""
    centroids: Array
    """List centroids, as `matmul.panels`. They may stop short of the last blocks."""
    column_edges: Array
    basis_codes: Array
    basis_terms: Array
    centroid_codes: Array
    centroid_terms: Array
    """The same two quantised as points are, the basis in blocks of the original columns.
    Approximate search multiplies by these, which is three times as quick.
    """


class Queries(NamedTuple):
    records: Array
    to_centroids: Array
    """At most each squared distance to each list's centroid. Infinite once the list is visited."""
    nearest: Array
    """[query, NEAR] lists."""


@intrinsic  # type: ignore[untyped-decorator]
def _find_nearest(_: Any, distances: Any, tiles: Any, low_bits: Any, out: Any) -> Any:
    """Roughly: a distance's last bits make way for the list's number, and of the lists that share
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
def _encode(tiles: Tiles, params: ScanParams, row: Array, square: float, record: Array) -> None:
    edges = tiles.edges[: params.blocks + 1]
    dropped = sq8.dropped_square(row[: edges[-1]], tiles.dimensions, square, tiles.slack)
    error, _ = sq8.quantise(row, edges, dropped, sq8.QUERY, record)
    record[prune.ERROR] = error * params.errors
    record[prune.ROUNDING] = tiles.slack * square + sq8.UNDERFLOW
    for block in range(params.blocks):
        start = sq8.block_start(edges, block)
        record[start + sq8.WHOLE_TAIL] = record[start + sq8.TAIL]


@inner
def _measure(tiles: Tiles, square: float, to_centroids: Array, nearest: Array) -> None:
    """`to_centroids` comes holding the products with the centroids."""
    # A query that is too far out visits nothing, so that its search falls back to true distances.
    least = square * (1 - tiles.slack) - sq8.UNDERFLOW if square < FAR * FAR else np.inf
    squares = tiles.centroid_squares
    for list_no in range(len(to_centroids)):
        to_centroids[list_no] = least + squares[list_no] - 2.0 * to_centroids[list_no]
    low_bits = 1
    while low_bits < len(to_centroids):
        low_bits = 2 * low_bits + 1
    _find_nearest(to_centroids, len(to_centroids) // TILE, low_bits, nearest)


@inner
def _prepare_rows(
    tiles: Tiles,
    matrices: Matrices,
    params: ScanParams,
    squares: Array,
    queries: Queries,
    work: tuple[Any, ...],
) -> None:
    (scaled, projected, raw, scratch), (records, to_centroids, nearest) = work, queries
    size, inexact = len(squares), params.errors < 1
    if len(matrices.basis) and inexact:
        for at in range(size):
            sq8.quantise(scaled[at], matrices.column_edges, 0.0, sq8.QUERY, raw[at])
        quantised = matrices.basis_codes, matrices.basis_terms
        multiply_quantised(raw[:size], matrices.column_edges, quantised, scratch, projected)
    elif len(matrices.basis):
        multiply(scaled[:size], matrices.basis, projected)
    for at in range(size):
        _encode(tiles, params, projected[at], squares[at], records[at])
    if inexact:
        quantised = matrices.centroid_codes, matrices.centroid_terms
        multiply_quantised(records, tiles.edges, quantised, scratch, to_centroids)
    else:
        multiply(projected[:size], matrices.centroids, to_centroids)
    for at in range(size):
        _measure(tiles, squares[at], to_centroids[at], nearest[at])


@kernel
def prepare(
    tiles: Tiles,
    matrices: Matrices,
    params: ScanParams,
    batch: tuple[Array, Array],
    scaler: tuple[Array, float],
) -> Queries:
    (rows, lengths), count, room = batch, len(batch[0]), min(len(batch[0]), ROW_CHUNK)
    words = (sq8.block_start(tiles.edges, params.blocks) + LINE - 1) // LINE * LINE
    records = aligned_matrix(count, words + TILE)
    to_centroids = aligned_matrix(count, len(matrices.centroids) * TILE)
    nearest = np.empty((count, NEAR), np.int32)
    scaled = np.zeros((room, max(matrices.column_edges[-1], tiles.edges[-1])), np.float32)
    rotated = (tiles.edges[params.blocks] + TILE - 1) // TILE * TILE
    projected = aligned_matrix(room, rotated) if len(matrices.basis) else scaled
    raw_words = sq8.block_start(matrices.column_edges, len(matrices.column_edges) - 1)
    raw = np.empty((room, raw_words), np.float32)
    everyone = np.empty(room, np.uint32)
    for at in range(room):
        everyone[at] = at
    work = scaled, projected, raw, (everyone, aligned_matrix(room, TILE))
    for first in range(0, count, ROW_CHUNK):
        part = slice(first, first + ROW_CHUNK)
        squares = scale_rows(rows[part], lengths[part], scaler[0], scaler[1], scaled)
        queries = Queries(records[part], to_centroids[part], nearest[part])
        _prepare_rows(tiles, matrices, params, squares, queries, work)
    return Queries(records, to_centroids, nearest)
