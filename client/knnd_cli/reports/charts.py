"""Charts of evaluations and load tests."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

import knnd
from knnd._files.durable import replacing
from knnd_cli.load.results import Result
from knnd_cli.terminal import printable

# Users' labels are text, even between dollar signs.
matplotlib.rcParams.update(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
)
_MOST_CLASSES, _MOST_COLUMNS = 25, 40


def label(value: object) -> str:
    text = printable(value)
    return text if len(text) <= 28 else text[:27] + "…"


def canvas(
    title: str, x: str, y: str, size: tuple[float, float] = (7.5, 4.6)
) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(subplot_kw={"title": title, "xlabel": x, "ylabel": y})


def _logarithmic(axis: Any) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise knnd.InvalidInput(f"cannot draw to {path.name}; use .png, .svg or .pdf")
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=130)


def as_png(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="png", dpi=150)
    return data.getvalue()


def error_against_k(result: knnd.Evaluation) -> Figure:
    assert result.errors is not None
    measure = "RMSE" if result.accuracy is None else "error rate"
    measure = measure if result.micro_f1 is None else "1 - micro F1"
    figure, axes = canvas(f"Error against k ({result.method}, {result.rows:,} rows)", "k", measure)
    for weighting, errors in zip(result.weightings, result.errors, strict=True):
        axes.plot(result.ks, errors, marker=".", label=f"{weighting} weights")
    axes.axvline(result.root_n, color="grey", linestyle=":", label=f"√N = {result.root_n:.0f}")
    axes.axvline(
        result.k, color="black", linestyle="--", linewidth=1, label=f"this model: k = {result.k}"
    )
    axes.plot(
        result.best_k, result.errors.min(), "k*", markersize=12, label=f"best: k = {result.best_k}"
    )
    axes.set_xscale("log")
    _logarithmic(axes.xaxis)
    if result.accuracy is not None:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def confusion(result: knnd.Evaluation) -> Figure:
    if result.confusion is None or result.classes is None:
        raise knnd.InvalidInput(
            "a confusion matrix needs a classification model of up to 1,000 classes"
        )
    counts, mistakes = result.confusion, result.confusion - np.diag(result.confusion.diagonal())
    shown = np.sort(
        (-mistakes.sum(axis=0) - mistakes.sum(axis=1)).argsort(kind="stable")[:_MOST_CLASSES]
    )
    title = "Confusion matrix"
    if len(shown) < len(counts):
        title += f": the {len(shown)} most confused classes"
    side = 4.5 + 0.2 * len(shown)
    figure, axes = canvas(title, "predicted", "true", (side + 1, side))
    shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[np.ix_(shown, shown)]
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the true class", format=PercentFormatter(1), shrink=0.7)
    names = [label(name) for name in result.classes[shown]]
    slanted = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        if max(map(len, names)) > 3
        else {}
    )
    axes.set_xticks(range(len(shown)), names, **slanted)
    axes.set_yticks(range(len(shown)), names)
    for (row, column), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        if count:
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(
                column,
                row,
                count,
                ha="center",
                va="center",
                fontsize=7 if len(shown) > 12 else 10,
                color=colour,
            )
    return figure


def precision(result: knnd.Evaluation) -> Figure:
    if result.answered is None:
        raise knnd.InvalidInput("a precision curve needs a model with one label for each row")
    figure, axes = canvas("Answering only the surest rows", "share answered", "share right")
    axes.plot(result.answered, result.answered_precision, marker=".")
    axes.set_xlim(0, 1.02)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    return figure


def residuals(result: knnd.Evaluation) -> Figure:
    if result.actual is None or result.predicted is None:
        raise knnd.InvalidInput("residuals need a regression model")
    figure = Figure((9, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.set(title="Predicted against actual", xlabel="actual", ylabel="predicted")
    right.set(title="Residuals", xlabel="predicted", ylabel="actual less predicted")
    left.scatter(result.actual, result.predicted, 8, alpha=0.35, linewidths=0)
    right.scatter(result.predicted, result.actual - result.predicted, 8, alpha=0.35, linewidths=0)
    left.axline([result.actual.mean()] * 2, slope=1, color="black", linewidth=1)
    right.axhline(0, color="black", linewidth=1)
    for axes in (left, right):
        axes.locator_params(nbins=5)
    return figure


def column_weights(info: knnd.ModelInfo) -> Figure:
    columns = sorted((c for c in info.columns if c.kind != "ignored"), key=lambda c: -c.weight)[
        :_MOST_COLUMNS
    ]
    if not columns:
        raise knnd.InvalidInput("only a model fitted on named columns has column weights")
    title = "Column weights" if info.tuning else "Column weights (not tuned)"
    title += ", beside a guide that is not shown" if info.guide else ""
    figure, axes = canvas(
        title,
        "what the column's differences are multiplied by",
        "",
        (7.5, 1.6 + 0.28 * len(columns)),
    )
    axes.bar_label(
        axes.barh(range(len(columns)), [column.weight for column in columns]), fmt="%.3g", padding=3
    )
    axes.set_yticks(range(len(columns)), [label(column.name) for column in columns])
    axes.invert_yaxis()
    return figure


def _load_lines(results: Sequence[Result], axes: Any, x: str, y: str) -> None:
    """One line for each index, at the load under which each of its searches was fastest."""
    markers = itertools.cycle("os^Dv")
    for index in dict.fromkeys(result.index for result in results):
        own = sorted((r for r in results if r.index == index), key=lambda r: r.rows_per_second)
        best = sorted({r.target: r for r in own}.values(), key=lambda r: r.target)
        line = axes.plot(
            [getattr(r, x) for r in best],
            [getattr(r, y) for r in best],
            marker=next(markers),
            label=index,
        )
        for r in best:
            axes.annotate(
                "exact" if r.target == 1 else f"{r.target:g}",
                (getattr(r, x), getattr(r, y)),
                (5, 5),
                textcoords="offset points",
                fontsize=8,
                color=line[0].get_color(),
            )
    axes.grid(alpha=0.3)
    axes.margins(0.08)
    axes.legend(title="index (points show the recall asked)", title_fontsize=8)


def speed_against_recall(results: Sequence[Result]) -> Figure:
    figure, axes = canvas("Speed against recall", "measured recall", "rows a second")
    _load_lines(results, axes, "recall", "rows_per_second")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure


def latencies(results: Sequence[Result]) -> Figure:
    figure, axes = canvas("Latency", "ms", "", (7.5, 1.4 + 0.32 * len(results)))
    lines = np.arange(len(results))
    axes.hlines(lines, [r.p50_ms for r in results], [r.p99_ms for r in results], "lightgrey")
    for name, marker in (("p50", "o"), ("p95", "s"), ("p99", "D")):
        axes.plot([getattr(r, f"{name}_ms") for r in results], lines, marker, label=name)
    axes.set_yticks(lines, [f"{r.search}; {r.load}" for r in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3, axis="x")
    figure.legend(loc="outside right upper")
    return figure


def quality_against_speed(results: Sequence[Result]) -> Figure | None:
    field = next(
        (
            name
            for name in ("accuracy", "rmse", "agreement")
            if getattr(results[0], name) is not None
        ),
        None,
    )
    if field is None:
        return None
    name = {"rmse": "RMSE", "agreement": "agreement with exact search"}.get(field, field)
    figure, axes = canvas(f"{name[0].upper()}{name[1:]} against speed", "rows a second", name)
    _load_lines(results, axes, "rows_per_second", field)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if field != "rmse":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
