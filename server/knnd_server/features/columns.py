"""Infers each column's kind (number, date, category or ignored), and fits its encoder."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from knnd._data.names import match_name
from knnd._options.metrics import METRICS
from knnd.errors import InvalidInput, show, show_all
from knnd.settings import Settings
from knnd.values import Array, Column, Table, factorise, kind_of, missing
from knnd_server.cancellation import check_cancelled
from knnd_server.features import column_values
from knnd_server.features.checks import check_finite
from knnd_server.features.lexicon import Lexicon
from knnd_server.features.scales import fit_scale
from knnd_server.workspace import scratch

NUMBER, DATE, CATEGORY, IGNORED = "number", "date", "category", "ignored"
COLUMN_OPTIONS = "ignore", "categorical", "numeric"
_ENOUGH_ROWS = 50  # to tell ids and free text from categories
_MOSTLY = 0.7
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|key|uuid)|idx|index|row|rowid|no\.?|#|unnamed:? ?\d+|)|.*[a-z]I[dD]"
)
_LATITUDE, _LONGITUDE = (
    re.compile(rf"(?i)(.*[ _.-])?({n})([ _.(-].*)?")
    for n in ("lat|latitude", "lon|lng|long|longitude")
)
_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64(0, "us")


@dataclass(frozen=True)
class ColumnEncoder:
    """How one column is encoded."""

    name: str
    kind: str
    note: str = ""
    weight: float = 1.0
    shift: float = 0.0
    spread: float = 1.0
    fill: float = 0.0
    """What a gap counts as."""
    date_format: str = ""
    categories: Lexicon = field(default_factory=Lexicon)

    def select(self, column: Column, first_row: int) -> Column:
        if self.kind == CATEGORY:
            return column_values.as_words(column)
        if self.kind == DATE:
            return column_values.as_dates(column, self.name, self.date_format, first_row)
        return column_values.as_numbers(column, self.name, first_row)

    def numbers(self, selected: Column) -> Array:
        """Dates count in days."""
        return (selected - _EPOCH) / _DAY if self.kind == DATE else selected


def _named(table: Table, settings: Settings, option: str) -> set[str]:
    found = {name: match_name(name, table) for name in getattr(settings, option)}
    if absent := [name for name, given in found.items() if given is None]:
        raise InvalidInput(
            f"{option} names {show_all(absent)}, but the columns are {show_all(table)}"
        )
    return {given for given in found.values() if given is not None}


def _guess(name: str, column: Column, settings: Settings, mixed: bool) -> ColumnEncoder:
    kind, present = kind_of(column), column[~missing(column)]
    if len(column) and not len(present):
        return ColumnEncoder(name, IGNORED, "empty")
    if kind == "time":
        return ColumnEncoder(name, DATE, date_format=settings.date_format or column_values.ISO)
    if kind == "boolean":
        return ColumnEncoder(name, CATEGORY)
    if kind == "text":
        words = factorise(present)[0]
        if form := column_values.date_form(name, words, settings.date_format):
            return ColumnEncoder(name, DATE, date_format=form)
        if len(present) >= _ENOUGH_ROWS and len(words) > _MOSTLY * len(present):
            prose = sum(" " in word for word in words) > len(words) / 2
            return ColumnEncoder(name, IGNORED, "free text" if prose else "id-like")
        return ColumnEncoder(name, CATEGORY)
    values = present.astype(np.float64)
    named = _ID_NAME.fullmatch(name.strip())
    if len(column) >= (3 if named else _ENOUGH_ROWS) and (named or mixed):
        counting = values[0] in (0, 1) and (np.diff(values) == 1).all()
        whole = (values == values.round()).all()
        if counting or (named and whole and len(column_values.sorted_set(present)) == len(column)):
            return ColumnEncoder(name, IGNORED, "id-like")
    return ColumnEncoder(name, NUMBER)


def _coordinates(table: Table, encoders: list[ColumnEncoder], metric: str) -> list[ColumnEncoder]:
    """For a geographic metric: latitude, then longitude, then the rest, left out."""
    used = [encoder.name for encoder in encoders if encoder.kind != IGNORED]
    north, east = (list(filter(pattern.fullmatch, used)) for pattern in (_LATITUDE, _LONGITUDE))
    if len(north) == len(east) == 1:
        pair = north + east
    elif len(used) == 2:
        pair = used[::-1] if north == used[1:] or east == used[:1] else used
    else:
        raise InvalidInput(
            f"{metric} needs two columns, latitude and longitude, not {show_all(used)}"
        )
    rest = [ColumnEncoder(name, IGNORED, "not a coordinate") for name in table if name not in pair]
    latitude = ColumnEncoder(pair[0], NUMBER, "latitude")
    return [latitude, ColumnEncoder(pair[1], NUMBER, "longitude"), *rest]


def classify(table: Table, settings: Settings) -> list[ColumnEncoder]:
    """Each column's kind: as the settings name it, or else as its values suggest."""
    ignore, categorical, numeric = (_named(table, settings, option) for option in COLUMN_OPTIONS)
    mixed = any(kind_of(column) == "text" for name, column in table.items() if name not in ignore)
    encoders = []
    for name, column in table.items():
        if name in ignore:
            encoders.append(ColumnEncoder(name, IGNORED, "as asked"))
        elif name in categorical or name in numeric:
            encoders.append(ColumnEncoder(name, CATEGORY if name in categorical else NUMBER))
        else:
            check_cancelled()
            with scratch(column_values.working_bytes(column)):
                encoders.append(_guess(name, column, settings, mixed))
    geographic = METRICS[settings.metric].geographic
    return _coordinates(table, encoders, settings.metric) if geographic else encoders


def fitted(encoder: ColumnEncoder, column: Column, scale: str) -> ColumnEncoder:
    """The encoder with its scale and mean, or its categories."""
    if encoder.kind == IGNORED:
        return encoder
    check_cancelled()
    selected = encoder.select(column, 0)
    gaps = missing(selected)
    if encoder.kind == CATEGORY:
        categories = Lexicon().grown(selected.tolist())
        note = f"{len(categories):,} categories"
        if gaps.any():
            note += f", and {gaps.sum():,} missing"
        return ColumnEncoder(encoder.name, CATEGORY, note, categories=categories)
    values = encoder.numbers(selected)
    check_finite(np.where(gaps, 0, values), f"the values of column {show(encoder.name)}")
    present = values[~gaps]
    fill = float((present / len(present)).sum()) if len(present) else 0.0
    # Fitted with its gaps filled, as they will be when distances are measured.
    sample = np.where(gaps, fill, values) if scale == "standard" else present
    shift, spread = fit_scale(sample, scale)
    notes = [encoder.note] if encoder.note else []
    if encoder.date_format not in ("", column_values.ISO):
        notes.append(f"read as {encoder.date_format}")
    if scale != "none":
        notes.append(f"{scale} scale")
    if gaps.any():
        notes.append(f"{gaps.sum():,} gaps take the mean")
    return replace(encoder, note=", ".join(notes), shift=shift, spread=spread, fill=fill)
