"""Metrics, and how indexes see the points under each."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import distances

_KERNELS = {
    "euclidean": (distances.EUCLIDEAN, 2.0),
    "cosine": (distances.COSINE, 2.0),
    "manhattan": (distances.MANHATTAN, 1.0),
    "chebyshev": (distances.CHEBYSHEV, math.inf),
    "minkowski": (distances.MINKOWSKI, 0.0),
    "hamming": (distances.HAMMING, 0.0),
    "haversine": (distances.HAVERSINE, 2.0),
}
_BY_POWER = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}


@dataclass(frozen=True)
class Metric:
    name: str
    power: float
    """Of the norm in which indexes measure."""
    heights: tuple[float, ...] = ()
    """One for each category column. Their codes follow the numbers in each row."""
    slots: tuple[int, ...] = ()
    """How many one-hot columns an index sees of each. Codes past that share them in turn."""

    @classmethod
    def named(
        cls, name: str, p: float = 2.0, heights: tuple[float, ...] = (), slots: tuple[int, ...] = ()
    ) -> "Metric":
        name = _BY_POWER.get(p, name) if name == "minkowski" else name
        return cls(name, _KERNELS[name][1] or p, heights, slots)

    @cached_property
    def rule(self) -> tuple[int, float, Array]:
        return _KERNELS[self.name][0], self.power, np.array(self.heights, np.float64)

    @property
    def is_plain(self) -> bool:
        """Whether indexes can take the values as they are."""
        return not self.heights and self.name != "haversine"

    def plain_width(self, width: int) -> int:
        return 3 if self.name == "haversine" else width - len(self.slots) + sum(self.slots)

    def plain(self, values: Array) -> tuple[Array, "Metric"]:
        """Rows of numbers alone, never farther apart than the true ones.

        Places become unit vectors, whose chords keep the order of arcs. Categories become one-hot.
        """
        if self.name == "haversine":
            north, east = np.radians(values.astype(np.float64)).T
            across = np.cos(north)
            vectors = across * np.cos(east), across * np.sin(east), np.sin(north)
            return np.column_stack(vectors), Metric.named("euclidean")
        numbers = values.shape[1] - len(self.slots)
        out = np.zeros((len(values), self.plain_width(values.shape[1])))
        out[:, :numbers] = values[:, :numbers]
        starts = numbers + np.cumsum(self.slots) - self.slots
        out[
            np.arange(len(values))[:, None], starts + values[:, numbers:].astype(int) % self.slots
        ] = self.heights
        return out, Metric(self.name, self.power)
