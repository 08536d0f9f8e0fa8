"""Searches a chunk with the Triton kernel, and refines its survivors on the device."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knnd_server.search.indexes import rounding
from knnd_server.search.indexes.base import Candidates
from knnd_server.search.indexes.gpu import kernel
from knnd_server.search.indexes.gpu.brute_force import Batch
from knnd_server.search.indexes.gpu.chunks import HALF_SCALE, Chunk, halved

_SAMPLED = 8  # one point in this many sets the thresholds. Chunks are in random order.
_PASSING = 5  # a threshold lets in about one row for each this many of a search's width
_ROOM = 4  # the error bound lets in more, so there is room for this many times the width
_WORDS = kernel.POINTS // kernel.WORD


def half_error(dimensions: int) -> tuple[float, float]:
    """Of a squared distance from float16 codes: relative to |q|^2 + |x|^2, and absolute.

    Rounding q and x costs 2^-11 each. Tensor cores truncate their sums, so each term is allowed
    2^-22. A coordinate under float16's normal range may be flushed to zero, which loses 2^-27 of
    the query's largest coordinate, or 2^-28 of the points' range.
    """
    relative = 1.01 * 2.0**-10 + (dimensions + 16) * 2.0**-22 + math.sqrt(dimensions) * 2.0**-26
    return relative + 2.0**-14, dimensions * 2.0**-41


def _programs(device: torch.device) -> int:
    """Enough to keep every multiprocessor busy."""
    if device.type != "cuda":
        return 2
    return 2 * int(torch.cuda.get_device_properties(device).multi_processor_count)


class Launcher:
    """The kernel's arguments for one batch on one chunk."""

    def __init__(self, chunk: Chunk, queries: Tensor) -> None:
        self._chunk, self._count = chunk.with_halves(), len(queries)
        self._block = min(kernel.LAUNCHES) if len(queries) <= 32 else max(kernel.LAUNCHES)
        padded = torch.nn.functional.pad(queries, (0, 0, 0, -len(queries) % self._block))
        # Each query gets a power of two of its own, so that none leaves float16's range.
        largest = padded.abs().amax(1).clamp(min=2.0**-60)
        powers = largest / torch.frexp(largest).mantissa
        self._codes = halved(padded, HALF_SCALE / powers[:, None])
        self._factors = powers * (-2 / HALF_SCALE**2)
        self._blocks = len(padded) // self._block

    def _splits(self, tiles: int, least: int) -> int:
        return min(max(-(-_programs(self._codes.device) // self._blocks), least), tiles)

    def _launch(
        self, tiles: int, splits: int, thresholds: Tensor, *outputs: Any, room: int
    ) -> None:
        kernel.score_tiles[self._blocks, splits](
            *(self._codes, self._factors, thresholds, self._chunk.halves, self._chunk.squares),
            *(*outputs, self._count, tiles, room),
            COLLECT=room > 0,
            COLUMNS=self._codes.shape[1],
            QUERIES=self._block,
            POINTS=kernel.POINTS,
            DEPTH=kernel.DEPTH,
            **kernel.LAUNCHES[self._block],
        )

    def sample(self, width: int) -> Tensor:
        """For each query, a score that about width / _PASSING of the chunk's rows lie under."""
        whole = len(self._chunk) // kernel.POINTS
        tiles = -(-whole // _SAMPLED)
        rank = max(math.ceil(width * tiles / (_PASSING * whole)), 1)
        splits = self._splits(tiles, least=-(-4 * rank // kernel.POINTS))
        lowest = self._factors.new_empty((self._count, splits * kernel.POINTS))
        self._launch(tiles, splits, self._factors, lowest, None, None, room=0)
        return lowest.topk(min(rank, lowest.shape[1]), largest=False).values[:, -1]

    def collect(self, thresholds: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """The (query, place) pairs that pass, in order of query, and the queries that lost some."""
        tiles, device = len(self._chunk) // kernel.POINTS, thresholds.device
        splits = self._splits(tiles, least=1)
        room = 3 * most // 2 // (splits * _WORDS) + 8
        lists = torch.zeros((self._count, splits * _WORDS * room), dtype=torch.int64, device=device)
        lengths = torch.empty((self._count, splits * _WORDS), dtype=torch.int32, device=device)
        padded = torch.nn.functional.pad(thresholds, (0, len(self._codes) - self._count))
        self._launch(tiles, splits, padded, None, lists, lengths, room=room)
        owners, slots = lists.nonzero(as_tuple=True)
        entries = lists[owners, slots]
        flags = entries.int()[:, None] & (1 << torch.arange(kernel.WORD, device=device)).int()
        entry, bit = flags.nonzero(as_tuple=True)
        return owners[entry], (entries[entry] >> 32) * kernel.WORD + bit, (lengths > room).any(1)


def _refined(chunk: Chunk, batch: Batch, owners: Tensor, places: Tensor) -> Tensor:
    """float32 distances by direct differences."""
    step = max(batch.work_bytes // (12 * batch.values.shape[1]), 1)
    pieces = zip(owners.split(step), places.split(step), strict=True)  # type: ignore[no-untyped-call]
    return torch.cat([(chunk.values[x] - batch.values[q]).norm(dim=1) for q, x in pieces])


def search(chunk: Chunk, batch: Batch) -> Candidates:
    count, dimensions = batch.values.shape
    device, launcher = batch.values.device, Launcher(chunk, batch.values)
    (error, lost), most = half_error(dimensions), _ROOM * batch.width
    squares = torch.from_numpy(batch.squares).to(device)
    # The margin is what `l2_floors` takes off, twice: so the floor clears the sampled row.
    sampled = (launcher.sample(batch.width) + squares).clamp(min=0)
    margin = 4.6 * error * squares + 10.2 * error * sampled + 2.1 * lost
    thresholds = (sampled + margin - squares).float().clamp(max=1e37)
    owners, places, overflowed = launcher.collect(thresholds, most)

    sizes = torch.bincount(owners, minlength=count)
    ranks = torch.arange(len(owners), device=device) - (sizes.cumsum(0) - sizes)[owners]
    fits = ranks < most
    owners, places, ranks = owners[fits], places[fits], ranks[fits]
    shape = count, max(min(int(sizes.max()), most), 1)
    distances = torch.full(shape, torch.inf, device=device)
    rows = torch.full(shape, -1, dtype=torch.int32, device=device)
    distances[owners, ranks] = _refined(chunk, batch, owners, places)
    rows[owners, ranks] = chunk.rows[places]
    # Few survivors can matter now, so only those travel back. The last one sets a floor.
    distances, order = distances.topk(min(batch.kept, shape[1]), largest=False)

    found, listed = distances.cpu().numpy().astype(np.float64), rows.gather(1, order).cpu().numpy()
    bounds = rounding.direct_floors(found, batch.squares[:, None], dimensions, power=2)
    last = thresholds.cpu().numpy() + batch.squares
    floors = rounding.l2_floors(last, batch.squares, error, lost)
    if shape[1] > batch.kept:
        floors = np.minimum(floors, bounds[:, -1])
    floors[(overflowed | (sizes > most)).cpu().numpy()] = 0
    return Candidates(listed, floors, bounds=rounding.down(bounds))
