"""The learned spaces that tuning tries beside column weights: whitened, and guided."""

import dataclasses
from collections.abc import Collection

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.features.base import Encoding
from knnd_server.features.guides.encoding import LearnedEncoding
from knnd_server.features.guides.inputs import numbers_of
from knnd_server.features.guides.linear import Linear
from knnd_server.features.tables import TableEncoding
from knnd_server.insight import validation
from knnd_server.insight.guides.fitting import Fitted
from knnd_server.models.tasks import CLASSIFICATION
from knnd_server.models.version import Version
from knnd_server.search import Points
from knnd_server.workspace import scratch

GUIDED_METRICS = "euclidean", "manhattan", "cosine"
_POWERS = 0.0, 0.25, 0.5  # of a column's share of the trees' gain
_WHITENED_COLUMNS = range(8, 2049)
_DIRECTION_COLUMNS = 32  # in as many, a whitened row's length is mostly noise
_ROWS_A_COLUMN = 20  # with fewer, a row's own label would shape its coordinates
_SHRINKAGE = 1.0  # of the mean variance, added in every direction
_SAMPLE = 200


def _sample(version: Version, encoding: Encoding) -> Version:
    few = version.subset(validation.sample_of(version.live_rows(), _SAMPLE))
    return few.encoded(dataclasses.replace(few.schema, encoding=encoding))


def _is_narrow(version: Version) -> bool:
    """Whether its points are vectors that float32 holds."""
    points = version.parts[0].segment.points
    if not isinstance(points, Points) or points.values.itemsize > 4:
        return False
    return bool(np.abs(points.values[:_SAMPLE]).max() < 1e15)


def unit_strength(version: Version, space: LearnedEncoding) -> float:
    """At this strength, the guide counts about as much as all the columns together."""
    measured = "euclidean" if space.metric == "cosine" else space.metric
    few = _sample(version, dataclasses.replace(space, guide=None, metric=measured))
    distances = few.search(few.parts[0].segment.points.as_queries(), _SAMPLE).distances
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


@scratch()
def whitened(version: Version, base: Encoding) -> LearnedEncoding | None:
    """By the covariance within classes, so that what varies within one counts for less."""
    points = version.parts[0].segment.points
    if version.schema.task is not CLASSIFICATION or not isinstance(points, Points):
        return None
    width, rows = points.dimensions, validation.sample_of(version.live_rows(), 50_000)
    classes = len(version.classes.values)
    enough = len(rows) - classes >= _ROWS_A_COLUMN * width
    if width not in _WHITENED_COLUMNS or not enough or base.lexicons:
        return None
    with scratch(32 * width * (width + classes)):
        sums, products = np.zeros((classes, width)), np.zeros((width, width))
        few = version.read(validation.sample_of(rows, 5 * _SAMPLE))
        centre = numbers_of(base.encode(few.points, 0)).mean(axis=0)
        for part in validation.row_spans(version, rows):
            values = numbers_of(base.encode(version.read(part).points, 0)) - centre
            if not np.abs(values).max() + np.abs(centre).max() < 1e15:
                return None
            np.add.at(sums, version.answers(part), values)
            products += values.T @ values
        sizes = np.maximum(np.bincount(version.answers(rows), minlength=classes), 1)
        variances, directions = np.linalg.eigh(products - sums.T @ (sums / sizes[:, None]))
        check_cancelled()
        if not variances.mean() > 0:
            return None
        factors = (np.maximum(variances, 0) / variances.mean() + _SHRINKAGE) ** -0.5
        # Turned back, so that each coordinate still stands for its column.
        matrix = (directions * factors @ directions.T)[None].astype(np.float32)
    own = centre.tolist() if width >= _DIRECTION_COLUMNS else []
    return LearnedEncoding(base, "euclidean", [], Linear(matrix), narrow=True, centre=own)


def _gain_weights(fitted: Fitted, scaled: bool) -> list[Array]:
    """Each averages 1. Unless the columns are `scaled` already, it standardises them too."""
    assert fitted.gains is not None
    factors = np.ones(len(fitted.gains))
    if not scaled:
        inputs = fitted.guide.inputs
        factors[: inputs.numbers] = inputs.scalar_moments[1]
    shares = (fitted.gains**power for power in _POWERS)
    return [factors * each / each.mean() for each in shares]


def guided(
    version: Version, best: Encoding, fitted: Fitted, named: Collection[str]
) -> list[LearnedEncoding]:
    """Spaces for a guide, each at a strength of 0. `best` is the best space without one."""
    base = fitted.base
    if isinstance(best, LearnedEncoding):
        own = best
    else:
        weights = [plan.weight for plan in best.used] if isinstance(best, TableEncoding) else []
        dense = isinstance(version.parts[0].segment.points, Points)
        # Only the direction of a point counts under cosine, which would lose a regression's scores.
        # Under manhattan, a wide vector's grid would be too coarse for them.
        wide = fitted.gains is None and not isinstance(best, TableEncoding)
        flat = (best.metric == "cosine" or wide) and dense and "metric" not in named
        metric = "euclidean" if flat else best.metric
        own = LearnedEncoding(base, metric, weights if dense else [], narrow=_is_narrow(version))
    spaces = [own]
    whole = fitted.gains is not None and len(fitted.gains) == base.dimensions
    if whole and isinstance(version.parts[0].segment.points, Points) and base.metric != "cosine":
        metric = base.metric if "metric" in named else "manhattan"
        every = _gain_weights(
            fitted, scaled="scale" in named or version.schema.settings.scale != "none"
        )
        spaces += [LearnedEncoding(base, metric, each.tolist()) for each in every if each.any()]
    return [dataclasses.replace(space, guide=fitted.guide) for space in spaces]
