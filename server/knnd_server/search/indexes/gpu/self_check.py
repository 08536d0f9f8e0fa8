"""The Triton kernel's self-check: on first use, it is compared with float64 brute force."""

import functools
import logging

import numpy as np
import torch

from knnd_server.search.indexes.gpu.brute_force import Batch
from knnd_server.search.indexes.gpu.chunks import Chunk, upload

_log = logging.getLogger(__name__)
_POINTS, _K, _WIDTH = 2048, 10, 320


def _check(device: torch.device, dimensions: int, count: int) -> None:
    from knnd_server.search.indexes.gpu import fused

    random = np.random.default_rng(count)
    both = random.uniform(-1, 1, (_POINTS + count, dimensions)).astype(np.float32)
    wide = both.astype(np.float64)
    squares = (wide**2).sum(axis=1)
    arrays = np.arange(_POINTS, dtype=np.int32), both, squares.astype(np.float32)
    chunk = Chunk(*(upload(array[:_POINTS], device) for array in arrays))
    batch = Batch(upload(both[_POINTS:], device), squares[_POINTS:], 2, _K, _WIDTH, 1 << 26)

    # At the median, many scores lie close to the threshold, so even a few lost bits would show.
    scores = squares[:_POINTS] - 2 * wide[_POINTS:] @ wide[:_POINTS].T
    thresholds = np.median(scores, axis=1).astype(np.float32)
    launcher = fused.Launcher(chunk, batch.values)
    owners, places, _ = launcher.collect(upload(thresholds, device), _POINTS)
    passed = np.zeros(scores.shape, bool)
    passed[owners.cpu().numpy(), places.cpu().numpy()] = True
    doubt = fused.half_error(dimensions)[0] * (squares[_POINTS:, None] + squares[:_POINTS])
    excess = scores - thresholds[:, None]
    if ((passed != (excess <= 0)) & (np.abs(excess) > doubt)).any():
        raise ArithmeticError("its scores are farther from float64's than its error bound allows")

    found = fused.search(chunk, batch)
    proven = 0
    for q, query in enumerate(wide[_POINTS:]):
        rows, bounds, floor = found.rows[q], found.bounds[q], found.floors[q]
        true = np.linalg.norm(wide[:_POINTS] - query, axis=1)
        listed = rows >= 0
        left_out = np.delete(true, rows[listed])
        if (bounds[listed] > true[rows[listed]]).any() or left_out.min() < floor:
            raise ArithmeticError("its bounds disagree with float64 brute force")
        proven += floor > np.sort(true)[_K - 1]
    if proven < count // 2:
        raise ArithmeticError("it finds too few of the neighbours that float64 brute force finds")


@functools.cache
def kernel_works(device: torch.device, dimensions: int) -> bool:
    """Tried once for each device and width of row, since each is compiled apart."""
    try:
        for count in (8, 40):  # both sizes of query block
            _check(device, dimensions, count)
    except Exception as error:
        _log.warning("the Triton kernel is not used on %s, and plain PyTorch is: %r", device, error)
        return False
    return True
