"""Where a model goes wrong: example mistakes by class, and a regression's misses and coverage."""

from typing import Any

import numpy as np

from knnd.messages import Mistakes
from knnd.values import Array
from knnd_server.insight.validation import Moments, Piece, sample_of
from knnd_server.models.version import Version
from knnd_server.predict.conformal import Conformal

COVERAGE = 0.9
_EXAMPLES, _WORST_CLASSES = 3, 200
_PLOTTED, _PARTS = 2000, 5


def mistakes(
    version: Version, rows: Array, stored: bool, predicted: Array, truth: Array, confidences: Array
) -> Mistakes:
    """The surest few of each class, those with the lowest recall first."""
    wrong = np.flatnonzero((predicted != truth) & (truth >= 0))
    missed = np.bincount(truth[wrong])[truth[wrong]] / np.bincount(truth[truth >= 0])[truth[wrong]]
    wrong = wrong[np.lexsort((-confidences[wrong], truth[wrong], -missed))]
    firsts = np.flatnonzero(np.diff(truth[wrong], prepend=-1))
    ranks = np.arange(len(wrong)) - np.repeat(firsts, np.diff(firsts, append=len(wrong)))
    shown = wrong[ranks < _EXAMPLES][: _EXAMPLES * _WORST_CLASSES]
    return Mistakes(
        ids=version.gather(rows[shown], "rows.ids") if stored else None,
        rows=None if stored else rows[shown],
        labels=version.classes.values[truth[shown]],
        predictions=version.classes.values[predicted[shown]],
        confidences=confidences[shown],
    )


class Misses:
    """How far a regression's predictions are from the truth, gathered over pieces."""

    def __init__(self, conformal: Conformal | None) -> None:
        self._count, self._squares, self._absolute = 0, np.zeros(()), 0.0
        self._truth, self._conformal = Moments(), conformal
        self._first_outputs: list[Array] = []

    def add(self, piece: Piece, predicted: Array) -> None:
        truth = piece.truth
        assert truth is not None
        self._count += len(truth)
        self._squares = self._squares + ((predicted - truth) ** 2).sum(axis=0)
        self._absolute += np.abs(predicted - truth).sum()
        self._truth.add(truth)
        columns = [truth, predicted]
        if self._conformal:
            low, high = self._conformal.intervals(piece.near, COVERAGE)
            columns.append((low <= truth) & (truth <= high))
        self._first_outputs.append(np.array([own.reshape(len(own), -1)[:, 0] for own in columns]))

    def figures(self) -> dict[str, Any]:
        squares, variances = self._squares / self._count, self._truth.variances
        actual, predicted, *covered = np.hstack(self._first_outputs)
        plotted = sample_of(np.arange(self._count), _PLOTTED)
        figures = {
            "rmse": float(np.sqrt(squares.mean())),
            "mae": float(self._absolute / (self._count * squares.size)),
            "r2": float(1 - (squares / variances).mean()) if np.all(variances > 0) else None,
            "actual": actual[plotted],
            "predicted": predicted[plotted],
        }
        if covered and self._count >= _PARTS:
            parts = np.array_split(covered[0][predicted.argsort(kind="stable")], _PARTS)
            figures["coverage"] = np.array([part.mean() for part in parts])
        return figures
