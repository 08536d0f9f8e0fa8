"""Gives a large segment a graph, and decides by measurement how many queries it serves at once."""

import math
from typing import Self

from knnd_server.search.indexes.base import IndexState
from knnd_server.search.indexes.graph.build import build_graph
from knnd_server.search.indexes.graph.index import GraphIndex
from knnd_server.search.indexes.graph.kernels import Graph
from knnd_server.search.indexes.ivf.index import IvfScanIndex
from knnd_server.search.points import Points
from knnd_server.search.recall_tuning import OperatingPoint, RecallTuner
from knnd_server.search.region_tuning import RegionTuner

_WORTH_A_GRAPH = 80e-6  # seconds that the scan takes for one query
_MOST_QUERIES = 1000  # as many as are timed together


def _most_queries(scan: OperatingPoint, graph: OperatingPoint, tried: int) -> float:
    """Up to how many queries the graph is the quicker. The ratio of the two times is known for one
    query and for `tried` of them, and is taken to follow a power of the count.
    """
    # The few walks that were timed alone may have had none of the rare long ones among them.
    walk = max(graph.alone, graph.run.seconds / tried)
    alone = scan.alone / (walk + graph.run.given_up * scan.alone)
    together = scan.run.seconds / graph.run.seconds
    if alone <= 1:
        return 0
    return float(tried ** min(math.log(alone) / math.log(max(alone / together, 1.001)), 1))


class SmallBatches:
    def __init__(self, tuner: RecallTuner, tried: int) -> None:
        self.tuner, self._tried = tuner, tried

    @classmethod
    def of(
        cls,
        points: Points,
        scan: IvfScanIndex,
        regions: RegionTuner,
        usual: OperatingPoint,
        recall: float,
    ) -> Self | None:
        """None where a graph gains nothing over the scan at the model's own settings."""
        if usual.alone < _WORTH_A_GRAPH or not (graph := build_graph(scan, points.to_index())):
            return None
        tuner = RecallTuner(points, scan, GraphIndex(scan, graph), usual.k, None, regions)
        made = cls(tuner, len(points.held_out))
        return made if made.choose(usual, recall, 1) else None

    @classmethod
    def restored(
        cls, points: Points, scan: IvfScanIndex, regions: RegionTuner, k: int, saved: IndexState
    ) -> Self:
        index = GraphIndex(scan, Graph(*(saved[name] for name in Graph._fields)))
        return cls(
            RecallTuner(points, scan, index, k, saved["curve"], regions), len(points.held_out)
        )

    def state(self) -> IndexState:
        return self.tuner.index.state() | {"curve": self.tuner.state()}

    def choose(self, scan: OperatingPoint, recall: float, queries: int) -> OperatingPoint | None:
        """The graph's operating point, where it beats the scan's for this many queries."""
        graph = self.tuner.choose(scan.k, recall, False) if queries <= _MOST_QUERIES else None
        return graph if graph and queries <= _most_queries(scan, graph, self._tried) else None
