"""Tags, and the conditions that filter on them."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show, show_all
from knnd.messages import Condition
from knnd.values import Array, Column, Table, factorise, kind_of, missing, objects
from knnd_server.limits import MAX_CONDITIONS, MAX_TAGS
from knnd_server.models.lookup import Lookup

_NUMBERS = ("integer", "float", "large integer")
_RANGES = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


def kind_of_values(column: Column) -> str | None:
    present = column[~missing(column)]
    if len(present) == 0:
        return None
    kind = kind_of(present)
    large = kind == "integer" and max(-int(present.min()), int(present.max())) > 2**53
    return "large integer" if large else kind


def grown_kinds(known: dict[str, str], tags: Table) -> dict[str, str]:
    """Each tag's kind once these are stored too."""
    return mixed_kinds(known, ((n, kind_of_values(c) or "") for n, c in tags.items()), "tag")


def mixed_kinds(
    known: dict[str, str], more: Iterable[tuple[str, str]], noun: str
) -> dict[str, str]:
    """Kinds that would lose by mixing are refused. An empty one is that of nothing but gaps."""
    kinds = dict(known)
    for name, given in more:
        new = given or kinds.get(name, "")
        mixed = {kinds.get(name) or new, new}
        if len(mixed) > 1 and not ("integer" in mixed and mixed <= set(_NUMBERS)):
            raise InvalidInput(f"{noun} {show(name)} holds {kinds[name]} values, not {new} ones")
        kinds[name] = (mixed - {"integer"} or mixed).pop()
    if len(kinds) > MAX_TAGS:
        raise InvalidInput(f"a model can have {MAX_TAGS} {noun}s, not {len(kinds)}")
    return kinds


def stored_tag(name: str, column: Column) -> Column:
    """Integers as int64, so that any two parts of a tag can be joined exactly."""
    if column.dtype.kind not in "iu":
        return column
    if len(column) and int(column.max()) >= 2**63:
        raise InvalidInput(f"tag {show(name)} holds an integer past int64")
    return column.astype(np.int64)


@dataclass(frozen=True)
class Predicate:
    """A checked condition. Python's own values compare integers and floats exactly."""

    tag: str
    operator: str
    values: tuple[Any, ...]


def checked_predicates(
    conditions: Iterable[Condition], kinds: dict[str, str]
) -> tuple[Predicate, ...]:
    predicates = []
    for condition in conditions:
        tag, test, values = condition.tag, condition.test, condition.values
        if tag not in kinds:
            raise InvalidInput(
                f"there is no tag {show(tag)}; the tags are: {show_all(kinds) or 'none'}"
            )
        if values is None or test not in ("in", *_RANGES) or (test != "in" and values.size != 1):
            raise InvalidInput(
                f"a condition is `in` with any values, or one of {', '.join(_RANGES)} with one; "
                f"tag {show(tag)} got {show(test)}"
            )
        if missing(values).any():
            raise InvalidInput(f"the condition on tag {show(tag)} holds a missing value")
        kind = kind_of_values(values)
        if kind and kinds[tag] and kind != kinds[tag] and not {kind, kinds[tag]} <= set(_NUMBERS):
            raise InvalidInput(f"tag {show(tag)} holds {kinds[tag]} values, not {kind} ones")
        predicates.append(Predicate(tag, test, tuple(_plain(values).ravel().tolist())))
    if len(predicates) > MAX_CONDITIONS:
        raise InvalidInput(f"a filter can have {MAX_CONDITIONS} conditions, not {len(predicates)}")
    return tuple(predicates)


def _plain(column: Column) -> Column:
    return column.view(np.int64) if column.dtype.kind == "M" else column


class TagIndex(ABC):
    """One tag of one segment, as an inverted index. Each distinct value has a code."""

    def __init__(self, codes: Array, distinct: int) -> None:
        """Each row's code, or -1 where it lacks the tag."""
        self._codes = codes
        self._postings = codes.argsort(kind="stable").astype(np.int32)
        self._starts = np.bincount(codes + 1, minlength=distinct + 1).cumsum().astype(np.int32)

    @abstractmethod
    def matching(self, predicate: Predicate) -> Array:
        """The codes of the values that pass, each once."""

    def count(self, codes: Array) -> int:
        return int((self._starts[codes + 1] - self._starts[codes]).sum())

    def rows(self, codes: Array) -> Array:
        """Ascending."""
        starts = self._starts[codes]
        sizes = self._starts[codes + 1] - starts
        places = np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
        return np.asarray(np.sort(self._postings[places]))

    def passing(self, codes: Array, rows: Array | None = None) -> Array:
        """A mask over some rows, or all."""
        passes = np.zeros(len(self._starts), np.bool_)  # the last stands for a missing value
        passes[codes] = True
        return np.asarray(passes.take(self._codes if rows is None else self._codes[rows]))


class _Sorted(TagIndex):
    """For numbers, booleans and times. Codes are ranks."""

    def __init__(self, column: Column) -> None:
        present, codes = np.flatnonzero(~missing(column)), np.full(len(column), -1, np.int32)
        values = column[present].astype(np.int64 if column.dtype == object else column.dtype)
        self._values, codes[present] = np.unique(_plain(values), return_inverse=True)
        super().__init__(codes, len(self._values))

    def matching(self, predicate: Predicate) -> Array:
        places, key, found = range(end := len(self._values)), self._values.item, [np.arange(0)]
        for value in set(predicate.values):
            low = bisect.bisect_left(places, value, key=key)
            high = bisect.bisect_right(places, value, key=key)
            spans = {
                "in": (low, high),
                "<": (0, low),
                "<=": (0, high),
                ">": (high, end),
                ">=": (low, end),
            }
            found.append(np.arange(*spans[predicate.operator]))
        return np.concatenate(found)


class _Hashed(TagIndex):
    """For strings."""

    def __init__(self, column: Column) -> None:
        words, codes = factorise(column)
        self._words = objects(words)
        self._lookup = Lookup(self._words)
        super().__init__(codes, len(words))

    def matching(self, predicate: Predicate) -> Array:
        values = objects(list(set(predicate.values)))
        if predicate.operator != "in":
            return np.flatnonzero(_RANGES[predicate.operator](self._words, values))
        codes = self._lookup.find(values)
        return codes[codes >= 0]


def tag_index(column: Column) -> TagIndex:
    return _Hashed(column) if kind_of(column) == "text" else _Sorted(column)
