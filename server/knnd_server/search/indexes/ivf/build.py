"""Builds the IVF scan: projects the points, assigns them to lists, and quantises the residuals."""

import math
from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels.queries import Matrices
from knnd_server.search.indexes.ivf.kernels.tiles import TILE, Term, Tiles, copy_points, encode
from knnd_server.search.indexes.ivf.kmeans import kmeans
from knnd_server.search.indexes.ivf.pca import blocks_for, choose_basis, even_edges
from knnd_server.search.indexes.sizes import PCA_SAMPLE, ivf_sample
from knnd_server.search.kernels import matmul
from knnd_server.search.kernels.alignment import aligned
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL

_LOCATED = 0.8  # centroids have the leading blocks that hold this share of the variance
_BAND = 1.25  # how much farther out a band may end than it begins


def _slack(dimensions: int, kept: int, blocks: int, rotated: bool) -> float:
    """All of the scan's float32 rounding, relative to squared lengths. See docs/exactness.md."""
    rotation = matmul.rounding(dimensions) * math.sqrt(kept) if rotated else 2.0**-24
    return 8 * rotation + matmul.rounding(kept) + (4 * blocks + 64) * 2.0**-24


def _blank(shared: dict[str, Any], rows: Array, list_nos: Array) -> tuple[Tiles, Array]:
    """Tiles that await the codes of some rows, given in order of list, and each row's slot."""
    edges = shared["edges"]
    sizes = np.bincount(list_nos, minlength=len(shared["spreads"]))
    starts = np.concatenate([[0], np.cumsum(-(-sizes // TILE))])
    slots = np.arange(len(rows)) + (starts[:-1] * TILE - (np.cumsum(sizes) - sizes))[list_nos]
    count = int(starts[-1])
    own: dict[str, Any] = {
        "radii": np.zeros(len(sizes), np.float32),
        "first_bands": np.arange(len(starts)),  # one band a list, until the codes are known
        "first_tiles": starts,
        "bands": np.empty((0, len(Term)), np.float32),
        "rows": np.full((count, TILE), -1, np.int32),
        "codes": aligned((count * TILE * int(edges[-1]),), np.uint8),
        "terms": aligned((count, len(Term), TILE), np.float32),
        "block_terms": aligned((len(edges) - 1, count, 2, TILE), np.float32),
    }
    tiles = Tiles(**shared | own)
    tiles.rows.ravel()[slots] = rows
    tiles.terms[:, Term.BASE] = np.inf  # an empty slot is always pruned
    return tiles, slots


def _list_of_each_tile(tiles: Tiles) -> Array:
    return np.repeat(np.arange(len(tiles.radii)), np.diff(tiles.first_tiles[tiles.first_bands]))


def _in_bands(tiles: Tiles) -> Tiles:
    list_nos, largest = _list_of_each_tile(tiles), tiles.terms.max(axis=2)
    bands = np.log(np.maximum(largest[:, Term.REACH], 1e-30)) // math.log(_BAND)
    bands = np.maximum.accumulate(bands + 1e4 * list_nos)
    firsts = np.flatnonzero(np.diff(bands, prepend=-np.inf))
    np.maximum.at(tiles.radii, list_nos, largest[:, Term.REACH])
    return tiles._replace(
        first_bands=list_nos[firsts].searchsorted(np.arange(len(tiles.radii) + 1)),
        first_tiles=np.append(firsts, len(list_nos)),
        bands=np.maximum.reduceat(largest, firsts),
    )


def _quantised(shared: dict[str, Any], vectors: Array, edges: Array) -> tuple[Array, Array]:
    """The codes and the blocks' terms of some vectors, as points of one list about the origin."""
    rows, list_nos = np.arange(len(vectors)), np.zeros(len(vectors), np.int64)
    tiles, slots = _blank(shared | {"edges": edges}, rows, list_nos)
    padded = np.zeros((len(vectors) + 1, edges[-1]), np.float32)
    padded[:-1, : vectors.shape[1]] = vectors
    encode(tuple(tiles), slots, padded[:-1], np.zeros(len(rows)), padded[-1:], list_nos)
    return tiles.codes, tiles.block_terms


def build_tiles(points: Points, nlist: int) -> tuple[Tiles, Matrices, Array]:
    """Also gives the share of the variance that lies before each edge of a block."""
    scaler, count = points.scaler, len(points)
    most_sampled = ivf_sample(points.dimensions)
    chosen = choose_basis(scaler.transform(points.sample(min(PCA_SAMPLE, most_sampled)))[0], count)
    basis, edges = matmul.panels(chosen.directions), chosen.edges
    kept, blocks = int(edges[-1]), len(edges) - 1

    def project(part: Points) -> tuple[Array, Array]:
        scaled, squares = scaler.transform(part, width=kept)
        return (matmul.product(scaled, basis) if len(basis) else scaled), squares

    centroid_edges = edges[: blocks_for(chosen.shares, _LOCATED) + 1]
    located = int(centroid_edges[-1])
    nlist = max(min(nlist, most_sampled // 16), 1)
    step, rows = points.chunk_rows, points.sampled_rows(min(48 * nlist, most_sampled), seed=1)
    sample = np.empty((len(rows), located), np.float32)

    def draw(part: slice) -> None:
        sample[part] = project(points[rows[part]])[0][:, :located]

    POOL.map_blocks(draw, len(rows), step)
    centroids = kmeans(sample, nlist)

    def locate(part: slice) -> tuple[Array, Array]:
        """Each point's list, and its squared distance from the centroid."""
        projected, squares = project(points[part])
        list_nos, within = centroids.assign(projected)
        beyond = squares - np.einsum("ij,ij->i", projected[:, :located], projected[:, :located])
        return list_nos, np.maximum(within + beyond, 0)

    list_nos, reaches = map(np.concatenate, zip(*POOL.map_blocks(locate, count, step), strict=True))
    spare = -nlist % TILE
    sizes = np.bincount(list_nos, minlength=nlist + spare)
    spreads = np.sqrt(np.bincount(list_nos, reaches, len(sizes)) / np.maximum(sizes, 1))
    shared = {
        "edges": edges,
        "slack": _slack(points.dimensions, kept, blocks, rotated=len(basis) > 0),
        "dimensions": points.dimensions,
        "centroid_squares": np.pad(centroids.squares, (0, spare), constant_values=np.inf),
        "spreads": spreads.astype(np.float32),
    }
    column_edges = even_edges(points.dimensions)
    basis_codes = _quantised(shared, chosen.directions, column_edges)
    centroid_codes = _quantised(shared, centroids.values, centroid_edges)
    order = np.lexsort((reaches, list_nos))
    list_nos, origins = list_nos[order], np.pad(centroids.values, ((0, 0), (0, kept - located)))
    tiles, slots = _blank(shared, order, list_nos)

    def encode_part(part: slice) -> None:
        projected, squares = project(points[order[part]])
        encode(tuple(tiles), slots[part], projected, squares, origins, list_nos[part])

    POOL.map_blocks(encode_part, count, step)
    tiles.centroid_squares[sizes == 0] = np.inf  # or an empty list could be a query's best
    matrices = Matrices(basis, centroids.panels, column_edges, *basis_codes, *centroid_codes)
    return _in_bands(tiles), matrices, chosen.shares


def filtered(tiles: Tiles, allowed: Array) -> Tiles:
    """The allowed rows alone, in the same lists and with the same codes."""
    slots = np.flatnonzero(allowed[tiles.rows] & (tiles.rows >= 0))
    list_nos = _list_of_each_tile(tiles)[slots // TILE]
    few, new_slots = _blank(tiles._asdict(), tiles.rows.ravel()[slots], list_nos)
    copy_points(tiles, slots, few, new_slots)
    return _in_bands(few)
