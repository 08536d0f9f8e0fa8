"""L1 distances as sums of absolute differences (SAD) between bytes on one shared grid.

Each point is first moved into the grid's box, then to the nearest grid point. With e the length of
the second move and o that of the first, the true distance lies between

    grid distance - eq - ex + |oq - ox|   and   grid distance + eq + ex + oq + ox.

Data that is on the grid already, such as pixels, has no error at all.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import shortlists
from knnd_server.search.kernels.isa import ISA
from knnd_server.search.kernels.jit import kernel
from knnd_server.search.kernels.shortlists import OFFERED, OPEN
from knnd_server.search.kernels.simd import F32, I32, I64, Emitter, emitted, vector

_WORDS = ISA.lanes // 2  # a register holds eight columns each of this many points
TILE = 2 * _WORDS
_GROUP = 4
_RUN_BYTES = 1 << 17  # of points, kept in the cache while all the queries pass
_ROUNDING = 2.0**-20


class Grid(NamedTuple):
    low: Array
    scale: float
    """Grid coordinates are (value - low) * scale, from 0 to 255."""
    codes: Array
    """uint64 [tile, column / 8, slot]: eight columns to a word."""
    errors: Array
    """float32, for each row. Minus infinity in the slots that fill the last tile."""
    outside: Array


@kernel
def snap(rows: Array, low: Array, scale: float, words: int) -> tuple[Array, Array, Array]:
    """Codes, their errors, and how far each row lies outside the grid's box."""
    codes = np.zeros((len(rows), 8 * words), np.uint8)
    errors, outside = np.empty(len(rows), np.float32), np.empty(len(rows))
    for at in range(len(rows)):
        error = beyond = 0.0
        for column in range(rows.shape[1]):
            value = (rows[at, column] - low[column]) * scale
            inside = min(max(value, 0.0), 255.0)
            code = np.rint(inside)
            codes[at, column] = np.int32(code)
            error += abs(inside - code)
            beyond += abs(value - inside)
        errors[at], outside[at] = error + 1e-13 * rows.shape[1], beyond
    return codes.view(np.uint64), errors, outside


def _tile_step(group: int) -> Any:
    """An intrinsic that writes a tile's grid distances, and returns a bit for each live pair."""

    def body(emit: Emitter, tile: Any, words: Any, queries: Any, limits: Any, out: Any) -> Any:
        codes, errors = tile
        wide = vector(I64, _WORDS)
        with emit.repeat(words, [wide(None)] * (2 * group)) as (word, sums):
            points = [emit.load(codes, emit.times(word, TILE), at, kind=wide) for at in (0, _WORDS)]
            for member in range(group):
                query = emit.splat(emit.load(queries, emit.times(member, words), word), _WORDS)
                for half in (0, 1):
                    at = 2 * member + half
                    sums[at] = ISA.differences(emit, sums[at], points[half], query)
        floats, mask = vector(F32, TILE), I64(0)
        for member in range(group):
            halves = (emit.view(total, I32) for total in sums[2 * member : 2 * member + 2])
            low_words = vector(I32, TILE)(list(range(0, 2 * TILE, 2)))
            found = emit.ir.sitofp(emit.ir.shuffle_vector(*halves, low_words), floats)
            emit.store(found, out, member * TILE)
            lower = emit.ir.fsub(found, emit.load(errors, kind=floats))
            live = emit.ir.fcmp_ordered("<=", lower, emit.splat(emit.load(limits, member), TILE))
            mask = emit.ir.or_(mask, emit.ir.shl(emit.bits(live), I64(member * TILE)))
        return mask

    def typed(_: Any, tile: Any, words: Any, queries: Any, limits: Any, out: Any) -> Any:
        return emitted(types.int64(tile, words, queries, limits, out), body)

    return intrinsic(typed)


_full_group, _one = _tile_step(_GROUP), _tile_step(1)


@kernel
def scan_grid(
    grid: Grid, rows: Array, k: int, width: int, allowed: Array, radii: Array
) -> tuple[Array, Array, Array]:
    """Up to `width` candidates a query, their lower bounds, and a floor under all the rest.

    `radii`, unless empty, is how far each query need look.
    """
    count, (tiles, words, _) = len(rows), grid.codes.shape
    codes, errors, outside = snap(rows, grid.low, grid.scale, words)
    lists = shortlists.open_all(count, k, width)
    shortlists.narrow(lists, radii, OPEN / 2)
    limits = lists.radii.copy()
    for q in range(len(radii)):
        limits[q] = (lists.radii[q] + errors[q]) * (1 + _ROUNDING)
    found, offered_row = np.empty(_GROUP * TILE, np.float32), np.empty(1, np.int32)
    run = max(_RUN_BYTES // (8 * words * TILE), 1)
    for start in range(0, tiles, run):
        first = 0
        while first < count:
            full = count - first >= _GROUP
            group, group_limits = codes[first:], limits[first:]
            for tile in range(start, min(start + run, tiles)):
                points = grid.codes[tile], grid.errors[tile * TILE :]
                if full:
                    mask = _full_group(points, words, group, group_limits, found)
                else:
                    mask = _one(points, words, group, group_limits, found)
                while mask:
                    pair = trailing_zeros(mask)
                    mask &= mask - 1
                    q, row = first + pair // TILE, tile * TILE + pair % TILE
                    error, far, other = errors[q] + grid.errors[row], outside[q], grid.outside[row]
                    upper = (found[pair] + error + far + other) * (1 + _ROUNDING)
                    lower = found[pair] - error + abs(far - other) - _ROUNDING * upper
                    if not upper < OPEN:  # too far out for float32
                        lower, upper = 0.0, OPEN
                    offered_row[0], lists.offered[0], lists.offered[OFFERED] = row, lower, upper
                    near = np.int64(lists.offered[0] <= lists.radii[q])
                    shortlists.offer(lists, q, offered_row, near, allowed)
                    limits[q] = (lists.radii[q] + errors[q]) * (1 + _ROUNDING)
            first += _GROUP if full else 1
    for q in range(count):
        shortlists.close(lists, q)
    return lists.rows, lists.lowers, lists.floors
