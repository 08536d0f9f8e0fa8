"""Chooses k, the weighting, the metric and column weights, by leave-one-out."""

import dataclasses
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from knnd._options.indexes import INDEXES
from knnd._options.metrics import METRICS
from knnd.errors import InvalidInput
from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.features.arrays import ArrayEncoding
from knnd_server.features.base import Encoding
from knnd_server.features.fitting import form_name
from knnd_server.features.tables import TableEncoding
from knnd_server.insight import validation
from knnd_server.models.schema import Schema
from knnd_server.models.tasks import SEARCH
from knnd_server.models.version import Version
from knnd_server.predict.weights import WEIGHTINGS
from knnd_server.workspace import claim, scratch

_QUERIES, _FINAL_QUERIES, _HELD_OUT, _POINTS = 6000, 10_000, 2000, 100_000
_KS = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 70, 100]
_QUICK_KS = [12, 30]
_FACTORS = (0, 0.5, 2, 4)
_PASSES = 2
_GAIN = 0.998  # a change must lower the loss by 0.2%, or it is only fitting noise
_MOST_SEARCHED = 40  # columns; past that, each pass would take too long, and they keep their start


@dataclass(frozen=True)
class _Result:
    encoding: Encoding
    loss: float
    k: int
    weighting: str


def best_settings(
    trial: validation.Validation, ks: list[int], weightings: list[str], smooth: bool = True
) -> tuple[float, int, str]:
    """The lowest loss, and its k and weighting."""
    found = trial.losses(ks, weightings)
    # Users judge by errors, and a little of the smooth loss steadies their count.
    losses = found.smooth if smooth else found.errors + 0.1 * found.smooth
    weighting, k = np.unravel_index(losses.argmin(), losses.shape)
    return float(losses.min()), found.ks[k], weightings[weighting]


def _binned(values: Array) -> Array:
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) <= 32:
        return codes
    return np.quantile(values, np.linspace(0, 1, 17)[1:-1]).searchsorted(values)


def _information(columns: list[Array | None], answers: Array) -> Array:
    """Weights from each column's mutual information with the answer, averaging 1.

    A block has no such measure, and starts as the best column, or as one that tells half.
    """
    answer, found = _binned(answers.reshape(len(answers), -1)[:, 0]), []
    for column in (_binned(each) for each in columns if each is not None):
        check_cancelled()
        joint = np.zeros((column.max() + 1, answer.max() + 1))
        np.add.at(joint, (column, answer), 1 / len(answer))
        apart, seen = np.outer(joint.sum(axis=1), joint.sum(axis=0)), joint > 0
        found.append(max((joint[seen] * np.log(joint[seen] / apart[seen])).sum(), 0.0))
    shares = np.bincount(answer) / len(answer)
    entropy = -(shares[shares > 0] * np.log(shares[shares > 0])).sum()
    scalars, block = iter(found), max([*found, entropy / 2])
    weights = np.array([block if each is None else next(scalars) for each in columns])
    return np.asarray(np.round(weights / (weights.mean() or 1), 2))


class _Search:
    def __init__(self, version: Version, named: Collection[str]) -> None:
        self._version, self._named, settings = version, named, version.schema.settings
        self._ks = [settings.k] if "k" in named else None
        self._weightings = [settings.weights] if "weights" in named else list(WEIGHTINGS)

    @scratch()
    def judge(self, encoding: Encoding, final: bool = False) -> _Result:
        """Quickly and by the smooth loss, or else thoroughly and by errors."""
        ks, schema = self._ks or (_KS if final else _QUICK_KS), self._version.schema
        try:
            version = self._version.encoded(dataclasses.replace(schema, encoding=encoding))
        except InvalidInput:  # a zero vector, under a metric that normalises rows
            return _Result(encoding, math.inf, 0, "")
        count = _FINAL_QUERIES if final else _QUERIES
        rows = validation.sample_of(version.live_rows(), count, seed=1)
        trial = validation.leave_one_out(version, rows, max(ks))
        return _Result(encoding, *best_settings(trial, ks, self._weightings, smooth=not final))

    def encoding(self) -> Encoding:
        start, settings = self._version.schema.encoding, self._version.schema.settings
        kinds = [kind for kind in METRICS.values() if form_name(start) in kind.tuned_for]
        index, current = INDEXES.get(settings.index), METRICS[settings.metric]
        served = index is None or all(index.serves(kind.power or 0) for kind in kinds)
        free = served and "metric" not in self._named
        if isinstance(start, ArrayEncoding) and free:
            others = (dataclasses.replace(start, metric=kind.name) for kind in kinds)
            best = self.judge(start)
            for result in map(self.judge, others):
                best = result if result.loss < _GAIN * best.loss else best
            return best.encoding
        fixed = current.categorical or current.geographic
        if isinstance(start, TableEncoding) and not (fixed or start.is_one_text):
            names = [kind.name for kind in reversed(kinds)]  # on a tie, the later entry wins
            free = free and not start.has_blocks
            return self._weighted(start, names if free else [settings.metric])
        return start

    def _weighted(self, start: TableEncoding, metrics: list[str]) -> Encoding:
        version, rows = self._version, validation.sample_of(self._version.live_rows(), 20_000)
        with scratch(len(rows) * version.row_bytes):
            informed = _information(start.scalars(version.read(rows).points), version.answers(rows))  # type: ignore[arg-type]
        starts = np.ones(start.dimensions), informed
        tried = [
            (self.judge(start.weighted(m, w)), m, w) for m in metrics for w in starts if w.any()
        ]
        best, metric, weights = min(tried, key=lambda each: each[0].loss)
        if not 1 < start.dimensions <= _MOST_SEARCHED:
            return best.encoding
        for _, column in itertools.product(range(_PASSES), range(start.dimensions)):
            base = weights[column] or weights[weights > 0].min() / 2
            for factor in _FACTORS:
                changed = np.where(np.arange(len(weights)) == column, base * factor, weights)
                if changed.any() and changed[column] != weights[column]:
                    result = self.judge(start.weighted(metric, changed))
                    if result.loss < _GAIN * best.loss:
                        best, weights = result, changed
                    elif factor == 2:  # more of it did not help, so much more will not
                        break
        return best.encoding


def _tuned(version: Version, named: Collection[str]) -> Schema:
    schema, live = version.schema, version.live_rows()
    unseen = validation.sample_of(live, min(len(live) // 5, _HELD_OUT))
    rest = version.subset(validation.sample_of(validation.without(live, unseen), _POINTS))
    claim(len(unseen) * version.row_bytes)
    search, tested = _Search(rest, named), version.read(unseen)
    best = search.judge(search.encoding(), final=True)
    settings = dataclasses.replace(
        schema.settings, k=best.k, weights=best.weighting, metric=best.encoding.metric
    )
    tuned = dataclasses.replace(schema, settings=settings, encoding=best.encoding)

    def score(candidate: Schema) -> tuple[str, float]:
        own = candidate.settings
        with scratch():
            error = validation.error_on(rest.encoded(candidate), tested, own.k, own.weights)
        return schema.task.score(error, own)

    (measure, before), (_, after) = score(schema), score(tuned)
    figures = {"measure": measure, "rows": len(unseen), "before": before, "after": after}
    return dataclasses.replace(tuned, tuning=figures)


def tune(version: Version, named: Collection[str]) -> Version:
    """A fresh fit, with better settings than its defaults. Those that are named stay."""
    if version.schema.task is SEARCH or version.counters.count < 10:
        raise InvalidInput("tuning needs labels or targets, and at least 10 rows")
    with scratch(32 * version.counters.count):
        schema = _tuned(version, named)
    return version.encoded(schema, exact=False)
