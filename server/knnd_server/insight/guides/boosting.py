"""Fits boosted trees with LightGBM, and turns its text format into `Trees`."""

from typing import Any

import lightgbm
import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.features.guides.inputs import RANKS
from knnd_server.features.guides.trees import LEAVES, Trees
from knnd_server.insight.guides.problem import Problem
from knnd_server.search import POOL

MOST_OUTPUTS = 32
"""Each class or target has trees of its own."""
_TREES = 1200  # in one fold; queries go through all the folds'
_TREE_CELLS = 5_000_000_000  # trees x rows x columns, which the time to fit follows
_ROUNDS, _PATIENCE = 800, 25
_CATEGORICAL = 1  # a bit of a node's decision type


def _parameters(problem: Problem, rounds: int) -> dict[str, Any]:
    objective = "binary" if problem.outputs == 2 else "multiclass"
    return {
        "objective": objective if problem.classifies else "regression",
        "num_class": problem.outputs if problem.classifies and problem.outputs > 2 else 1,
        "learning_rate": min(max(16 / rounds, 0.08), 0.3),
        "num_leaves": LEAVES - 1,
        "feature_fraction_bynode": 0.6,  # not by tree, which would often lack the one key column
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "min_data_in_leaf": 10,
        "lambda_l2": 1.0,
        "max_bin": 255,
        "force_col_wise": True,
        "deterministic": True,
        "num_threads": max(POOL.openmp_threads() // len(problem.splits), 1),
        "verbosity": -1,
    }


def _fitted(
    inputs: Array,
    numbers: int,
    answers: Array,
    split: tuple[Array, Array],
    options: dict[str, Any],
    rounds: int,
) -> lightgbm.Booster:
    """Stopped where the rows that are left out gain no more."""

    def labelled(rows: Array, **more: Any) -> lightgbm.Dataset:
        values = inputs[rows]
        ranks = values[:, numbers:]
        ranks[ranks == RANKS - 1] = np.nan  # which always goes right
        categories = list(range(numbers, inputs.shape[1]))
        return lightgbm.Dataset(values, answers[rows], categorical_feature=categories, **more)

    train = labelled(split[0], params=options)
    callbacks = [lightgbm.early_stopping(_PATIENCE, verbose=False), lambda _: check_cancelled()]
    left_out = [labelled(split[1], params=options, reference=train)]
    return lightgbm.train(options, train, rounds, left_out, callbacks=callbacks)  # type: ignore[arg-type]


def _table(trees: list[dict[str, str]], field: str, dtype: type, filler: float) -> Array:
    table: Array = np.full((len(trees), LEAVES), filler, dtype)
    for row, tree in zip(table, trees, strict=True):
        values = tree.get(field, "").split()
        row[: len(values)] = values
    return table


def _left_to_right(children: Array, nodes: Array) -> tuple[Array, Array]:
    """From [side, tree, node], where leaf n is ~n: each leaf's place, and each node's mask.

    A node's number is higher than its parent's.
    """
    count = children.shape[1]
    sizes = np.ones((count, 2 * LEAVES), np.int64)  # of nodes, and from the end, of leaves
    firsts, masks = np.zeros_like(sizes), np.zeros((count, LEAVES), np.int64)
    for node in reversed(range(LEAVES)):
        own = np.flatnonzero(node < nodes)
        sizes[own, node] = sizes[own, children[:, own, node]].sum(axis=0)
    for node in range(LEAVES):
        own = np.flatnonzero(node < nodes)
        (left, right), first = children[:, own, node], firsts[own, node]
        firsts[own, left], firsts[own, right] = first, first + sizes[own, left]
        masks[own, node] = (1 << sizes[own, left]) - 1 << first
    return firsts[:, : -LEAVES - 1 : -1], ~masks.astype(np.uint32)


def _as_arrays(trees: list[dict[str, str]], width: int) -> tuple[list[Array], list[Array]]:
    """One fold's columns, thresholds, masks and leaves; and its sets' columns and bits."""
    nodes = np.array([int(tree["num_leaves"]) - 1 for tree in trees])
    sides = [_table(trees, f"{side}_child", np.int64, 0) for side in ("left", "right")]
    places, masks = _left_to_right(np.array(sides), nodes)
    leaves, real = np.zeros(masks.shape, np.float32), np.arange(LEAVES) <= nodes[:, None]
    leaves[real.nonzero()[0], places[real]] = _table(trees, "leaf_value", np.float64, 0)[real]
    columns = _table(trees, "split_feature", np.uint32, 0)
    exact = _table(trees, "threshold", np.float64, np.inf)
    sets: dict[tuple[int, bytes], int] = {}
    categorical = _table(trees, "decision_type", np.int64, 0) & _CATEGORICAL
    for at, node in np.argwhere(categorical).tolist():
        first, last = map(int, trees[at]["cat_boundaries"].split()[int(exact[at, node]) :][:2])
        left = np.zeros(RANKS // 32, "<u4")
        left[: last - first] = trees[at]["cat_threshold"].split()[first:last]
        number = sets.setdefault((columns[at, node], (~left).tobytes()), len(sets))
        columns[at, node], exact[at, node] = width + number, 0.5
    # The inputs are float32, so a threshold that is rounded down tests the same.
    thresholds = np.where(np.isinf(exact), exact, exact.clip(-1e38, 1e38)).astype(np.float32)
    thresholds = np.where(thresholds > exact, np.nextafter(thresholds, -np.inf), thresholds)
    bits = np.frombuffer(b"".join(bits for _, bits in sets), np.uint8).reshape(-1, RANKS // 8)
    return [columns, thresholds, masks, leaves], [np.array([c for c, _ in sets], np.uint32), bits]


def as_trees(folds: list[list[lightgbm.Booster]], width: int, outputs: int) -> Trees:
    """Each fold has one booster, or one for each target. Two classes share one score."""
    parts = []
    for boosters in folds:
        trees, scored = [], []
        for target, booster in enumerate(boosters):
            text = booster.model_to_string().partition("\nend of trees")[0]
            own = [
                dict(line.split("=") for line in block.splitlines()[1:] if line)
                for block in text.split("\nTree=")[1:]
            ]
            each = booster.num_model_per_iteration()
            trees += own
            scored += [
                outputs - each * len(boosters) + target + at % each for at in range(len(own))
            ]
        tables, sets = _as_arrays(trees, width)
        parts.append([*tables, np.array(scored, np.uint32), *sets])
    starts = np.cumsum([(0, 0), *((len(part[0]), len(part[-1])) for part in parts)], axis=0)
    return Trees(*map(np.concatenate, zip(*parts, strict=True)), starts.astype(np.int32))  # type: ignore[call-arg]


def fit_trees(inputs: Array, numbers: int, problem: Problem) -> tuple[Trees, Array]:
    """Also gives each column's share of the gain."""
    single = problem.classifies and problem.outputs == 2
    most = min(max(_TREE_CELLS // inputs.size, _TREES // 4), _TREES)
    rounds = min(most // (1 if single else problem.outputs), _ROUNDS)
    options = _parameters(problem, rounds)
    targets = [problem.answers] if problem.classifies else list(problem.answers.T)

    def fit(part: slice) -> list[list[lightgbm.Booster]]:
        return [
            [_fitted(inputs, numbers, own, split, options, rounds) for own in targets]
            for split in problem.splits[part]
        ]

    folds = [fold for part in POOL.map_blocks(fit, len(problem.splits), 1) for fold in part]
    gains = np.sum([each.feature_importance("gain") for fold in folds for each in fold], axis=0)
    return as_trees(folds, inputs.shape[1], problem.outputs), gains / (gains.sum() or 1)
