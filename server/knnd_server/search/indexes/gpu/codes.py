"""The float16 codes that the kernels screen on, and what their distances prove.

A code is a vector, or else its leading principal components and the length of its tail. It is
scaled, and clamped to float16's range. None of those steps lengthens a distance, so but for
rounding, the distance between two codes is a lower bound. docs/exactness.md derives the floor.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knnd.values import Array
from knnd_server.search.indexes import rounding
from knnd_server.search.indexes.ivf import pca
from knnd_server.search.indexes.sizes import PCA_SAMPLE, worth_pca
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL

STEP = 64  # codes have a multiple of this many columns
DRIFT = 1.02 * 2.0**-10
"""How far rounding can move two codes apart, relative to the query's length and to the distance."""
_TYPICAL, _LARGEST = 2.0**8, 2.0**15  # a code's length, and its largest coordinate
_WIDEST_HEAD = 512
_QUERIES, _SAMPLE, _BLOCK = 64, 1 << 16, 1 << 11
_COLUMNS_PER_BYTE = 100  # a GPU multiplies this many columns of a pair while it reads one byte
_MOST_LEFT = 400  # points for each query, on average


@dataclass(frozen=True)
class Coder:
    columns: int
    scale: float
    directions: Tensor | None = None
    """float64 [dimensions, columns - 1], on the device. None where a code is the whole vector."""

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of some scaled vectors, and the codes' squared lengths."""
        if self.directions is not None:
            wide = values.double()  # so that no setting of torch's can coarsen the product
            head = wide @ self.directions
            tail = wide.square().sum(1, keepdim=True) - head.square().sum(1, keepdim=True)
            values = torch.cat([head, tail.clamp_(min=0).sqrt_()], 1)
        codes = (values * self.scale).clamp_(-_LARGEST, _LARGEST).half()
        if missing := self.columns - codes.shape[1]:
            codes = torch.nn.functional.pad(codes, (0, missing))
        return codes, torch.linalg.vector_norm(codes, dim=1, dtype=torch.float32).square_()

    @property
    def error(self) -> float:
        """Of a squared distance between codes, relative to their squared lengths.

        Tensor cores truncate their sums, so each term is allowed 2^-22. The rest is float32's.
        """
        return (self.columns + 16) * 2.0**-21

    @property
    def slack(self) -> float:
        """Coordinates under float16's normal range may be flushed to zero, in both codes."""
        return 2 * math.sqrt(self.columns) * 2.0**-14

    def floors(self, squared: Array, squares: Array) -> Array:
        """From codes' squared distances to vectors' distances, for queries of these squares."""
        lengths = np.sqrt(squares) * self.scale
        error = 2.25 * self.error * (1.001 * lengths + self.slack) ** 2
        apart = np.sqrt(np.maximum(squared - error, 0) / (1 + 5 * self.error))
        least = (apart - DRIFT * lengths - self.slack) / ((1 + DRIFT) * self.scale)
        return rounding.unless_far(least, squares)


def whole_columns(dimensions: int) -> int:
    return -(-dimensions // STEP) * STEP


def shares_left(points: Points, directions: Array) -> Array:
    """After each STEP directions, the share of pairs that the tail bound leaves at k=10."""
    queries, own = points.scaler.transform(points[points.held_out[:_QUERIES]])
    rows = points.sampled_rows(_SAMPLE)
    rank = math.ceil(10 * len(rows) / len(points))

    def nearest(part: slice) -> Array:
        values, squares = points.scaler.transform(points[rows[part]])
        return np.array(np.sort(own[:, None] + squares - 2 * (queries @ values.T))[:, :rank])

    def left(part: slice) -> Array:
        values, _ = points.scaler.transform(points[rows[part]])
        return np.sum(pca.tail_bounds(queries, values, directions, STEP) <= radii, axis=(1, 2))

    found = POOL.map_blocks(nearest, len(rows), _BLOCK, alone=True)
    radii = np.sort(np.hstack(found))[:, rank - 1, None]
    counts = POOL.map_blocks(left, len(rows), _BLOCK, alone=True)
    return np.asarray(np.sum(counts, axis=0) / (len(queries) * len(rows)))


def leading_directions(points: Points) -> Array:
    """As many whole STEPs of them as could be worth screening on."""
    count = min(points.dimensions * 2 // 3, _WIDEST_HEAD) // STEP * STEP
    if count == 0 or not worth_pca(len(points), points.dimensions):
        return np.empty((0, points.dimensions))
    sample, _ = points.scaler.transform(points.sample(min(PCA_SAMPLE, 8 * points.chunk_rows)))
    return pca.principal_directions(sample)[0][:count]


def _cheapest_head(points: Points) -> Array | None:
    """Directions to screen on. None where whole vectors cost less."""
    directions = leading_directions(points)
    if len(directions) == 0:
        return None
    shares = shares_left(points, directions.astype(np.float32))
    widths = STEP * np.arange(1, len(shares) + 1)
    # For each point that is left, its group's codes are read, and then its values.
    costs = widths + shares * (64 * widths + 4 * points.dimensions) * _COLUMNS_PER_BYTE
    costs[shares * len(points) > _MOST_LEFT] = np.inf
    if costs.min() > 0.8 * whole_columns(points.dimensions):
        return None
    return directions[: widths[costs.argmin()] - 1]


def choose_coder(points: Points) -> Coder:
    """With any directions on the host. The scale suits a typical point, whatever the outliers."""
    _, squares = points.scaler.transform(points.sample(min(256, points.chunk_rows)))
    typical = math.sqrt(np.median(squares)) or 1.0
    scale = _TYPICAL * 2.0 ** min(-math.frexp(typical)[1], 40)
    if (head := _cheapest_head(points)) is None:
        return Coder(whole_columns(points.dimensions), scale)
    return Coder(len(head) + 1, scale, torch.from_numpy(head.T.copy()))
