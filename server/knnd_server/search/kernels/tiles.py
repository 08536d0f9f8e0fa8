"""What the scan stores: points in tiles, with the terms that bound what their codes lose."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.codes import (
    HEAD,
    OFFSET,
    POINT,
    SCALE,
    TAIL,
    dropped_square,
    quantise,
    stage_start,
)
from knnd_server.search.kernels.forms import FORM
from knnd_server.search.kernels.jit import kernel, relaxed

TILE = FORM.tile


class Term(enum.IntEnum):
    """What is kept of each point. screen.py gives the bound in which they stand."""

    BASE = 0
    ERROR = 1
    LENGTH = 2
    """Of its coded offset from its cell's centre."""
    ROUNDING = 3
    REACH = 4
    """At least its distance from that centre."""


class Tiles(NamedTuple):
    """Everything that the screen reads. A *slot* is a place in a tile.

    A cell is a run of *shells*, from its centre outwards, and a shell is a run of tiles.
    """

    edges: Array
    """Where each stage starts, and where the last ends."""
    slack: float
    """All float32 rounding, relative to the squared lengths involved."""
    dimensions: int
    centre_squares: Array
    """Spare cells, infinitely far, bring the count of cells up to a multiple of TILE."""
    radii: Array
    """No point of a cell is farther than this from its centre."""
    spreads: Array
    """How far its points typically are."""
    first_shells: Array
    """Each cell's, and the count of shells."""
    first_tiles: Array
    """Each shell's, and the count of tiles."""
    shells: Array
    """[shell, term]: the largest among its points."""
    rows: Array
    """[tile, slot]: the stored row, or -1."""
    codes: Array
    """Unsigned codes of point minus centre: [stage][tile][column / 4][slot][4]."""
    terms: Array
    """[tile, term, slot]."""
    staged: Array
    """[stage, tile, SCALE or TAIL, slot]."""


@relaxed
def _growth(head: Array, centre: Array, scale: float, codes: Array) -> float:
    """|centre + coded offset|^2 - |centre|^2 - |head|^2, over one stage."""
    total = 0.0
    for at in range(len(codes)):
        coded = scale * codes[at]
        total += coded * (coded + 2.0 * centre[at]) - np.float64(head[at]) ** 2
    return total


@kernel
def encode_points(
    fields: tuple[Any, ...],
    slots: Array,
    heads: Array,
    squares: Array,
    centres: Array,
    cells: Array,
) -> None:
    """Writes points' codes and terms into their slots."""
    tiles = Tiles(*fields)
    width, edges = tiles.edges[-1], tiles.edges
    residual = np.empty(width, np.float32)
    record = np.empty(stage_start(edges, len(edges) - 1), np.float32)
    as_bytes = record.view(np.int8)
    as_words = record.view(np.uint32)
    words = tiles.codes.view(np.uint32)
    for at, slot in enumerate(slots):
        head, centre = heads[at], centres[cells[at]]
        for column in range(width):
            residual[column] = head[column] - centre[column]
        dropped = dropped_square(head[:width], tiles.dimensions, squares[at], tiles.slack)
        error, length = quantise(residual, edges, dropped, POINT, record)
        # base = |coded point|^2 - |centre|^2, where the coded point keeps its dropped part
        base = squares[at]
        tile, lane = divmod(slot, TILE)
        for stage in range(len(edges) - 1):
            first = edges[stage]
            size = edges[stage + 1] - edges[stage]
            start = stage_start(edges, stage)
            codes = as_bytes[4 * (start + HEAD) :][:size]
            base += _growth(head[first:], centre[first:], np.float64(record[start + SCALE]), codes)
            for column in range(size):
                codes[column] += OFFSET
            own = words[(first * tiles.rows.size + tile * TILE * size) // 4 + lane :]
            for word in range(size // 4):
                own[word * TILE] = as_words[start + HEAD + word]
            for term in (SCALE, TAIL):
                tiles.staged[stage, tile, term, lane] = record[start + term]
        rounding = tiles.slack * (squares[at] + length**2 + tiles.centre_squares[cells[at]])
        terms = tiles.terms[tile, :, lane]
        terms[Term.BASE] = 0.5 * (base - error**2 - rounding)
        terms[Term.ERROR], terms[Term.LENGTH], terms[Term.ROUNDING] = error, length, rounding
        terms[Term.REACH] = math.sqrt((length + error) ** 2 + dropped + rounding)


@kernel
def copy_points(source: Tiles, slots: Array, tiles: Tiles, places: Array) -> None:
    """Copies points' codes and terms from slots of one set of tiles to places in another."""
    old_words, words = source.codes.view(np.uint32), tiles.codes.view(np.uint32)
    for stage in range(len(tiles.edges) - 1):
        first, size = tiles.edges[stage] // 4, (tiles.edges[stage + 1] - tiles.edges[stage]) // 4
        for at in range(len(slots)):
            (old, old_lane), (tile, lane) = divmod(slots[at], TILE), divmod(places[at], TILE)
            theirs = old_words[first * source.rows.size + old * TILE * size + old_lane :]
            own = words[first * tiles.rows.size + tile * TILE * size + lane :]
            for word in range(size):
                own[word * TILE] = theirs[word * TILE]
            for term in (SCALE, TAIL):
                tiles.staged[stage, tile, term, lane] = source.staged[stage, old, term, old_lane]
            for term in range(tiles.terms.shape[1] if stage == 0 else 0):
                tiles.terms[tile, term, lane] = source.terms[old, term, old_lane]
