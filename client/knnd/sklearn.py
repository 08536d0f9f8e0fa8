"""scikit-learn estimators that search with knnd. They take scikit-learn's parameter names."""

import contextlib
import os
import secrets
import threading
import weakref
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import knnd
from knnd._options.metrics import NORMS
from knnd.settings import EARTH_RADIUS
from knnd.values import Array

_ALGORITHMS = {"auto": "auto", "brute": "scan", "kd_tree": "kdtree", "ball_tree": "auto"}
_METRICS = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
}
_lock = threading.Lock()
_clients: dict[tuple[int, str | None], knnd.Client] = {}


def _client(address: str | None) -> knnd.Client:
    """One for each process and address. With no address, a service that keeps nothing on disk."""
    key = os.getpid(), address
    with _lock:
        if key not in _clients:
            token = os.environ.get("KNND_TOKEN")
            tls = os.environ.get("KNND_TLS_CA", False)
            _clients[key] = (
                knnd.connect(address, token=token, tls=tls) if address else knnd.embedded()
            )
        return _clients[key]


def _drop(client: knnd.Client, name: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not drop its parent's model
        with contextlib.suppress(knnd.Error):
            client.drop(name)


def _in_degrees(radians: Array) -> Array:
    """Places as knnd takes them. scikit-learn lets a latitude run on past a pole."""
    if radians.shape[1] != 2 or not np.isfinite(radians).all():
        return radians  # the service refuses these, and names the cause
    north, east = np.degrees(radians.astype(np.float64)).T
    north = np.where(np.abs(north) <= 90, north, (north + 90) % 360 - 90)
    beyond = north > 90
    north, east = np.where(beyond, 180 - north, north), np.where(beyond, east + 180, east)
    return np.column_stack([north, np.fmod(east, 360)])


class _Fitted:
    """An estimator's model, which takes and gives scikit-learn's units.

    It is dropped when collected, and pickles as its training data.
    """

    def __init__(self, address: str | None, X: Any, options: dict[str, Any]) -> None:
        self._recipe = address, X, options
        self._model: knnd.Model | None = None
        self._owner = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fitted, self._recipe

    @property
    def points(self) -> Any:
        return self._recipe[1]

    def converted(self, X: Array) -> Array:
        return _in_degrees(X) if self._recipe[2]["metric"] == "haversine" else X

    @property
    def unit(self) -> float:
        """What knnd's distances are divided by: km become radians, and columns a share of them."""
        units = {"haversine": EARTH_RADIUS, "hamming": self.points.shape[1]}
        return float(units.get(self._recipe[2]["metric"], 1))

    def model(self) -> knnd.Model:
        if self._model is None or self._owner != os.getpid():
            address, X, options = self._recipe
            client, name = _client(address), f"sklearn-{secrets.token_hex(8)}"
            self._model = client.fit(name, self.converted(X), **options)
            self._owner = os.getpid()
            weakref.finalize(self, _drop, client, name, self._owner)
        return self._model


class _Neighbors(BaseEstimator):  # type: ignore[misc]
    """Parameters
    ----------
    n_neighbors : int, default 5
    weights : "uniform", "distance" or "adaptive"
    algorithm : "auto", "brute", "kd_tree", "ball_tree", or the name of a knnd index
        It changes the speed, and never the result.
    p, metric : as in scikit-learn and in its units, for the metrics that knnd has
    leaf_size, n_jobs : accepted and not used; knnd searches on all cores
    metric_params : must be None
    address : "HOST:PORT" of a server, or None to search in this process
        The KNND_TOKEN and KNND_TLS_CA variables give a server's token and CA certificate.
    device : "auto", "cpu", "cuda" or "cuda:N"
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: None = None,
        n_jobs: int | None = None,
        address: str | None = None,
        device: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.address = address
        self.device = device

    def _fit(self, X: Any, **answers: Array) -> Self:
        if self.metric_params:
            raise knnd.InvalidInput("metric_params is not supported; scale the columns instead")
        metric = _METRICS.get(self.metric, self.metric)
        metric = NORMS.get(self.p, metric) if metric == "minkowski" else metric
        options = {
            "metric": metric,
            "p": self.p if metric == "minkowski" else None,
            "index": _ALGORITHMS.get(self.algorithm, self.algorithm),
            "device": self.device,
            "scale": "none",
            **self._options(),
            **answers,
        }
        self._fitted = _Fitted(self.address, X, options)
        self._fitted.model()
        self.n_samples_fit_, self.effective_metric_ = X.shape[0], metric
        return self

    def _options(self) -> dict[str, Any]:
        return {"k": self.n_neighbors, "weights": self.weights or "uniform"}

    def _queries(self, X: Any) -> Any:
        check_is_fitted(self)
        # The service checks for NaN itself, and names the row.
        return self._fitted.converted(validate_data(self, X, reset=False, ensure_all_finite=False))

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Distances and training rows, each (rows, k).

        Without X, each training row's other neighbours.
        """
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if X is not None:
            found = self._fitted.model().neighbors(self._queries(X), k)
            distances, rows = found.distances, found.ids
        else:
            found = self._fitted.model().neighbors(
                self._fitted.converted(self._fitted.points), k + 1
            )
            others = found.ids != np.arange(len(found.ids))[:, None]
            others[others.all(axis=1), -1] = False  # its copies have crowded the row itself out
            distances, rows = (
                a[others].reshape(len(others), -1) for a in (found.distances, found.ids)
            )
        return (distances / self._fitted.unit, rows) if return_distance else rows


class KNeighborsClassifier(ClassifierMixin, _Neighbors):  # type: ignore[misc]
    __doc__ = f"Classifies by the vote of the nearest training rows.\n\n    {_Neighbors.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        """X is (rows, columns), and y is (rows,)."""
        X, y = validate_data(self, X, y)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        return self._fit(X, labels=numbers)

    def predict_proba(self, X: Any) -> Array:
        """(rows, classes), in the order of `classes_`."""
        queries = self._queries(X)
        return self._fitted.model().predict_proba(queries, **self._options())

    def predict(self, X: Any) -> Array:
        """The argmax of `predict_proba`, so that equal votes go to the first class."""
        queries = self._queries(X)
        model, step = self._fitted.model(), max((1 << 24) // len(self.classes_), 1)
        parts = (queries[first : first + step] for first in range(0, queries.shape[0], step))
        best = [model.predict_proba(part, **self._options()).argmax(axis=1) for part in parts]
        return np.asarray(self.classes_[np.concatenate(best)])


class KNeighborsRegressor(MultiOutputMixin, RegressorMixin, _Neighbors):  # type: ignore[misc]
    __doc__ = f"Predicts the mean target of the nearest training rows.\n\n    {_Neighbors.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        """X is (rows, columns), and y is (rows,) or (rows, outputs)."""
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True)
        return self._fit(X, targets=y)

    def predict(self, X: Any) -> Array:
        """(rows,) or (rows, outputs), as y was."""
        queries = self._queries(X)
        return self._fitted.model().predict(queries, **self._options())
