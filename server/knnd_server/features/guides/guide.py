"""A guide: boosted trees, a linear model or a blend of both, fitted once for each fold."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from knnd.values import Array
from knnd_server.features.guides.folds import Folds
from knnd_server.features.guides.inputs import Inputs, Seen
from knnd_server.features.guides.linear import Linear
from knnd_server.features.guides.trees import Trees

_PARTS: dict[str, Any] = {"inputs": Inputs, "folds": Folds, "trees": Trees, "linear": Linear}


def probabilities(logits: Array) -> Array:
    found = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return np.asarray(found / found.sum(axis=1, keepdims=True))


@dataclass(frozen=True, eq=False)
class Guide:
    """Its outputs are anonymous, so it names no class."""

    inputs: Inputs
    folds: Folds
    trees: Trees | None
    linear: Linear | None
    linear_share: float
    outputs: int
    classifies: bool

    def __post_init__(self) -> None:
        inputs, shape = self.inputs, (self.outputs, self.folds.count)
        if self.trees:
            self.trees.check(inputs.numbers + len(inputs.counts), *shape)
        if self.linear:
            self.linear.check(inputs.linear_width, *shape)

    @property
    def name(self) -> str:
        return " and ".join(n for n, own in (("trees", self.trees), ("linear", self.linear)) if own)

    @property
    def nbytes(self) -> int:
        """A linear model is also held widened, and laid out for its kernel."""
        linear = 6 * self.linear.nbytes if self.linear else 0
        return self.inputs.nbytes + linear + (2 * self.trees.nbytes if self.trees else 0)

    def _by_one(self, seen: Seen, fold: int | None) -> Array:
        """Probabilities, or standardised targets."""
        total = np.zeros((len(seen.points), self.outputs))
        for model, inputs, share in (
            (self.trees, self.inputs.for_trees, 1 - self.linear_share),
            (self.linear, self.inputs.for_linear, self.linear_share),
        ):
            if model:
                scores = model.scores(inputs(seen), fold, self.outputs)
                total += share * (probabilities(scores) if self.classifies else scores)
        return total

    def predictions(self, seen: Seen, folds: Array | None) -> Array:
        """By each row's fold, or else by all."""
        if folds is None:
            return self._by_one(seen, None)
        found = np.empty((len(folds), self.outputs))
        for fold in np.flatnonzero(np.bincount(folds)).tolist():
            rows = np.flatnonzero(folds == fold)
            found[rows] = self._by_one(seen[rows], fold)
        return found

    def coordinates(self, seen: Seen, folds: Array | None) -> Array:
        """Roots of probabilities, between which the distance is Hellinger's; or else targets."""
        found = self.predictions(seen, folds)
        return np.sqrt(found) if self.classifies else found

    def to_record(self) -> dict[str, Any]:
        return {n: v.to_record() if n in _PARTS and v else v for n, v in vars(self).items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(
            **{n: _PARTS[n].from_record(v) if n in _PARTS and v else v for n, v in record.items()}
        )
