"""Decides what each column of a table is, and fits its part of the encoding."""

import re
from dataclasses import dataclass, field

import numpy as np

from knnd._data.names import match_name
from knnd._options.metrics import METRICS
from knnd.errors import InvalidInput, show, show_all
from knnd.settings import Settings
from knnd.values import Array, Column, Table, factorise, kind_of, missing
from knnd_server.features import cells
from knnd_server.features.checks import check_finite
from knnd_server.features.scales import fit_scale

NUMBER, DATE, CATEGORY, IGNORED = "number", "date", "category", "ignored"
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
class Plan:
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
    categories: list[str] = field(default_factory=list)

    def select(self, column: Column, first_row: int) -> Column:
        if self.kind == CATEGORY:
            return cells.as_words(column)
        if self.kind == DATE:
            return cells.as_dates(column, self.name, self.date_format, first_row)
        return cells.as_numbers(column, self.name, first_row)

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


def _guess(name: str, column: Column, settings: Settings, mixed: bool) -> Plan:
    kind, present = kind_of(column), column[~missing(column)]
    if len(column) and not len(present):
        return Plan(name, IGNORED, "empty")
    if kind == "time":
        return Plan(name, DATE, date_format=settings.date_format or cells.ISO)
    if kind == "boolean":
        return Plan(name, CATEGORY)
    if kind == "text":
        words = factorise(present)[0]
        if form := cells.date_form(name, words, settings.date_format):
            return Plan(name, DATE, date_format=form)
        if len(present) >= _ENOUGH_ROWS and len(words) > _MOSTLY * len(present):
            prose = sum(" " in word for word in words) > len(words) / 2
            return Plan(name, IGNORED, "free text" if prose else "id-like")
        return Plan(name, CATEGORY)
    values = present.astype(np.float64)
    named = _ID_NAME.fullmatch(name.strip())
    if len(column) >= (3 if named else _ENOUGH_ROWS) and (named or mixed):
        counting = values[0] in (0, 1) and (np.diff(values) == 1).all()
        if counting or (
            named and (values == values.round()).all() and len(np.unique(present)) == len(column)
        ):
            return Plan(name, IGNORED, "id-like")
    return Plan(name, NUMBER)


def _places(table: Table, plans: list[Plan], metric: str) -> list[Plan]:
    """For a geographic metric: latitude, then longitude, then the rest, left out."""
    used = [plan.name for plan in plans if plan.kind != IGNORED]
    north, east = (
        [name for name in used if pattern.fullmatch(name)] for pattern in (_LATITUDE, _LONGITUDE)
    )
    if len(north) == len(east) == 1:
        pair = north + east
    elif len(used) == 2:
        pair = used[::-1] if north == used[1:] or east == used[:1] else used
    else:
        raise InvalidInput(
            f"{metric} needs two columns, latitude and longitude, not {show_all(used)}"
        )
    rest = [Plan(name, IGNORED, "not a coordinate") for name in table if name not in pair]
    return [Plan(pair[0], NUMBER, "latitude"), Plan(pair[1], NUMBER, "longitude"), *rest]


def classify(table: Table, settings: Settings) -> list[Plan]:
    """Each column's kind: as the settings name it, or else as its values suggest."""
    ignore, categorical, numeric = (
        _named(table, settings, o) for o in ("ignore", "categorical", "numeric")
    )
    mixed = any(kind_of(column) == "text" for name, column in table.items() if name not in ignore)
    plans = []
    for name, column in table.items():
        if name in ignore:
            plans.append(Plan(name, IGNORED, "as asked"))
        elif name in categorical or name in numeric:
            plans.append(Plan(name, CATEGORY if name in categorical else NUMBER))
        else:
            plans.append(_guess(name, column, settings, mixed))
    return _places(table, plans, settings.metric) if METRICS[settings.metric].geographic else plans


def fitted(plan: Plan, column: Column, scale: str) -> Plan:
    """The plan with its scale and mean, or its categories."""
    if plan.kind == IGNORED:
        return plan
    selected = plan.select(column, 0)
    gaps = missing(selected)
    if plan.kind == CATEGORY:
        categories = factorise(selected)[0]
        note = f"{len(categories):,} categories" + f", and {gaps.sum():,} missing" * bool(
            gaps.any()
        )
        return Plan(plan.name, CATEGORY, note, categories=categories)
    values = plan.numbers(selected)
    check_finite(np.where(gaps, 0, values), f"the values of column {show(plan.name)}")
    present = values[~gaps]
    fill = float((present / len(present)).sum()) if len(present) else 0.0
    # Fitted with its gaps filled, as they will be when distances are measured.
    shift, spread = fit_scale(
        np.where(gaps, fill, values) if scale == "standard" else present, scale
    )
    notes = [
        plan.note,
        f"read as {plan.date_format}" * (plan.date_format not in ("", cells.ISO)),
        f"{scale} scale" * (scale != "none"),
        f"{gaps.sum():,} gaps take the mean" * bool(gaps.any()),
    ]
    note = ", ".join(filter(None, notes))
    return Plan(plan.name, plan.kind, note, 1.0, shift, spread, fill, plan.date_format)
