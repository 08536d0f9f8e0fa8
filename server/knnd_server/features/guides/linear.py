"""Linear maps whose result for a row does not depend on the rows beside it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.features.guides.records import Record, require
from knnd_server.search import POOL
from knnd_server.search.kernels import matmul


@dataclass(frozen=True, eq=False)
class Linear(Record):
    weights: Array
    """[fold, input, output]."""

    @cached_property
    def _matrices(self) -> list[Array]:
        """Each fold's, and then their mean."""
        weights = self.weights.astype(np.float32)
        return [*weights, weights.mean(axis=0)]

    @cached_property
    def _panels(self) -> list[Array]:
        return [matmul.panels(each.T) for each in self._matrices]

    def check(self, width: int, outputs: int, folds: int) -> None:
        require(self.weights.shape == (folds, width, outputs))

    def scores(self, inputs: Any, fold: int | None, outputs: int) -> Array:
        """Of a float32 matrix, NumPy's or SciPy's. With no fold, the mean of all."""
        at = -1 if fold is None else fold
        if not isinstance(inputs, np.ndarray):
            return np.asarray(inputs @ self._matrices[at])
        require(inputs.shape[1] == self.weights.shape[1])
        panels = self._panels[at]
        parts = POOL.map_blocks(
            lambda part: matmul.product(inputs[part], panels), len(inputs), 4096, 256
        )
        return (parts[0] if len(parts) == 1 else np.vstack(parts))[:, :outputs]
