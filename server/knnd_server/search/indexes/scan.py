"""The `scan` index: an 8-bit screen with a proven error bound."""

import math

import numpy as np

from knnd.values import Array
from knnd_server.memory import aligned
from knnd_server.search.indexes.base import (
    Approximation,
    Candidates,
    Effort,
    Recipe,
    Rough,
    Screen,
    State,
)
from knnd_server.search.indexes.basis import choose_basis, stages_for
from knnd_server.search.indexes.cells import cluster
from knnd_server.search.kernels import codes, products
from knnd_server.search.kernels.codes import TILE, Tiles
from knnd_server.search.kernels.scan import scan
from knnd_server.search.points import Frame, Points
from knnd_server.search.threads import POOL

_SAMPLE_VALUES = 1 << 24
# Each ladder believes a share of the tails and of the coding errors, and multiplies the stages that
# hold a share of the variance. Its rungs believe more and more of each cell's radius.
_LADDERS = ((0.24, 0.1, 0.9), (0.34, 0.1, 0.94), (0.48, 0.1, 0.96), (0.7, 0.25, 1.0))
_CELL_SHARES = [step / 100 for step in (*range(-40, -20, 4), *range(-20, 20), *range(20, 100, 4))]


class ScanIndex(Screen, Rough):
    """Approximate search is the same scan, believing only a share of each part of its bound."""

    def __init__(self, points: Points, recipe: Recipe, saved: State | None) -> None:
        if saved is None:
            self._frame = points.frame
            self.tiles, self._basis_shares = _build(points)
        else:
            self._frame = Frame(np.array(saved["centre"]), saved["scale"].item())
            fields = (saved[name] for name in Tiles._fields)
            self.tiles = Tiles(*(a if a.ndim else a.item() for a in fields))  # type: ignore[arg-type]
            self._basis_shares = saved["shares"]

    def _scan(
        self, effort: Effort, queries: Points, k: int, width: int, allowed: Array
    ) -> Candidates:
        centre, scale = self._frame.centre, self._frame.scale
        rows, bounds, floors, order = scan(
            tuple(self.tiles),
            effort,
            queries.values,
            queries.lengths,
            centre,
            scale,
            k,
            width,
            allowed,
        )
        return Candidates(rows, floors, 1 / scale, bounds, order)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        return self._scan((1.0, 1.0, 1.0, len(self.tiles.edges) - 1), queries, k, width, allowed)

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
            found = self._scan(effort, queries, k, width, allowed)
            found.floors[:] = np.inf
            return found

        return Approximation(6 * k + 100, propose, block=4096)

    def state(self) -> State:
        fields = self.tiles._asdict() | vars(self._frame) | {"shares": self._basis_shares}
        return {name: np.asarray(value) for name, value in fields.items()}


def _slack(dimensions: int, kept: int, stages: int, turned: bool) -> float:
    """All of the screen's float32 rounding, relative to squared lengths. See docs/exactness.md."""
    turning = products.rounding(dimensions) * math.sqrt(kept) if turned else 2.0**-24
    return 8 * turning + products.rounding(kept) + (4 * stages + 64) * 2.0**-24


def _build(points: Points) -> tuple[Tiles, Array]:
    frame, count = points.frame, len(points)
    most_sampled = max(_SAMPLE_VALUES // points.dimensions, 64)
    chosen = choose_basis(frame.place(points.sample(min(16384, most_sampled)))[0], count)
    basis, edges = products.panels(chosen.directions), chosen.edges
    kept, stages = int(edges[-1]), len(edges) - 1

    def heads_of(part: Points) -> tuple[Array, Array]:
        placed, squares = frame.place(part, width=kept)
        return (products.product(placed, basis) if len(basis) else placed), squares

    located = int(edges[stages_for(chosen.shares, 0.9)])  # the columns that centres have
    cell_count = max(min(round(1.4 * math.sqrt(count)), count // (6 * TILE), most_sampled // 16), 1)
    sample = points.sample(min(48 * cell_count, most_sampled), seed=1)
    parts = POOL.map_blocks(
        lambda b: heads_of(sample[b])[0][:, :located], len(sample), points.block
    )
    centres = cluster(np.concatenate(parts), cell_count)
    assigned = POOL.map_blocks(
        lambda b: centres.assign(heads_of(points[b])[0]), count, points.block
    )
    cells, spreads = map(np.concatenate, zip(*assigned, strict=True))

    # Central points share tiles. They tend to survive together, which leaves other tiles empty.
    order = np.lexsort((spreads, cells))
    cells = cells[order]
    sizes = np.bincount(cells, minlength=cell_count)
    starts = np.concatenate([[0], np.cumsum(-(-sizes // TILE))])
    slots = np.arange(count) + (starts[:-1] * TILE - (np.cumsum(sizes) - sizes))[cells]
    slot_count = int(starts[-1]) * TILE
    tiles = Tiles(
        basis=basis,
        edges=edges,
        slack=_slack(points.dimensions, kept, stages, turned=len(basis) > 0),
        dimensions=points.dimensions,
        centres=centres.panels,
        centre_squares=centres.squares,
        radii=np.zeros(cell_count, np.float32),
        spreads=np.sqrt(np.bincount(cells, spreads[order], cell_count) / np.maximum(sizes, 1)),
        starts=starts,
        rows=np.full(slot_count, -1, np.int32),
        codes=aligned((slot_count * kept,), np.uint8),
        terms=aligned((codes.STAGES + 2 * stages, slot_count), np.float32),
    )
    tiles.rows[slots] = order
    tiles.terms[codes.BASE] = np.inf  # an empty slot is never in play

    origins = np.pad(centres.values, ((0, 0), (0, kept - located)))

    def encode(block: slice) -> Array:
        heads, squares = heads_of(points[order[block]])
        return codes.encode_points(tiles, slots[block], heads, squares, origins, cells[block])

    radii = np.concatenate(POOL.map_blocks(encode, count, points.block))
    np.maximum.at(tiles.radii, cells, radii.astype(np.float32))
    return tiles, chosen.shares
