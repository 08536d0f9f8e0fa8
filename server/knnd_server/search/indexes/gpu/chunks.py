"""Chunks of points as tensors, kept on a device or streamed through it."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from knnd.values import Array

PADDING = 128  # rows; a whole number of the kernel's tiles
HALF_SCALE = 2.0**14  # takes coordinates within [-1, 1] to the top of float16's range
_HALF_COLUMNS = 64


def halved(values: Tensor, scale: Tensor | float) -> Tensor:
    """Scaled float16 values, with zero columns up to a whole step of the kernel."""
    return torch.nn.functional.pad((values * scale).half(), (0, -values.shape[1] % _HALF_COLUMNS))


def upload(array: Array, device: torch.device) -> Tensor:
    """Through pinned memory, so that the copy does not hold up this thread."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class Chunk:
    rows: Tensor
    """int32: the stored row in each place. Padding repeats row 0."""
    values: Tensor
    """float32, centred and scaled."""
    squares: Tensor
    """Squared lengths. Infinite for padding, and for rows that are not allowed."""
    halves: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, span: slice) -> "Chunk":
        halves = None if self.halves is None else self.halves[span]
        return Chunk(self.rows[span], self.values[span], self.squares[span], halves)

    def to(self, device: torch.device) -> "Chunk":
        moved = (t.to(device, non_blocking=True) for t in (self.rows, self.values, self.squares))
        return Chunk(*moved)

    def on_host(self, pinned: bool) -> "Chunk":
        tensors = (tensor.cpu() for tensor in (self.rows, self.values, self.squares))
        return Chunk(*(tensor.pin_memory() if pinned else tensor for tensor in tensors))

    def with_halves(self) -> "Chunk":
        if self.halves is not None:
            return self
        return dataclasses.replace(self, halves=halved(self.values, HALF_SCALE))

    def only(self, allowed: Tensor | None) -> "Chunk":
        if allowed is None:
            return self
        return dataclasses.replace(self, squares=self.squares.where(allowed[self.rows], torch.inf))


def streamed(chunks: Iterable[Chunk], device: torch.device) -> Iterator[Chunk]:
    """Host chunks on the device. A side stream copies each while the one before is searched."""
    if device.type != "cuda":
        yield from chunks
        return
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    ready = None
    for chunk in chunks:
        with torch.cuda.stream(side):
            arriving = chunk.to(device)
        if ready is not None:
            yield ready
        main.wait_stream(side)
        for tensor in (arriving.rows, arriving.values, arriving.squares):
            tensor.record_stream(main)  # or the allocator could reuse it while `main` reads it
        ready = arriving
    if ready is not None:
        yield ready
