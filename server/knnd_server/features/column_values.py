"""Finds a table's columns by name, and reads their values as one kind, whatever their source."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from knnd._data.names import match_name
from knnd._data.numbers import FLAGS, Ambiguous, is_gap, read_number
from knnd.errors import InvalidInput, show, show_all
from knnd.values import TIME, Array, Column, Table, factorise, kind_of, missing, objects
from knnd_server.cancellation import check_cancelled
from knnd_server.features import dates
from knnd_server.workspace import claim, scratch

_FLAG_WORDS = FLAGS | {"yes": True, "no": False, "1": True, "0": False, "t": True, "f": False}
_PLAIN_NUMBER = re.compile(r"(-?)0*(\d+?)(?:(\.\d*?[1-9])0*|\.0*)?", re.ASCII)
_WHOLE = re.compile(r"\s*[-+]?\d{1,19}\s*", re.ASCII)


def pick(table: Table, names: Sequence[str]) -> Table:
    """The named columns, under those names, whatever their letter case in the table."""
    found = {name: match_name(name, table) for name in names}
    if absent := [name for name, given in found.items() if given is None]:
        raise InvalidInput(
            f"missing column {show_all(absent)}; the columns given are {show_all(table)}"
        )
    if len(set(found.values())) < len(found):
        raise InvalidInput(
            f"the columns {show_all(names)} must each be given, in their own letter case"
        )
    return {name: table[given] for name, given in found.items() if given is not None}


def sorted_set(numbers: Column) -> Column:
    """As `np.unique`, whose hash table takes seconds over a million integers."""
    ordered = np.sort(numbers)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def working_bytes(column: Column) -> int:
    """What parsing or fitting one column takes for a moment, if each of its values is distinct."""
    return len(column) * (120 if column.dtype == object else 48)


def _refuse_vectors(column: Column, what: str) -> None:
    if column.ndim != 1:
        raise InvalidInput(f"{what} must hold one value in each row, not a list")


def _converted(
    column: Column, convert: Callable[[Any], Any], what: str, wanted: str, first_row: int
) -> tuple[list[Any], Array]:
    """Each distinct value converted, then None for a gap; and each row's place among those."""
    distinct, codes = factorise(column)
    values = []
    for number, value in enumerate(distinct):
        check_cancelled()
        try:
            values.append(None if is_gap(str(value)) else convert(value))
        except (ValueError, ArithmeticError) as error:
            row = int((codes == number).argmax())
            found = f"row {first_row + row} has {show(column[row])}"
            why = f", which {error}" if isinstance(error, Ambiguous) else ""
            raise InvalidInput(f"{what} must hold {wanted}, but {found}{why}") from None
    return [*values, None], codes


def as_numbers(column: Column, what: str, decimal: str = "", first_row: int = 0) -> Column:
    """float64, with NaN for a gap."""
    _refuse_vectors(column, what)
    if column.dtype.kind == "M":
        raise InvalidInput(f"{what} must hold numbers, not dates")
    if column.dtype != object:
        return column.astype(np.float64, copy=False)
    values, codes = _converted(
        column, lambda value: read_number(str(value), decimal), what, "numbers", first_row
    )
    return np.array(values, np.float64)[codes]


def _with_gaps(values: list[Any], codes: Array, dtype: type) -> Column:
    column = objects(values)[codes]
    return column if missing(column).any() else column.astype(dtype)


def as_exact_numbers(column: Column, what: str, decimal: str = "") -> Column:
    """From strings: integers if each is written as one, since floats would round large ones."""
    words = [word for word in factorise(column)[0] if not is_gap(word)]
    if all(_WHOLE.fullmatch(word) and abs(int(word)) < 2**63 for word in words):
        return _with_gaps(*_converted(column, int, what, "numbers", 0), np.int64)
    return as_numbers(column, what, decimal)


def flag_of(value: Any) -> bool:
    if (word := folded(str(value))) not in _FLAG_WORDS:
        raise ValueError("it is neither true nor false")
    return _FLAG_WORDS[word]


def as_booleans(column: Column, what: str) -> Column:
    return _with_gaps(*_converted(as_words(column, what), flag_of, what, "true or false", 0), bool)


def as_dates(column: Column, what: str, form: str, first_row: int = 0) -> Column:
    _refuse_vectors(column, what)
    if column.dtype.kind == "M":
        return column
    wanted = "dates" if form == dates.ISO else f"dates ({form})"
    values, codes = _converted(
        as_words(column, what), lambda text: dates.read_date(text, form), what, wanted, first_row
    )
    return np.array(values, TIME)[codes]


def vector_of(text: str) -> Array:
    """As JSON, Python, NumPy or pgvector prints one."""
    text = text.strip()
    if text[:1] + text[-1:] != "[]":
        raise ValueError("it is no list")
    return np.array(text[1:-1].replace(",", " ").split(), np.float64)


def as_vectors(column: Column, what: str, width: int | None = None, first_row: int = 0) -> Array:
    """A matrix, with a row of NaN for a gap. With no width, that of the first vector."""
    if width == 1 and column.ndim == 1 and column.dtype.kind in "biuf":
        column = column[:, None]
    if column.ndim == 1:
        sizes = [] if width is None else [width]

        def read(text: str) -> Array:
            sizes.append(len(vector := vector_of(text)))
            if sizes[-1] != sizes[0]:
                raise ValueError("it has another length")
            claim(2 * vector.nbytes)
            return vector

        wanted = f"lists of {width} numbers" if width else "lists of numbers, all of one length"
        values, codes = _converted(as_words(column, what), read, what, wanted, first_row)
        gap = np.full(sizes[0] if sizes else 0, np.nan)
        claim(len(column) * gap.nbytes)
        return np.array([gap if each is None else each for each in values])[codes]
    if column.ndim != 2 or column.dtype.kind not in "biuf" or width not in (None, column.shape[1]):
        wanted = f"{width} numbers" if width else "numbers"
        raise InvalidInput(
            f"{what} must hold lists of {wanted}, not {kind_of(column)} values of the shape "
            f"{column.shape[1:]}"
        )
    dtype = np.float32 if np.can_cast(column.dtype, np.float32) else np.float64
    claim(0 if column.dtype == dtype else column.size * np.dtype(dtype).itemsize)
    return column.astype(dtype, copy=False)


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_words(column: Column, what: str = "the text") -> Column:
    """Strings, with None for a gap. 3 and 3.0 are one word, as pandas turns one into the other."""
    _refuse_vectors(column, what)
    if kind_of(column) == "text":
        return column
    with scratch(120 * len(column)):
        distinct, codes = factorise(np.where(missing(column), None, column.astype(object)))  # type: ignore[call-overload]
    claim(64 * len(distinct))
    return objects([*map(_spelled, distinct), None])[codes]


def folded(word: str) -> str:
    """Equal for spellings of one category: any case, spacing or Unicode form; 07 or 7.0."""
    if not word.isascii():
        word = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", word).casefold())
    word = " ".join(word.lower().split())
    number = len(word) <= 32 and _PLAIN_NUMBER.fullmatch(word)
    return "".join(number.groups("")) if number else word
