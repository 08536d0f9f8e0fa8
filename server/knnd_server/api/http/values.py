"""From JSON values to knnd's: rows, gaps, ISO dates, and integers too large for JavaScript."""

import contextlib
import re
from typing import Any

import msgspec
import numpy as np

from knnd._data import inputs
from knnd._data.json_values import MAX_SAFE_INTEGER
from knnd._data.names import match_name
from knnd._data.times import from_iso
from knnd.errors import InvalidInput
from knnd.values import Column, Features, objects
from knnd_server.features.base import Encoding

_DECIMAL = re.compile(r"-?[0-9]{1,20}")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_AT_ONCE_BYTES = 1 << 20
_MATRIX, _ROW = msgspec.json.Decoder(list[list[float]]), msgspec.json.Decoder(list[float])
_UNREAD_ROWS = msgspec.json.Decoder(list[msgspec.Raw])


def decoded_size(body: bytes) -> int:
    """Roughly the most memory that a body's values can take as Python objects."""
    return 3 * len(body) + 40 * body.count(b",") + 160 * (body.count(b"[") + body.count(b"{"))


def read_rows(raw: msgspec.Raw, encoding: Encoding) -> Features:
    """Lists of numbers, records or texts."""
    with contextlib.suppress(ValueError):  # anything but even lists of numbers goes the long way
        if len(raw) > _AT_ONCE_BYTES:  # a row at a time, so that other threads get their turn
            return np.stack([np.array(_ROW.decode(row)) for row in _UNREAD_ROWS.decode(raw)])
        rows = _MATRIX.decode(raw)
        if len(rows) == 1:
            return np.fromiter(rows[0], np.float64, len(rows[0]))[None]
        if rows:
            return np.array(rows, np.float64)
    rows = msgspec.json.decode(raw)
    if not isinstance(rows, list):
        raise InvalidInput("rows must be a list of lists, of records or of texts")
    if rows and all(isinstance(row, list) for row in rows) and _has_only_numbers(rows):
        return np.array(rows, np.float64)  # a null is NaN, which is a gap
    columns = [column for column in encoding.describe() if column.kind != "ignored"]
    points = inputs.as_features(rows, [column.name for column in columns])
    if isinstance(points, dict):  # a date can be ISO 8601, whatever form the model was fitted on
        for column in columns:
            if column.kind == "date" and (name := match_name(column.name, points)) is not None:
                points[name] = _iso_dates(points[name])
    return points


def _has_only_numbers(rows: list[list[Any]]) -> bool:
    even = len(set(map(len, rows))) == 1
    return even and all(type(c) is float or c is None or _is_small(c) for r in rows for c in r)


def _is_small(cell: Any) -> bool:
    return type(cell) is int and abs(cell) <= MAX_SAFE_INTEGER


def _iso_dates(column: Column) -> Column:
    """As times if every string is an ISO date. Otherwise as it is, for the model's own form."""
    cells = column.tolist()
    if column.dtype == object and all(c is None or _ISO_DATE.match(str(c)) for c in cells):
        with contextlib.suppress(InvalidInput):
            return from_iso(cells, "")
    return column


def read_values(cells: list[Any], kind: str, what: str) -> Any:
    """Strings become integers or times, where that is the kind of value that the model holds."""
    if kind == "time" and all(isinstance(cell, str | None) for cell in cells):
        return from_iso(cells, what)
    if kind.endswith("integer"):
        cells = [int(c) if isinstance(c, str) and _DECIMAL.fullmatch(c) else c for c in cells]
        unsigned = all(type(cell) is int and 0 <= cell < 2**64 for cell in cells)
        if unsigned and max(cells, default=0) >= 2**63:
            return np.array(cells, np.uint64)
    return objects(cells)  # NumPy itself would round large integers beside other values
