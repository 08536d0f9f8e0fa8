"""The `faiss-flat` index: FAISS's float32 brute force, made exact by a floor."""

import faiss
import numpy as np

from knnd.values import Array
from knnd_server.search.indexes import rounding
from knnd_server.search.indexes.base import Candidates, Index, IndexSpec, IndexState
from knnd_server.search.indexes.faiss import building
from knnd_server.search.points import Points


class FlatIndex(Index[Points]):
    own_threads, values_per_second = True, 2e9

    def __init__(self, points: Points, spec: IndexSpec, saved: IndexState | None) -> None:
        self._scaler = points.scaler
        metric = faiss.METRIC_L1 if points.metric.power == 1 else faiss.METRIC_L2
        self._index = faiss.IndexFlat(points.dimensions, metric)
        building.make_room(self._index, len(points))
        building.add(self._index, points, self._scaler, np.arange(len(points)))

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        scaled, squares = self._scaler.transform(queries)
        bits = np.packbits(allowed, bitorder="little")
        only = faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits)) if len(allowed) else None
        with building.threads():
            found, rows = self._index.search(scaled, width, params=only)
        last, dimensions = found[:, -1], queries.dimensions
        if queries.metric.power == 1:
            floors = rounding.direct_floors(last, squares, dimensions, power=1)
        else:
            floors = rounding.l2_floors(last, squares, rounding.float32_error(dimensions))
        return Candidates(rows.astype(np.int32), floors, 1 / self._scaler.scale)
