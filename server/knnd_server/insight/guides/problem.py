"""What a guide's models are fitted to."""

from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.features.guides.guide import probabilities


@dataclass(frozen=True)
class Problem:
    answers: Array
    """Class numbers from 0, or standardised targets as [row, output]."""
    outputs: int
    splits: list[tuple[Array, Array]]
    """For each fold, the rows that its model is fitted on, and those that are left out."""

    @property
    def classifies(self) -> bool:
        return self.answers.ndim == 1

    def predictions(self, scores: Array) -> Array:
        return probabilities(scores) if self.classifies else scores

    def loss(self, predictions: Array, rows: Array | slice = slice(None)) -> float:
        """The Brier score, or the mean squared error."""
        truth = self.answers[rows]
        if not self.classifies:
            return float(((predictions - truth) ** 2).mean())
        right = predictions[np.arange(len(truth)), truth]
        return float(((predictions**2).sum(axis=1) - 2 * right + 1).mean())
