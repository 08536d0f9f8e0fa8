"""What a load test found."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.messages import QueryResponse
from knnd_cli.load.generator import Tally

_BUSY, _LATE_SECONDS = 0.8, 0.02
_WORTHWHILE = 1.1  # a smaller gain over exact search may be noise


@dataclass(frozen=True)
class Result:
    index: str
    target: float
    load: str
    rows_per_second: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    errors: int
    errors_by_kind: dict[str, int]
    generator_bound: bool
    recall: float
    agreement: float | None = None
    accuracy: float | None = None
    rmse: float | None = None

    @property
    def search(self) -> str:
        return f"{self.index}, " + ("exact" if self.target == 1 else f"recall {self.target:g}")


@dataclass(frozen=True)
class Choice:
    index: str
    recall: float
    reason: str


def _as_good(result: Result, exact: Result) -> tuple[bool, str]:
    """Whether a line's answers are as good as exact search's, and the test for that in words."""
    if result.accuracy is not None and exact.accuracy is not None:
        return (
            result.accuracy >= exact.accuracy - 0.005,
            "accuracy within half a point of exact search",
        )
    if result.rmse is not None and exact.rmse is not None:
        return result.rmse <= 1.005 * exact.rmse, "RMSE within 0.5% of exact search"
    if result.agreement is not None:
        return result.agreement >= 0.99, "99% of the predictions of exact search"
    return result.recall >= 0.95, "a recall of 0.95 or more"


def choose(results: Sequence[Result], by_latency: bool) -> Choice:
    """The quickest setting with good answers, under the last load. The first result is exact."""
    lines = [result for result in results if result.load == results[-1].load]
    exact = lines[0]

    def pace(result: Result) -> float:
        if result.errors or not result.rows_per_second:
            return 0.0
        return 1 / result.p95_ms if by_latency else result.rows_per_second

    best = max((line for line in lines if line is exact or _as_good(line, exact)[0]), key=pace)
    test, measure = _as_good(exact, exact)[1], "p95 latency" if by_latency else "rows a second"
    if pace(best) <= _WORTHWHILE * pace(exact):
        why = (
            f"At {exact.load}, no setting with {test} and no errors is a tenth better in {measure}."
        )
        return Choice(exact.index, 1.0, f"Choose {exact.search}. {why}")
    why = f"At {best.load}, it has the best {measure} of the settings with {test} and no errors."
    return Choice(best.index, best.target, f"Choose {best.search}. {why}")


def speed(tallies: Sequence[Tally], seconds: float) -> dict[str, Any]:
    latencies = np.concatenate([tally.latencies for tally in tallies])
    errors = +sum((tally.errors for tally in tallies), collections.Counter[str]())
    percentiles = (
        np.quantile(latencies, [0.5, 0.95, 0.99]) * 1000 if len(latencies) else [np.nan] * 3
    )
    late = any(
        tally.lateness and np.quantile(tally.lateness, 0.9) > _LATE_SECONDS for tally in tallies
    )
    return {
        "rows_per_second": sum(tally.rows for tally in tallies) / seconds,
        **dict(zip(("p50_ms", "p95_ms", "p99_ms"), map(float, percentiles), strict=True)),
        "errors": errors.total(),
        "errors_by_kind": dict(errors),
        "generator_bound": bool(late or any(tally.busy > _BUSY for tally in tallies)),
    }


def quality(found: QueryResponse, exact: QueryResponse, given: dict[str, Any]) -> dict[str, Any]:
    assert found.neighbors is not None and exact.neighbors is not None
    figures = {
        "recall": float((found.neighbors.distances <= exact.neighbors.distances[:, -1:]).mean())
    }
    if (predicted := found.predictions) is not None:
        figures["agreement"] = float(
            (predicted == exact.predictions).reshape(len(predicted), -1).all(axis=1).mean()
        )
        if "labels" in given:
            figures["accuracy"] = float((predicted == given["labels"]).mean())
        if "targets" in given:
            figures["rmse"] = float(
                np.sqrt(((predicted - given["targets"].reshape(predicted.shape)) ** 2).mean())
            )
    return figures
