"""Each feature's share of the distance from a query to a neighbour.

A distance is a function of a sum with one term for each coordinate, such as a squared difference.
A feature's share is that of its own terms. Under chebyshev, the largest takes it all.
"""

import numpy as np

from knnd.values import Array, Sparse, Table
from knnd_server.features.base import Encoding
from knnd_server.models.version import Version
from knnd_server.search import Points, PointSet
from knnd_server.search.metrics import Metric
from knnd_server.search.sparse_points import owners


def _raised(gaps: Array, largest: Array, metric: Metric) -> Array:
    """Divided by each pair's largest first, which keeps any power in range."""
    if metric.kind.categorical:
        return (gaps > 0).astype(np.float64)
    scaled = np.divide(gaps, largest, out=np.zeros(gaps.shape), where=largest > 0)
    return np.asarray(scaled**metric.power)


def _haversine_terms(queries: Array, points: Array) -> Array:
    halves = np.sin(np.radians(queries - points) / 2) ** 2
    halves[:, 1] *= np.cos(np.radians(queries[:, 0])) * np.cos(np.radians(points[:, 0]))
    return np.asarray(halves)


def _dense_terms(queries: Points, points: Points) -> Array:
    """[pair, coordinate]."""
    metric, weights = points.metric, np.array(points.metric.category_weights)
    if metric.kind.geographic:
        return _haversine_terms(queries.coordinates(), points.coordinates())
    gaps = np.abs(queries.coordinates() - points.coordinates())
    numbers = gaps.shape[1] - len(weights)
    if not len(weights):
        return _raised(gaps, gaps.max(axis=1, keepdims=True), metric)
    differ = queries.values[:, numbers:] != points.values[:, numbers:]
    if metric.kind.unit_length:
        ours, theirs = weights / queries.lengths[:, None], weights / points.lengths[:, None]
        gaps[:, numbers:] = np.where(differ, np.hypot(ours, theirs), np.abs(ours - theirs))
    else:  # two one-hot columns differ
        gaps[:, numbers:] = differ * (1 if metric.kind.categorical else weights)
        gaps[:, numbers:] *= 1 if metric.kind.categorical else 2 ** (1 / metric.power)
    return _raised(gaps, gaps.max(axis=1, keepdims=True), metric)


def _sparse_terms(queries: Sparse, points: Sparse, metric: Metric) -> tuple[Array, Array, Array]:
    """Each term's pair, its coordinate, and itself."""
    width = max(queries.width, points.width, 1)
    keys = np.concatenate([owners(side) * width + side.columns for side in (queries, points)])
    keys, places = np.unique(keys, return_inverse=True)
    gaps = np.abs(np.bincount(places, np.concatenate([queries.values, -points.values]), len(keys)))
    pairs, coordinates = np.divmod(keys, width)
    np.maximum.at(largest := np.zeros(len(points)), pairs, gaps)
    return pairs, coordinates, _raised(gaps, largest[pairs], metric)


def _sums(encoding: Encoding, queries: PointSet, points: PointSet) -> Table:
    """For each feature, its terms in each pair."""
    if isinstance(queries, Points) and isinstance(points, Points):
        terms = _dense_terms(queries, points)
        names, features = encoding.owners(np.arange(terms.shape[1]))
        found = {name: terms[:, features == at].sum(axis=1) for at, name in enumerate(names)}
        if not encoding.describe() and encoding.dimensions == np.count_nonzero(features == 0):
            found[names[0]] = terms[:, features == 0]  # an array's columns are its features
        return found
    assert isinstance(queries.values, Sparse) and isinstance(points.values, Sparse)
    pairs, coordinates, terms = _sparse_terms(queries.values, points.values, points.metric)
    names, features = encoding.owners(coordinates)
    sums = np.bincount(features * len(points) + pairs, terms, len(names) * len(points))
    return dict(zip(names, sums.reshape(len(names), len(points)), strict=True))


def working_bytes(version: Version) -> int:
    """Roughly, for one neighbour."""
    return 8 * version.row_bytes + 48 * version.parts[0].segment.points.scratch


def distance_shares(version: Version, queries: PointSet, rows: Array) -> Table:
    """For `rows` of [query, k]. A neighbour's shares sum to 1, or at distance 0 are all 0."""
    distinct, places = np.unique(rows.ravel(), return_inverse=True)
    asked = queries[np.arange(len(queries)).repeat(rows.shape[1])]
    sums = _sums(version.schema.encoding, asked, version.points(distinct)[places])
    total = sum(own if own.ndim == 1 else own.sum(axis=1) for own in sums.values())
    total = np.where(total > 0, total, 1)
    return {n: (own.T / total).T.reshape(rows.shape + own.shape[1:]) for n, own in sums.items()}
