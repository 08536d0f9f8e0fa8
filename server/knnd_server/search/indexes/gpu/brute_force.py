"""Tiled float32 distance matrices in plain PyTorch: L1 or L2, on any device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knnd.values import Array
from knnd_server.search.indexes import rounding
from knnd_server.search.indexes.base import Candidates, PruningIndex
from knnd_server.search.indexes.gpu.chunks import Chunk


@dataclass(frozen=True)
class Batch:
    """Scaled queries, and what to find for them."""

    values: Tensor
    squares: Array
    power: float
    k: int
    width: int
    work_bytes: int
    """What a search may allocate at once."""

    @property
    def kept(self) -> int:
        """How many rows to return once they are ranked in float32: few, until a search widens."""
        widened = self.width > PruningIndex.width(self.k)
        return self.width if widened else min(self.width, 2 * self.k + 8)


def _product_error(device: torch.device, dimensions: int) -> float:
    """A program that embeds knnd may have told torch to multiply float32 in fewer bits."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    errors = {"none": 0.0, "ieee": 0.0, "tf32": 2.0**-8}
    return rounding.float32_error(dimensions) + errors.get(backend.matmul.fp32_precision, 2.0**-5)


def search(chunk: Chunk, batch: Batch) -> Candidates:
    queries, dimensions = batch.values, batch.values.shape[1]
    width = batch.kept
    step = max(batch.work_bytes // (8 * len(queries)), 1)
    best = queries.new_empty((len(queries), 0))
    rows = chunk.rows.new_empty((len(queries), 0))
    for first in range(0, len(chunk), step):
        tile = chunk[first : first + step]
        if batch.power == 1:
            scores = torch.cdist(queries, tile.values, p=1)
            scores.masked_fill_(tile.squares.isinf(), torch.inf)
        else:
            scores = torch.addmm(tile.squares, queries, tile.values.T, alpha=-2)
        lowest, places = scores.topk(min(width, len(tile)), largest=False, sorted=False)
        best, rows = torch.cat([best, lowest], 1), torch.cat([rows, tile.rows[places]], 1)
        best, places = best.topk(min(width, best.shape[1]), largest=False)
        rows = rows.gather(1, places)
    found, listed = best.cpu().numpy().astype(np.float64), rows.cpu().numpy()
    squares = batch.squares[:, None]
    if batch.power == 1:
        bounds = rounding.direct_floors(found, squares, dimensions, batch.power)
    else:
        error = _product_error(queries.device, dimensions)
        bounds = rounding.l2_floors(found + squares, squares, error)
    whole = found.shape[1] < width  # the chunk has no other rows
    floors = np.full(len(found), np.inf) if whole else bounds[:, -1]
    listed = np.where(np.isinf(found), np.int32(-1), listed)
    return Candidates(listed, floors, bounds=rounding.down(bounds))
