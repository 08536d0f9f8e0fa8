"""Fits logistic or ridge regression by L-BFGS, which can be cancelled at every step."""

from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.features.guides.linear import Linear
from knnd_server.insight.guides.problem import Problem

_PENALTIES = 1.0, 0.2, 0.04, 0.008
"""Times a row's mean squared length, on the sum of all rows' losses. The strongest is first."""
_STEPS = 60
_GAIN = 0.995


def _solved(inputs: Any, truth: Array, penalty: float, start: Array) -> Array:
    import scipy.optimize

    count, rows = inputs.shape[0], np.arange(len(truth))

    def objective(flat: Array) -> tuple[float, Array]:
        check_cancelled()
        weights = flat.reshape(start.shape)
        errors = inputs @ weights.astype(np.float32)
        if truth.ndim == 1:
            errors -= errors.max(axis=1, keepdims=True)
            loss = -errors[rows, truth].sum(dtype=np.float64)
            # Not lower, since sums with subnormal numbers are many times slower.
            totals = np.exp(np.maximum(errors, -30, out=errors), out=errors).sum(axis=1)
            loss += np.log(totals).sum(dtype=np.float64)
            errors /= totals[:, None]
            errors[rows, truth] -= 1
        else:
            errors -= truth
            loss = np.square(errors).sum(dtype=np.float64) / 2
        gradient = (errors.T @ inputs).T + penalty * weights
        gradient[-1] -= penalty * weights[-1]  # the intercepts are free
        loss += penalty * np.square(weights[:-1]).sum() / 2
        return loss / count, gradient.ravel() / count

    options = {"maxiter": _STEPS, "maxcor": 6, "ftol": 2e-5, "gtol": 0}
    found = scipy.optimize.minimize(
        objective, start.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return np.asarray(found.x.reshape(start.shape))


def fit_linear(inputs: Any, problem: Problem) -> Linear:
    """The last column of the inputs is ones. The first fold chooses the penalty."""
    values = inputs if isinstance(inputs, np.ndarray) else inputs.data[:, None]
    squares = max(
        float(np.einsum("ij,ij->", values, values, dtype=np.float64)) / inputs.shape[0] - 1, 1e-30
    )
    zeros = np.zeros((inputs.shape[1], problem.outputs))
    (train, left_out), *others = problem.splits
    own, best = inputs[train], (np.inf, 0.0, zeros)
    for penalty in np.multiply(_PENALTIES, squares).tolist():
        weights = _solved(own, problem.answers[train], penalty, best[2])
        scores = inputs[left_out] @ weights.astype(np.float32)
        loss = problem.loss(problem.predictions(scores), left_out)
        if not loss < _GAIN * best[0]:
            break
        best = loss, penalty, weights
    del own
    # No fold starts from another's weights, which have seen its rows.
    rest = [_solved(inputs[rows], problem.answers[rows], best[1], zeros) for rows, _ in others]
    return Linear(np.array([best[2], *rest]).clip(-6e4, 6e4).astype(np.float16))
