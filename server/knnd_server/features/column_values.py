"""Finds a table's columns by name, and parses their values as numbers, dates or strings."""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from knnd._data.names import match_name
from knnd.errors import InvalidInput, show, show_all
from knnd.values import GAP_WORDS, TIME, Column, Table, factorise, kind_of, missing, objects
from knnd_server.cancellation import check_cancelled
from knnd_server.workspace import claim, scratch

ISO = "iso"
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T]\d.*)?")
_DAYS = [
    order.replace("/", mark)
    for mark in "/.-"
    for order in ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y")
    if not (mark == "." and order.startswith("%m"))
]
_FORMATS = [
    day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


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


def _converted(
    column: Column, convert: Callable[[Any], Any], dtype: Any, expected: str, first_row: int
) -> Column:
    """Converts each distinct value once."""
    distinct, codes = factorise(column)
    values = []
    for number, value in enumerate(distinct):
        check_cancelled()
        try:
            values.append(None if str(value).strip().lower() in GAP_WORDS else convert(value))
        except (ValueError, OverflowError):
            row = int((codes == number).argmax())
            found = f"row {first_row + row} has {show(column[row])}"
            raise InvalidInput(f"{expected}, but {found}") from None
    return np.array([*values, None], dtype)[codes]


def as_numbers(column: Column, name: str, first_row: int) -> Column:
    """float64, with NaN for a gap."""
    if column.dtype.kind == "M":
        raise InvalidInput(f"column {show(name)} must hold numbers, not dates")
    if column.dtype != object:
        return column.astype(np.float64, copy=False)
    expected = f"column {show(name)} must hold numbers"
    return _converted(column, float, np.float64, expected, first_row)


def _parse_date(text: str, form: str) -> datetime.datetime:
    text = str(text).strip()
    if form == ISO or (_DATE.fullmatch(text) and text[4] == "-" and not form.startswith("%Y")):
        moment = datetime.datetime.fromisoformat(text)
    else:
        moment = datetime.datetime.strptime(text, form)
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if moment.tzinfo else moment


def as_dates(column: Column, name: str, form: str, first_row: int) -> Column:
    if column.dtype.kind == "M" or missing(column).all():
        return column if column.dtype.kind == "M" else np.full(len(column), None, TIME)
    expected = f"column {show(name)} must hold dates in the form {form}"
    return _converted(column, lambda value: _parse_date(value, form), TIME, expected, first_row)


def date_form(name: str, words: list[str], given: str) -> str | None:
    """The one form in which all these strings are dates, if there is one."""
    words = [word.strip() for word in words if word.strip().lower() not in GAP_WORDS]

    def read(form: str) -> bool:
        try:
            for word in words:
                check_cancelled()
                _parse_date(word, form)
        except (ValueError, OverflowError, re.error):
            return False
        return True

    if words and given and read(given):
        return given
    if not (words and all(map(_DATE.fullmatch, words))):
        return None
    if read(ISO):
        return ISO
    forms = [form for form in _FORMATS if read(form)]
    if len(forms) > 1:
        raise InvalidInput(
            f"column {show(name)} holds dates such as {show(words[0])}, which could be in the form "
            f"{forms[0]} or {forms[1]}; say which with date_format (--date-format), or ignore it"
        )
    return forms[0] if forms else None


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_words(column: Column) -> Column:
    """Strings, with None for a gap. 3 and 3.0 are one word, as pandas turns one into the other."""
    if kind_of(column) == "text":
        return column
    with scratch(120 * len(column)):
        distinct, codes = factorise(np.where(missing(column), None, column.astype(object)))  # type: ignore[call-overload]
    claim(64 * len(distinct))
    return objects([*map(_spelled, distinct), None])[codes]
