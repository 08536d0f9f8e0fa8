"""Dates as people write them. dateutil parses, and this refuses whatever it would have to guess.

A form is ISO, DAY_FIRST or MONTH_FIRST, which settle 01/02/2025, or else a strptime format.
"""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence
from typing import Any

from knnd._data.inputs import as_utc
from knnd._data.numbers import Ambiguous
from knnd_server.cancellation import check_cancelled
from knnd_server.nonblocking import may_block

ISO, DAY_FIRST, MONTH_FIRST = "iso", "day first", "month first"
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_NUMERIC = re.compile(
    r"(?<![\d.:/-])(?:\d{4}([-/.])\d\d?\1\d\d?|(\d\d?)([-/.])(\d\d?)\3(?:\d\d){1,2})"
)
_NAMED_MONTH = re.compile(r"(?i)(?=.*\d).*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_MINUTES = re.compile(r"(?<=\d):([0-5]\d)(?::([0-5]\d))?(?![\d.:])")
_LONGEST = 48
# A part that a text lacks comes from the default, so two defaults show that it is lacking.
_DEFAULTS = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 2)


@functools.cache
def _parser() -> Any:
    may_block()
    from dateutil import parser

    class FixedCentury(parser.parserinfo):  # type: ignore[misc]
        """As strptime. dateutil's own choice would change with the year that it runs in."""

        def convertyear(self, year: int, century_specified: bool = False) -> int:
            if century_specified or year >= 100:
                return year
            return year + (2000 if year < 69 else 1900)

    return parser.parser(FixedCentury())


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} names several time zones")
    return offset


@functools.lru_cache(1 << 15)
def _parsed(text: str, day_first: bool) -> datetime.datetime:
    first, second = (
        _parser().parse(text, default, dayfirst=day_first, tzinfos=_zone) for default in _DEFAULTS
    )
    if first != second:
        raise ValueError("it lacks a day, a month or a year")
    return first  # type: ignore[no-any-return]


def _orders(text: str) -> set[str]:
    """The orders that its first two numbers allow. Both, if it does not depend on them."""
    found = _NUMERIC.search(text)
    if not (found and found[2]):
        return {DAY_FIRST, MONTH_FIRST}
    orders = {DAY_FIRST} if int(found[4]) <= 12 else set()
    # Dots are written only where the day comes first.
    return orders | {MONTH_FIRST} if int(found[2]) <= 12 and found[3] != "." else orders


def _written(text: str, form: str) -> datetime.datetime:
    if len(text) > _LONGEST or not ((found := _NUMERIC.search(text)) or _NAMED_MONTH.match(text)):
        raise ValueError("it is no date")
    orders = _orders(text)
    if form in (DAY_FIRST, MONTH_FIRST):
        orders &= {form}
    if not orders:
        raise ValueError("its day and month are in another order")
    if found and found[2] and len(orders) == 2 and int(found[2]) != int(found[4]):
        raise Ambiguous(
            "could have its day or its month first; say which with date_format (--date-format), "
            "as in %d/%m/%Y"
        )
    day_first = bool(found and found[2]) and DAY_FIRST in orders
    # Parsing is slow, and many values differ only in their minutes and seconds.
    if clock := _MINUTES.search(text):
        hour = _parsed(f"{text[: clock.start()]}:00{text[clock.end() :]}", day_first)
        if text[: clock.start()].count(":") == 0 and not re.search(
            r"\+\d+$", text[: clock.start()]
        ):
            return hour + datetime.timedelta(minutes=int(clock[1]), seconds=int(clock[2] or 0))
    return _parsed(text, day_first)


def read_date(text: str, form: str) -> datetime.datetime:
    """In UTC. Whatever the form, a date that can be read in only one way is taken."""
    text, moment = text.strip(), None
    with contextlib.suppress(ValueError, re.error):
        if "%" in form:
            moment = datetime.datetime.strptime(text, form)
    with contextlib.suppress(ValueError):
        if moment is None and (form == ISO or _ISO.match(text)):
            moment = datetime.datetime.fromisoformat(text)
    if moment is None and "%d" in form and "%m" in form:
        form = DAY_FIRST if form.index("%d") < form.index("%m") else MONTH_FIRST
    return as_utc(moment or _written(text, form))  # type: ignore[no-any-return]


def _all_read(words: Sequence[str], read: Any) -> bool:
    try:
        for word in words:
            check_cancelled()
            read(word)
    except (ValueError, ArithmeticError, re.error):
        return False
    return True


def date_form(words: Sequence[str], given: str) -> str | None:
    """The form in which all these trimmed strings are dates, if there is one.

    It is ISO where none shows an order, and reading an ambiguous one then fails.
    """
    if given and _all_read(words, lambda word: datetime.datetime.strptime(word, given)):
        return given
    for form in (DAY_FIRST, MONTH_FIRST):
        if _all_read(words, functools.partial(read_date, form=form)):
            return ISO if all(len(_orders(word)) == 2 for word in words) else form
    # Where some put the day first and others the month, reading names the first that differs.
    if _all_read(words, lambda word: read_date(word, min(_orders(word), default=ISO))):
        return next(min(orders) for orders in map(_orders, words) if len(orders) == 1)
    return None
