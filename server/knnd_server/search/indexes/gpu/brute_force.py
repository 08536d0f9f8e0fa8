"""Tiled float32 distance matrices in plain PyTorch: L1 or L2, on any device."""

import numpy as np
import torch

from knnd_server.search.indexes import rounding
from knnd_server.search.indexes.base import Candidates
from knnd_server.search.indexes.gpu.chunks import Batch, Chunk, Pending

_MOST_PAIRS = 1 << 30  # cdist launches a block for each, and fails past 2^31


def _product_error(device: torch.device, dimensions: int) -> float:
    """A program that embeds knnd may have told torch to multiply float32 in fewer bits."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    errors = {"none": 0.0, "ieee": 0.0, "tf32": 2.0**-8}
    return rounding.float32_error(dimensions) + errors.get(backend.matmul.fp32_precision, 2.0**-5)


def search(chunk: Chunk, batch: Batch) -> Pending:
    queries, dimensions, width = batch.values, batch.values.shape[1], batch.kept
    step = max(min(batch.work_bytes // 8, _MOST_PAIRS) // len(queries), 1)
    best = queries.new_empty((len(queries), 0))
    rows = queries.new_empty((len(queries), 0), dtype=torch.int64)
    for first in range(0, len(chunk), step):
        values = chunk.values[first : first + step]
        squares = chunk.squares[first : first + len(values)]
        if batch.power == 1:
            scores = torch.cdist(queries, values, p=1).masked_fill_(squares.isinf(), torch.inf)
        else:
            if chunk.codes is not None:
                own = torch.linalg.vector_norm(values, dim=1).square_()
                squares = own.masked_fill_(squares.isinf(), torch.inf)
            scores = torch.addmm(squares, queries, values.T, alpha=-2)
        lowest, places = scores.topk(min(width, len(values)), largest=False, sorted=False)
        best, rows = torch.cat([best, lowest], 1), torch.cat([rows, places + first], 1)
        best, places = best.topk(min(width, best.shape[1]), largest=False)
        rows = rows.gather(1, places)
    best, rows = batch.card.download(best), batch.card.download(rows.int())
    start, squared, power = chunk.first, batch.squares[:, None], batch.power
    error = _product_error(queries.device, dimensions)

    def result() -> Candidates:
        found = best.numpy().astype(np.float64)
        if power == 1:
            bounds = rounding.direct_floors(found, squared, dimensions, power)
        else:
            bounds = rounding.l2_floors(found + squared, squared, error)
        whole = found.shape[1] < width  # the chunk has no other rows
        floors = np.full(len(found), np.inf) if whole else bounds[:, -1].copy()
        listed = np.where(np.isinf(found), np.int32(-1), rows.numpy() + start)
        return Candidates(listed, floors, bounds=rounding.down(bounds))

    return result
