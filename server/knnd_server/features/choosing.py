"""Chooses each column's encoder: as the settings name it, or else as its values suggest."""

import re

import numpy as np

from knnd._data.names import match_name
from knnd._data.numbers import is_gap
from knnd._options.metrics import METRICS
from knnd.errors import InvalidInput, show_all
from knnd.settings import Settings
from knnd.values import Column, Table, kind_of, missing
from knnd_server.cancellation import check_cancelled
from knnd_server.features import column_values, dates, kinds
from knnd_server.features.blocks import VectorColumn, WordsColumn
from knnd_server.features.columns import (
    ASKED,
    COUNTER,
    ID_LIKE,
    STRAY,
    CategoryColumn,
    ColumnEncoder,
    DateColumn,
    NumberColumn,
    left_out,
)
from knnd_server.features.text import words_of
from knnd_server.workspace import scratch

COLUMN_OPTIONS = "ignore", "categorical", "numeric", "free_text"
_ENOUGH_ROWS = 50  # to tell ids and short texts from categories
_FEWEST_COUNTED = 10
_MOSTLY, _NEARLY_ALL = 0.7, 0.95
_SENTENCE_WORDS, _MANY_TEXTS = 4, 200
_YEARS = 1500, 2200
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|key|uuid)|idx|index|row|rowid|no\.?|#|unnamed:? ?\d+|)|.*[a-z]I[dD]"
)
_LATITUDE, _LONGITUDE = (
    re.compile(rf"(?i)(.*[ _.-])?({n})([ _.(-].*)?")
    for n in ("lat|latitude", "lon|lng|long|longitude")
)


def _named(table: Table, settings: Settings, option: str) -> set[str]:
    found = {name: match_name(name, table) for name in getattr(settings, option)}
    if absent := [name for name, given in found.items() if given is None]:
        raise InvalidInput(
            f"{option} names {show_all(absent)}, but the columns are {show_all(table)}"
        )
    return {given for given in found.values() if given is not None}


def _identifier(name: str, values: Column) -> str:
    """Why a column of numbers only tells rows apart, if it does."""
    count = len(values)
    if count < 3 or not (np.isfinite(values) & (values == values.round())).all():
        return ""
    low, high = values.min(), values.max()
    named = _ID_NAME.fullmatch(name.strip())
    counting = count >= _FEWEST_COUNTED and low in (0, 1) and (np.diff(values) == 1).all()
    # A counter still fills most of its range after its rows are shuffled, filtered or split.
    dense = count >= _ENOUGH_ROWS and high - low < 2 * count
    years = _YEARS[0] <= low and high <= _YEARS[1] and count < 400
    if not (named or counting or (dense and not years)):
        return ""
    return "" if len(column_values.sorted_set(values)) < count else ID_LIKE if named else COUNTER


def _for_words(name: str, present: Column, guess: str) -> ColumnEncoder:
    words, count = list(dict.fromkeys(present.tolist())), len(present)
    share, sample = len(words) / max(count, 1), words[:: max(len(words) // 500, 1)]
    # Codes such as A-12/7 have several words too, but no spaces; Chinese needs none.
    lengths = [len(words_of(w[:400])) if " " in w or not w.isascii() else 1 for w in sample]
    typical = np.median(lengths) if lengths else 0
    if typical >= _SENTENCE_WORDS and (share > 0.5 or len(words) >= _MANY_TEXTS):
        return WordsColumn(name)
    if count >= _ENOUGH_ROWS and share > _MOSTLY and typical > 1:
        return WordsColumn(name)
    if count >= _ENOUGH_ROWS and share > _NEARLY_ALL:
        return left_out(name, ID_LIKE)
    return CategoryColumn(name, warning=guess)


def _guess(name: str, column: Column, settings: Settings, decimal: str) -> ColumnEncoder:
    if column.ndim > 1:
        return VectorColumn(name)
    present = column[~gaps] if (gaps := missing(column)).any() else column
    if kind_of(column) == "text" and all(map(is_gap, present)):
        present = present[:0] if len(set(present)) < 2 else present
    if len(column) and not len(present):
        return left_out(name, "empty")
    if len(present) == 1 and len(column) >= _ENOUGH_ROWS:
        return left_out(name, STRAY)
    reading = kinds.infer(ColumnEncoder(name).what, column, settings.date_format, decimal)
    kinds.refuse_doubt(reading)
    match reading.kind:
        case kinds.VECTOR:
            return VectorColumn(name)
        case kinds.BOOLEAN:
            return CategoryColumn(name, boolean=True)
        case kinds.DATE:
            note = "" if reading.date_form == dates.ISO else f"read as {reading.date_form}"
            return DateColumn(name, note, reading.guess, date_format=reading.date_form)
        case kinds.WORDS:
            return _for_words(name, present, reading.guess)
    encoder = NumberColumn(name, warning=reading.guess, decimal=decimal)
    values = encoder.select(column, 0)
    # A few blank rows at the end of a sheet leave a counter a counter.
    known = values[~np.isnan(values)]
    why = _identifier(name, known) if len(known) >= _NEARLY_ALL * len(values) else ""
    return left_out(name, why) if why else encoder


def _coordinates(table: Table, encoders: list[ColumnEncoder], metric: str) -> list[ColumnEncoder]:
    """For a geographic metric: latitude, then longitude, then the rest, left out."""
    used = [e.name for e in encoders if e.note == COUNTER or (e.used and e.kind != "text")]
    north, east = (list(filter(pattern.fullmatch, used)) for pattern in (_LATITUDE, _LONGITUDE))
    if len(used) > 2:
        used = [e.name for e in encoders if e.used and e.name in used]
    if len(north) == len(east) == 1:
        pair = north + east
    elif len(used) == 2:
        pair = used[::-1] if north == used[1:] or east == used[:1] else used
    else:
        raise InvalidInput(
            f"{metric} needs two columns, latitude and longitude, not {show_all(used)}"
        )
    rest = [left_out(e.name, "not a coordinate") if e.used else e for e in encoders]
    places = NumberColumn(pair[0], "latitude"), NumberColumn(pair[1], "longitude")
    return [*places, *(encoder for encoder in rest if encoder.name not in pair)]


def choose(table: Table, settings: Settings) -> list[ColumnEncoder]:
    """An encoder for each column, not yet fitted."""
    ignore, categorical, numeric, free_text = (_named(table, settings, o) for o in COLUMN_OPTIONS)
    decimal = settings.decimal or kinds.decimal_of({n: table[n] for n in table.keys() - ignore})
    encoders: list[ColumnEncoder] = []
    for name, column in table.items():
        if name in ignore:
            encoders.append(left_out(name, ASKED))
        elif name in categorical:
            encoders.append(CategoryColumn(name, boolean=kind_of(column) == "boolean"))
        elif name in numeric:
            encoders.append(NumberColumn(name, decimal=decimal))
        elif name in free_text:
            encoders.append(WordsColumn(name))
        else:
            check_cancelled()
            with scratch(column_values.working_bytes(column)):
                encoders.append(_guess(name, column, settings, decimal))
    geographic = METRICS[settings.metric].geographic
    return _coordinates(table, encoders, settings.metric) if geographic else encoders
