"""A model's metric, and how it maps rows to the vectors that indexes search under an Lp norm."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnd._options.metrics import METRICS, NORMS, MetricKind
from knnd.values import Array
from knnd_server.search.kernels.distances import FORMULAS


@dataclass(frozen=True)
class Metric:
    kind: MetricKind
    power: float
    """Of the norm in which indexes measure."""
    category_weights: tuple[float, ...] = ()
    """One for each category column. Their codes follow the numbers in each row."""
    one_hot: tuple[int, ...] = ()
    """How many one-hot columns an index sees of each. Codes past that share them in turn."""

    @classmethod
    def named(
        cls, name: str, p: float = 2, weights: tuple[float, ...] = (), one_hot: tuple[int, ...] = ()
    ) -> "Metric":
        power = METRICS[name].power
        if power is None:
            name, power = NORMS.get(p, name), float(p)
        return cls(METRICS[name], power, weights, one_hot)

    @cached_property
    def operand(self) -> tuple[int, float, Array]:
        """The fields of a `KernelMetric`."""
        weights = np.array(self.category_weights, np.float64)
        return FORMULAS.index(self.kind.name), self.power, weights

    def vector_width(self, width: int) -> int:
        return 3 if self.kind.geographic else width - len(self.one_hot) + sum(self.one_hot)

    def vectors(self, values: Array) -> tuple[Array, "Metric"]:
        """Rows of numbers alone, never farther apart than the true ones, and their metric.

        Places become unit vectors, whose chords keep the order of arcs. Categories become one-hot.
        """
        if self.kind.geographic:
            north, east = np.radians(values.astype(np.float64)).T
            across = np.cos(north)
            vectors = across * np.cos(east), across * np.sin(east), np.sin(north)
            return np.column_stack(vectors), Metric.named(NORMS[2])
        numbers = values.shape[1] - len(self.one_hot)
        out = np.zeros((len(values), self.vector_width(values.shape[1])))
        out[:, :numbers] = values[:, :numbers]
        starts = numbers + np.cumsum(self.one_hot) - self.one_hot
        columns = starts + values[:, numbers:].astype(int) % self.one_hot
        out[np.arange(len(values))[:, None], columns] = self.category_weights
        return out, Metric(self.kind, self.power)
