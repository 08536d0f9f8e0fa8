"""A run of points as tensors, and a batch of queries for it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from knnd.values import Array
from knnd_server.search.indexes.base import Candidates, PruningIndex
from knnd_server.search.indexes.gpu.card import Card
from knnd_server.search.indexes.gpu.codes import Coder

PADDING = 512  # rows; a whole number of the kernels' tiles, and of 16 groups
_ENCODED_VALUES = 1 << 23  # at once

Pending = Callable[[], Candidates]
"""Reads a search's result, once the device has finished it."""


def padded(count: int) -> int:
    return count + -count % PADDING


@dataclass(frozen=True)
class Chunk:
    first: int
    """The stored row of its first point."""
    values: Tensor
    """float32, centred and scaled."""
    squares: Tensor
    """Of the codes if it has any, or else of the values. With padding, which is infinite, as are
    the rows that are not allowed."""
    codes: Tensor | None = None
    """With padding."""

    @classmethod
    def of(cls, first: int, values: Tensor, coder: Coder | None) -> "Chunk":
        count, codes = len(values), None
        squares = values.new_full((padded(count),), torch.inf)
        if coder:
            codes = values.new_zeros((padded(count), coder.columns), dtype=torch.float16)
        step = max(_ENCODED_VALUES // values.shape[1], 1)
        for start in range(0, count, step):
            part = slice(start, min(start + step, count))
            if coder and codes is not None:
                codes[part], squares[part] = coder.encode(values[part])
            else:
                squares[part] = values[part].square().sum(1)
        return cls(first, values, squares, codes)

    def __len__(self) -> int:
        return len(self.values)

    def only(self, allowed: Tensor | None) -> "Chunk":
        """`allowed` is for all the stored rows, and PADDING more."""
        if allowed is None:
            return self
        own = allowed[self.first : self.first + len(self.squares)]
        return dataclasses.replace(self, squares=self.squares.where(own, torch.inf))


@dataclass(frozen=True)
class Batch:
    """Scaled queries, and what to find for them."""

    card: Card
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
        return self.width if widened else min(self.width, self.k + self.k // 4 + 4)

    def __getitem__(self, part: slice) -> "Batch":
        return dataclasses.replace(self, values=self.values[part], squares=self.squares[part])
