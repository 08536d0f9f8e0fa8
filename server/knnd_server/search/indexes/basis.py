"""Chooses the directions that the scan keeps, and cuts them into stages."""

import itertools
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.codes import STEP

_STAGE = 128  # the widest; 16-bit sums would force coarser codes on wider ones
_MOST_DIMENSIONS = 2048  # past this, finding principal directions takes too long
_KEPT = 0.99  # of the variance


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


def choose_basis(sample: Array, count: int) -> Basis:
    """For `count` points like the centred sample."""
    dimensions = sample.shape[1]
    padded = -(-dimensions // STEP) * STEP
    even = np.array([*range(0, padded, _STAGE), padded])
    plain = Basis(np.empty((0, dimensions)), even, (even == padded) * 1.0)
    # Turning a query costs about as much as screening 4 x dimensions points.
    if not 32 < dimensions <= min(_MOST_DIMENSIONS, count / 16):
        return plain
    # Wild rows are cut down to size, or the directions would describe them alone.
    lengths = np.linalg.norm(sample, axis=1, keepdims=True) + 1e-30
    tamed = sample / np.maximum(lengths, 2 * np.median(lengths))
    variances, vectors = np.linalg.eigh((tamed.T @ tamed).astype(np.float64))
    shares = np.cumsum(variances[::-1]) / max(variances.sum(), 1e-300)

    def enough_for(share: float) -> int:
        return min(int(np.searchsorted(shares, share)) // 32 * 32 + 32, padded)

    opening, kept = min(enough_for(0.65), _STAGE), enough_for(_KEPT)
    if shares[dimensions // 2] < 0.65:  # a flat spectrum
        return plain
    edges = [0, opening]
    while edges[-1] < kept:
        edges.append(min(edges[-1] + min(edges[-1], 64 if edges[-1] < 256 else _STAGE), kept))
    directions = np.zeros((kept, dimensions))
    directions[:dimensions] = vectors.T[::-1][:kept]
    # A random turn within each stage evens out its columns, so that they use all of their codes.
    random = np.random.default_rng(0)
    for first, last in itertools.pairwise(edges):
        turn, _ = np.linalg.qr(random.standard_normal((last - first, last - first)))
        directions[first:last] = turn @ directions[first:last]
    return Basis(directions, np.array(edges), np.append(0, shares)[np.minimum(edges, dimensions)])
