"""How large each index's parts are made. Builds follow these rules, and so do memory estimates."""

import math

from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.kernels.isa import ISA

ALWAYS_BOXES, EVER_BOXES, MAX_NORM_BOXES = 5, 20, 128  # dimensions
_WIDE_BOXES_VALUES = 1 << 23
LEAST_TUNED = 2048  # points; fewer cannot spare queries, and are quick to search exactly
PCA_SAMPLE = 16_384
FAISS_SAMPLE = 4096
GRAPH_DEGREE = 32
LEAST_GRAPH_POINTS, LEAST_GRAPH_VALUES = 100_000, 1 << 24


def ivf_lists(count: int, spec: IndexSpec) -> int:
    """Small lists waste slots, but let approximate search skip more."""
    factor, least = (1.7, 96) if spec.approximate else (0.9, 6 * ISA.tile)
    return min(round(factor * math.sqrt(count)), count // least)


def ivf_sample(dimensions: int) -> int:
    """The most rows that the IVF scan trains on."""
    return max((1 << 24) // dimensions, 64)


def worth_pca(count: int, dimensions: int) -> bool:
    """Rotating a query costs about as much as scanning 4 x dimensions points. Past 2,048
    dimensions, finding principal directions takes too long.
    """
    return 32 < dimensions <= min(2048, count / 16)


def lsh_bits(dimensions: int, asked: int) -> int:
    return -(-(asked or min(max(2 * dimensions, 256), 1024)) // 8) * 8


def faiss_lists(count: int, asked: int) -> int:
    return max(min(asked or round(2 * math.sqrt(count)), count // 40), 1)


def hnsw_links(asked: int) -> int:
    return max(asked or 24, 2)


def tries_boxes(count: int, dimensions: int, power: float) -> bool:
    """A weighted or guided table fills few of its dimensions, and the L1 grid is coarse for it."""
    wide = power == 1 and dimensions <= MAX_NORM_BOXES and count * dimensions <= _WIDE_BOXES_VALUES
    return wide or dimensions <= EVER_BOXES
