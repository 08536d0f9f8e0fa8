"""Columns, points and rows, as they are held between a user's input and the server.

A column is a NumPy array. Strings are held as objects, with None for a missing one. So are integers
and booleans, but only where some are missing. A missing float is NaN, and a missing time NaT.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd._data.display import Tabular, beside
from knnd.errors import InvalidInput

type Array = np.ndarray[Any, np.dtype[Any]]
type Column = Array
type Table = dict[str, Column]
POINTS = "points"
"""What the features are called where a model has no names for them."""
TIME = np.dtype("datetime64[us]")
GAP_WORDS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"])
"""What people write, in any letter case, where a number or a date is missing."""


@dataclass(frozen=True)
class Sparse:
    """Compressed sparse rows: row i holds the entries from offsets[i] up to offsets[i + 1]."""

    offsets: Array
    columns: Array
    values: Array
    width: int = 0

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | Array) -> "Sparse":
        starts, sizes = self.offsets[:-1][rows], self.offsets[1:][rows] - self.offsets[:-1][rows]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        entries = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
        return Sparse(offsets, self.columns[entries], self.values[entries], self.width)


@dataclass(frozen=True)
class Coded:
    """A reply's many strings as positions among few words, which spares handling each in Python."""

    words: Column
    codes: Array

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Array) -> "Coded":
        return Coded(self.words, self.codes[rows])


def spelled(column: Column | Coded) -> Column:
    return column.words.take(column.codes) if isinstance(column, Coded) else column


type Features = Array | Table | Sparse
"""A matrix of numbers, a column of texts, named columns, or a sparse matrix."""


def kind_of(column: Column) -> str:
    """text, boolean, integer, float or time. A column of nothing but None counts as text."""
    if column.dtype != object:
        return {"b": "boolean", "i": "integer", "u": "integer", "f": "float"}.get(
            column.dtype.kind, "time"
        )
    first = next((value for value in column.flat if value is not None), "")
    return "text" if isinstance(first, str) else "boolean" if isinstance(first, bool) else "integer"


def missing(column: Column) -> Array:
    """Where a column has no value."""
    return np.asarray(np.equal(column, None) if column.dtype == object else column != column)  # type: ignore[call-overload]


def factorise(column: Column) -> tuple[list[Any], Array]:
    """An object column's distinct values, and each row's position among them. -1 where missing."""
    cells = column.ravel().tolist()
    places = dict.fromkeys(cells, -1)
    distinct = [value for value in places if value is not None]
    places.update(zip(distinct, range(len(distinct)), strict=True))
    codes = np.fromiter(map(places.__getitem__, cells), np.int32, len(cells))
    return distinct, codes.reshape(column.shape)


def objects(values: Sequence[Any]) -> Column:
    return np.fromiter(values, object, len(values))


def count_rows(features: Features) -> int:
    if isinstance(features, dict):
        return len(next(iter(features.values()), ()))
    return len(features)


def take(value: Any, rows: slice | Array) -> Any:
    """Some rows of features, a column or a table. None stays None."""
    if isinstance(value, dict):
        return {name: column[rows] for name, column in value.items()}
    return None if value is None else value[rows]


def size_in_bytes(value: Any) -> int:
    """Roughly what features, a column or a table take, in memory and on the wire."""
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return value.nbytes
        words = filter(None, value.ravel().tolist()) if kind_of(value) == "text" else ()
        return 8 * value.size + sum(map(len, words))
    if isinstance(value, Coded):  # as if spelled out, which a plain reply is
        return value.codes.size * (8 + max(map(len, value.words)))
    if value is None or isinstance(value, int | tuple):
        return 0
    return sum(map(size_in_bytes, (value if isinstance(value, dict) else vars(value)).values()))


def signature(value: Any) -> Hashable:
    """Equal for features, columns or rows that differ only in their values and length."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape[1:]
    if value is None or isinstance(value, int | tuple):
        return value
    parts = value if isinstance(value, dict) else vars(value)
    return tuple((name, signature(part)) for name, part in parts.items())


def _join_arrays(parts: list[Array]) -> Array:
    present = [part for part in parts if part.dtype != object or not missing(part).all()]
    kinds = {kind_of(part) for part in present}
    if len(kinds) > 1 and not kinds <= {"integer", "float", "boolean"}:
        raise InvalidInput(f"one column mixes {' and '.join(sorted(kinds))} values")
    if kinds & {"float", "time"} and any(part.dtype == object for part in parts):
        parts = [part.astype(TIME if "time" in kinds else np.float64) for part in parts]
    return np.concatenate(parts)


def join(parts: Sequence[Any]) -> Any:
    """Features, columns or tables, end to end. A column that a table lacks is missing there."""
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, dict):
        names = dict.fromkeys(name for part in parts for name in part)
        return {
            name: _join_arrays(
                [part[name] if name in part else np.full(count_rows(part), None) for part in parts]
            )
            for name in names
        }
    if isinstance(first, Sparse):
        sizes = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
        columns, values = join([p.columns for p in parts]), join([p.values for p in parts])
        return Sparse(np.cumsum(sizes), columns, values, max(part.width for part in parts))
    return _join_arrays(list(parts)) if isinstance(first, np.ndarray) else first.join(parts)


@dataclass(frozen=True, repr=False)
class Rows(Tabular):
    """Points, and the values stored with each: columns, or tables of them."""

    points: Features = dataclasses.field(default_factory=dict)
    """An update has none."""
    labels: Column | None = None
    targets: Array | None = None
    ids: Column | None = None
    tags: Table | None = None
    sample_weight: Array | None = None
    kept: Any = None
    """A table. Within the server, what stands for one that is on disk."""

    def __len__(self) -> int:
        if isinstance(self.points, dict) and not self.points and self.ids is not None:
            return len(self.ids)
        return count_rows(self.points)

    def _table(self) -> dict[str, Any]:
        points: Any = self.points
        if isinstance(points, Sparse):
            ends = points.offsets[1:-1]
            entries = zip(
                np.split(points.columns, ends), np.split(points.values, ends), strict=True
            )
            cells = [dict(zip(at.tolist(), own.tolist(), strict=True)) for at, own in entries]
            points = objects(cells[: len(self)])
        named = points if isinstance(points, dict) else {POINTS: points}
        own = {"label": self.labels, "target": self.targets, "sample_weight": self.sample_weight}
        tags = {name: tag for name, tag in (self.tags or {}).items() if name not in named}
        return beside({"id": self.ids} | own, named, tags, self.kept)

    def __getitem__(self, rows: slice | Array) -> "Rows":
        return Rows(*(take(value, rows) for value in vars(self).values()))

    def check_lengths(self) -> None:
        count = len(self)
        for field, value in list(vars(self).items())[1:]:
            named = value if isinstance(value, dict) else {None: value}
            for name, column in named.items():
                if column is not None and len(column) != count:
                    noun = "kept column" if field == "kept" else "tag"
                    what = field if name is None else f"values of {noun} {name!r}"
                    raise InvalidInput(f"there are {count} points but {len(column)} {what}")

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        fields = {}
        for field in vars(parts[0]):
            values = [getattr(part, field) for part in parts]
            if table := next((value for value in values if isinstance(value, dict)), None):
                name = next(iter(table))  # any column, to give a part with no table its length
                pairs = zip(values, parts, strict=True)
                values = [value or {name: np.full(len(part), None)} for value, part in pairs]
            elif field in ("sample_weight", "kept") and (
                given := [value for value in values if value is not None and len(value)]
            ):
                blank = np.ones if field == "sample_weight" else given[0].blank
                pairs = zip(values, parts, strict=True)
                values = [blank(len(part)) if value is None else value for value, part in pairs]
            elif field in ("sample_weight", "kept"):
                values = [None]
            fields[field] = join(values)
        return Rows(**fields)
