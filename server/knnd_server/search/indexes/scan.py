"""The `scan` index: an 8-bit screen with a proven error bound."""

import copy
import math

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes.base import (
    ANY_DISTANCE,
    Approximation,
    Candidates,
    Effort,
    IndexState,
    Recipe,
    Rough,
    Screen,
)
from knnd_server.search.indexes.basis import stages_for
from knnd_server.search.indexes.tiling import narrowed, tile_points
from knnd_server.search.kernels.queries import Matrices
from knnd_server.search.kernels.scan import scan
from knnd_server.search.kernels.tiles import TILE, Tiles
from knnd_server.search.points import Frame, Points

_WORTH_NARROWING = 128  # queries
# Each ladder believes a share of the tails and of the coding errors, and multiplies the stages that
# hold a share of the variance: at least the centres' share. Its rungs believe more and more of each
# cell's radius.
_LADDERS = (
    (0.24, 0.1, 0.9),
    (0.34, 0.1, 0.92),
    (0.48, 0.1, 0.96),
    (0.6, 0.15, 0.98),
    (0.75, 0.25, 1.0),
)
_CELL_SHARES = [step / 100 for step in (*range(-40, -20, 4), *range(-20, 20), *range(20, 100, 4))]


class ScanIndex(Screen, Rough):
    """Approximate search is the same scan, believing only a share of each part of its bound."""

    block = 8192

    def __init__(self, points: Points, recipe: Recipe, saved: IndexState | None) -> None:
        if saved is None:
            self._frame = points.frame
            # Small cells waste slots, but let approximate search skip more.
            factor, least = (1.7, 96) if recipe.approximate else (0.9, 6 * TILE)
            cells = min(round(factor * math.sqrt(len(points))), len(points) // least)
            self.tiles, self._matrices, self._basis_shares = tile_points(points, cells)
        else:
            self._frame = Frame(np.array(saved["centre"]), saved["scale"].item())
            fields = (saved[name] for name in Tiles._fields)
            self.tiles = Tiles(*(a if a.ndim else a.item() for a in fields))  # type: ignore[arg-type]
            self._matrices = Matrices(*(saved[name] for name in Matrices._fields))
            self._basis_shares = saved["shares"]

    @property
    def _whole(self) -> Effort:
        """The effort that believes all of the bound, and so is exact."""
        return 1.0, 1.0, 1.0, len(self.tiles.edges) - 1

    def _scan(
        self, effort: Effort, queries: Points, k: int, width: int, allowed: Array, radii: Array
    ) -> Candidates:
        fields = tuple(self.tiles), tuple(self._matrices)
        rows, bounds, floors, order = scan(
            fields, effort, self._frame.operand, queries.operand, k, width, allowed, radii
        )
        return Candidates(rows, floors, 1 / self._frame.scale, bounds, order)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        return self._scan(self._whole, queries, k, width, allowed, ANY_DISTANCE)

    def candidates_within(
        self, queries: Points, k: int, width: int, allowed: Array, radii: Array
    ) -> Candidates:
        with np.errstate(over="ignore"):
            return self._scan(self._whole, queries, k, width, allowed, radii * self._frame.scale)

    def narrowed(self, allowed: Array, passing: int, queries: int) -> "ScanIndex | None":
        if queries < _WORTH_NARROWING:
            return None
        few = copy.copy(self)
        few.tiles = narrowed(self.tiles, allowed)
        return few

    def ladders(self, k: int) -> list[list[Effort]]:
        return [
            [
                (cells, tails, errors, stages_for(self._basis_shares, variance))
                for cells in _CELL_SHARES
            ]
            for tails, errors, variance in _LADDERS
        ]

    def at(self, effort: Effort, k: int) -> Approximation:
        def propose(queries: Points, width: int, allowed: Array) -> Candidates:
            found = self._scan(effort, queries, k, width, allowed, ANY_DISTANCE)
            found.floors[:] = np.inf
            return found

        return Approximation(6 * k + 100, propose, block=self.block)

    def state(self) -> IndexState:
        fields = self.tiles._asdict() | self._matrices._asdict() | vars(self._frame)
        fields["shares"] = self._basis_shares
        return {name: np.asarray(value) for name, value in fields.items()}
