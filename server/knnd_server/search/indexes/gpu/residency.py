"""Where a card's points are: as many as fit stay on it, and the rest stream through."""

import contextlib
import time
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from knnd_server.search.indexes.gpu.card import Card
from knnd_server.search.indexes.gpu.chunks import PADDING, Chunk
from knnd_server.search.indexes.gpu.codes import Coder
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL
from knnd_server.workspace import PIECE_BYTES, Kept

_RETRY_SECONDS = 2.0  # between looks for room on the card


@dataclass(frozen=True)
class _OnHost:
    first: int
    values: Tensor
    memory: Kept


def _fill(out: Tensor, points: Points, first: int) -> None:
    def block(part: slice) -> None:
        rows = points[first + part.start : first + part.stop]
        points.scaler.transform_into(rows, out.numpy()[part])

    POOL.map_blocks(block, len(out), points.chunk_rows, least=1024)


def _release(card: Card, *lists: list[Any]) -> None:
    for each in lists:
        each.clear()
    card.release()


class Residency:
    """Not safe to call from two threads at once."""

    def __init__(self, card: Card, points: Points, rows: range, coder: Coder | None) -> None:
        self._card, self.coder, self._dimensions = card, coder, points.dimensions
        self._row_bytes = 4 * points.dimensions + 4 + (2 * coder.columns if coder else 0)
        self._resident: list[Chunk] = []
        self._on_host: list[_OnHost] = []
        self._next_look = 0.0
        weakref.finalize(self, _release, card, self._resident, self._on_host).atexit = False
        step = max(card.chunk_bytes // (4 * points.dimensions), 1)
        for first in rows[::step]:
            count = min(step, rows.stop - first)
            with contextlib.suppress(torch.OutOfMemoryError):
                if count * self._row_bytes <= card.room():
                    self._resident.append(self._uploaded(points, first, count))
                    continue
            self._on_host.append(self._blank(first, count))
            _fill(self._on_host[-1].values, points, first)
        card.mark()()

    @property
    def streams(self) -> bool:
        return bool(self._on_host)

    @property
    def may_restore(self) -> bool:
        return self.streams and time.monotonic() >= self._next_look

    def _uploaded(self, points: Points, first: int, count: int) -> Chunk:
        """A piece at a time, so that the host never holds a second copy."""
        card, step = self._card, max(PIECE_BYTES // (4 * self._dimensions), 1)
        values = torch.empty((count, self._dimensions), dtype=torch.float32, device=card.where)
        staged = card.host_tensor((min(step, count), self._dimensions), torch.float32)
        for start in range(0, count, step):
            _fill(piece := staged[: count - start], points, first + start)
            values[start : start + step] = piece
        return Chunk.of(first, values, self.coder)

    def _blank(self, first: int, count: int) -> _OnHost:
        # torch rounds pinned memory up to a power of two.
        memory = Kept(1 << (4 * count * self._dimensions - 1).bit_length())
        values = self._card.host_tensor((count, self._dimensions), torch.float32)
        return _OnHost(first, values, memory)

    def evict(self) -> bool:
        """Moves one chunk to the host, if there is any on the card."""
        if not self._resident:
            return False
        moved = self._blank(self._resident[-1].first, len(self._resident[-1]))
        moved.values.copy_(self._resident.pop().values)
        self._on_host.append(moved)
        self._next_look = time.monotonic() + 15 * _RETRY_SECONDS
        return True

    def restore(self) -> None:
        """Moves chunks to the card where there is room again, as when an old index has gone."""
        if not self.may_restore:
            return
        card, before = self._card, len(self._on_host)
        self._next_look = time.monotonic() + _RETRY_SECONDS
        with contextlib.suppress(torch.OutOfMemoryError):
            while self._on_host and len(self._on_host[-1].values) * self._row_bytes <= card.room():
                first, values = self._on_host[-1].first, card.upload(self._on_host[-1].values)
                self._resident.append(Chunk.of(first, values, self.coder))
                self._on_host.pop()
        if len(self._on_host) < before:
            card.mark()()
            card.release()

    def chunks(self, work_bytes: int) -> Generator[Chunk]:
        """All of them, on the card. A streamed one is copied while the one before is searched."""
        yield from self._resident
        step = max(work_bytes // 2 // self._row_bytes // PADDING, 1) * PADDING
        ready = None
        for each in self._on_host:
            for start in range(0, len(each.values), step):
                with self._card.arriving(each.values[start : start + step]) as values:
                    if ready is not None:
                        yield ready
                ready = Chunk.of(each.first + start, values, self.coder)
        if ready is not None:
            yield ready
