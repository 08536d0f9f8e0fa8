"""What a column's values are. Features and tags, from every source, are all typed here.

A column that arrives with a type keeps it. Strings are numbers, dates, booleans or vectors if all
of them, gaps aside, read as such.
"""

import collections
import itertools
import re
from dataclasses import dataclass

import numpy as np

from knnd._data.numbers import FLAGS, MARKED, decimal_mark, is_gap, number_of
from knnd.errors import InvalidInput, show
from knnd.values import Array, Column, Table, factorise, kind_of
from knnd_server.cancellation import check_cancelled
from knnd_server.features import dates
from knnd_server.features.column_values import vector_of

NUMBER, DATE, BOOLEAN, VECTOR, WORDS = "number", "date", "boolean", "vector", "words"
_DECLARED = {"integer": NUMBER, "float": NUMBER, "time": DATE, "boolean": BOOLEAN}
_SAMPLE = 2000
_NEARLY_ALL = 0.9
_FEW_CATEGORIES = 12
_DIGITS = re.compile(r"-?\d+", re.ASCII)
_MEASURE = re.compile(r"[-+]?\d[\d.,]* ?([^\W\d]{1,8}(?:/\w{1,3})?|°[CF]?)")
_ABRIDGED = re.compile(r"\[[-+\de.,\s]{6,200}\s\.\.\.,?\s[-+\de.,\s]{6,200}\]")
_ADVICE = "name the column in categorical (--categorical) or ignore (--ignore)"


@dataclass(frozen=True)
class Reading:
    kind: str
    date_form: str = ""
    guess: str = ""
    """What was guessed, where a caller should hear of it. It quotes no value."""
    doubt: str = ""
    """Why words look like numbers that went wrong, so that they should not be measured."""


def decimal_of(table: Table) -> str:
    """The decimal mark that a table's strings show, if any."""
    marked = re.compile(MARKED).match
    texts = (c[:_SAMPLE].tolist() for c in table.values() if c.ndim == 1 and kind_of(c) == "text")
    cells = (filter(marked, dict.fromkeys(filter(None, column))) for column in texts)
    return decimal_mark(itertools.chain.from_iterable(cells))[0]


def _is_vector(word: str) -> bool:
    try:
        return len(vector_of(word)) > 0
    except ValueError:
        return False


def _numbers(words: list[str], decimal: str) -> Array:
    found = []
    for batch in itertools.batched(words, 1 << 14):
        check_cancelled()
        found += [number_of(word, decimal or ".") for word in batch]
    return np.array(found)


def _as_numbers(what: str, column: Column, words: list[str], decimal: str) -> Reading:
    """Numbers, or else words."""
    sample = words[:_SAMPLE]
    if np.isnan(_numbers(sample, decimal)).mean() > 0.75:
        units = collections.Counter(m[1] for word in sample if (m := _MEASURE.fullmatch(word)))
        if max(units.values(), default=0) <= max(_NEARLY_ALL * len(sample), _FEW_CATEGORIES):
            return Reading(WORDS)
        example = next(filter(_MEASURE.fullmatch, sample))
        doubt = (
            f"{what} holds numbers with a unit, such as {show(example)}; remove it, or {_ADVICE}"
        )
        return Reading(WORDS, doubt=doubt)
    distinct, codes = factorise(column)
    if all(map(_DIGITS.fullmatch, distinct)):
        # Any reader would have made numbers of these, so someone has declared them strings.
        return Reading(WORDS, guess="holds digits as strings, so it is not measured as numbers")
    values = np.append(_numbers(distinct, decimal), np.nan)
    strays = np.isnan(values) & ~np.array([*map(is_gap, distinct), True])
    if not strays.any():
        return Reading(NUMBER, guess="holds strings, which are read as numbers")
    good, odd = np.count_nonzero(~np.isnan(values)[codes]), np.count_nonzero(strays[codes])
    few = good > odd and strays.sum() <= 2 and (~np.isnan(values)).sum() > 2 * strays.sum() + 1
    if good < _NEARLY_ALL * (good + odd) and not few:
        return Reading(WORDS)
    row = int(strays[codes].argmax())
    found = f"{what} holds numbers, but also {show(column[row])}"
    return Reading(WORDS, doubt=f"row {row}: {found}; mend it, or {_ADVICE}")


def infer(what: str, column: Column, date_format: str = "", decimal: str = "") -> Reading:
    """`what` names the column in messages."""
    if column.ndim > 1:
        return Reading(VECTOR)
    if (declared := kind_of(column)) != "text":
        return Reading(_DECLARED[declared], (date_format or dates.ISO) * (declared == "time"))
    words = [word.strip() for word in dict.fromkeys(column.tolist()) if word and not is_gap(word)]
    if not words:
        return Reading(WORDS)
    if all(word.lower() in FLAGS for word in words):
        return Reading(BOOLEAN)
    if all(map(_is_vector, words[:20])):
        return Reading(VECTOR)
    if any(map(_ABRIDGED.fullmatch, words[:20])):
        cause = "holds vectors that were cut short with ... when they were saved"
        return Reading(WORDS, doubt=f"{what} {cause}; save them as lists, or as Parquet")
    if form := dates.date_form(words, date_format):
        guessed = form in (dates.DAY_FIRST, dates.MONTH_FIRST)
        return Reading(DATE, form, f"is read as dates, {form}" if guessed else "")
    return _as_numbers(what, column, words, decimal)


def refuse_doubt(reading: Reading) -> None:
    if reading.doubt:
        raise InvalidInput(reading.doubt)
