"""The estimators that take no answers, and the functions that build a graph with them."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from sklearn import neighbors
from sklearn.base import BaseEstimator
from sklearn.neighbors import kneighbors_graph as their_kneighbors_graph
from sklearn.neighbors import radius_neighbors_graph as their_radius_graph

from knnd.sklearn._base import ByCount
from knnd.sklearn._radius import ByRadius

_OF_THE_GRAPH = "mode", "include_self"
_OF_KNND = "recall", "address", "device"


@dataclass(eq=False, repr=False, kw_only=True)
class NearestNeighbors(ByCount, ByRadius, neighbors.NearestNeighbors):  # type: ignore[misc]
    """Finds the nearest training rows, or all within a radius."""

    n_neighbors: int | None = 5
    radius: float | None = 1.0


@dataclass(eq=False, repr=False, kw_only=True)
class KNeighborsTransformer(ByCount, neighbors.KNeighborsTransformer):  # type: ignore[misc]
    """Turns rows into a sparse graph of their nearest training rows."""

    mode: str = "distance"
    n_neighbors: int = 5
    radius = None


@dataclass(eq=False, repr=False, kw_only=True)
class RadiusNeighborsTransformer(ByRadius, neighbors.RadiusNeighborsTransformer):  # type: ignore[misc]
    """Turns rows into a sparse graph of the training rows within a radius."""

    mode: str = "distance"
    radius: float = 1.0
    n_neighbors = None


@dataclass(eq=False, repr=False)
class LocalOutlierFactor(ByCount, neighbors.LocalOutlierFactor):  # type: ignore[misc]
    """Scores each row by how much sparser its surroundings are than its neighbours'."""

    n_neighbors: int = 20
    _: KW_ONLY
    contamination: float | str = "auto"
    novelty: bool = False
    radius = None


def _graph(build: Any, X: Any, size: dict[str, Any], options: dict[str, Any]) -> Any:
    if isinstance(X, BaseEstimator):
        return build(X, **size, **options)
    searching = {name: value for name, value in options.items() if name not in _OF_THE_GRAPH}
    fitted = NearestNeighbors(**size, **searching).fit(X)
    theirs = {name: value for name, value in options.items() if name not in _OF_KNND}
    return build(fitted, **size, **theirs)


def kneighbors_graph(X: Any, n_neighbors: int, **options: Any) -> Any:
    """As `sklearn.neighbors.kneighbors_graph`, which see, with `recall`, `address` and `device`."""
    return _graph(their_kneighbors_graph, X, {"n_neighbors": n_neighbors}, options)


def radius_neighbors_graph(X: Any, radius: float, **options: Any) -> Any:
    """As `sklearn.neighbors.radius_neighbors_graph`, which see, with `address` and `device`."""
    return _graph(their_radius_graph, X, {"radius": radius}, options)
