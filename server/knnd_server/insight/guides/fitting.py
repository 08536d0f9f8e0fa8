"""Fits a guide to a version's rows, and blends its models by how they do on rows left out."""

import dataclasses
import logging
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.features.base import Encoding
from knnd_server.features.guides.encoding import MOST_SCALARS, seen_under
from knnd_server.features.guides.folds import Folds, as_times, group_hashes, point_hashes
from knnd_server.features.guides.guide import Guide
from knnd_server.features.guides.inputs import Inputs, Seen
from knnd_server.features.guides.trees import Trees
from knnd_server.features.tables import TableEncoding
from knnd_server.insight.guides.problem import Problem
from knnd_server.insight.guides.regression import fit_linear
from knnd_server.insight.validation import sample_of
from knnd_server.models.tasks import CLASSIFICATION, REGRESSION
from knnd_server.models.version import Version
from knnd_server.search import Points
from knnd_server.workspace import claim, scratch

_log = logging.getLogger(__name__)
_FOLDS, _SALTS = 5, 64
_PERIODS = 0.175, 0.35, 0.525, 0.7  # the last fold holds all the rows that are ever judged
_LEAST_ROWS, _MOST_ROWS, _MOST_VALUES = 100, 100_000, 1 << 26
_MOST_OUTPUTS = 256  # rarer classes share the last
_MOST_WEIGHTS = 1 << 19  # of a linear model of sparse rows
_SHARES = 0.0, 0.25, 0.5, 0.75, 1.0
_USEFUL = 0.98  # of the loss of a constant
_WORTH_BLENDING = 0.995


@dataclass(frozen=True)
class Fitted:
    base: Encoding
    """The plain encoding whose points it takes."""
    guide: Guide
    gains: Array | None
    """Each scalar column's share of the trees' gain."""


def _even_folds(groups: str, hashes: Array) -> Folds:
    distinct, sizes = np.unique(hashes, return_counts=True)
    tried = (Folds(min(_FOLDS, len(distinct)), groups, s, "", np.empty(0)) for s in range(_SALTS))
    return max(tried, key=lambda own: np.bincount(own.of_hashes(distinct), sizes, own.count).min())


def _splits(
    version: Version, seen: Seen, tags: dict[str, Array]
) -> tuple[Folds, list[tuple[Array, Array]]]:
    settings, hashes = version.schema.settings, point_hashes(seen.points)
    usable = np.ones(len(hashes), np.bool_)
    times = as_times(tags[settings.order]) if settings.order in tags else np.zeros(len(hashes))
    edges = np.quantile(times, _PERIODS, method="lower")
    if settings.order and not settings.groups:
        edges = np.unique(edges[edges > times.min()])
        folds = Folds(len(edges) + 1, "", 0, settings.order, edges)
    else:
        folds = _even_folds(settings.groups, group_hashes(tags.get(settings.groups), hashes))
        usable = times < edges[-1] if settings.order else usable
    own, splits = folds.of(seen.points, tags), []
    for fold in range(folds.count):  # a row's copy may lie in another group or period
        train = usable & ~np.isin(hashes, hashes[own == fold])
        splits.append((np.flatnonzero(train), np.flatnonzero(own == fold)))
    return folds, splits


def _answers(version: Version, rows: Array) -> tuple[Array, int]:
    answers = version.answers(rows)
    if version.schema.task is CLASSIFICATION:
        counts = np.bincount(answers)
        ranks = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), _MOST_OUTPUTS - 1)
        return ranks[answers], min(int(np.count_nonzero(counts)), _MOST_OUTPUTS)
    targets = answers.reshape(len(rows), -1)
    targets = targets / np.abs(targets).max(initial=1e-300)
    targets -= targets.mean(axis=0)
    return targets / (np.sqrt((targets**2).mean()) or 1), targets.shape[1]


def _boosted(inputs: Inputs, seen: Seen, problem: Problem) -> tuple[Trees | None, Array | None]:
    if not 0 < seen.scalars.shape[1] <= MOST_SCALARS:
        return None, None
    try:
        from knnd_server.insight.guides import boosting
    except OSError as error:
        _log.warning("tuning tries no trees, since LightGBM needs OpenMP's library: %s", error)
        return None, None
    if problem.outputs > boosting.MOST_OUTPUTS:
        return None, None
    return boosting.fit_trees(inputs.for_trees(seen), inputs.numbers, problem)


def _blended(guide: Guide, seen: Seen, problem: Problem) -> Guide | None:
    """None where it does no better than a constant."""
    folds = np.empty(len(problem.answers), np.int64)
    for fold, (_, left_out) in enumerate(problem.splits):
        folds[left_out] = fold

    def at(share: float) -> Guide:
        trees, linear = guide.trees if share < 1 else None, guide.linear if share > 0 else None
        return dataclasses.replace(guide, trees=trees, linear=linear, linear_share=share)

    linear = at(1.0).predictions(seen, folds)
    trees = at(0.0).predictions(seen, folds) if guide.trees else linear
    losses = {
        s: problem.loss(s * linear + (1 - s) * trees) for s in _SHARES if guide.trees or s == 1
    }
    share = min(losses, key=lambda s: losses[s] / (_WORTH_BLENDING if 0 < s < 1 else 1))
    if problem.classifies:
        constant = 1 - np.square(np.bincount(problem.answers) / len(folds)).sum()
    else:
        constant = problem.answers.var()
    return at(share) if losses[share] < _USEFUL * constant else None


@scratch()
def fit_guide(version: Version, base: Encoding) -> Fitted | None:
    """For the rows under that plain encoding. None where there can be no useful one."""
    points = version.parts[0].segment.points
    most = min(_MOST_VALUES * len(points) // max(points.size, 1), _MOST_ROWS)
    rows = sample_of(version.live_rows(), most)
    rows = rows[version.gather(rows, "sample_weight") > 0]
    if version.schema.task not in (CLASSIFICATION, REGRESSION):
        return None
    if len(rows) < _LEAST_ROWS or np.prod(version.schema.outputs) > _MOST_OUTPUTS:
        return None
    answers, outputs = _answers(version, rows)
    claim(len(rows) * (version.row_bytes + 64 * outputs + 200))
    read = version.read(rows)
    seen = seen_under(base, read.points, 0)
    folds, splits = _splits(version, seen, read.tags or {})
    if outputs < 2 and answers.ndim == 1:
        return None
    if len(splits) < 2 or any(2 * len(a) < _LEAST_ROWS or not len(b) for a, b in splits):
        return None
    plans = base.used if isinstance(base, TableEncoding) else ()
    categories = sum(plan.kind == "category" for plan in plans)
    vectors = isinstance(seen.points, Points) and seen.scalars.shape[1] != seen.points.dimensions
    with scratch(24 * seen.points.size):
        inputs = Inputs.fit(seen, categories, vectors, _MOST_WEIGHTS // outputs)
    problem = Problem(answers, outputs, splits)
    dense = (
        len(rows) * inputs.linear_width if isinstance(seen.points, Points) else 3 * seen.points.size
    )
    with scratch(16 * dense + 48 * seen.scalars.size + 200 * inputs.linear_width * outputs):
        trees, gains = _boosted(inputs, seen, problem)
        linear = fit_linear(inputs.for_linear(seen), problem)
        guide = _blended(
            Guide(inputs, folds, trees, linear, 0.5, outputs, problem.classifies), seen, problem
        )
    return Fitted(base, guide, gains) if guide else None
