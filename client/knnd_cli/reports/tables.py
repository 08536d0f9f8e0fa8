"""The tables of an evaluation and of a load test, for the terminal and for pages alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from knnd import Evaluation
from knnd.messages import Mistakes
from knnd.values import Features
from knnd_cli.load.results import Result
from knnd_cli.terminal import abridged


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


def percent(share: float | None) -> str:
    return "" if share is None or share != share else f"{share:.2%}"


def _summaries(points: Features | None, count: int) -> list[str]:
    if isinstance(points, dict):
        rows = zip(*points.values(), strict=True)
        return [abridged(", ".join(abridged(cell, 80) for cell in row), 80) for row in rows]
    return [abridged(row, 80) for row in points] if isinstance(points, np.ndarray) else [""] * count


def mistakes(found: Mistakes, points: Features | None, most: int) -> Table:
    """`points` are theirs. Given rows are numbered from 1."""
    places = found.ids if found.rows is None else found.rows + 1
    assert places is not None
    cells = map(str, places), map(str, found.labels), map(str, found.predictions)
    rows = zip(*cells, map(percent, found.confidences), _summaries(points, len(found)), strict=True)
    headings = ["id" if found.rows is None else "row", "label", "predicted", "confidence", "values"]
    return Table("Example mistakes, the worst classes first", headings, list(rows)[:most])


def evaluation(result: Evaluation, most_classes: int, examples: Table | None) -> Iterator[Table]:
    assert result.errors is not None and result.ks is not None
    classifying = result.accuracy is not None
    lowest = float(result.errors.min())
    own = (
        [("accuracy", percent(result.accuracy))]
        if classifying
        else [("RMSE", result.rmse), ("MAE", result.mae), ("R²", result.r2)]
    )
    best = f"k={result.best_k}, {result.best_weights} weights: " + (
        f"error {percent(lowest)}" if classifying else f"RMSE {lowest:,.5g}"
    )
    measure = "Error" if classifying else "RMSE"
    if result.micro_f1 is not None:
        scores = {"micro F1": result.micro_f1, "macro F1": result.macro_f1}
        own = [(n, percent(v)) for n, v in (scores | {"rows all right": result.accuracy}).items()]
        best = f"k={result.best_k}, {result.best_weights} weights: micro F1 {percent(1 - lowest)}"
        measure = "1 - micro F1"
    title = (
        f"{result.rows:,} given rows"
        if result.method == "given rows"
        else f"{result.rows:,} rows, by {result.method}"
    )
    yield Table(
        f"{title}, with k={result.k} and {result.weights} weights",
        ["", ""],
        [*own, ("best here", best)],
    )

    shown = np.flatnonzero(
        np.isin(result.ks, [1, 3, 5, 10, 20, 30, result.k, result.best_k, result.ks[-1]])
    )
    rows = [
        [
            int(result.ks[at]),
            *(map(percent, result.errors[:, at]) if classifying else result.errors[:, at]),
        ]
        for at in shown
    ]
    yield Table(
        f"{measure} against k (√N is {result.root_n:.0f})",
        ["k", *result.weightings],
        rows,
    )

    if result.answered is not None and result.answered_precision is not None:
        steps = np.unique(result.answered.searchsorted([0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 1]))
        pairs = zip(result.answered[steps], result.answered_precision[steps], strict=True)
        yield Table(
            "Answering only the surest rows",
            ["answered", "right"],
            [[percent(share), percent(right)] for share, right in pairs],
        )

    if (
        result.classes is not None
        and result.recall is not None
        and result.precision is not None
        and result.support is not None
    ):
        worst = result.recall.argsort(kind="stable")[:most_classes]
        rows = [
            [
                str(result.classes[at]),
                percent(result.precision[at]),
                percent(result.recall[at]),
                int(result.support[at]),
            ]
            for at in worst
        ]
        title = (
            "By class, the lowest recall first"
            if len(worst) == len(result.classes)
            else f"The {len(worst)} classes with the lowest recall"
        )
        yield Table(title, ["class", "precision", "recall", "rows"], rows)
    if examples:
        yield examples
    if result.coverage is not None:
        yield Table(
            "Rows within their 90% intervals, by predicted value",
            ["lowest fifth", "second", "third", "fourth", "highest fifth"],
            [list(map(percent, result.coverage))],
        )
    if result.unseen_labels is not None:
        yield Table(
            "Labels that the model has never seen",
            [""],
            [[str(label)] for label in result.unseen_labels[:most_classes]],
        )
    if result.baselines:
        rows = [
            [b.name, percent(b.score) if classifying else b.score, round(b.seconds, 2)]
            for b in result.baselines
        ]
        yield Table(
            "Other learners on one split",
            ["learner", "accuracy" if classifying else "RMSE", "seconds"],
            rows,
        )


def load(results: Sequence[Result]) -> Table:
    measure = "RMSE" if any(result.rmse is not None for result in results) else "accuracy"
    headings = [
        "search",
        "load",
        "rows/s",
        "p50 ms",
        "p95 ms",
        "p99 ms",
        "errors",
        "recall",
        "agreement",
        measure,
        "",
    ]
    rows = [
        [
            *(r.search, r.load, r.rows_per_second, r.p50_ms, r.p95_ms, r.p99_ms, r.errors),
            *(
                f"{r.recall:.4f}",
                percent(r.agreement),
                percent(r.accuracy) if r.rmse is None else r.rmse,
            ),
            "limited by the generator" if r.generator_bound else "",
        ]
        for r in results
    ]
    return Table("Results", headings, rows)
