"""The graph as an approximate index. Its parameters are a rank, and how much farther to look."""

from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.indexes import base
from knnd_server.search.indexes.base import Candidates, IndexState, SearchParams
from knnd_server.search.indexes.graph.kernels import Graph, walk
from knnd_server.search.indexes.ivf.index import IvfScanIndex
from knnd_server.search.points import Points

_SPARE_RANKS = 20, 60  # past k; with more, the hardest queries' walks are shorter
_FARTHER = np.geomspace(0.002, 0.2, 48).round(4).tolist()
_MOST_MEASURED = 1 << 15  # nodes; by then the scan would have been quicker


class GraphIndex(base.RegionalIndex):
    """A walk ends by distance and not after a count of nodes, so a hard query gets a longer one."""

    def __init__(self, scan: IvfScanIndex, graph: Graph) -> None:
        self.scan, self._graph = scan, graph
        self.operand = *scan.operand, tuple(graph)

    def members(self) -> tuple[Array, Array]:
        return self.scan.members()

    def sweeps(self, k: int) -> list[list[SearchParams]]:
        return [[(k + spare, farther) for farther in _FARTHER] for spare in _SPARE_RANKS]

    def adapted(self, params: SearchParams, regions: Array) -> base.Index[Points]:
        return _AtParams(self, params, regions)

    def state(self) -> IndexState:
        return self._graph._asdict()


@dataclass
class _AtParams(base.Index[Points]):
    index: GraphIndex
    params: SearchParams
    regions: Array
    max_batch = 256
    values_per_second = IvfScanIndex.values_per_second

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        (rank, farther), scaler = self.params, self.index.scan.scaler
        given = self.index.operand, (max(int(rank), k), farther, _MOST_MEASURED), self.regions
        rows, floors, least = walk(*given, scaler.operand, queries.operand, width, allowed)
        return Candidates(rows, floors, 1 / scaler.scale, least=least)
