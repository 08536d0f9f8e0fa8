"""PCA for the IVF scan: which components to keep, and where to cut them into dimension blocks.

Each block then gets a random rotation.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.search.indexes.ivf.kernels.sq8 import STEP
from knnd_server.search.indexes.sizes import worth_pca

# 16-bit sums force coarser codes on wider blocks. That costs most where no block can be skipped.
_BLOCK, _EVEN_BLOCK = 160, 96
_GRAIN = 16  # blocks are multiples of this
_KEPT = 0.993  # of the variance
_BLOCK_COST = 64  # besides its products, in columns
_QUERIES, _TRIED = 48, 1024


@dataclass(frozen=True)
class Basis:
    directions: Array
    """Orthonormal rows, the largest variance first. None at all where columns serve as they are."""
    edges: Array
    """Where each block starts, and where the last ends."""
    shares: Array
    """The share of the variance that lies before each edge."""


def blocks_for(shares: Array, share: float) -> int:
    """How many blocks it takes to hold a share of the variance, or all that there are."""
    return min(int(np.searchsorted(shares, share)), len(shares) - 1)


def even_edges(dimensions: int, widest: int = _BLOCK) -> Array:
    """Blocks for columns that are all alike."""
    steps = -(-dimensions // STEP)
    return np.linspace(0, steps, -(-steps * STEP // widest) + 1).round().astype(np.int64) * STEP


def tail_bounds(queries: Array, points: Array, directions: Array, step: int) -> Array:
    """Lower bounds on squared distances after each `step` directions, as [step, query, point].

    A tail is the rest of a vector. Two tails' product is at most that of their lengths.
    """

    def split(rows: Array) -> tuple[Array, Array, Array]:
        squares = np.einsum("ij,ij->i", rows, rows)
        projected = (rows @ directions.T).reshape(len(rows), -1, step).transpose(1, 0, 2)
        tails = squares - np.cumsum((projected**2).sum(axis=2), axis=0)
        return projected, np.sqrt(np.maximum(tails, 0)), squares

    (own, own_tails, own_squares), (their, their_tails, squares) = split(queries), split(points)
    products = np.cumsum(own @ their.transpose(0, 2, 1), axis=0)
    products += own_tails[:, :, None] * their_tails[:, None]
    return np.asarray(own_squares[:, None] + squares - 2 * products)


def _survival(sample: Array, directions: Array, count: int) -> Array:
    """After each _GRAIN directions, roughly the share of tiles that are not yet pruned."""
    queries = sample[:: -(-len(sample) // _QUERIES)]
    squares = np.einsum("ij,ij->i", sample, sample)
    distances = np.einsum("ij,ij->i", queries, queries)[:, None] + squares - 2 * queries @ sample.T
    rank = min(10 * len(sample) // count + 2, len(sample) - 1)  # about the tenth of all the points
    radii = np.partition(distances, rank)[:, rank, None]
    least = tail_bounds(queries, sample[1 :: -(-len(sample) // _TRIED)], directions, _GRAIN)
    # The points of a tile are alike, so it behaves as about three independent ones.
    return np.asarray((1 - (1 - (least <= radii).mean(axis=2)) ** 3).mean(axis=1))


def _cheapest_edges(survival: Array) -> list[int]:
    """The blocks that cost least to scan, by dynamic programming."""
    best = [(0.0, [0])]
    for end in range(1, len(survival) + 1):
        starts = range(max(end - _BLOCK // _GRAIN, 0), end)
        weights = (survival[start - 1] if start else 1.0 for start in starts)
        cost, edges = min(
            (best[start][0] + weight * ((end - start) * _GRAIN + _BLOCK_COST), best[start][1])
            for start, weight in zip(starts, weights, strict=True)
        )
        best.append((cost, [*edges, end * _GRAIN]))
    return best[-1][1]


def principal_directions(sample: Array) -> tuple[Array, Array]:
    """Of a centred sample, as rows, with the share of the variance that each brings the sum to."""
    # Outliers are clipped, or the directions would describe them alone.
    lengths = np.linalg.norm(sample, axis=1, keepdims=True) + 1e-30
    clipped = sample / np.maximum(lengths, 2 * np.median(lengths))
    covariance = (clipped.T @ clipped).astype(np.float64)
    del clipped
    check_cancelled()
    variances, vectors = np.linalg.eigh(covariance)
    check_cancelled()
    return vectors.T[::-1], np.cumsum(variances[::-1]) / max(variances.sum(), 1e-300)


def choose_basis(sample: Array, count: int) -> Basis:
    """For `count` points like the centred sample."""
    dimensions = sample.shape[1]
    even = even_edges(dimensions, _EVEN_BLOCK)
    identity = Basis(np.empty((0, dimensions)), even, np.where(even == even[-1], 1.0, 0.0))
    if not worth_pca(count, dimensions):
        return identity
    vectors, shares = principal_directions(sample)
    if shares[dimensions // 2] < 0.65:  # a flat spectrum
        return identity
    kept = int(np.searchsorted(shares, _KEPT)) // _GRAIN * _GRAIN + _GRAIN
    directions = np.zeros((kept, dimensions))
    directions[:dimensions] = vectors[:kept]
    edges = _cheapest_edges(_survival(sample, directions.astype(np.float32), count))
    # A random rotation within each block evens out its columns, so that they use all their codes.
    random = np.random.default_rng(0)
    for first, last in itertools.pairwise(edges):
        rotation, _ = np.linalg.qr(random.standard_normal((last - first, last - first)))
        directions[first:last] = rotation @ directions[first:last]
    return Basis(directions, np.array(edges), np.append(0, shares)[np.minimum(edges, dimensions)])
