"""An estimator's knnd model, which takes and gives scikit-learn's units."""

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

import knnd
from knnd.settings import EARTH_RADIUS
from knnd.values import Array

_ROUNDING = 1 + 1e-12  # of a change of units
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


def _same(X: Any, other: Any) -> bool:
    if X is other:
        return True
    if X.shape != other.shape or sparse.issparse(X) != sparse.issparse(other):
        return False
    if sparse.issparse(X):
        return bool(X.nnz == other.nnz and (other != X).nnz == 0)
    return np.array_equal(X[0], other[0]) and np.array_equal(X, other)


class Fitted:
    """The model is dropped when this is collected, and pickles as its training data.

    Rows that knnd cannot measure, such as a zero vector under cosine, raise `knnd.InvalidInput`.
    """

    def __init__(self, address: str | None, X: Any, options: dict[str, Any]) -> None:
        self._address, self._points, self._options = address, X, options
        self._model: knnd.Model | None = None
        self._owner = 0
        self.tree: Any = None
        """scikit-learn's own search of these rows, once a radius search has needed it."""
        # knnd's distances are divided by this: km become radians, and columns a share of them.
        self._unit = {"haversine": EARTH_RADIUS, "hamming": X.shape[1]}.get(options["metric"], 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, (self._address, self._points, self._options)

    def model(self) -> knnd.Model:
        if self._model is None or self._owner != os.getpid():
            client, name = _client(self._address), f"sklearn-{secrets.token_hex(8)}"
            self._model = client.fit(name, self._converted(self._points), **self._options)
            self._owner = os.getpid()
            weakref.finalize(self, _drop, client, name, self._owner)
        return self._model

    def _ask[Reply](self, call: Callable[[knnd.Model], Reply]) -> Reply:
        try:
            return call(self.model())
        except knnd.NotFound:  # it was dropped from the server
            self._model = None
            return call(self.model())

    def _converted(self, X: Any) -> Any:
        if self._options["metric"] == "haversine" and not sparse.issparse(X):
            return _in_degrees(X)
        return sparse.csr_array(X) if sparse.issparse(self._points) else X

    def _in_units(self, distances: Array) -> Array:
        return distances if self._unit == 1 else distances / self._unit

    def nearest(self, X: Any, k: int, recall: float) -> tuple[Array, Array]:
        """Distances and rows, each (queries, k). With no X, each training row's k others."""
        if X is None:
            found = self._ask(lambda model: model.neighbors(k=k, recall=recall))
        elif k > 1 and _same(X, self._points):
            return self._ask(lambda model: self._each_with_itself(model, k, recall))
        else:
            found = self._ask(lambda model: model.neighbors(self._converted(X), k, recall=recall))
        return self._in_units(found.distances), found.ids

    def _each_with_itself(self, model: knnd.Model, k: int, recall: float) -> tuple[Array, Array]:
        """From the model's own graph, which is quicker than a search for each row."""
        graph = model.neighbors(k=k - 1, recall=recall)
        distances = np.column_stack([np.zeros(len(graph.ids)), graph.distances])
        rows = np.column_stack([np.arange(len(graph.ids)), graph.ids])
        # Equal distances go in stored order, so a row may come after its copies.
        copied = np.flatnonzero(distances[:, 1] == 0)
        tied = np.where(distances[copied] == 0, rows[copied], len(rows))
        rows[copied] = np.take_along_axis(rows[copied], tied.argsort(axis=1, kind="stable"), 1)
        # Where copies fill the list, one that it has no room for may come before the row itself.
        if len(crowded := copied[(tied[:, -1] < copied)]):
            rows[crowded] = model.neighbors(
                self._converted(self._points[crowded]), k, recall=recall
            ).ids
        return self._in_units(distances), rows

    def within(self, X: Any, radius: float) -> tuple[Array, Array, Array]:
        """Each query's count, and all their distances and rows end to end, nearest first."""
        reach = radius if self._unit == 1 else radius * self._unit * _ROUNDING
        options = {"radius": reach, "limit": None, "recall": 1}
        reply = self._ask(lambda model: model.query(self._converted(X), "within", **options))
        assert reply.counts is not None and reply.neighbors is not None
        found = reply.counts, self._in_units(reply.neighbors.distances), reply.neighbors.ids
        return found if self._unit == 1 else selected(*found, found[1] <= radius)


def selected(
    counts: Array, distances: Array, rows: Array, chosen: Array
) -> tuple[Array, Array, Array]:
    """Lists that lie end to end, with only the neighbours that a mask has."""
    lost = np.cumsum(counts).searchsorted(np.flatnonzero(~chosen), side="right")
    return counts - np.bincount(lost, minlength=len(counts)), distances[chosen], rows[chosen]
