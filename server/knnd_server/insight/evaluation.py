"""How well a model predicts, at its own settings and at every other k and weighting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from knnd.errors import InvalidInput
from knnd.messages import Evaluation
from knnd.values import Array, Rows
from knnd_server.insight import diagnostics, judging, validation
from knnd_server.insight.conformal_cache import FEW_OUTPUTS, Purpose
from knnd_server.insight.label_scores import LabelScores
from knnd_server.models.tasks import CLASSIFICATION, MULTILABEL, REGRESSION, SEARCH
from knnd_server.models.version import Version
from knnd_server.predict.conformal import BREADTH, Conformal, confidence
from knnd_server.predict.selective import Selection
from knnd_server.predict.weights import WEIGHTINGS
from knnd_server.workspace import claim

_LEFT_OUT = 10_000
_EVERY_K = 30
_MOST_K = 1000
_MOST_CELLS = 50_000_000
_CONFUSION_CLASSES = 1000
_LOW_CONTRAST = 0.25
_LEAST_FOR_INTERVALS = 20


def ks_to_try(most: int, own: int) -> list[int]:
    """Every k up to 30, then ever fewer."""
    beyond = np.geomspace(_EVERY_K, max(most, _EVERY_K), 12).round().astype(int).tolist()
    return [k for k in sorted({*range(1, _EVERY_K + 1), *beyond, own}) if k <= max(most, own)]


def _by_class(version: Version, predicted: Array, truth: Array) -> dict[str, Any]:
    count, known = len(version.classes.values), truth >= 0
    hits = np.bincount(truth[predicted == truth], minlength=count)
    support = np.bincount(truth[known], minlength=count)
    confusion = None
    if count <= _CONFUSION_CLASSES:
        cells = truth[known] * count + predicted[known]
        confusion = np.bincount(cells, minlength=count * count).reshape(count, count)
    with np.errstate(invalid="ignore"):
        precision, recall = hits / np.bincount(predicted, minlength=count), hits / support
    return {
        "accuracy": float((predicted == truth).mean()),
        "classes": version.classes.values,
        "confusion": confusion,
        "precision": precision,
        "recall": recall,
        "support": support,
    }


def _contrast(version: Version) -> float | None:
    """How much farther a typical point is than the nearest one, as a share of the nearest's
    distance.
    """
    live = version.live_rows()
    if len(live) < 50:
        return None
    asked = validation.sample_of(live, 200)
    trial = validation.leave_one_out(version, asked, 1)
    nearest = float(np.median(np.concatenate(trial.map(lambda piece: piece.found.distances))))
    others = version.subset(validation.sample_of(live, 101, seed=1))
    found = (
        others.search(version.points(rows).as_queries(), 101).distances
        for rows in validation.row_spans(version, asked)
    )
    typical = float(np.median(np.concatenate(list(found))))
    return typical / nearest - 1 if nearest > 0 else None


def check(version: Version, max_k: int) -> None:
    if version.schema.task is SEARCH:
        raise InvalidInput("a search model has no labels or targets to evaluate")
    if not 0 <= max_k <= _MOST_K:
        raise InvalidInput(f"max_k must be from 1 to {_MOST_K}, not {max_k}")


def _for_intervals(version: Version, calibrate: Callable[[Purpose], Conformal]) -> Conformal | None:
    settings = version.schema.settings
    if version.schema.task is not REGRESSION or math.prod(version.schema.outputs) > FEW_OUTPUTS:
        return None
    if version.counters.count < _LEAST_FOR_INTERVALS:
        return None
    conformal = calibrate(Purpose(settings.k, settings.weights, (), None, True))
    return conformal if len(conformal.scores) >= _LEAST_FOR_INTERVALS else None


def evaluate(
    version: Version, given: Rows | None, max_k: int, calibrate: Callable[[Purpose], Conformal]
) -> Evaluation:
    """Of a model and a `max_k` that have passed `check`."""
    schema, count = version.schema, version.counters.count
    own, asked = schema.settings.k, min(count, _LEFT_OUT) if given is None else len(given)
    most = max_k or min(
        max(math.isqrt(count) * 5 // 4, _EVERY_K), _MOST_K, _MOST_CELLS // max(asked, 1)
    )
    conformal = _for_intervals(version, calibrate)
    width = max(most, own, BREADTH if conformal or schema.task is CLASSIFICATION else 0)
    if given is None:
        trial = judging.judged(version, asked, width)
    else:
        trial = validation.held_out(version, given, width)
    misses = LabelScores(version) if schema.task is MULTILABEL else diagnostics.Misses(conformal)
    weightings, votes = list(WEIGHTINGS), []
    losses = validation.Losses(
        lambda width: ks_to_try(min(most, width), min(own, width)), weightings
    )
    claim(160 * asked)  # each row's vote and truth

    def add(piece: validation.Piece) -> int:
        assert piece.truth is not None
        losses.add(piece)
        predicted = piece.near.nearest(own).predict(schema.settings.weights)
        if schema.task is CLASSIFICATION:
            votes.append((piece.rows, predicted, piece.truth, confidence(piece.near, predicted)))
        elif isinstance(misses, LabelScores):
            misses.add(predicted, piece.truth)
        else:
            misses.add(piece, predicted)
        return piece.duplicates

    duplicates, ks, errors = sum(trial.map(add)), losses.ks, losses.errors
    best_k, best_weighting = np.unravel_index(errors.T.argmin(), errors.T.shape)

    notes, unseen, contrast = [], None, _contrast(version)
    if schema.task is CLASSIFICATION:
        rows, predicted, truth, shares = map(np.concatenate, zip(*votes, strict=True))
        figures, stored = _by_class(version, predicted, truth), given is None
        figures["mistakes"] = diagnostics.mistakes(version, rows, stored, predicted, truth, shares)
        curve = Selection(shares, predicted == truth).curve()
        figures["answered"], figures["answered_precision"] = curve
        if given is not None and given.labels is not None and (truth < 0).any():
            unseen = np.unique(given.labels[truth < 0])
            notes.append(
                f"{(truth < 0).sum():,} rows have labels that the model has never seen; "
                "they count as errors."
            )
    elif isinstance(misses, LabelScores):
        figures = misses.figures(unseen := misses.unseen(None if given is None else given.labels))
    else:
        figures = misses.figures()
    if 1 < ks[best_k] == ks[-1] < min(count - validation.MOST_COPIES, _MOST_K):
        notes.append(f"The best k is the last one tried, {ks[-1]}. Try a larger max_k.")
    if duplicates:
        notes.append(
            f"{duplicates:,} of the rows equal a stored point. "
            + (
                "Groups of up to 3 equal points were left out together."
                if given is None
                else "If they are copies, the figures are optimistic."
            )
        )
    if contrast is not None and contrast < _LOW_CONTRAST:
        notes.append(
            f"Distances have lost their contrast: a typical point is only {contrast:.0%} farther "
            "than the nearest. Fewer or better columns may help."
        )
    if schema.tuning and given is None:
        notes.append(
            "This model was tuned on these rows, so the figures are optimistic; see its tuning "
            "figures."
        )
    return Evaluation(
        method=judging.method(version) if given is None else "given rows",
        rows=trial.count,
        k=own,
        weights=schema.settings.weights,
        ks=np.array(ks),
        weightings=tuple(weightings),
        errors=errors,
        best_k=ks[best_k],
        best_weights=weightings[best_weighting],
        root_n=math.sqrt(count),
        duplicates=duplicates,
        unseen_labels=unseen,
        contrast=contrast,
        notes=tuple(notes),
        **figures,
    )
