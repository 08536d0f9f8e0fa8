"""FAISS's approximate indexes. They only propose rows, so their own distances are never used."""

import math
from abc import abstractmethod
from typing import Any

import faiss
import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search.indexes.base import (
    Approximation,
    Candidates,
    Effort,
    IndexState,
    Recipe,
    Rough,
)
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL


def _steps(low: float, high: float, ratio: float) -> list[int]:
    """Whole numbers from low to high, each about `ratio` times the last."""
    count = max(math.ceil(math.log(max(high / low, 1), ratio)), 1)
    return sorted({round(value) for value in np.geomspace(low, max(high, low), count + 1)})


class _FaissIndex(Rough):
    def __init__(
        self, points: Points, recipe: Recipe, saved: IndexState | None, held_out: Array
    ) -> None:
        self._frame, self._count, self._size = points.frame, len(points), recipe.size
        faiss.omp_set_num_threads(
            POOL.threads_here()
        )  # FAISS keeps a count for each calling thread
        self._restore(saved) if saved else self._build(points, held_out)

    @abstractmethod
    def _build(self, points: Points, held_out: Array) -> None: ...

    @abstractmethod
    def _search(self, placed: Array, effort: Effort, width: int) -> Array:
        """Rows, with -1 for none. Those that are not allowed are dropped later."""

    def _restore(self, saved: IndexState) -> None:
        self._index: Any = faiss.deserialize_index(saved["faiss"])

    def state(self) -> IndexState:
        return {"faiss": faiss.serialize_index(self._index)}

    def _add(self, points: Points) -> None:
        for part in points.blocks():
            self._index.add(self._frame.place(part, width=self._index.d)[0])

    def at(self, effort: Effort, k: int) -> Approximation:
        def propose(queries: Points, width: int, allowed: Array) -> Candidates:
            faiss.omp_set_num_threads(1)  # blocks of queries already run side by side
            rows = self._search(self._frame.place(queries, width=self._index.d)[0], effort, width)
            return Candidates(rows.astype(np.int32), np.full(len(rows), np.inf))

        return Approximation(max(int(effort[0]), k), propose)


class LshIndex(_FaissIndex):
    """Signs along random directions, ranked by how many differ. An effort is (candidates,)."""

    def _build(self, points: Points, held_out: Array) -> None:
        bits = self._size or min(max(2 * points.dimensions, 256), 1024)
        self._index = faiss.IndexLSH(points.dimensions, -(-bits // 8) * 8, True, True)
        self._index.train(self._frame.place(points.sample(4096))[0])
        self._add(points)

    def ladders(self, k: int) -> list[list[Effort]]:
        return [[(width,) for width in _steps(k, self._count / 4, 1.2)]]

    def pinned(self, k: int, settings: Settings) -> Effort | None:
        return (settings.candidates,) if settings.candidates else None

    def _search(self, placed: Array, effort: Effort, width: int) -> Array:
        return np.asarray(self._index.search(placed, width)[1])


class IvfIndex(_FaissIndex):
    """Cells of 4-bit FastScan codes. An effort is (candidates, cells to probe)."""

    def _build(self, points: Points, held_out: Array) -> None:
        cells = max(min(self._size or round(2 * math.sqrt(len(points))), len(points) // 40), 1)
        width = points.dimensions + points.dimensions % 2
        # Coding offsets from the centres costs a table for each probe. Few columns need it.
        codes = f"PQ{width}x4fsr" if width <= 64 else f"PQ{width // 2}x4fs"
        self._index = faiss.index_factory(width, f"IVF{cells},{codes}")
        self._index.cp.min_points_per_centroid = 1  # or it prints a warning
        self._index.pq.cp.max_points_per_centroid = 256
        self._index.train(self._frame.place(points.sample(max(64 * cells, 4096)), width=width)[0])
        self._add(points)

    def ladders(self, k: int) -> list[list[Effort]]:
        probes = _steps(1, self._index.nlist, 1.15)
        return [[(factor * k + 2 * factor, count) for count in probes] for factor in (2, 6, 24)]

    def pinned(self, k: int, settings: Settings) -> Effort | None:
        if not (settings.nprobe or settings.candidates):
            return None
        return settings.candidates or 6 * k + 12, settings.nprobe or 16

    def _search(self, placed: Array, effort: Effort, width: int) -> Array:
        probing = faiss.SearchParametersIVF(nprobe=int(effort[1]))
        return np.asarray(self._index.search(placed, width, params=probing)[1])


class HnswIndex(_FaissIndex):
    """A graph. An effort is (candidates, efSearch).

    A point in the graph would lead a search straight to its own neighbours, even when masked. So
    the points that calibrate it are added only afterwards.
    """

    needs_held_out = True

    def _build(self, points: Points, held_out: Array) -> None:
        metric = faiss.METRIC_L1 if points.metric.power == 1 else faiss.METRIC_L2
        self._index = faiss.IndexHNSWFlat(points.dimensions, max(self._size or 24, 2), metric)
        self._index.hnsw.efConstruction = 100
        self._late, early = held_out, np.setdiff1d(np.arange(len(points)), held_out)
        self._rows = np.concatenate([early, held_out, [-1]])  # of each node, and last of no node
        self._index.add(self._frame.place(points[early])[0])

    def complete(self, points: Points) -> None:
        faiss.omp_set_num_threads(POOL.threads_here())
        self._add(points[self._late])

    def _restore(self, saved: IndexState) -> None:
        super()._restore(saved)
        self._rows = saved["nodes"]

    def state(self) -> IndexState:
        return super().state() | {"nodes": self._rows}

    def ladders(self, k: int) -> list[list[Effort]]:
        return [[(k + k // 2 + 2, breadth) for breadth in _steps(max(k, 8), max(8 * k, 400), 1.5)]]

    def pinned(self, k: int, settings: Settings) -> Effort | None:
        if not (settings.ef_search or settings.candidates):
            return None
        return settings.candidates or k + k // 2 + 2, settings.ef_search or settings.candidates

    def _search(self, placed: Array, effort: Effort, width: int) -> Array:
        breadth = faiss.SearchParametersHNSW(efSearch=int(effort[1]))
        return np.asarray(self._rows[self._index.search(placed, width, params=breadth)[1]])
