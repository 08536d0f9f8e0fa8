"""Finds the columns that give the answer away."""

from dataclasses import replace

import numpy as np

from knnd.values import Array, Column, Table, factorise, missing
from knnd_server.cancellation import check_cancelled
from knnd_server.features.column_values import as_words, folded
from knnd_server.features.columns import ColumnEncoder, left_out

_SAMPLE, _ENOUGH_ROWS, _FEWEST_ROWS = 4000, 50, 10
_MOST_OUTPUTS = 16
_LEFT_OVER = 0.02  # of the error that knowing no column leaves


def _equal(column: Column, answer: Column) -> bool:
    if column.dtype.kind == "M" or answer.dtype.kind == "M":
        return False
    if object in (column.dtype, answer.dtype):
        pairs = set(zip(as_words(column).tolist(), as_words(answer).tolist(), strict=True))
        return all(a and b and folded(a) == folded(b) for a, b in pairs)
    with np.errstate(over="ignore"):  # either may have been through float32
        rounded = (column.astype(np.float32) == answer) | (column == answer.astype(np.float32))
    return bool(((column == answer) | rounded).all())


def _is_copy(column: Column, answer: Column) -> bool:
    if not (_equal(column[:8], answer[:8]) and _equal(column, answer)):
        return False
    distinct = len(set(answer[:_SAMPLE].tolist()) | {answer[-1]})
    return distinct >= (2 if len(answer) >= _FEWEST_ROWS else 3)  # or it may be chance


def _codes(column: Column) -> Array:
    return factorise(column)[1] if column.dtype == object else column


def _predicts(column: Column, answer: Column, classifying: bool) -> bool:
    """Whether the row next to each, in the column's order, has nearly always its answer.

    The rows come shuffled, so that neighbours by chance have unrelated answers.
    """
    ordered = answer[_codes(column).argsort(kind="stable")]
    if classifying:
        shares = np.unique(answer, return_counts=True)[1] / len(answer)
        # Even a perfect column meets a change of class at the end of each of its values.
        steps = np.flatnonzero(ordered[1:] != ordered[:-1])
        errors, chance = len(steps) - (len(shares) - 1), (1 - shares @ shares) * len(answer)
        if column.dtype == object:
            codes = np.sort(_codes(column))
            repeats = codes[1:] == codes[:-1]
            errors, chance = repeats[steps].sum(), chance * repeats.mean()
        return bool(
            chance >= 20 and len(shares) <= len(answer) / 3 and errors <= _LEFT_OVER * chance
        )
    with np.errstate(all="ignore"):
        steps = np.diff(ordered) ** 2
        if column.dtype == object:
            steps = steps[np.diff(np.sort(_codes(column))) == 0]
        return bool(len(steps) >= 20 and steps.mean() < _LEFT_OVER * answer.var())


def guarded(
    encoders: list[ColumnEncoder], selected: Table, answers: Column, classifying: bool
) -> list[ColumnEncoder]:
    """With copies of the answer left out, and a warning on columns that nearly are."""
    if not len(answers) or answers.ndim > 2 or missing(answers).any():
        return encoders  # the task refuses what is wrong with them
    outputs = list(answers.reshape(len(answers), -1).T[:_MOST_OUTPUTS])
    rows = np.random.default_rng(0).choice(len(answers), min(len(answers), _SAMPLE), replace=False)
    sampled = [_codes(output[rows]) for output in outputs] if len(rows) >= _ENOUGH_ROWS else []
    others, checked = sum(encoder.used for encoder in encoders) - 1, []
    for encoder in encoders:
        check_cancelled()
        if encoder.used and (column := selected[encoder.name]).ndim == 1:
            copy = any(_is_copy(column, output) for output in outputs)
            if copy and others:
                encoder, others = left_out(encoder.name, "it equals the answer"), others - 1
            elif copy or (
                others and any(_predicts(column[rows], each, classifying) for each in sampled)
            ):
                warning = "alone predicts the answer almost perfectly; if it is not known at the "
                encoder = replace(encoder, warning=warning + "time of a query, name it in ignore")
        checked.append(encoder)
    return checked
