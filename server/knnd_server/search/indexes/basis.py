"""Chooses the directions that the scan keeps, and cuts them into stages."""

import itertools
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.codes import STEP

# 16-bit sums force coarser codes on wider stages. That costs most where no stage can be skipped.
_STAGE, _EVEN_STAGE = 160, 96
_GRAIN = 16  # stages are multiples of this
_MOST_DIMENSIONS = 2048  # past this, finding principal directions takes too long
_KEPT = 0.993  # of the variance
_STAGE_COST = 64  # besides its products, in columns
_ASKED, _TRIED = 48, 1024


@dataclass(frozen=True)
class Basis:
    directions: Array
    """Orthonormal rows, the most telling first. None at all where columns serve as they are."""
    edges: Array
    """Where each stage starts, and where the last ends."""
    shares: Array
    """The share of the variance that lies before each edge."""


def stages_for(shares: Array, share: float) -> int:
    """How many stages it takes to hold a share of the variance, or all that there are."""
    return min(int(np.searchsorted(shares, share)), len(shares) - 1)


def even_edges(dimensions: int, widest: int = _STAGE) -> Array:
    """Stages for columns that are all alike."""
    steps = -(-dimensions // STEP)
    return np.linspace(0, steps, -(-steps * STEP // widest) + 1).round().astype(np.int64) * STEP


def _survival(sample: Array, directions: Array, count: int) -> Array:
    """After each _GRAIN directions, roughly the share of tiles that are still in play."""
    asked = sample[:: -(-len(sample) // _ASKED)]
    squares = np.einsum("ij,ij->i", sample, sample)
    distances = np.einsum("ij,ij->i", asked, asked)[:, None] + squares - 2 * asked @ sample.T
    rank = min(
        10 * len(sample) // count + 2, len(sample) - 1
    )  # about the tenth among all the points
    radii = np.partition(distances, rank)[:, rank, None]

    def split(rows: Array) -> tuple[Array, Array]:
        heads = (rows @ directions.T).reshape(len(rows), -1, _GRAIN).transpose(1, 0, 2)
        tails = np.einsum("ij,ij->i", rows, rows) - np.cumsum((heads**2).sum(axis=2), axis=0)
        return heads, np.sqrt(np.maximum(tails, 0))

    tried = slice(1, None, -(-len(sample) // _TRIED))
    (own, own_tails), (their, their_tails) = split(asked), split(sample[tried])
    products = np.cumsum(own @ their.transpose(0, 2, 1), axis=0)
    products += own_tails[:, :, None] * their_tails[:, None]
    least = np.einsum("ij,ij->i", asked, asked)[:, None] + squares[tried] - 2 * products
    # The points of a tile are alike, so it behaves as about three independent ones.
    return np.asarray((1 - (1 - (least <= radii).mean(axis=2)) ** 3).mean(axis=1))


def _cheapest_edges(survival: Array) -> list[int]:
    """The stages that cost least to screen, by dynamic programming."""
    plans = [(0.0, [0])]
    for end in range(1, len(survival) + 1):
        starts = range(max(end - _STAGE // _GRAIN, 0), end)
        weights = (survival[start - 1] if start else 1.0 for start in starts)
        cost, edges = min(
            (plans[start][0] + weight * ((end - start) * _GRAIN + _STAGE_COST), plans[start][1])
            for start, weight in zip(starts, weights, strict=True)
        )
        plans.append((cost, [*edges, end * _GRAIN]))
    return plans[-1][1]


def choose_basis(sample: Array, count: int) -> Basis:
    """For `count` points like the centred sample."""
    dimensions = sample.shape[1]
    even = even_edges(dimensions, _EVEN_STAGE)
    plain = Basis(np.empty((0, dimensions)), even, (even == even[-1]) * 1.0)
    # Turning a query costs about as much as screening 4 x dimensions points.
    if not 32 < dimensions <= min(_MOST_DIMENSIONS, count / 16):
        return plain
    # Wild rows are cut down to size, or the directions would describe them alone.
    lengths = np.linalg.norm(sample, axis=1, keepdims=True) + 1e-30
    tamed = sample / np.maximum(lengths, 2 * np.median(lengths))
    variances, vectors = np.linalg.eigh((tamed.T @ tamed).astype(np.float64))
    shares = np.cumsum(variances[::-1]) / max(variances.sum(), 1e-300)
    if shares[dimensions // 2] < 0.65:  # a flat spectrum
        return plain
    kept = int(np.searchsorted(shares, _KEPT)) // _GRAIN * _GRAIN + _GRAIN
    directions = np.zeros((kept, dimensions))
    directions[:dimensions] = vectors.T[::-1][:kept]
    edges = _cheapest_edges(_survival(sample, directions.astype(np.float32), count))
    # A random turn within each stage evens out its columns, so that they use all of their codes.
    random = np.random.default_rng(0)
    for first, last in itertools.pairwise(edges):
        turn, _ = np.linalg.qr(random.standard_normal((last - first, last - first)))
        directions[first:last] = turn @ directions[first:last]
    return Basis(directions, np.array(edges), np.append(0, shares)[np.minimum(edges, dimensions)])
