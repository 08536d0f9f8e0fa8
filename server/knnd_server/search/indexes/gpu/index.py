"""The `torch` index: points spread over devices, and searched within each one's memory."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from knnd.errors import Overloaded
from knnd.values import Array
from knnd_server.search.indexes.base import Candidates, IndexSpec, IndexState, PruningIndex
from knnd_server.search.indexes.gpu import brute_force, self_check
from knnd_server.search.indexes.gpu.brute_force import Batch
from knnd_server.search.indexes.gpu.chunks import PADDING, Chunk, streamed, upload
from knnd_server.search.points import Points, Scaler
from knnd_server.search.threads import POOL

_log = logging.getLogger(__name__)
_LEAST_WORK = 1 << 16
_FUSED_WIDTH = 1 << 15
_BYTES_PER_CANDIDATE = 256  # the kernel's lists, and decoding them


@dataclass(frozen=True)
class Device:
    """A device, and how much of its memory an index may use."""

    where: torch.device
    resident_bytes: int
    work_bytes: int
    fused: bool

    @classmethod
    def named(cls, name: str) -> list["Device"]:
        if name == "cpu":
            return [cls(torch.device("cpu"), 1 << 62, 1 << 26, fused=False)]
        numbers = [int(name[5:])] if ":" in name else range(torch.cuda.device_count())
        free = {torch.device("cuda", n): torch.cuda.mem_get_info(n)[0] for n in numbers}
        return [cls(gpu, n * 6 // 10, min(n // 8, 1 << 32), fused=True) for gpu, n in free.items()]


def _chunk(points: Points, scaler: Scaler, rows: Array) -> Chunk:
    values = np.zeros((len(rows) + -len(rows) % PADDING, points.dimensions), np.float32)
    squares = np.full(len(values), np.inf, np.float32)

    def fill(block: slice) -> None:
        values[block], squares[block] = scaler.transform(points[rows[block]])

    POOL.map_blocks(fill, len(rows), points.chunk_rows)
    padded = np.pad(rows.astype(np.int32), (0, len(values) - len(rows)))
    return Chunk(*map(torch.from_numpy, (padded, values, squares)))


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


class _DevicePoints:
    """One device's points: as many as fit stay on it, and the rest stream through."""

    def __init__(self, device: Device, points: Points, scaler: Scaler, rows: Array) -> None:
        self._where, self._work_bytes = device.where, device.work_bytes
        self._row_bytes = 6 * points.dimensions + 136
        self._lock = threading.Lock()
        self._resident: list[Chunk] = []
        self._streamed: list[Chunk] = []
        with self._selected(), _on_the_pools_threads():
            wanted = device.fused and points.metric.power == 2
            self._fused = wanted and self_check.kernel_works(self._where, points.dimensions)
            room, step = device.resident_bytes, self._chunk_rows(device.work_bytes * 2)
            for first in range(0, len(rows), step):
                chunk = _chunk(points, scaler, rows[first : first + step])
                room -= len(chunk) * self._row_bytes
                try:
                    if room >= 0:
                        moved = chunk.to(self._where)
                        self._resident.append(moved.with_halves() if self._fused else moved)
                        continue
                except torch.OutOfMemoryError:
                    room = -1
                self._streamed.append(chunk.on_host(pinned=self._where.type == "cuda"))

    def _selected(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the thread's current device."""
        on_gpu = self._where.type == "cuda"
        return torch.cuda.device(self._where) if on_gpu else contextlib.nullcontext()

    def _chunk_rows(self, size: int) -> int:
        return max(size // self._row_bytes // PADDING, 1) * PADDING

    def search(
        self, scaled: Array, squares: Array, power: float, k: int, width: int, allowed: Array
    ) -> Candidates:
        with self._lock, self._selected(), torch.autocast(self._where.type, enabled=False):
            while True:
                with contextlib.suppress(torch.OutOfMemoryError):
                    mask = upload(allowed.copy(), self._where) if len(allowed) else None
                    step = max(self._work_bytes // (_BYTES_PER_CANDIDATE * width), 1)
                    spans = (slice(first, first + step) for first in range(0, len(scaled), step))
                    wanted = power, k, width, self._work_bytes
                    batches = [
                        Batch(upload(scaled[s], self._where), squares[s], *wanted) for s in spans
                    ]
                    return self._search(batches, mask)
                self._make_room()

    def _search(self, batches: list[Batch], mask: torch.Tensor | None) -> Candidates:
        step = self._chunk_rows(self._work_bytes // 2)
        pieces = (c[at : at + step] for c in self._streamed for at in range(0, len(c), step))
        found = [
            Candidates.stack([self._search_chunk(chunk.only(mask), batch) for batch in batches])
            for chunk in itertools.chain(self._resident, streamed(pieces, self._where))
        ]
        return Candidates.merge(found, batches[0].width)

    def _search_chunk(self, chunk: Chunk, batch: Batch) -> Candidates:
        # Where widening once has not helped, half precision is too coarse for this query.
        if self._fused and batch.width <= min(8 * PruningIndex.width(batch.k), _FUSED_WIDTH):
            from knnd_server.search.indexes.gpu import fused

            try:
                return fused.search(chunk, batch)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                _log.exception("the Triton kernel failed on %s; using plain PyTorch", self._where)
                self._fused = False
        return brute_force.search(chunk, batch)

    def _make_room(self) -> None:
        """After running out of memory: work in smaller tiles, and then keep fewer points there."""
        if self._resident and self._work_bytes <= _LEAST_WORK << 8:
            self._streamed.append(self._resident[-1].on_host(pinned=self._where.type == "cuda"))
            self._resident.pop()
        elif self._work_bytes > _LEAST_WORK:
            self._work_bytes //= 2
        else:
            raise Overloaded(f"{self._where} has no free memory")
        _log.warning("%s ran out of memory; now working in %d bytes", self._where, self._work_bytes)


class TorchIndex(PruningIndex):
    own_threads = True

    def __init__(
        self,
        points: Points,
        spec: IndexSpec,
        saved: IndexState | None,
        devices: list[Device] | None = None,
    ) -> None:
        devices = (devices or Device.named(spec.device))[: len(points)]
        on_gpu = devices[0].where.type == "cuda"
        self.max_batch, self.values_per_second = (16384, np.inf) if on_gpu else (1024, 2e9)
        self._scaler = points.scaler
        # In random order, any run of rows is a fair sample, and neighbours spread over the lists.
        shuffled = np.array_split(np.random.default_rng(0).permutation(len(points)), len(devices))
        pairs = zip(devices, shuffled, strict=True)
        self._devices = [_DevicePoints(each, points, self._scaler, rows) for each, rows in pairs]

    def candidates(self, queries: Points, k: int, width: int, allowed: Array) -> Candidates:
        scaled, squares = self._scaler.transform(queries)

        def search(part: _DevicePoints) -> Candidates:
            with _on_the_pools_threads():
                return part.search(scaled, squares, queries.metric.power, k, width, allowed)

        if len(self._devices) == 1:
            found = [search(self._devices[0])]
        else:
            with ThreadPoolExecutor(len(self._devices)) as threads:
                found = list(threads.map(search, self._devices))
        merged = Candidates.merge(found, width)
        return Candidates(merged.rows, merged.floors, 1 / self._scaler.scale, merged.bounds)
