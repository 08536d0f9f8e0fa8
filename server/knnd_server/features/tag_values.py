"""Types a new tag as `kinds` types any column, and reads later values and filters as that type."""

import contextlib
import re

import numpy as np

from knnd._data.names import match_name
from knnd._data.numbers import is_gap
from knnd.errors import InvalidInput, show
from knnd.settings import Settings
from knnd.values import Column, Table, factorise, kind_of, missing, objects
from knnd_server.features import column_values, dates, kinds

_MONTH_OR_YEAR = re.compile(r"\d{4}(-\d\d)?")


def _reading(name: str, column: Column, settings: Settings) -> kinds.Reading:
    if match_name(name, settings.categorical) is not None:
        return kinds.Reading(kinds.WORDS)
    decimal = settings.decimal or kinds.decimal_of({name: column})
    return kinds.infer(f"tag {show(name)}", column, settings.date_format, decimal)


def date_forms(tags: Table, settings: Settings) -> dict[str, str]:
    """How each tag that was fitted on dates as strings wrote them."""
    strings = (name for name, column in tags.items() if kind_of(column) == "text")
    readings = {name: _reading(name, tags[name], settings) for name in strings}
    return {name: own.date_form for name, own in readings.items() if own.kind == kinds.DATE}


def _as_kind(name: str, column: Column, kind: str, form: str, decimal: str) -> Column:
    return _parsed(f"tag {show(name)}", column, kind, form, decimal)


def read_as(what: str, column: Column, kind: str, settings: Settings) -> Column:
    """Strings, for any other column whose kind is known."""
    if kind == "text" or kind_of(column) != "text":
        return column
    if kind.startswith("vector") and not missing(column).all():
        return column_values.as_vectors(column, what)
    return _parsed(what, column, kind, settings.date_format or dates.ISO, settings.decimal)


def _parsed(what: str, column: Column, kind: str, form: str, decimal: str) -> Column:
    if kind == "boolean":
        return column_values.as_booleans(column, what)
    if kind == "time":
        return column_values.as_dates(column, what, form)
    return column_values.as_exact_numbers(column, what, decimal)


def _as_new(name: str, column: Column, form: str, settings: Settings) -> Column:
    reading = _reading(name, column, settings)
    if reading.kind == kinds.NUMBER:
        decimal = settings.decimal or kinds.decimal_of({name: column})
        words = [word for word in factorise(column)[0] if not is_gap(word)]
        numbers = _as_kind(name, objects(words), "float", form, decimal)
        # Versions 1.1 and 1.10 are two, and 007 is a code. As numbers, filters would confuse them.
        padded = any(word[0] == "0" and word[1:2].isdigit() for word in words)
        if padded or len(np.unique(numbers)) < len(words):
            return column
        return _as_kind(name, column, "float", form, decimal)
    kind = {kinds.BOOLEAN: "boolean", kinds.DATE: "time"}.get(reading.kind)
    return _as_kind(name, column, kind, reading.date_form, "") if kind else column


def read_tag(name: str, column: Column, kind: str, form: str, settings: Settings) -> Column:
    """`kind` and `form` are the tag's so far, if it has them."""
    if column.ndim != 1:
        raise InvalidInput(f"tag {show(name)} must hold one value in each row, not a list")
    if kind == "text" or kind_of(column) != "text":
        return column
    if not kind:
        return _as_new(name, column, form, settings)
    return _as_kind(name, column, kind, form or settings.date_format or dates.ISO, settings.decimal)


def read_wanted(
    name: str, values: Column, test: str, kind: str, form: str, settings: Settings
) -> Column:
    """A filter's values. What cannot be read as the tag's kind is left for the filter to refuse."""
    given = kind_of(values)
    if not kind or given == kind or values.ndim != 1 or missing(values).any():
        return values
    if given == "text" and kind == "time":  # a month or a year stands for its first day
        values = objects(
            [(v + "-01-01")[:10] if _MONTH_OR_YEAR.fullmatch(v) else v for v in values.tolist()]
        )
    if given == "text":
        return read_tag(name, values, kind, form, settings)
    if given == "integer" and kind == "text" and test == "in":
        return column_values.as_words(values)
    with contextlib.suppress(InvalidInput):
        if given == "integer" and kind == "boolean":
            return column_values.as_booleans(values, "")
    return values
