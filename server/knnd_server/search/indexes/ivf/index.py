"""The IVF scan as an index: exact by default, and approximate at given search parameters."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from knnd.values import Array
from knnd_server.nonblocking import may_block
from knnd_server.search.indexes import base
from knnd_server.search.indexes.base import Candidates, IndexSpec, IndexState, SearchParams
from knnd_server.search.indexes.ivf.build import build_tiles, filtered
from knnd_server.search.indexes.ivf.kernels.queries import Matrices
from knnd_server.search.indexes.ivf.kernels.scan import joined, scan
from knnd_server.search.indexes.ivf.kernels.tiles import Tiles
from knnd_server.search.indexes.ivf.pca import blocks_for
from knnd_server.search.indexes.sizes import ivf_lists
from knnd_server.search.kernels.regions import uniform
from knnd_server.search.points import Points, Scaler
from knnd_server.search.threads import POOL
from knnd_server.workspace import granted

_WORTH_FILTERING = 128  # queries
_MOST_TO_CENTROIDS = 1 << 23  # distances, for all the queries of a call
_WORTH_A_THREAD = 120e-6  # seconds of one query's work
_LARGE_BYTES = 4 << 20
_ALONE, _ALIKE = np.empty(0, np.int64), uniform(0)
# Each sweep scales the tails and the quantisation errors by a fraction, and multiplies the blocks
# that hold a share of the variance: at least the centroids' share. Its levels probe lists within a
# larger and larger margin of the best, trading speed for recall.
_SWEEPS = (
    (0.24, 0.1, 0.9),
    (0.34, 0.1, 0.92),
    (0.48, 0.1, 0.96),
    (0.6, 0.15, 0.98),
    (0.75, 0.25, 1.0),
)
_MARGINS = np.geomspace(0.06, 1.8, 64).round(4).tolist()


class IvfScanIndex(base.PruningIndex, base.RegionalIndex):
    """Approximate search is the same scan, with each term of its bound scaled down."""

    values_per_second = 3e10

    def __init__(self, points: Points, spec: IndexSpec, saved: IndexState | None) -> None:
        if saved is None:
            self.scaler = points.scaler
            nlist = ivf_lists(len(points), spec)
            self.tiles, self.matrices, self._basis_shares = build_tiles(points, nlist)
        else:
            self.scaler = Scaler(np.array(saved["centre"]), saved["scale"].item())
            fields = (saved[name] for name in Tiles._fields)
            self.tiles = Tiles(*(a if a.ndim else a.item() for a in fields))  # type: ignore[arg-type]
            self.matrices = Matrices(*(saved[name] for name in Matrices._fields))
            self._basis_shares = saved["shares"]
        self.max_batch = min(8192, _MOST_TO_CENTROIDS // len(self.tiles.radii))
        self._exact: SearchParams = math.inf, 1.0, 1.0, len(self.tiles.edges) - 1
        self._large = self.tiles.codes.nbytes > _LARGE_BYTES
        self._seconds: dict[SearchParams, float] = {}
        """What one query has lately taken, over all threads."""

    @property
    def operand(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """As kernels take it."""
        return tuple(self.tiles), tuple(self.matrices)

    def candidates(
        self,
        queries: Points,
        k: int,
        width: int,
        allowed: Array,
        radii: Array = base.ANY_DISTANCE,
        params: SearchParams = (),
        regions: Array = _ALIKE,
    ) -> Candidates:
        params, scaler = params or self._exact, self.scaler.operand
        given = self.operand, params, regions, scaler, queries.operand, k, width, allowed
        if self._large and len(queries.values) == 1:
            rows, bounds, floors, order, least = self._scan_one(given, radii)
        else:
            rows, bounds, floors, order, least = scan(*given, radii, _ALONE)
        return Candidates(rows, floors, 1 / self.scaler.scale, bounds, order, least)

    def _scan_one(
        self, given: tuple[Any, Any, Array, Any, Any, int, int, Array], radii: Array
    ) -> tuple[Array, ...]:
        """One query waits on memory, so threads share its lists where such queries take long."""
        seconds, start = self._seconds.get(given[1], 0.0), time.perf_counter()
        threads = min(POOL.threads_here(), int(seconds / _WORTH_A_THREAD))
        if threads < 2 or len(radii):
            found, threads = scan(*given, radii, _ALONE), 1
        else:
            shared = np.array([np.inf]), np.zeros(len(self.tiles.radii), np.int64)
            found, *others = POOL.map_blocks(lambda _: scan(*given, *shared), threads, 1)
            for rows, bounds, floors, *_ in others:
                # In exact search, a thread that found too few rows to have a radius left none out.
                lacking = given[1] is self._exact and not (floors[0] and found[2][0])
                floors = floors + found[2] if lacking else np.minimum(floors, found[2])
                found = *joined(*found[:2], rows, bounds), floors, *found[3:]
        self._seconds[given[1]] = 0.9 * seconds + 0.1 * threads * (time.perf_counter() - start)
        return found

    def candidates_within(
        self, queries: Points, k: int, width: int, allowed: Array, radii: Array
    ) -> Candidates:
        with np.errstate(over="ignore"):
            return self.candidates(queries, k, width, allowed, radii * self.scaler.scale)

    def filtered(self, allowed: Array, passing: int, queries: int) -> Self | None:
        row_bytes = self.tiles.codes.nbytes // self.tiles.rows.size + 96
        if queries < _WORTH_FILTERING or not granted(passing * row_bytes):
            return None
        may_block()
        few = copy.copy(self)
        few.tiles, few._large = filtered(self.tiles, allowed), False
        return few

    def order(self) -> Array:
        return np.asarray(self.tiles.rows[self.tiles.rows >= 0])

    def sweeps(self, k: int) -> list[list[SearchParams]]:
        fixed = ((*rest, blocks_for(self._basis_shares, variance)) for *rest, variance in _SWEEPS)
        return [[(margin, *rest) for margin in _MARGINS] for rest in fixed]

    def members(self) -> tuple[Array, Array]:
        tiles, filled = self.tiles, self.tiles.rows >= 0
        before = np.append(0, filled.sum(axis=1).cumsum())
        return tiles.rows[filled], np.diff(before[tiles.first_tiles[tiles.first_bands]])

    def adapted(self, params: SearchParams, regions: Array) -> base.Index[Points]:
        return _AtParams(self, params, regions)

    def state(self) -> IndexState:
        fields = self.tiles._asdict() | self.matrices._asdict() | vars(self.scaler)
        fields["shares"] = self._basis_shares
        return {name: np.asarray(value) for name, value in fields.items()}


@dataclass
class _AtParams(base.Index[Points]):
    index: IvfScanIndex
    params: SearchParams
    regions: Array
    values_per_second = IvfScanIndex.values_per_second

    def __post_init__(self) -> None:
        self.max_batch = self.index.max_batch

    def width(self, k: int, share: float) -> int:
        return 6 * k + 100

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        tuned = self.params, self.regions
        return self.index.candidates(queries, k, width, allowed, base.ANY_DISTANCE, *tuned)
