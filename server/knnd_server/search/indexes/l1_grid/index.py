"""Fits the L1 grid to the points, and quantises them onto it."""

import math

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import (
    ANY_DISTANCE,
    Candidates,
    IndexSpec,
    IndexState,
    PruningIndex,
)
from knnd_server.search.indexes.l1_grid.kernels import TILE, Grid, scan_grid, snap
from knnd_server.search.kernels.alignment import aligned
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL


class L1GridIndex(PruningIndex):
    max_batch, values_per_second = 256, 1e10

    def __init__(self, points: Points, spec: IndexSpec, saved: IndexState | None) -> None:
        sample = points.sample(2 * points.chunk_rows).coordinates()
        # The box leaves out each column's extremes, or a few outliers would coarsen the grid.
        low, high = np.quantile(sample, [0.005, 0.995], axis=0, method="nearest")
        span = float((high - low).max())
        # A power of two, so that whole numbers land on the grid.
        scale = 2.0 ** min(-math.frexp(span / 255 * (1 - 1e-15))[1], 1000)
        low -= np.floor((255 - (high - low) * scale) / 2) / scale  # spare room goes to both sides
        words, tiles = -(-points.dimensions // 8), -(-len(points) // TILE)
        codes = aligned((tiles, words, TILE), np.uint64)
        errors = np.full(tiles * TILE, -np.inf, np.float32)
        outside = np.empty(len(points))

        def encode(block: slice) -> None:
            rows = np.arange(block.start, block.stop)
            coded, errors[block], outside[block] = snap(points[block].values, low, scale, words)
            codes[rows // TILE, :, rows % TILE] = coded

        POOL.map_blocks(encode, len(points), points.chunk_rows)
        self.grid = Grid(low, scale, codes, errors, outside)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        return self.candidates_within(queries, k, width, allowed, ANY_DISTANCE)

    def candidates_within(
        self, queries: Points, k: int, width: int, allowed: Array, radii: Array
    ) -> Candidates:
        with np.errstate(over="ignore"):
            radii = radii * self.grid.scale
        rows, bounds, floors = scan_grid(self.grid, queries.values, k, width, allowed, radii)
        return Candidates(rows, floors, 1 / self.grid.scale, bounds)
