"""What a load test found."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.messages import QueryResponse
from knnd_cli.load.generator import Tally

_BUSY, _LATE_SECONDS = 0.8, 0.02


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
