"""Chooses k, the weighting, the metric, column weights and a guide, on rows left out."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeGuard, cast

import numpy as np

from knnd._options.indexes import INDEXES
from knnd._options.metrics import METRICS
from knnd.errors import Full, InvalidInput
from knnd.settings import Settings
from knnd.values import Array, Table
from knnd_server.cancellation import check_cancelled
from knnd_server.features.arrays import ArrayEncoding
from knnd_server.features.base import Encoding
from knnd_server.features.fitting import form_name
from knnd_server.features.guides.encoding import MOST_SCALARS, LearnedEncoding
from knnd_server.features.tables import TableEncoding
from knnd_server.insight import judging, spaces, validation
from knnd_server.insight.guides.fitting import Fitted, fit_guide
from knnd_server.models.schema import Schema
from knnd_server.models.tasks import SEARCH
from knnd_server.models.version import Version
from knnd_server.predict.weights import WEIGHTINGS
from knnd_server.search import SparsePoints
from knnd_server.workspace import claim, scratch

_log = logging.getLogger(__name__)
_QUERIES, _FINAL_QUERIES, _POINTS = 6000, 10_000, 100_000
_KS = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 70, 100, 140, 200]
_QUICK_KS = [8, 25, 80]
_STRONGER, _STEPS = 2.5, 3
_OVERFIT = 0.97
_MANY_CLASSES = 32  # with more, a k within one standard error of the best will do
_AS_GOOD = 1.002  # of the lowest loss; a smaller k is quicker to search
_CLEAR_GAIN = 0.9  # column weights alone seldom make up a tenth of the loss
_FACTORS = (0, 0.5, 2, 4)
_PASSES = 2
_GAIN = 0.998  # a change must lower the loss by 0.2%, or it is only fitting noise
_FEW_COLUMNS = 10  # whose weights are always searched
_MOST_SEARCHED = 40  # columns; past that, each pass would take too long, and they keep their start


@dataclass(frozen=True)
class _Result:
    encoding: Encoding
    loss: float
    k: int
    weighting: str


def best_settings(
    trial: validation.Validation, ks: list[int], weightings: list[str], smoothing: float = 0.1
) -> tuple[float, int, str]:
    """The lowest loss, and the least k and a weighting that all but reach it.

    Users judge by errors, and this much of the smooth loss steadies their count.
    """
    found = trial.losses(ks, weightings)
    losses = found.smooth if smoothing == math.inf else found.errors + smoothing * found.smooth
    enough = (lowest := float(losses.min())) * _AS_GOOD
    if found.classes > _MANY_CLASSES:  # more tend to come, with too few rows to win a large vote
        enough = max(enough, lowest + math.sqrt(lowest * max(2 - lowest, 0) / trial.count))
    # The last weighting is the steepest, which serves a small class best.
    weighting = -1 if losses[-1].min() <= enough else int(losses.min(axis=1).argmin())
    return lowest, found.ks[int((losses[weighting] <= enough).argmax())], weightings[weighting]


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
    def __init__(self, version: Version) -> None:
        named, settings = version.schema.named, version.schema.settings
        self._version, self._named = version, named
        self._ks = [settings.k] if "k" in named else None
        self._weightings = [settings.weights] if "weights" in named else list(WEIGHTINGS)
        self._index = INDEXES.get(settings.index)

    @scratch()
    def judge(self, encoding: Encoding, final: bool = False) -> _Result:
        """Quickly and by the smooth loss, or else thoroughly and by errors too."""
        ks, schema = self._ks or (_KS if final else _QUICK_KS), self._version.schema
        try:
            version = self._version.encoded(dataclasses.replace(schema, encoding=encoding))
        except InvalidInput:  # a zero vector, under a metric that normalises rows
            return _Result(encoding, math.inf, 0, "")
        trial = judging.judged(version, _FINAL_QUERIES if final else _QUERIES, max(ks), seed=1)
        weightings = self._weightings if final else self._weightings[-1:]
        return _Result(encoding, *best_settings(trial, ks, weightings, 1 if final else math.inf))

    def _serves(self, metric: str) -> bool:
        return self._index is None or self._index.serves(METRICS[metric].power or 0)

    def _best_of(self, first: _Result, others: Iterable[Encoding]) -> _Result:
        """The earlier wins, unless a later one is clearly better."""
        for result in (self.judge(each) for each in others if self._serves(each.metric)):
            first = result if result.loss < _GAIN * first.loss else first
        return first

    def start(self) -> _Result:
        """The best plain encoding among metrics, and among first guesses at column weights."""
        start = self._version.schema.encoding
        kinds = [kind.name for kind in METRICS.values() if form_name(start) in kind.tuned_for]
        free, others = "metric" not in self._named, list[Encoding]()
        if isinstance(start, ArrayEncoding) and free:
            earlier = ["euclidean"] if start.metric in kinds else []  # as an earlier tuning found
            others = [dataclasses.replace(start, metric=name) for name in kinds + earlier]
        if _takes_weights(start):
            version, rows = self._version, validation.sample_of(self._version.live_rows(), 20_000)
            with scratch(len(rows) * version.row_bytes):
                columns = start.scalars(cast(Table, version.read(rows).points))
                informed = _information(columns, version.answers(rows))
            metrics = kinds if free and not start.has_blocks else [start.metric]
            others = [start.weighted(name, np.ones(start.dimensions)) for name in metrics]
            others += [start.weighted(name, informed) for name in metrics if informed.any()]
        return self._best_of(self.judge(start), (each for each in others if each != start))

    def whitened(self, best: _Result) -> _Result:
        plain = best.encoding
        if isinstance(plain, TableEncoding) and not plain.is_one_text:
            return best
        free = "metric" not in self._named and "scale" not in self._named
        space = spaces.whitened(self._version, plain) if free else None
        return self._best_of(best, [space] if space else [])

    def reweighted(self, best: _Result, passes: int = _PASSES) -> _Result:
        """By coordinate descent on a table's column weights."""
        start = best.encoding
        if not (_takes_weights(start) and 1 < start.dimensions <= _MOST_SEARCHED):
            return best
        weights = np.array([plan.weight for plan in start.used])
        for _, column in itertools.product(range(passes), range(start.dimensions)):
            base = weights[column] or weights[weights > 0].min() / 2
            for factor in _FACTORS:
                changed = np.where(np.arange(len(weights)) == column, base * factor, weights)
                if changed.any() and changed[column] != weights[column]:
                    result = self.judge(start.weighted(start.metric, changed))
                    if result.loss < _GAIN * best.loss:
                        best, weights = result, changed
                    elif factor == 2:  # more of it did not help, so much more will not
                        break
        return best

    def guided(self, unguided: Encoding, fitted: Fitted, only: bool = False) -> _Result:
        """That space and, unless `only`, others at a middling strength; then the best at others."""

        def at(space: LearnedEncoding, factor: float) -> _Result:
            return self.judge(dataclasses.replace(space, strength=space.strength * factor))

        tried = [
            at(space, spaces.unit_strength(self._version, space))
            for each in spaces.guided(self._version, unguided, fitted, self._named)[
                : 1 if only else None
            ]
            if self._serves((space := dataclasses.replace(each, strength=1.0)).metric)
        ]
        best = min(tried, key=lambda each: each.loss)
        for factor in (_STRONGER, 1 / _STRONGER):
            before = best
            for _ in range(_STEPS):
                assert isinstance(best.encoding, LearnedEncoding)
                if (result := at(best.encoding, factor)).loss >= best.loss:
                    break
                best = result
            if best is not before:
                break
        return best


def _takes_weights(encoding: Encoding) -> TypeGuard[TableEncoding]:
    kind = METRICS[encoding.metric]
    fixed = kind.categorical or kind.geographic
    return isinstance(encoding, TableEncoding) and not (fixed or encoding.is_one_text)


def _unweighted(encoding: Encoding) -> Encoding:
    plain = encoding.plain
    return (
        plain.weighted(plain.metric, np.ones(plain.dimensions)) if _takes_weights(plain) else plain
    )


def _best_space(version: Version, search: _Search) -> Encoding:
    """The guide learns from all the rows, since it never scores one by a model that saw it."""
    best, sparse = search.start(), isinstance(version.parts[0].segment.points, SparsePoints)
    # Sparse points are not weighted again once they are guided.
    best = search.reweighted(best) if sparse else best
    narrow = isinstance(best.encoding, ArrayEncoding) and best.encoding.width <= MOST_SCALARS
    base = (
        best.encoding
        if sparse
        else _unweighted(version.schema.encoding if narrow else best.encoding)
    )
    fitted, guided = None, best
    try:
        guided = best = search.whitened(best)
        if version.schema.settings.guide and base.metric in spaces.GUIDED_METRICS:
            found = fit_guide(version, base)
            fitted, guided = found, search.guided(best.encoding, found) if found else best
    except Full as refusal:
        _log.warning("tuning tries no guide, for want of memory: %s", refusal)
    cheap = base.dimensions <= _FEW_COLUMNS
    if not sparse and (cheap or guided.loss > _CLEAR_GAIN * best.loss):
        before, best = best, search.reweighted(best, 1 if guided.loss < best.loss else _PASSES)
        if fitted and best is not before:
            # The weights were fitted to these very rows, so they look better than they are.
            again = search.guided(best.encoding, fitted, only=True)
            guided = again if again.loss < _OVERFIT * guided.loss else guided
            best = best if best.loss < _OVERFIT * guided.loss else guided
    return (guided if guided.loss < _GAIN * best.loss else best).encoding


def _tuned(version: Version) -> Schema:
    schema, (unseen, learned) = version.schema, judging.set_aside(version)
    rest = version.subset(validation.sample_of(learned, _POINTS))
    claim(len(unseen) * version.row_bytes)
    start = dataclasses.replace(rest.schema, encoding=_unweighted(schema.encoding))
    search, tested = _Search(rest.encoded(start)), version.read(unseen)
    best = search.judge(_best_space(version, search), final=True)
    settings = dataclasses.replace(
        schema.settings, k=best.k, weights=best.weighting, metric=best.encoding.metric
    )
    tuned = dataclasses.replace(schema, settings=settings, encoding=best.encoding)

    def score(candidate: Schema) -> tuple[str, float]:
        own = candidate.settings
        with scratch():
            error = validation.error_on(rest.encoded(candidate), tested, own.k, own.weights)
        return schema.task.score(error, own)

    # An earlier tuning has seen these rows, so it would look better than it is.
    defaults = {n: getattr(Settings, n) for n in ("k", "weights") if n not in schema.named}
    untuned = dataclasses.replace(start, settings=dataclasses.replace(schema.settings, **defaults))
    (measure, before), (_, after) = score(untuned if schema.tuning else schema), score(tuned)
    figures = {"measure": measure, "rows": len(unseen), "before": before, "after": after}
    return dataclasses.replace(tuned, tuning=figures)


def tuned_schema(version: Version) -> Schema:
    """With better settings and a better space. The settings that are named stay."""
    if version.schema.task is SEARCH:
        raise InvalidInput("tuning needs labels or targets")
    if (count := version.counters.count) < 10:
        raise InvalidInput(f"tuning needs at least 10 rows, and there are {count}")
    with scratch(32 * version.counters.count):
        return _tuned(version)


def tune(version: Version) -> Version:
    """Of a fresh fit."""
    return version.encoded(tuned_schema(version), exact=False)
