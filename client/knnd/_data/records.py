"""Rows that are given as records, each of which names its own columns."""

from collections.abc import Collection, Mapping
from typing import Any

from knnd._data.names import match_name
from knnd.errors import InvalidInput, show_all


def _as_earlier(keys: list[str], seen: Collection[str]) -> list[str]:
    names = list(keys)
    for at, key in enumerate(keys):
        if (earlier := match_name(key, seen)) is not None and earlier not in names:
            names[at] = earlier
    return names


def _as_model(keys: list[str], columns: Collection[str], row: int) -> list[str]:
    names = {key: key for key in keys if key in columns}
    for column in columns:
        if (key := match_name(column, keys)) is not None:
            names.setdefault(key, column)
    if absent := [column for column in columns if column not in names.values()]:
        raise InvalidInput(
            f"missing column {show_all(absent)} in row {row}, whose columns are "
            f"{show_all(keys) or 'none'}; a gap is null, or None"
        )
    return [names.get(key, key) for key in keys]


def aligned(rows: Any, columns: Collection[str]) -> Any:
    """Records with each column under one spelling. Anything else is left as it is.

    Each record must have a model's `columns`, as it would have to alone, so that a misspelt key is
    never a gap. With no model yet, a key that a record leaves out is one.
    """
    if not (isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows)):
        return rows
    if all(row.keys() == rows[0].keys() for row in rows):
        return rows
    spellings: dict[tuple[Any, ...], list[str]] = {}
    seen: set[str] = set()
    for at, row in enumerate(rows):
        if (given := tuple(row)) not in spellings:
            keys = list(map(str, given))
            spellings[given] = _as_model(keys, columns, at) if columns else _as_earlier(keys, seen)
            seen.update(spellings[given])
    return [dict(zip(spellings[tuple(row)], row.values(), strict=True)) for row in rows]
