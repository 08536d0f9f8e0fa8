"""Turns replies into what users get: whole arrays that they own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from knnd.messages import Neighbors, QueryResponse
from knnd.values import Coded, factorise, kind_of, spelled, take

_LONGEST_FIXED = 64


def merge(parts: Sequence[Any]) -> Any:
    """The replies for consecutive rows, as one. Fields that are not per row come from the first."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(isinstance(part, Coded) and np.array_equal(part.words, first.words) for part in parts):
        return Coded(first.words, np.concatenate([part.codes for part in parts]))
    if isinstance(first, np.ndarray | Coded):
        return np.concatenate([spelled(part) for part in parts if part is not None])
    if isinstance(first, dict):
        return {name: merge([part[name] for part in parts]) for name in first}
    if dataclasses.is_dataclass(first):
        return type(first)(*(merge([vars(part)[name] for part in parts]) for name in vars(first)))  # type: ignore[misc]
    return first


def rows_of(answer: QueryResponse, rows: slice) -> QueryResponse:
    """Some rows of a reply."""
    fields = vars(answer).copy()
    for name, value in fields.items():
        if type(value) in (np.ndarray, Coded) and name != "classes":
            fields[name] = value[rows]
    if answer.neighbors is not None:
        if answer.counts is not None:  # all the rows' neighbours, end to end
            rows = slice(answer.counts[: rows.start].sum(), answer.counts[: rows.stop].sum())
        fields["neighbors"] = Neighbors(
            *(take(field, rows) for field in vars(answer.neighbors).values())
        )
    return QueryResponse(**fields)


def _fits(word: str) -> bool:
    """Fixed-width strings would drop trailing NULs, and pad every cell to the longest."""
    return len(word) <= _LONGEST_FIXED and not word.endswith("\0")


def presented(value: Any) -> Any:
    """Arrays made writable, and strings as NumPy's own, alone or inside a dataclass."""
    if value is None:
        return None
    if isinstance(value, Coded):
        return presented(value.words).take(value.codes)
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "OU" and value.flags.writeable:
            return value
        if value.shape == (1,) and isinstance(word := value[0], str) and _fits(word):
            return np.array([word])
        if value.dtype == object and kind_of(value) == "text":
            words, codes = factorise(value)
            if all(map(_fits, words)) and (codes >= 0).all():
                return np.array(words, str).take(codes)
        return value if value.flags.writeable else value.copy()
    if isinstance(value, dict):
        return {n: c if c.flags.writeable else c.copy() for n, c in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return type(value)(*map(presented, vars(value).values()))
    return value
