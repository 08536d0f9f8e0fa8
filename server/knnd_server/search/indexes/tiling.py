"""Lays points out for the scan: in cells, shells and tiles of 8-bit codes."""

import math
from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.search.alignment import aligned
from knnd_server.search.indexes.basis import choose_basis, even_edges, stages_for
from knnd_server.search.indexes.cells import cluster
from knnd_server.search.kernels import products
from knnd_server.search.kernels.queries import Matrices
from knnd_server.search.kernels.tiles import TILE, Term, Tiles, copy_points, encode_points
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL

_SAMPLE_VALUES = 1 << 24
_LOCATED = 0.8  # centres have the leading stages that hold this share of the variance
_SHELL = 1.25  # how much farther out a shell may end than it begins


def _slack(dimensions: int, kept: int, stages: int, turned: bool) -> float:
    """All of the screen's float32 rounding, relative to squared lengths. See docs/exactness.md."""
    turning = products.rounding(dimensions) * math.sqrt(kept) if turned else 2.0**-24
    return 8 * turning + products.rounding(kept) + (4 * stages + 64) * 2.0**-24


def _blank(shared: dict[str, Any], rows: Array, cells: Array) -> tuple[Tiles, Array]:
    """Tiles that await the codes of some rows, given in order of cell, and each row's slot."""
    edges = shared["edges"]
    sizes = np.bincount(cells, minlength=len(shared["spreads"]))
    starts = np.concatenate([[0], np.cumsum(-(-sizes // TILE))])
    slots = np.arange(len(rows)) + (starts[:-1] * TILE - (np.cumsum(sizes) - sizes))[cells]
    count = int(starts[-1])
    own: dict[str, Any] = {
        "radii": np.zeros(len(sizes), np.float32),
        "first_shells": np.arange(len(starts)),  # one shell a cell, until the codes are known
        "first_tiles": starts,
        "shells": np.empty((0, len(Term)), np.float32),
        "rows": np.full((count, TILE), -1, np.int32),
        "codes": aligned((count * TILE * int(edges[-1]),), np.uint8),
        "terms": aligned((count, len(Term), TILE), np.float32),
        "staged": aligned((len(edges) - 1, count, 2, TILE), np.float32),
    }
    tiles = Tiles(**shared | own)
    tiles.rows.ravel()[slots] = rows
    tiles.terms[:, Term.BASE] = np.inf  # an empty slot is never in play
    return tiles, slots


def _cell_of_each_tile(tiles: Tiles) -> Array:
    return np.repeat(np.arange(len(tiles.radii)), np.diff(tiles.first_tiles[tiles.first_shells]))


def _in_shells(tiles: Tiles) -> Tiles:
    cells, largest = _cell_of_each_tile(tiles), tiles.terms.max(axis=2)
    bands = np.log(np.maximum(largest[:, Term.REACH], 1e-30)) // math.log(_SHELL)
    bands = np.maximum.accumulate(bands + 1e4 * cells)
    firsts = np.flatnonzero(np.diff(bands, prepend=-np.inf))
    np.maximum.at(tiles.radii, cells, largest[:, Term.REACH])
    return tiles._replace(
        first_shells=cells[firsts].searchsorted(np.arange(len(tiles.radii) + 1)),
        first_tiles=np.append(firsts, len(cells)),
        shells=np.maximum.reduceat(largest, firsts),
    )


def _coded(shared: dict[str, Any], vectors: Array, edges: Array) -> tuple[Array, Array]:
    """The codes and the stages' terms of some vectors, as points of one cell about the origin."""
    rows, cells = np.arange(len(vectors)), np.zeros(len(vectors), np.int64)
    tiles, slots = _blank(shared | {"edges": edges}, rows, cells)
    padded = np.zeros((len(vectors) + 1, edges[-1]), np.float32)
    padded[:-1, : vectors.shape[1]] = vectors
    encode_points(tuple(tiles), slots, padded[:-1], np.zeros(len(rows)), padded[-1:], cells)
    return tiles.codes, tiles.staged


def tile_points(points: Points, cell_count: int) -> tuple[Tiles, Matrices, Array]:
    """Also gives the share of the variance that lies before each edge of a stage."""
    frame, count = points.frame, len(points)
    most_sampled = max(_SAMPLE_VALUES // points.dimensions, 64)
    chosen = choose_basis(frame.place(points.sample(min(16384, most_sampled)))[0], count)
    basis, edges = products.panels(chosen.directions), chosen.edges
    kept, stages = int(edges[-1]), len(edges) - 1

    def heads_of(part: Points) -> tuple[Array, Array]:
        placed, squares = frame.place(part, width=kept)
        return (products.product(placed, basis) if len(basis) else placed), squares

    centre_edges = edges[: stages_for(chosen.shares, _LOCATED) + 1]
    located = int(centre_edges[-1])
    cell_count = max(min(cell_count, most_sampled // 16), 1)
    sample = points.sample(min(48 * cell_count, most_sampled), seed=1)
    parts = POOL.map_blocks(
        lambda b: heads_of(sample[b])[0][:, :located], len(sample), points.block
    )
    centres = cluster(np.concatenate(parts), cell_count)

    def locate(block: slice) -> tuple[Array, Array, Array]:
        heads, squares = heads_of(points[block])
        cells, spreads = centres.assign(heads)
        beyond = squares - np.einsum("ij,ij->i", heads[:, :located], heads[:, :located])
        return cells, spreads, spreads + beyond

    places = zip(*POOL.map_blocks(locate, count, points.block), strict=True)
    cells, spreads, reaches = map(np.concatenate, places)
    spare = -cell_count % TILE
    sizes = np.bincount(cells, minlength=cell_count + spare)
    shared = {
        "edges": edges,
        "slack": _slack(points.dimensions, kept, stages, turned=len(basis) > 0),
        "dimensions": points.dimensions,
        "centre_squares": np.pad(centres.squares, (0, spare), constant_values=np.inf),
        "spreads": np.sqrt(np.bincount(cells, spreads, len(sizes)) / np.maximum(sizes, 1)),
    }
    plain_edges = even_edges(points.dimensions)
    coded = _coded(shared, chosen.directions, plain_edges) + _coded(
        shared, centres.values, centre_edges
    )
    order = np.lexsort((reaches, cells))
    cells, origins = cells[order], np.pad(centres.values, ((0, 0), (0, kept - located)))
    tiles, slots = _blank(shared, order, cells)

    def encode(block: slice) -> None:
        heads, squares = heads_of(points[order[block]])
        encode_points(tuple(tiles), slots[block], heads, squares, origins, cells[block])

    POOL.map_blocks(encode, count, points.block)
    return _in_shells(tiles), Matrices(basis, centres.panels, plain_edges, *coded), chosen.shares


def narrowed(tiles: Tiles, allowed: Array) -> Tiles:
    """The allowed rows alone, in the same cells and with the same codes."""
    slots = np.flatnonzero(allowed[tiles.rows] & (tiles.rows >= 0))
    few, places = _blank(
        tiles._asdict(), tiles.rows.ravel()[slots], _cell_of_each_tile(tiles)[slots // TILE]
    )
    copy_points(tiles, slots, few, places)
    return _in_shells(few)
