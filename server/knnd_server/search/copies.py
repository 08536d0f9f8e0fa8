"""Finds heavy duplication. Past its first k copies, a point can be nobody's neighbour."""

import numpy as np

from knnd.values import Array
from knnd_server.search.points import Points

_SAMPLE = 2048
_WORTHWHILE = 0.05  # the share of a sample that repeats within it


def _hashes(points: Points) -> Array:
    words = np.dtype(f"u{min(points.values.itemsize, 4)}")
    factors = np.random.default_rng(0).integers(
        2**63, size=points.values[:1].nbytes // words.itemsize, dtype=np.uint64
    )
    return np.concatenate([part.values.view(words) @ factors for part in points.blocks()])


def copy_ranks(points: Points) -> Array | None:
    """For each row, how many earlier ones equal it. None where too few do to matter."""
    sample = points.sample(min(_SAMPLE, points.block))
    if len(np.unique(_hashes(sample))) > (1 - _WORTHWHILE) * len(sample):
        return None
    order = _hashes(points).argsort(kind="stable")
    new = np.ones(len(order), np.bool_)
    for first in range(0, len(order), points.block):  # equal hashes are only a hint
        rows = points.values[order[first : first + points.block + 1]]
        new[first + 1 : first + len(rows)] = (rows[1:] != rows[:-1]).any(axis=1)
    places, ranks = np.arange(len(order)), np.empty(len(order), np.int32)
    ranks[order] = places - np.maximum.accumulate(places * new)
    return ranks
