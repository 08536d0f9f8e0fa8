"""How IVF lists are stored: tiles of interleaved codes, with the terms of their error bounds."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import sq8
from knnd_server.search.kernels.isa import ISA
from knnd_server.search.kernels.jit import kernel, relaxed

TILE = ISA.tile


class Term(enum.IntEnum):
    """What is kept of each point. prune.py gives the bound in which they stand."""

    BASE = 0
    ERROR = 1
    LENGTH = 2
    """Of its quantised residual: its offset from its list's centroid."""
    ROUNDING = 3
    REACH = 4
    """At least its distance from that centroid."""


class Tiles(NamedTuple):
    """Everything that the scan reads. A *tile* is the points of one SIMD step, each in a *slot*.

    A list is a run of *radius bands*, from its centroid outwards, and a band is a run of tiles.
    """

    edges: Array
    """Where each block starts, and where the last ends."""
    slack: float
    """All float32 rounding, relative to the squared lengths involved."""
    dimensions: int
    centroid_squares: Array
    """Spare lists, infinitely far, bring the count of lists up to a multiple of TILE."""
    radii: Array
    """No point of a list is farther than this from its centroid."""
    spreads: Array
    """How far its points typically are."""
    first_bands: Array
    """Each list's, and the count of bands."""
    first_tiles: Array
    """Each band's, and the count of tiles."""
    bands: Array
    """[band, term]: the largest among its points."""
    rows: Array
    """[tile, slot]: the stored row, or -1."""
    codes: Array
    """Unsigned codes of point minus centroid: [block][tile][column / 4][slot][4]."""
    terms: Array
    """[tile, term, slot]."""
    block_terms: Array
    """[block, tile, SCALE or TAIL, slot]."""


@relaxed
def _growth(point: Array, centroid: Array, scale: float, codes: Array) -> float:
    """|centroid + quantised residual|^2 - |centroid|^2 - |point|^2, over one block."""
    total = 0.0
    for at in range(len(codes)):
        quantised = scale * codes[at]
        total += quantised * (quantised + 2.0 * centroid[at]) - np.float64(point[at]) ** 2
    return total


@kernel
def encode(
    fields: tuple[Any, ...],
    slots: Array,
    projected: Array,
    squares: Array,
    centroids: Array,
    list_nos: Array,
) -> None:
    """Writes points' codes and terms into their slots."""
    tiles = Tiles(*fields)
    width, edges = tiles.edges[-1], tiles.edges
    residual = np.empty(width, np.float32)
    record = np.empty(sq8.block_start(edges, len(edges) - 1), np.float32)
    as_bytes = record.view(np.int8)
    as_words = record.view(np.uint32)
    words = tiles.codes.view(np.uint32)
    for at, slot in enumerate(slots):
        point, centroid = projected[at], centroids[list_nos[at]]
        for column in range(width):
            residual[column] = point[column] - centroid[column]
        dropped = sq8.dropped_square(point[:width], tiles.dimensions, squares[at], tiles.slack)
        error, length = sq8.quantise(residual, edges, dropped, sq8.POINT, record)
        # base = |quantised point|^2 - |centroid|^2, where the point keeps its dropped part
        base = squares[at]
        tile, lane = divmod(slot, TILE)
        for block in range(len(edges) - 1):
            first = edges[block]
            size = edges[block + 1] - edges[block]
            start = sq8.block_start(edges, block)
            codes = as_bytes[4 * (start + sq8.HEAD) :][:size]
            scale = np.float64(record[start + sq8.SCALE])
            base += _growth(point[first:], centroid[first:], scale, codes)
            for column in range(size):
                codes[column] += sq8.OFFSET
            own = words[(first * tiles.rows.size + tile * TILE * size) // 4 + lane :]
            for word in range(size // 4):
                own[word * TILE] = as_words[start + sq8.HEAD + word]
            for term in (sq8.SCALE, sq8.TAIL):
                tiles.block_terms[block, tile, term, lane] = record[start + term]
        rounding = tiles.slack * (squares[at] + length**2 + tiles.centroid_squares[list_nos[at]])
        terms = tiles.terms[tile, :, lane]
        terms[Term.BASE] = 0.5 * (base - error**2 - rounding)
        terms[Term.ERROR], terms[Term.LENGTH], terms[Term.ROUNDING] = error, length, rounding
        terms[Term.REACH] = math.sqrt((length + error) ** 2 + dropped + rounding)


@kernel
def copy_points(source: Tiles, slots: Array, tiles: Tiles, places: Array) -> None:
    """Copies points' codes and terms from slots of one set of tiles to places in another."""
    old_words, words = source.codes.view(np.uint32), tiles.codes.view(np.uint32)
    for block in range(len(tiles.edges) - 1):
        first, size = tiles.edges[block] // 4, (tiles.edges[block + 1] - tiles.edges[block]) // 4
        for at in range(len(slots)):
            (old, old_lane), (tile, lane) = divmod(slots[at], TILE), divmod(places[at], TILE)
            theirs = old_words[first * source.rows.size + old * TILE * size + old_lane :]
            own = words[first * tiles.rows.size + tile * TILE * size + lane :]
            for word in range(size):
                own[word * TILE] = theirs[word * TILE]
            for term in (sq8.SCALE, sq8.TAIL):
                value = source.block_terms[block, old, term, old_lane]
                tiles.block_terms[block, tile, term, lane] = value
            for term in range(tiles.terms.shape[1] if block == 0 else 0):
                tiles.terms[tile, term, lane] = source.terms[old, term, old_lane]
