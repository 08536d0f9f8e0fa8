"""Fits logistic or ridge regression by preconditioned L-BFGS, which stops when it is cancelled.

SciPy's L-BFGS takes no preconditioner, and its BLAS threads would compete with the pool's.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.features.guides.linear import Linear
from knnd_server.insight.guides.problem import Problem
from knnd_server.search import POOL
from knnd_server.search.kernels import matmul

_PENALTIES = 1.0, 0.2, 0.04, 0.008, 0.0016
"""Times a row's mean squared length, on the sum of all rows' losses. The strongest is first."""
_STEPS, _EARLY_STEPS, _MEMORY, _TOLERANCE = 30, 8, 8, 1e-4
_GAIN = 0.985
_BLOCK, _LEAST_SHARE = 480, 1 << 20  # rows; values for a thread
_ROTATED_COLUMNS, _SAMPLE = 2048, 10_000


def _product(left: Array, right: Array) -> Array:
    found = matmul.product(np.ascontiguousarray(left, np.float32), matmul.panels(right.T))
    return found[:, : right.shape[1]]


def _losses(scores: Array, truth: Array, used: Array) -> float:
    """Their sum over the rows that are used. Turns the scores into its gradient."""
    if truth.ndim == 2:
        scores -= truth
        scores *= used[:, None]
        return float(np.square(scores).sum(dtype=np.float64)) / 2
    scores -= scores.max(axis=1, keepdims=True)
    right = np.arange(len(truth)), truth
    losses = -scores[right]
    # Not lower, since sums with subnormal numbers are many times slower.
    totals = np.exp(np.maximum(scores, -30, out=scores), out=scores).sum(axis=1)
    scores *= (used / totals)[:, None]
    scores[right] -= used
    return float((losses + np.log(totals)).sum(dtype=np.float64, where=used))


class _Design:
    """The inputs, laid out for products from either side, with their principal axes."""

    def __init__(self, inputs: Any, answers: Array) -> None:
        self._inputs, self._answers, self._axes = inputs, answers, None
        count, width = inputs.shape
        if not isinstance(inputs, np.ndarray):
            self.squares = np.bincount(inputs.indices, inputs.data**2, width)
            return
        self._panels = [matmul.panels(inputs[at : at + _BLOCK].T) for at in range(0, count, _BLOCK)]
        self.squares = np.einsum("ij,ij->j", inputs, inputs, dtype=np.float64)
        if width <= _ROTATED_COLUMNS:
            sample = inputs[:: -(-count // _SAMPLE)]
            squares, axes = np.linalg.eigh((sample.T @ sample).astype(np.float64))
            self.squares = np.maximum(squares, 0) * count / len(sample)
            self._axes = axes.astype(np.float32), np.ascontiguousarray(axes.T, np.float32)

    def scaled(self, gradient: Array, factors: Array) -> Array:
        """By a factor along each axis."""
        if self._axes is None:
            return gradient * factors[:, None]
        return _product(self._axes[0], _product(self._axes[1], gradient) * factors[:, None])

    def scores(self, weights: Array, rows: Array) -> Array:
        own = self._inputs[rows]
        return _product(own, weights) if isinstance(own, np.ndarray) else np.asarray(own @ weights)

    def loss(self, weights: Array, used: Array) -> tuple[float, Array]:
        """And its gradient."""
        inputs = self._inputs
        if not isinstance(inputs, np.ndarray):
            return _losses(scores := inputs @ weights, self._answers, used), inputs.T @ scores
        (width, outputs), panels = weights.shape, matmul.panels(weights.T)

        def of_blocks(blocks: slice) -> tuple[float, Array]:
            loss, gradient = 0.0, np.zeros((outputs, width), np.float32)
            for block in range(blocks.start, blocks.stop):
                rows = slice(block * _BLOCK, (block + 1) * _BLOCK)
                scores = np.asfortranarray(matmul.product(inputs[rows], panels)[:, :outputs])
                loss += _losses(scores, self._answers[rows], used[rows])
                gradient += matmul.product(scores.T, self._panels[block])[:, :width]
            return loss, gradient

        least = max(_LEAST_SHARE // (_BLOCK * (width + 32 * outputs)), 1)
        losses, gradients = zip(
            *POOL.map_blocks(of_blocks, len(self._panels), 64, least), strict=True
        )
        return sum(losses), np.ascontiguousarray(np.sum(gradients, axis=0).T)


def _dot(one: Array, other: Array) -> float:
    return float(np.einsum("ij,ij->", one, other, dtype=np.float64))


def _minimised(
    objective: Callable[[Array], tuple[float, Array]],
    scaled: Callable[[Array], Array],
    at: Array,
    steps: int,
) -> Array:
    """L-BFGS (Nocedal and Wright, algorithm 7.4), from `scaled` as the inverse Hessian."""
    (loss, gradient), history, length = objective(at), deque[Any](maxlen=_MEMORY), 1.0
    for _ in range(steps):
        step, shares = -gradient, []
        for moved, change, curvature in reversed(history):
            shares.append(_dot(moved, step) / curvature)
            step -= shares[-1] * change
        step = length * scaled(step)
        for (moved, change, curvature), share in zip(history, reversed(shares), strict=True):
            step += (share - _dot(change, step) / curvature) * moved
        for _ in range(20):
            lower, slope = objective(at + step)
            if lower <= loss + 1e-4 * _dot(gradient, step):
                break
            step /= 3
        else:
            break
        at, change = at + step, slope - gradient
        if loss - lower <= _TOLERANCE * loss or not (curvature := _dot(step, change)) > 0:
            break
        history.append((step, change, curvature))
        loss, gradient, length = lower, slope, curvature / _dot(change, scaled(change))
    return at


def _solved(
    design: _Design, problem: Problem, rows: Array, penalty: float, start: Array, steps: int
) -> Array:
    used = np.zeros(len(problem.answers), np.bool_)
    used[rows] = True

    def objective(weights: Array) -> tuple[float, Array]:
        check_cancelled()
        loss, gradient = design.loss(weights, used)
        gradient[:-1] += penalty * weights[:-1]  # the intercepts are free
        return loss + penalty * _dot(weights[:-1], weights[:-1]) / 2, gradient

    curvature = used.mean() * (0.5 / problem.outputs if problem.classifies else 1)
    factors = (1 / (curvature * design.squares + penalty)).astype(np.float32)
    return _minimised(objective, lambda gradient: design.scaled(gradient, factors), start, steps)


def fit_linear(inputs: Any, problem: Problem) -> Linear:
    """The last column of the inputs is ones. The first fold chooses the penalty."""
    design = _Design(inputs, problem.answers)
    length = max(float(design.squares.sum()) / inputs.shape[0] - 1, 1e-6)
    zeros = np.zeros((inputs.shape[1], problem.outputs), np.float32)
    (train, left_out), *others = problem.splits
    lowest, path, first = np.inf, list[float](), zeros
    for penalty in np.multiply(_PENALTIES, length).tolist():
        weights = _solved(design, problem, train, penalty, first, _STEPS)
        loss = problem.loss(problem.predictions(design.scores(weights, left_out)), left_out)
        if path and not loss < _GAIN * lowest:
            break
        lowest, path, first = loss, [*path, penalty], weights
    folds = [first]
    for rows, _ in others:
        weights = zeros  # and not another fold's, which have seen this one's rows
        for penalty in path:
            steps = _STEPS if penalty == path[-1] else _EARLY_STEPS
            weights = _solved(design, problem, rows, penalty, weights, steps)
        folds.append(weights)
    return Linear(np.array(folds).clip(-6e4, 6e4).astype(np.float16))
