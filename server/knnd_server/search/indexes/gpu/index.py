"""The `torch` index: points spread over cards, and searched within each one's memory."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from knnd.errors import Overloaded
from knnd.values import Array
from knnd_server.cancellation import acquired, check_cancelled
from knnd_server.search.indexes.base import Candidates, IndexSpec, IndexState, PruningIndex
from knnd_server.search.indexes.gpu import brute_force
from knnd_server.search.indexes.gpu.card import Card, cards_named
from knnd_server.search.indexes.gpu.chunks import PADDING, Batch, Chunk, Pending
from knnd_server.search.indexes.gpu.codes import Coder, choose_coder
from knnd_server.search.indexes.gpu.residency import Residency
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL

_log = logging.getLogger(__name__)
_LEAST_WORK = 1 << 16
_FUSED_K = 2048
_OVERLAPPED = 1024  # queries; with fewer, a block's launches take the host longer than the card


@contextlib.contextmanager
def _on_the_pools_threads() -> Iterator[None]:
    """A program that embeds knnd keeps its own setting for its own work."""
    before, wanted = torch.get_num_threads(), POOL.openmp_threads()
    if wanted == before:
        yield
        return
    torch.set_num_threads(wanted)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _has_kernels(card: Card, columns: int) -> bool:
    """Where memory is too short to tell, a later search finds out."""
    try:
        from knnd_server.search.indexes.gpu import launches

        return launches.best_launch(card, columns) is not None
    except ImportError as error:
        _log.warning("plain PyTorch is used on %s, since Triton is missing: %s", card.where, error)
        return False
    except torch.OutOfMemoryError:
        return True


class _Share:
    """One card's share of the points. Threads take turns to queue work, and wait for it apart."""

    def __init__(self, card: Card, points: Points, rows: range, coder: Coder | None) -> None:
        self._card, self._lock = card, threading.Lock()
        with self._working():
            if not (coder and card.runs_kernels and _has_kernels(card, coder.columns)):
                coder = None
            elif coder.directions is not None:
                coder = dataclasses.replace(coder, directions=coder.directions.to(card.where))
            self.residency = Residency(card, points, rows, coder)
        self._coder = coder

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        card = self._card
        threads = _on_the_pools_threads if card.where.type == "cpu" else contextlib.nullcontext
        plain = torch.autocast(card.where.type, enabled=False)
        with acquired(self._lock), card.selected(), plain, threads():
            yield

    def settle(self) -> bool:
        if self.residency.may_restore:
            with self._working():
                self.residency.restore()
        return not self.residency.streams

    def start(self, batch: Batch, allowed: Tensor | None) -> Pending:
        """From tensors on the host. Short of memory, it works in smaller tiles, and then keeps
        fewer points on the card.
        """
        card, work_bytes = self._card, self._card.work_bytes
        with self._working():
            self.residency.restore()
            while True:
                with contextlib.suppress(torch.OutOfMemoryError):
                    values = card.upload(batch.values)
                    own = dataclasses.replace(
                        batch, card=card, values=values, work_bytes=work_bytes
                    )
                    return self._start(own, None if allowed is None else card.upload(allowed))
                if work_bytes > _LEAST_WORK << 8 or not self.residency.evict():
                    work_bytes //= 2
                if work_bytes < _LEAST_WORK:
                    raise Overloaded(f"{card.where} has no free memory")
                _log.warning("%s ran out of memory; trying in %d bytes", card.where, work_bytes)

    def _start(self, batch: Batch, allowed: Tensor | None) -> Pending:
        with contextlib.closing(self.residency.chunks(batch.work_bytes)) as chunks:
            pending = [self._start_chunk(chunk.only(allowed), batch) for chunk in chunks]
        wait, width = self._card.mark(), batch.kept

        def result() -> Candidates:
            wait()
            found = [Candidates.stack([read() for read in parts]) for parts in pending]
            return Candidates.merge(found, width)

        return result

    def _start_chunk(self, chunk: Chunk, batch: Batch) -> list[Pending]:
        """For consecutive queries."""
        check_cancelled()
        # Where widening once has not helped, the codes are too coarse for this query.
        if self._coder and batch.k <= _FUSED_K and batch.width <= 8 * PruningIndex.width(batch.k):
            from knnd_server.search.indexes.gpu import fused, launches

            try:
                if launch := launches.best_launch(self._card, self._coder.columns):
                    step = max(batch.work_bytes // fused.query_bytes(chunk, batch, self._coder), 1)
                    parts = (batch[at : at + step] for at in range(0, len(batch.squares), step))
                    return [fused.search(chunk, part, self._coder, launch) for part in parts]
            except torch.OutOfMemoryError:
                if batch.work_bytes > _LEAST_WORK << 8:
                    raise
            except Exception:
                _log.exception(
                    "a Triton kernel failed on %s; using plain PyTorch", batch.card.where
                )
                self._coder = None
        return [brute_force.search(chunk, batch)]


class TorchIndex(PruningIndex):
    own_threads = True

    def __init__(
        self, points: Points, spec: IndexSpec, saved: IndexState | None, cards: Sequence[Card] = ()
    ) -> None:
        cards = (cards or cards_named(spec.device))[: len(points)]
        self._scaler, self._card = points.scaler, cards[0]
        wanted = points.metric.power == 2 and any(card.runs_kernels for card in cards)
        coder = choose_coder(points) if wanted else None
        ends = [len(points) * at // len(cards) for at in range(len(cards) + 1)]
        self._shares = [
            _Share(card, points, range(first, last), coder)
            for card, first, last in zip(cards, ends, ends[1:], strict=False)
        ]
        if self._card.where.type == "cpu":
            self.max_batch, self.values_per_second = 1024, 2e9
        else:
            self.max_batch, self.values_per_second = 16384, 1e13 if coder else 1e11

    @property
    def overlapped(self) -> int:
        """Each call streams the points anew, so where they stream, calls should be few."""
        streams = any(share.residency.streams for share in self._shares)
        return 0 if streams or self._card.where.type == "cpu" else _OVERLAPPED

    def settle(self) -> bool:
        return all([share.settle() for share in self._shares])  # noqa: C419

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        card, mask = self._card, None
        scaled = card.host_tensor((len(queries), queries.dimensions), torch.float32)
        squares = self._scaler.transform_into(queries, scaled.numpy())
        if len(allowed):
            mask = card.host_tensor((len(allowed) + PADDING,), torch.bool)
            mask.numpy()[: len(allowed)], mask.numpy()[len(allowed) :] = allowed, False
        batch = Batch(card, scaled, squares, queries.metric.power, k, width, card.work_bytes)
        pending = [share.start(batch, mask) for share in self._shares]
        merged = Candidates.merge([result() for result in pending], batch.kept)
        return Candidates(merged.rows, merged.floors, 1 / self._scaler.scale, merged.bounds)
