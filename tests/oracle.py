"""float64 brute force, written without any of knnd's code, and the comparison against it."""

import math
from collections import defaultdict

import numpy as np


def _lengths(rows):
    """Euclidean lengths that neither overflow nor vanish."""
    largest = np.abs(rows).max(axis=-1, keepdims=True)
    power = np.where((largest > 1e140) | (largest < 1e-140), np.frexp(largest)[1], 0)
    return np.ldexp(np.sqrt((np.ldexp(rows, -power) ** 2).sum(axis=-1)), power[..., 0])


def distances(points, queries, metric="euclidean", p=2):
    """[query, point], by direct differences."""
    points, queries = np.asarray(points, np.float64), np.asarray(queries, np.float64)
    if metric == "cosine":
        points, queries = (rows / _lengths(rows)[:, None] for rows in (points, queries))

    def haversine(query):
        (lat, lon), (lats, lons) = np.radians(query), np.radians(points).T
        half = (
            np.sin((lats - lat) / 2) ** 2
            + np.cos(lat) * np.cos(lats) * np.sin((lons - lon) / 2) ** 2
        )
        return 2 * 6371.0088 * np.arcsin(np.sqrt(np.clip(half, 0, 1)))

    def minkowski(query):
        gaps = np.abs(points - query)
        largest = gaps.max(axis=1)
        return largest * ((gaps / np.where(largest > 0, largest, 1)[:, None]) ** p).sum(axis=1) ** (
            1 / p
        )

    measure = {
        "euclidean": lambda query: _lengths(points - query),
        "cosine": lambda query: 0.5 * ((points - query) ** 2).sum(axis=1),
        "manhattan": lambda query: np.abs(points - query).sum(axis=1),
        "chebyshev": lambda query: np.abs(points - query).max(axis=1),
        "hamming": lambda query: (points != query).sum(axis=1).astype(float),
        "minkowski": minkowski,
        "haversine": haversine,
    }[metric]
    return np.array([measure(query) for query in queries]).reshape(len(queries), len(points))


def nearest(true, k):
    return np.argsort(true, axis=1, kind="stable")[:, :k]


def assert_neighbors(rows, found, true, k, allowed=None, noise=0.0):
    """Passes only the oracle's neighbours, up to the order of unequal distances within 1e-12.

    `noise` is an absolute tolerance, for metrics whose inputs are rounded before they are compared.
    """
    if allowed is not None:
        assert allowed[rows].all(), "a row that is not allowed"
        true, k = np.where(allowed, true, np.inf), min(k, int(allowed.sum()))
    best = nearest(true, k)
    assert rows.shape == found.shape == best.shape
    assert (rows >= 0).all() and (np.diff(np.sort(rows, axis=1)) > 0).all(), "missing or repeated"
    wanted, actual = np.take_along_axis(true, best, 1), np.take_along_axis(true, rows, 1)
    np.testing.assert_allclose(
        found, actual, rtol=1e-12, atol=noise, err_msg="not the true distance"
    )
    np.testing.assert_allclose(actual, wanted, rtol=1e-12, atol=noise, err_msg="not the nearest")
    steps = np.diff(found)
    assert (steps >= 0).all() and (np.diff(rows)[steps == 0] > 0).all(), "out of order"
    # Among whole numbers both sides compute without rounding, so equal distances are really equal.
    small = np.where(true < 1e6, true, 0.5 * np.isfinite(true))
    unrounded = (np.sqrt(np.round(small**2)) == small).all(axis=1)
    assert (rows == best)[unrounded].all(), "a tie went to a later row"


def weights_of(found, weights):
    first, last = found[0], found[-1]
    if weights == "distance":
        return [float(d == 0) for d in found] if first == 0 else [1 / d for d in found]
    if weights == "adaptive" and last > first:
        return [math.exp(-4 * (d - first) / (last - first)) for d in found]
    return [1.0] * len(found)


def votes(true, labels, k, weights="uniform"):
    """For each query, each label's share, with the nearest label first."""
    for row, best in zip(true, nearest(true, k), strict=True):
        totals, counted = defaultdict(float), weights_of(row[best], weights)
        for at, weight in zip(best, counted, strict=True):
            totals[labels[at]] += weight / sum(counted)
        yield totals


def classify(true, labels, k, weights="uniform"):
    return [
        max(shares, key=lambda c: round(shares[c], 12))
        for shares in votes(true, labels, k, weights)
    ]


def regress(true, targets, k, weights="uniform"):
    pairs = zip(true, nearest(true, k), strict=True)
    return np.array(
        [np.average(targets[b], axis=0, weights=weights_of(r[b], weights)) for r, b in pairs]
    )


def recall(found, true):
    """The share of results no farther than the true k-th neighbour."""
    kth = np.sort(true, axis=1)[:, found.shape[1] - 1 : found.shape[1]]
    return float((found <= kth * (1 + 1e-12)).mean())
