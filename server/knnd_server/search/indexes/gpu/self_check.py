"""The Triton kernels' self-check: before their first use, they are compared with float64."""

import numpy as np
import torch

from knnd_server.search.indexes.gpu import fused
from knnd_server.search.indexes.gpu.card import Card
from knnd_server.search.indexes.gpu.chunks import Batch, Chunk
from knnd_server.search.indexes.gpu.codes import Coder

_DISTINCT, _K, _WIDTH = 2048, 10, 400
_LEAST_TILES = 6  # for each program: more than any launch has stages


def _check_keys(
    card: Card, launch: fused.Launch, chunk: Chunk, queries: Chunk, error: float
) -> None:
    """On so many copies of the points that every program loops, on a card of any size."""
    assert chunk.codes is not None and queries.codes is not None
    count = len(queries)
    copies = -(-fused.programs(card, 1) * _LEAST_TILES * launch.points // _DISTINCT)
    points = chunk.codes.repeat(copies, 1), chunk.squares.repeat(copies)
    found = fused.screen(card, launch, points, (queries.codes[:count], queries.squares[:count]))
    keys = found.cpu().numpy().reshape(count, copies, -1)

    own, other = (codes.cpu().double().numpy() for codes in (queries.codes[:count], chunk.codes))
    sizes = (own**2).sum(axis=1)[:, None] + (other**2).sum(axis=1)
    true = (sizes - 2 * own @ other.T).reshape(count, 1, -1, fused.GROUP).min(axis=3)
    doubt = error * sizes.max()
    if (
        (true + doubt < fused.key_values(keys)) | (true - doubt > fused.key_values(keys + 1))
    ).any():
        raise ArithmeticError("its scores are farther from float64's than its error bound allows")


def check(card: Card, columns: int, launch: fused.Launch) -> None:
    """Raises an error unless the kernels work, at these settings and for codes this wide."""
    count, coder = min(4 * card.multiprocessors, launch.queries - 3), Coder(columns, 16.0)
    both = np.random.default_rng(0).uniform(-1, 1, (_DISTINCT + count, columns)).astype(np.float32)
    values = card.upload(torch.from_numpy(both))
    chunk, queries = (Chunk.of(0, part, coder) for part in (values[:_DISTINCT], values[_DISTINCT:]))
    _check_keys(card, launch, chunk, queries, coder.error)

    points, asked = np.split(both.astype(np.float64), [_DISTINCT])
    batch = Batch(card, queries.values, (asked**2).sum(axis=1), 2, _K, _WIDTH, 1 << 26)
    pending = fused.search(chunk, batch, coder, launch)
    card.mark()()
    found, proven = pending(), 0
    distances = np.sqrt(batch.squares[:, None] + (points**2).sum(axis=1) - 2 * asked @ points.T)
    for true, rows, bounds, floor in zip(
        distances, found.rows, found.bounds, found.floors, strict=True
    ):
        listed = rows >= 0
        if (bounds[listed] > true[rows[listed]]).any() or np.delete(
            true, rows[listed]
        ).min() < floor:
            raise ArithmeticError("its bounds disagree with float64 brute force")
        proven += floor > np.sort(true)[_K - 1]
    if proven < count // 2:
        raise ArithmeticError("it finds too few of the neighbours that float64 brute force finds")
