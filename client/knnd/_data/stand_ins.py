"""Ids and labels that travel and are stored as strings: UUIDs, bytes, large integers and lists.

A model records which they are, and the library turns them back.
"""

import dataclasses
import json
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from knnd.values import Coded, Column, factorise, kind_of, objects, spelled

_RESTORE: dict[str, Callable[[str], Any]] = {
    "uuid": uuid.UUID,
    "bytes": lambda text: text.encode("latin-1"),
    "integer": int,
}
LIST = "list"
_LABEL_FIELDS = "labels", "classes", "predictions", "suggested", "unseen_labels"
_LIST_FIELDS = "labels", "predictions"


def stand_in(cell: Any) -> Any:
    if isinstance(cell, uuid.UUID):
        return str(cell)
    return cell.decode("latin-1") if isinstance(cell, bytes) else cell


def type_of(given: Any, column: Column) -> str:
    """What the strings of a column stand for, from the values that it was read from."""
    if len(column) == 0 or kind_of(column) != "text":
        return ""
    first = next(iter(given.ravel() if isinstance(given, np.ndarray) else given))
    first = first.as_py() if hasattr(first, "as_py") else first
    types = {"uuid": uuid.UUID, "bytes": bytes, "integer": int}
    return next((name for name, kind in types.items() if isinstance(first, kind)), "")


def restored(column: Any, kind: str) -> Any:
    if kind == LIST and column is not None:  # no two rows share a list, which a caller may change
        cells = spelled(column)
        lists = json.loads(f"[{','.join(cells.ravel().tolist())}]")
        return objects(lists).reshape(cells.shape)
    if isinstance(column, Coded):
        return Coded(restored(column.words, kind), column.codes)
    if not kind or column is None or kind_of(column) != "text":
        return column
    words, codes = factorise(column)
    try:
        values = list(map(_RESTORE[kind], words))
    except ValueError:  # another caller has stored plain strings among them
        return column
    if kind == "integer" and all(0 <= value < 2**64 for value in values):
        return np.array(values, np.uint64)[codes]
    return objects(values)[codes]


def restored_reply(reply: Any, id_type: str, label_type: str) -> Any:
    """With the ids and labels in it turned back, at any depth."""
    types = {"ids": id_type} | dict.fromkeys(
        _LIST_FIELDS if label_type == LIST else _LABEL_FIELDS, label_type
    )
    fields = {
        name: restored(value, types[name])
        if name in types
        else restored_reply(value, id_type, label_type)
        for name, value in vars(reply).items()
        if name in types or dataclasses.is_dataclass(value)
    }
    return dataclasses.replace(reply, **fields)
