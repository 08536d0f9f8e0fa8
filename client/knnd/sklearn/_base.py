"""Puts knnd's search under scikit-learn's estimators.

scikit-learn fits each one as for brute force, which checks the input and builds nothing. So
whatever knnd declines falls through to scikit-learn's own method, to be answered or refused there.
"""

import contextlib
import numbers
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np
from scipy import sparse
from sklearn import neighbors
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import validate_data

import knnd
from knnd._options.indexes import INDEXES
from knnd._options.metrics import METRICS, NORMS
from knnd.settings import checked
from knnd.sklearn._fitted import Fitted
from knnd.values import Array

_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
}
_TREES = "ball_tree", "kd_tree"
_CONSTRAINTS = {
    "algorithm": [StrOptions({"auto", "brute", *_TREES, *INDEXES})],
    "recall": [Interval(numbers.Real, 0, 1, closed="right")],
    "address": [str, None],
    "device": [str],
}
_PARAMETERS = """

    Parameters are those of `sklearn.neighbors.{name}`, and:

    algorithm : also the name of a knnd index
    recall : float, default 1
        The share of the true k nearest to find. Radius search is always exact.
    address : "HOST:PORT" of a server, or None to search in this process
        The KNND_TOKEN and KNND_TLS_CA variables give a server's token and CA certificate.
    device : "auto", "cpu", "cuda" or "cuda:N"
    """


@dataclass(eq=False, repr=False, kw_only=True)
class Searching(BaseEstimator):  # type: ignore[misc]
    """Comes before one of scikit-learn's estimators among a class's bases."""

    algorithm: str = "auto"
    leaf_size: int = 30
    metric: Any = "minkowski"
    p: float | None = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    recall: float = 1.0
    address: str | None = None
    device: str = "auto"

    _knnd = cast("Fitted | None", None)
    """None before a fit, and where scikit-learn does the searching."""
    _parameter_constraints: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(__package__) and hasattr(cls, "_parameter_constraints"):
            cls._parameter_constraints = cls._parameter_constraints | _CONSTRAINTS
            cls.__doc__ = (cls.__doc__ or "") + _PARAMETERS.format(name=cls.__name__)

    def _with(self, **changes: Any) -> Self:
        """A twin that shares all else."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), **changes)
        return twin

    def _knnd_metric(self) -> dict[str, Any] | None:
        """As options of a fit. None where knnd does not have it."""
        given = {name: v for name, v in (self.metric_params or {}).items() if v is not None}
        if not isinstance(self.metric, str):
            return None
        name = _ALIASES.get(self.metric, self.metric)
        if name != "minkowski":
            return {"metric": name} if name in METRICS and not given else None
        p = given.pop("p", self.p)
        if given or not isinstance(p, numbers.Real) or p < 1:
            return None
        return {"metric": NORMS[float(p)]} if p in NORMS else {"metric": name, "p": p}

    def _method(self, X: Any, searchable: bool) -> str:
        """The algorithm that scikit-learn fits with. One that it would object to stays."""
        if self.algorithm in INDEXES:
            return "auto"
        valid = neighbors.VALID_METRICS.get(self.algorithm)
        objects = sparse.issparse(X) or (valid is not None and self.metric not in valid)
        if not searchable or objects or self.metric not in neighbors.VALID_METRICS["brute"]:
            return self.algorithm
        return "brute"

    def _fit(self, X: Any, y: Any = None) -> Self:
        checked({"device": self.device})
        metric, algorithm = self._knnd_metric(), self.algorithm
        if isinstance(X, neighbors.KDTree | neighbors.BallTree | BaseEstimator):
            metric = None
        self._knnd = X._knnd if isinstance(X, Searching) else None
        self.algorithm = self._method(X, metric is not None)
        try:
            super()._fit(X, y)
        finally:
            self.algorithm = algorithm
        if metric is not None:
            self._knnd = self._fitted(metric)
        return self

    def _fitted(self, metric: dict[str, Any]) -> Fitted | None:
        index = self.algorithm if self.algorithm in INDEXES else "auto"
        options = metric | {"index": index, "device": self.device, "scale": "none"}
        if self.n_neighbors:
            options |= {"k": min(self.n_neighbors + 1, self.n_samples_fit_)}
            options |= {"recall": self.recall} if self.recall < 1 else {}
        fitted = Fitted(self.address, self._fit_X, options)
        try:
            fitted.model()
        except knnd.InvalidInput:
            if index != "auto" or self.device.startswith("cuda"):
                raise
            return None
        return fitted

    def _queries(self, X: Any) -> Any:
        """knnd looks for NaN itself, so a plain matrix of floats needs no check here."""
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2 and len(X) > 0
        if plain and X.shape[1] == self._fit_X.shape[1] and "feature_names_in_" not in vars(self):
            return X
        X = validate_data(self, X, accept_sparse="csr", reset=False, order="C")
        if sparse.issparse(X) and self.algorithm in _TREES and not sparse.issparse(self._fit_X):
            raise ValueError(
                f"{self.algorithm} does not work with sparse matrices. Densify the data, or set "
                "algorithm='brute'"
            )
        return X

    def _typed(self, distances: Array, X: Any) -> Array:
        """scikit-learn's distances are float64, but for the cosine of two float32 rows."""
        narrow = self.metric == "cosine" and X.dtype == self._fit_X.dtype == np.float32
        return distances.astype(np.float32) if narrow else distances


class ByCount(Searching):
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Distances and training rows, each (rows, n_neighbors), nearest first.

        Without X, each training row's other neighbours.
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        whole = isinstance(k, numbers.Integral)
        if self._knnd and whole and 0 < k <= self.n_samples_fit_ - (X is None):
            queries = None if X is None else self._queries(X)
            with contextlib.suppress(knnd.InvalidInput):
                distances, rows = self._knnd.nearest(queries, int(k), self.recall)
                distances = self._typed(distances, self._fit_X if X is None else queries)
                return (distances, rows) if return_distance else rows
        return super().kneighbors(X, n_neighbors, return_distance)
