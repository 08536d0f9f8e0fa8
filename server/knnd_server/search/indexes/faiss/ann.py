"""The `faiss-lsh`, `faiss-ivf` and `faiss-hnsw` indexes, and the parameters to tune on each."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import faiss
import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search.indexes import base, sizes
from knnd_server.search.indexes.base import Candidates, IndexSpec, IndexState, SearchParams
from knnd_server.search.indexes.faiss import building
from knnd_server.search.points import Points

_TABLE_BYTES = 32 << 20  # of FastScan's look-up tables, for all the queries of a call


def _steps(low: float, high: float, ratio: float) -> list[int]:
    """Whole numbers from low to high, each about `ratio` times the last."""
    count = max(math.ceil(math.log(max(high / low, 1), ratio)), 1)
    return sorted({round(value) for value in np.geomspace(low, max(high, low), count + 1)})


class _FaissIndex(base.ApproximateIndex):
    def __init__(
        self, points: Points, spec: IndexSpec, saved: IndexState | None, held_out: Array
    ) -> None:
        self._scaler, self._count, self._size = points.scaler, len(points), spec.size
        with building.threads():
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
        self._index: Any = building.restored(saved["faiss"])

    def state(self) -> IndexState:
        return {"faiss": building.serialised(self._index)}

    def _add(self, points: Points, rows: Array) -> None:
        building.add(self._index, points, self._scaler, rows, row_seconds=2e-6 * points.dimensions)

    def _max_batch(self, params: SearchParams) -> int:
        return base.Index.max_batch

    def at(self, params: SearchParams, k: int) -> base.Index[Points]:
        return _AtParams(self, params)


@dataclass
class _AtParams(base.Index[Points]):
    index: _FaissIndex
    params: SearchParams

    def __post_init__(self) -> None:
        self.max_batch = self.index._max_batch(self.params)

    def width(self, k: int, share: float) -> int:
        return max(int(self.params[0]), k)

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        scaled, _ = self.index._scaler.transform(queries, width=self.index._index.d)
        with building.threads(1):  # parts of the batch already run side by side
            rows = self.index._search(scaled, self.params, width)
        return Candidates(rows.astype(np.int32), np.full(len(rows), np.inf))


class LshIndex(_FaissIndex):
    """Sign bits of random projections. Its parameters are (candidates,)."""

    def _build(self, points: Points, held_out: Array) -> None:
        bits = sizes.lsh_bits(points.dimensions, self._size)
        self._index = faiss.IndexLSH(points.dimensions, bits, True, True)
        self._index.train(self._scaler.transform(points.sample(sizes.FAISS_SAMPLE))[0])
        self._add(points, np.arange(len(points)))

    def sweeps(self, k: int) -> list[list[SearchParams]]:
        return [[(width,) for width in _steps(k, self._count / 4, 1.2)]]

    def expert_params(self, k: int, settings: Settings) -> SearchParams | None:
        return (settings.candidates,) if settings.candidates else None

    def _search(self, scaled: Array, params: SearchParams, width: int) -> Array:
        return np.asarray(self._index.search(scaled, width)[1])


class IvfIndex(_FaissIndex):
    """IVF lists of 4-bit FastScan codes. Its parameters are (candidates, nprobe)."""

    def _build(self, points: Points, held_out: Array) -> None:
        nlist = sizes.faiss_lists(len(points), self._size)
        width = points.dimensions + points.dimensions % 2
        # Coding residuals costs a table for each probe. Few columns need it.
        codes = f"PQ{width}x4fsr" if width <= 64 else f"PQ{width // 2}x4fs"
        self._index = faiss.index_factory(width, f"IVF{nlist},{codes}")
        self._index.cp.min_points_per_centroid = 1  # or it prints a warning
        self._index.pq.cp.max_points_per_centroid = 256
        sample = points.sample(max(64 * nlist, sizes.FAISS_SAMPLE))
        building.train_ivf(self._index, self._scaler.transform(sample, width=width)[0])
        self._add(points, np.arange(len(points)))

    def _max_batch(self, params: SearchParams) -> int:
        tables = min(int(params[1]), self._index.nlist) if self._index.by_residual else 1
        each = 80 * self._index.M * tables  # 16 floats and 16 bytes for each subquantiser
        return int(min(max(_TABLE_BYTES // each, 1), base.Index.max_batch))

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
        self._index = faiss.IndexHNSWFlat(points.dimensions, sizes.hnsw_links(self._size), metric)
        self._index.hnsw.efConstruction = 100
        self._late, early = held_out, np.delete(np.arange(len(points)), held_out)
        self._rows = np.concatenate([early, held_out, [-1]])  # of each node, and last of no node
        building.make_room(faiss.downcast_index(self._index.storage), len(points))
        self._add(points, early)

    def add_held_out(self, points: Points) -> None:
        with building.threads():
            self._add(points, self._late)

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
