"""Chooses the `screen` kernel's launch settings: the quickest on this card that prove right."""

import functools
import logging
import time

import torch
from triton.runtime.errors import OutOfResources

from knnd_server.search.indexes.gpu import fused, self_check
from knnd_server.search.indexes.gpu.card import Card
from knnd_server.search.indexes.gpu.chunks import padded
from knnd_server.search.indexes.gpu.fused import Launch

_log = logging.getLogger(__name__)


def candidates(columns: int) -> list[Launch]:
    """The last fits the 99 KB of shared memory that the smallest cards have."""
    if columns in (64, 128):
        return [Launch(256, 128, columns, 16, 3), Launch(128, 128, columns, 8, 2)]
    return [Launch(256, 128, 64, 8, 4), Launch(128, 128, 64, 8, 3)]


def _seconds(card: Card, columns: int, launch: Launch) -> float:
    """The kernel's time does not depend on the data, so long as that is not all zeros."""
    rows = padded(card.multiprocessors * (1 << 18) // columns)
    codes = torch.linspace(-99, 99, 977, dtype=torch.float16, device=card.where)
    codes = codes.repeat(rows * columns // 977 + 1)[: rows * columns].view(rows, columns)
    squares, best = codes.new_zeros(rows, dtype=torch.float32), float("inf")
    count = min(10 * card.multiprocessors, rows)
    for _ in range(3):  # the first compiles
        card.mark()()
        start = time.perf_counter()
        fused.screen(card, launch, (codes, squares), (codes[:count], squares[:count]))
        card.mark()()
        best = min(best, time.perf_counter() - start)
    return best


def _quickest_first(card: Card, columns: int) -> list[Launch]:
    times = {}
    for launch in candidates(columns):
        try:
            times[launch] = _seconds(card, columns, launch)
        except OutOfResources:
            continue
    return sorted(times, key=times.__getitem__)


@functools.cache
def best_launch(card: Card, columns: int) -> Launch | None:
    """None where the kernels fail. Running out of memory is raised, and so not remembered."""
    try:
        launch, *_ = _quickest_first(card, columns)
        self_check.check(card, columns, launch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _log.warning(
            "the Triton kernels are not used on %s, and plain PyTorch is: %r", card.where, error
        )
        return None
    _log.info("%s screens %d columns with %s", card.name, columns, launch)
    return launch
