"""Columns and points as JSON values that lose nothing in JavaScript."""

from typing import Any

import numpy as np

from knnd._data.times import to_iso
from knnd.values import Coded, Column, Features, Sparse, kind_of, missing, objects, spelled

MAX_SAFE_INTEGER = 2**53 - 1


def write_values(values: Column | Coded | None) -> Any:
    """Nested lists. An integer past 2^53 is a string, and a gap is null."""
    if values is None:
        return None
    array = spelled(values)
    kind = kind_of(array)
    if kind == "time":
        return objects(to_iso(array)).reshape(array.shape).tolist()
    if kind == "integer" and array.size:
        known = np.where(missing(array), 0, array) if array.dtype == object else array
        if int(known.max()) > MAX_SAFE_INTEGER or int(known.min()) < -MAX_SAFE_INTEGER:
            cells = [
                c if c is None or abs(c) <= MAX_SAFE_INTEGER else str(c)
                for c in array.ravel().tolist()
            ]
            array = objects(cells).reshape(array.shape)
    return array.tolist()  # the encoder writes NaN as null


def write_rows(points: Features) -> list[Any]:
    if isinstance(points, dict):
        rows = zip(*map(write_values, points.values()), strict=True)
        return [dict(zip(points, row, strict=True)) for row in rows]
    if isinstance(points, Sparse):
        columns, values = (
            np.split(a, points.offsets[1:-1]) for a in (points.columns, points.values)
        )
        pairs = list(zip(columns, values, strict=True))[: len(points)]
        return [{"columns": own.tolist(), "values": held.tolist()} for own, held in pairs]
    return points.tolist()  # type: ignore[no-any-return]
