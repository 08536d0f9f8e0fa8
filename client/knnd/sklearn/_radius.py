"""Radius search under scikit-learn's estimators, with its lists in scikit-learn's form."""

import contextlib
import itertools
import numbers
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import neighbors
from sklearn.neighbors import NearestNeighbors

import knnd
from knnd.sklearn._base import Searching
from knnd.sklearn._fitted import selected
from knnd.values import Array

_TREE_COLUMNS = 15  # the most for which scikit-learn chooses a tree


def _split(values: Array, counts: Array) -> Array:
    spans = itertools.pairwise([0, *np.cumsum(counts).tolist()])
    return np.fromiter((values[first:last] for first, last in spans), object, len(counts))


def _owners(counts: Array) -> Array:
    return np.repeat(np.arange(len(counts)), counts)


def _order_of(keys: Array) -> Array:
    """As argsort. Sorting them with their positions in the last bits is several times quicker."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return keys.argsort()
    return np.asarray(np.sort(keys << bits | np.arange(len(keys))) & (1 << bits) - 1)


class ByRadius(Searching):
    def _has_tree(self) -> bool:
        """Whether scikit-learn would search a tree, whose lists come in no stated order."""
        if sparse.issparse(self._fit_X) or self.metric not in neighbors.VALID_METRICS["ball_tree"]:
            return False
        few = self._fit_X.shape[1] <= _TREE_COLUMNS
        return few if self.algorithm == "auto" else self.algorithm in ("ball_tree", "kd_tree")

    def _their_search(self) -> Any:
        assert self._knnd is not None
        if self._knnd.tree is None:
            names = "algorithm", "leaf_size", "metric", "p", "metric_params"
            options = {name: getattr(self, name) for name in names}
            self._knnd.tree = NearestNeighbors(n_neighbors=None, n_jobs=-1, **options).fit(
                self._fit_X
            )
        return self._knnd.tree

    def _within(self, queries: Any, radius: Any, distances: bool, by_distance: bool) -> Any:
        """As `radius_neighbors` returns them. With no queries, each training row's others."""
        assert self._knnd is not None
        asked = self._fit_X if queries is None else queries
        counts, found, rows = self._knnd.within(asked, float(radius))
        if queries is None:
            counts, found, rows = selected(counts, found, rows, rows != _owners(counts))
        # Brute force lists rows in stored order, and so does a tree of one leaf.
        if not (by_distance or (self._has_tree() and self.n_samples_fit_ > 2 * self.leaf_size)):
            keys = _owners(counts) * self.n_samples_fit_ + rows
            if not distances:
                return _split(np.sort(keys) - (keys - rows), counts)
            order = _order_of(keys)
            found, rows = found[order], rows[order]
        listed = _split(rows, counts)
        return (_split(self._typed(found, asked), counts), listed) if distances else listed

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """For each row, an array of distances and one of training rows: all within the radius.

        Without X, each training row's other neighbours.
        """
        if self._knnd and (return_distance or not sort_results):
            queries = None if X is None else self._queries(X)
            given = (
                queries,
                self.radius if radius is None else radius,
                return_distance,
                sort_results,
            )
            if isinstance(given[1], numbers.Real):
                with contextlib.suppress(knnd.InvalidInput):
                    return self._within(*given)
            elif self._has_tree():  # which takes a radius for each row
                return self._their_search().radius_neighbors(*given)
        return super().radius_neighbors(X, radius, return_distance, sort_results)
