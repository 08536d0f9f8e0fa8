"""Seeded data that breaks careless k-NN code."""

import os

import numpy as np

EFFORT = int(os.environ.get("KNND_TEST_EFFORT", "1"))
"""Multiplies the number of examples in every property test."""

SHAPES = {}
DIMENSIONS = [1, 2, 3, 5, 8, 17, 33, 40, 64, 100, 130, 300, 1000]


def shape(function):
    SHAPES[function.__name__] = function
    return function


@shape
def gaussian(random, n, d):
    return random.normal(size=(n, d))


@shape
def clustered(random, n, d):
    return random.normal(size=(9, d))[random.integers(9, size=n)] * 8 + random.normal(size=(n, d))


@shape
def decaying(random, n, d):
    turn = np.linalg.qr(random.normal(size=(d, min(d, 200))))[0].T
    return (random.normal(size=(n, len(turn))) / np.arange(1, len(turn) + 1) ** 1.1) @ turn


@shape
def offset(random, n, d):
    return random.normal(size=(n, d)) + 10.0 ** random.integers(3, 10)


@shape
def far_clusters(random, n, d):
    return random.normal(size=(n, d)) + random.integers(2, size=(n, 1)) * 10.0 ** random.integers(
        2, 7
    )


@shape
def mixed_scales(random, n, d):
    return random.normal(size=(n, d)) * 10.0 ** random.integers(-6, 7, size=d)


@shape
def outliers(random, n, d):
    rows = random.normal(size=(n, d))
    rows[random.integers(n, size=5)] *= 10.0 ** random.integers(2, 30)
    return rows


@shape
def constant_columns(random, n, d):
    return np.where(random.random(d) < 0.7, 3.0, random.normal(size=(n, d)))


@shape
def duplicates(random, n, d):
    kinds = int(random.choice([1, 3, 40]))
    return random.integers(1, 9, size=(kinds, d))[random.integers(kinds, size=n)].astype(float)


@shape
def lattice(random, n, d):
    return random.integers(1, 4, size=(n, d)).astype(float)


@shape
def extreme_codes(random, n, d):
    """Every code at its largest, and the rows in line with each other, so the sums peak too."""
    flips = np.where(random.random((n, d)) < 0.02, -1.0, 1.0)
    return random.choice([-1.0, 1.0], (n, 1)) * flips


@shape
def spiky(random, n, d):
    return np.where(random.random((n, d)) < 2 / d, random.normal(size=(n, d)), 0) + 1e-3


@shape
def tiny_or_huge(random, n, d):
    return random.normal(size=(n, d)) * 10.0 ** random.choice([-200, -30, 30, 200])


def example(name, seed, largest=3000):
    """Points and queries: like the points, stored, nearly stored, and far away."""
    random = np.random.default_rng([seed, *name.encode()])
    d = int(random.choice(DIMENSIONS))
    n = int(random.integers(400, min(largest, max(600_000 // d, 500))))
    count = int(random.choice([1, 2, 3, 7, 40, 150]))
    both = SHAPES[name](random, n + count, d)
    size = np.abs(both).max()
    dtypes = [np.float64, *[np.float32] * (2 * (1e-30 < size < 1e30))]
    dtypes += [np.uint8] * (2 * (name in ("lattice", "duplicates")))
    both = both.astype(dtypes[random.integers(len(dtypes))])
    points, queries = both[:n], both[n:].astype(np.float64)
    queries[1::4] = points[random.integers(n, size=len(queries[1::4]))]
    queries[2::8] = points[random.integers(n, size=len(queries[2::8]))] * (1 + 1e-6)
    queries[3::8] *= 10.0 ** random.choice([1, 3, 8, 20])
    k = int(random.choice([1, 2, 5, 10, 16, 17, 37, 150]))
    share = random.choice([1, 1, 0.9, 0.5, 0.1, 0.003])
    return points, queries, k, None if share == 1 else random.random(n) < share
