"""Density estimates, in the space where the model measures distances."""

import math

import numpy as np

from knnd._options.metrics import METRICS
from knnd.errors import EmptyModel, InvalidInput, show
from knnd.values import Array
from knnd_server.insight import validation, windows
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Part, Version
from knnd_server.search import EVERY_ROW, POOL, Points, PointSet, frozen

_WINDOWS = {"gaussian": windows.GAUSSIAN, "naive": windows.NAIVE, "histogram": windows.HISTOGRAM}
_METRICS = ", ".join(name for name, kind in METRICS.items() if kind.density)


class Density:
    def __init__(
        self,
        version: Version,
        predicates: tuple[Predicate, ...],
        method: str,
        bandwidth: float | None,
        k: int,
    ) -> None:
        points = version.parts[0].segment.points
        if method not in (*_WINDOWS, "knn"):
            raise InvalidInput(
                f"method must be one of {', '.join(_WINDOWS)}, knn, not {show(method)}"
            )
        metric = points.metric
        if not isinstance(points, Points) or metric.category_weights or not metric.kind.density:
            raise InvalidInput(f"density needs dense columns of numbers, under one of {_METRICS}")
        if method != "knn" and any(part.segment.remote for part in version.parts):
            raise InvalidInput("a sharded model gives density only by the knn method")
        if bandwidth is not None and not 1e-300 < bandwidth < math.inf:
            raise InvalidInput(f"bandwidth must be above 0, not {bandwidth}")
        rows = version.live_rows(predicates)
        if len(rows) == 0:
            raise EmptyModel("there is no point to estimate a density from")
        self._version = version
        self._predicates = predicates
        self._method = method
        self._k = k
        self._count = len(rows)
        self._bandwidth = bandwidth or self._scotts_rule(rows, points.dimensions)

    def _scotts_rule(self, rows: Array, dimensions: int) -> float:
        """A box of this width has the same spread as a Gaussian of the plain rule's."""
        moments = validation.Moments()
        for run in validation.row_spans(self._version, rows[:: -(-len(rows) // 5000)]):
            sample = self._version.points(run)
            assert isinstance(sample, Points)
            moments.add(sample.coordinates())
        spread = math.sqrt(moments.variances.mean()) or 1.0
        width = 1 if self._method == "gaussian" else 12**0.5
        return float(spread * len(rows) ** (-1 / (dimensions + 4)) * width)

    def logs(self, queries: PointSet) -> Array:
        assert isinstance(queries, Points)
        dimensions = queries.dimensions
        if self._method == "knn":
            distances = self._version.search(queries, self._k, self._predicates).distances
            inverse = 1 / queries.metric.power
            ball = dimensions * (math.log(2) + math.lgamma(1 + inverse))
            ball -= math.lgamma(1 + dimensions * inverse)
            with np.errstate(divide="ignore"):
                volumes = ball + dimensions * np.log(distances[:, -1])
            return np.asarray(math.log(distances.shape[1] / self._count) - volumes)

        def part_sums(part: Part, values: Array) -> Array:
            points, allowed = np.asarray(part.segment.points.values), part.allowed(self._predicates)
            mask = EVERY_ROW if allowed is None else frozen(allowed)
            return windows.log_sums(points, mask, values, _WINDOWS[self._method], self._bandwidth)

        def sums(block: slice) -> None:
            parts = [part_sums(part, queries[block].values) for part in self._version.parts]
            totals[block] = np.logaddexp.reduce(parts)

        side = self._bandwidth * (math.sqrt(2 * math.pi) if self._method == "gaussian" else 1)
        totals, seconds = np.empty(len(queries)), self._count * (dimensions + 16) * 1e-9
        POOL.run_paced(sums, len(queries), most=512, row_seconds=seconds, least=8)
        return np.asarray(totals - math.log(self._count) - dimensions * math.log(side))
