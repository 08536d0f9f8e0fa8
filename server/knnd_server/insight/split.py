"""The rows that baselines are fitted and tested on, and the memory that they need for it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.values import Array

TREES = 100
SVM_CACHE_MB, HISTOGRAMS_MB = 100, 64
_BOOSTED_OUTPUTS, _BOOSTED_COLUMNS = 32, 4096
_FOREST_BYTES = 64 << 20
_PROCESS_BYTES = 100 << 20  # that Python and scikit-learn share with no other process


@dataclass(frozen=True)
class Split:
    train: Any
    """A NumPy or SciPy matrix, as `test` is."""
    answers: Array
    test: Any
    truth: Array
    classes: int
    """0 in regression."""
    threads: int

    def score(self, predicted: Array) -> float:
        """The accuracy or the RMSE."""
        misses = predicted.reshape(self.truth.shape) - self.truth
        return float((misses == 0).mean() if self.classes else np.sqrt((misses**2).mean()))

    @property
    def _width(self) -> int:
        return self.classes or math.prod(self.answers.shape[1:])

    @property
    def is_boosted(self) -> bool:
        """Each class or output has trees of its own, so many would take minutes."""
        narrow = self.train.size <= _BOOSTED_COLUMNS * len(self.answers)
        return narrow and self._width <= _BOOSTED_OUTPUTS

    @property
    def _tree_bytes(self) -> int:
        """Up to two nodes a row, each with a value for every class or output."""
        return 2 * len(self.answers) * (64 + 8 * self._width)

    @property
    def trees_at_once(self) -> int:
        return min(max(_FOREST_BYTES // self._tree_bytes, 1), TREES)

    @property
    def learning_bytes(self) -> int:
        """The most that the learners' process takes."""
        (rows, columns), width = self.train.shape, self._width
        values = 8 * (self.train.size + self.test.size)
        linear = 8 * width * (4 * rows + (40 if self.classes else 4) * columns)
        if not self.classes:
            linear += 16 * min(rows, columns) ** 2
        forest = self._tree_bytes * (self.trees_at_once + 1) + 32 * width * len(self.truth)
        vectors = min(4 * rows * rows, SVM_CACHE_MB << 20) + 32 * width * rows
        vectors += 64 * self.classes**2
        if not self.classes:  # each output's machine keeps its own support vectors
            vectors += width * (8 * self.train.size + 24 * rows)
        boosting = min(columns << 17, HISTOGRAMS_MB << 20) if self.is_boosted else 0
        return int(_PROCESS_BYTES + 4 * values + max(linear, forest, vectors, boosting))
