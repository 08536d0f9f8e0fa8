"""8-bit codes for points and queries, with the terms that bound what the codes lose.

A vector's columns are cut into *stages*, each with its own scale. The screen multiplies one stage
at a time, and gives up on a point as soon as the stages still to come cannot save it.
"""

import math
from typing import NamedTuple

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.forms import FORM
from knnd_server.search.kernels.jit import inner, kernel, relaxed

TILE = FORM.tile
STEP = 8
"""Columns in one turn of the innermost loop. Stages are multiples of it."""
QUERY_PEAK, POINT_PEAK = 127, FORM.point_peak
_OFFSET = POINT_PEAK + 1
_HALVES = FORM.halves
# By Cauchy-Schwarz, codes no longer than these in each half of a lane sum to under 2^15.
QUERY_LIMIT, POINT_LIMIT = (258.0, 127.0) if _HALVES else (1e9, 1e9)
UNDERFLOW = 1e-30
"""Covers what float32 loses of very small squares."""

# Rows of `Tiles.terms`. Stage s has its scale at STAGES + 2 s and its tail just after.
BASE, ERROR, LENGTH, ROUNDING, STAGES = range(5)


class Tiles(NamedTuple):
    """Everything that the screen reads. A *slot* is a place in a tile; cells are runs of tiles."""

    basis: Array
    """The kept directions, as `products.panels`. Empty when columns are used as they are."""
    edges: Array
    """Where each stage starts, and where the last ends."""
    slack: float
    """All float32 rounding, relative to the squared lengths involved."""
    dimensions: int
    centres: Array
    """Cell centres, as `products.panels`. They may stop short of the last stages."""
    centre_squares: Array
    radii: Array
    """No point of a cell is farther than this from its centre."""
    spreads: Array
    """How far its points typically are."""
    starts: Array
    """Each cell's first tile, and the count of tiles."""
    rows: Array
    """The stored row in each slot, or -1."""
    codes: Array
    """Unsigned codes of point minus centre: [stage][tile][column / 4][slot][4]."""
    terms: Array
    """[term, slot]."""


@relaxed
def _quantise_stage(values: Array, peak: int, limit: float, codes: Array) -> tuple[float, ...]:
    """Returns the scale, the squared error, and the squared length of the scaled codes."""
    largest = even = both = np.float32(0.0)
    for at in range(len(values)):
        square = values[at] * values[at]
        largest = square if square > largest else largest
        even += np.float32(0.0) if np.int32(at) & 2 else square
        both += square
    # Rounding adds at most half a unit to each code of a half.
    room = limit - 0.5 * math.sqrt(len(values) / 2) - 0.01
    longer = max(even, both - even)
    scale = np.float32(max(math.sqrt(largest) / peak, math.sqrt(longer) / room, 1e-18))
    inverse = np.float32(1.0) / scale
    error = length = np.float32(0.0)
    for at in range(len(values)):
        code = np.rint(values[at] * inverse)
        codes[at] = np.int32(code)
        gap = values[at] - code * scale
        error += gap * gap
        length += code * code
    return float(scale), float(error), np.float64(length) * scale * scale


@inner
def quantise(
    values: Array, edges: Array, dropped: float, peak: int, limit: float, codes: Array, out: Array
) -> tuple[float, float]:
    """Codes one vector. Returns the length of its error, and of its coded form.

    `out` gets each stage's scale and *tail*: the length of all that follows the stage, down to the
    directions that the basis leaves out, whose squared length is at most `dropped`.
    """
    errors = squares = 0.0
    for stage in range(len(edges) - 2, -1, -1):
        first, last = edges[stage], edges[stage + 1]
        scale, error, square = _quantise_stage(values[first:last], peak, limit, codes[first:last])
        out[2 * stage], out[2 * stage + 1] = scale, math.sqrt(squares + dropped)
        errors += error
        squares += square
    return math.sqrt(errors), math.sqrt(squares)


@relaxed
def dropped_square(head: Array, dimensions: int, square: float, slack: float) -> float:
    """At least the squared length of what the basis leaves out of a vector."""
    if len(head) >= dimensions:
        return 0.0
    kept = 0.0
    for at in range(len(head)):
        kept += np.float64(head[at]) * head[at]
    return max(square - kept, 0.0) + slack * square


@relaxed
def opening_sum(codes: Array) -> int:
    """The lane that a query's sums start from, so as to cancel the offset of the point codes."""
    even = both = np.int32(0)
    for at in range(len(codes)):
        even = np.int32(even + (0 if np.int32(at) & 2 else codes[at]))
        both = np.int32(both + codes[at])
    if _HALVES:
        return int((-_OFFSET * even & 0xFFFF) | (-_OFFSET * (both - even) << 16))
    return int(-_OFFSET * both)


@kernel
def encode_points(
    tiles: Tiles, slots: Array, heads: Array, squares: Array, centres: Array, cells: Array
) -> Array:
    """Writes points' codes and terms into their slots. Returns how far each is from its centre."""
    width, edges = tiles.edges[-1], tiles.edges
    residual, codes = np.empty(width, np.float32), np.empty(width, np.int8)
    staged = np.empty(2 * (len(edges) - 1), np.float32)
    radii = np.empty(len(slots))
    for at, slot in enumerate(slots):
        head, centre = heads[at], centres[cells[at]]
        for column in range(width):
            residual[column] = head[column] - centre[column]
        dropped = dropped_square(head[:width], tiles.dimensions, squares[at], tiles.slack)
        error, length = quantise(residual, edges, dropped, POINT_PEAK, POINT_LIMIT, codes, staged)
        # base = |coded point|^2 - |centre|^2, where the coded point keeps its dropped part
        base = squares[at]
        tile, lane = divmod(slot, TILE)
        for stage in range(len(edges) - 1):
            first, last = edges[stage], edges[stage + 1]
            start = first * len(tiles.rows) + tile * TILE * (last - first) + 4 * lane
            for column in range(first, last):
                coded = np.float64(staged[2 * stage]) * codes[column]
                base += coded * (coded + 2.0 * centre[column]) - np.float64(head[column]) ** 2
                within = column - first
                tiles.codes[start + (within >> 2) * 4 * TILE + (within & 3)] = (
                    codes[column] + _OFFSET
                )
        rounding = tiles.slack * (squares[at] + length**2 + tiles.centre_squares[cells[at]])
        tiles.terms[BASE, slot] = 0.5 * (base - error**2 - rounding)
        tiles.terms[ERROR, slot] = error
        tiles.terms[LENGTH, slot] = length
        tiles.terms[ROUNDING, slot] = rounding
        for term in range(len(staged)):
            tiles.terms[STAGES + term, slot] = staged[term]
        radii[at] = math.sqrt((length + error) ** 2 + dropped + rounding)
    return radii
