"""The `faiss-lsh`, `faiss-ivf` and `faiss-hnsw` indexes, and the parameters to tune on each."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import faiss
import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search.indexes import base
from knnd_server.search.indexes.base import Candidates, IndexSpec, IndexState, SearchParams
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL


def _steps(low: float, high: float, ratio: float) -> list[int]:
    """Whole numbers from low to high, each about `ratio` times the last."""
    count = max(math.ceil(math.log(max(high / low, 1), ratio)), 1)
    return sorted({round(value) for value in np.geomspace(low, max(high, low), count + 1)})


class _FaissIndex(base.ApproximateIndex):
    def __init__(
        self, points: Points, spec: IndexSpec, saved: IndexState | None, held_out: Array
    ) -> None:
        self._scaler, self._count, self._size = points.scaler, len(points), spec.size
        faiss.omp_set_num_threads(POOL.threads_here())  # FAISS keeps a count for each thread
        if saved:
            self._restore(saved)
        else:
            self._build(points, held_out)

    @abstractmethod
    def _build(self, points: Points, held_out: Array) -> None: ...

    @abstractmethod
    def _search(self, scaled: Array, params: SearchParams, width: int) -> Array:
        """Rows, with -1 for none. Those that are not allowed are dropped later."""

    def _restore(self, saved: IndexState) -> None:
        self._index: Any = faiss.deserialize_index(saved["faiss"])

    def state(self) -> IndexState:
        return {"faiss": faiss.serialize_index(self._index)}

    def _add(self, points: Points) -> None:
        for part in points.chunks():
            self._index.add(self._scaler.transform(part, width=self._index.d)[0])

    def at(self, params: SearchParams, k: int) -> base.Index[Points]:
        return _AtParams(self, params)


@dataclass
class _AtParams(base.Index[Points]):
    index: _FaissIndex
    params: SearchParams

    def width(self, k: int, share: float) -> int:
        return max(int(self.params[0]), k)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        faiss.omp_set_num_threads(1)  # parts of the batch already run side by side
        scaled, _ = self.index._scaler.transform(queries, width=self.index._index.d)
        rows = self.index._search(scaled, self.params, width)
        return Candidates(rows.astype(np.int32), np.full(len(rows), np.inf))


class LshIndex(_FaissIndex):
    """Sign bits of random projections. Its parameters are (candidates,)."""

    def _build(self, points: Points, held_out: Array) -> None:
        bits = self._size or min(max(2 * points.dimensions, 256), 1024)
        self._index = faiss.IndexLSH(points.dimensions, -(-bits // 8) * 8, True, True)
        self._index.train(self._scaler.transform(points.sample(4096))[0])
        self._add(points)

    def sweeps(self, k: int) -> list[list[SearchParams]]:
        return [[(width,) for width in _steps(k, self._count / 4, 1.2)]]

    def expert_params(self, k: int, settings: Settings) -> SearchParams | None:
        return (settings.candidates,) if settings.candidates else None

    def _search(self, scaled: Array, params: SearchParams, width: int) -> Array:
        return np.asarray(self._index.search(scaled, width)[1])


class IvfIndex(_FaissIndex):
    """IVF lists of 4-bit FastScan codes. Its parameters are (candidates, nprobe)."""

    def _build(self, points: Points, held_out: Array) -> None:
        nlist = max(min(self._size or round(2 * math.sqrt(len(points))), len(points) // 40), 1)
        width = points.dimensions + points.dimensions % 2
        # Coding residuals costs a table for each probe. Few columns need it.
        codes = f"PQ{width}x4fsr" if width <= 64 else f"PQ{width // 2}x4fs"
        self._index = faiss.index_factory(width, f"IVF{nlist},{codes}")
        self._index.cp.min_points_per_centroid = 1  # or it prints a warning
        self._index.pq.cp.max_points_per_centroid = 256
        sample = points.sample(max(64 * nlist, 4096))
        self._index.train(self._scaler.transform(sample, width=width)[0])
        self._add(points)

    def sweeps(self, k: int) -> list[list[SearchParams]]:
        probes = _steps(1, self._index.nlist, 1.15)
        return [[(factor * k + 2 * factor, count) for count in probes] for factor in (2, 6, 24)]

    def expert_params(self, k: int, settings: Settings) -> SearchParams | None:
        if not (settings.nprobe or settings.candidates):
            return None
        return settings.candidates or 6 * k + 12, settings.nprobe or 16

    def _search(self, scaled: Array, params: SearchParams, width: int) -> Array:
        probing = faiss.SearchParametersIVF(nprobe=int(params[1]))
        return np.asarray(self._index.search(scaled, width, params=probing)[1])


class HnswIndex(_FaissIndex):
    """A graph. Its parameters are (candidates, efSearch).

    A point in the graph would lead a search straight to its own neighbours, even when masked. So
    the points that tune its recall are added only afterwards.
    """

    needs_held_out = True

    def _build(self, points: Points, held_out: Array) -> None:
        metric = faiss.METRIC_L1 if points.metric.power == 1 else faiss.METRIC_L2
        self._index = faiss.IndexHNSWFlat(points.dimensions, max(self._size or 24, 2), metric)
        self._index.hnsw.efConstruction = 100
        self._late, early = held_out, np.setdiff1d(np.arange(len(points)), held_out)
        self._rows = np.concatenate([early, held_out, [-1]])  # of each node, and last of no node
        self._index.add(self._scaler.transform(points[early])[0])

    def add_held_out(self, points: Points) -> None:
        faiss.omp_set_num_threads(POOL.threads_here())
        self._add(points[self._late])

    def _restore(self, saved: IndexState) -> None:
        super()._restore(saved)
        self._rows = saved["nodes"]

    def state(self) -> IndexState:
        return super().state() | {"nodes": self._rows}

    def sweeps(self, k: int) -> list[list[SearchParams]]:
        return [[(k + k // 2 + 2, breadth) for breadth in _steps(max(k, 8), max(8 * k, 400), 1.5)]]

    def expert_params(self, k: int, settings: Settings) -> SearchParams | None:
        if not (settings.ef_search or settings.candidates):
            return None
        return settings.candidates or k + k // 2 + 2, settings.ef_search or settings.candidates

    def _search(self, scaled: Array, params: SearchParams, width: int) -> Array:
        breadth = faiss.SearchParametersHNSW(efSearch=int(params[1]))
        return np.asarray(self._rows[self._index.search(scaled, width, params=breadth)[1]])
