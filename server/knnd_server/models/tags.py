"""Tags, and the conditions that filter on them."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show, show_all
from knnd.messages import Condition
from knnd.values import Array, Column, Table, factorise, kind_of, missing, objects
from knnd_server.limits import MAX_CONDITIONS, MAX_TAGS

_NUMBERS = ("integer", "float", "large integer")
_RANGES = ("<", "<=", ">", ">=")


def _kind(column: Column) -> str | None:
    present = column[~missing(column)]
    if len(present) == 0:
        return None
    kind = kind_of(present)
    large = kind == "integer" and max(-int(present.min()), int(present.max())) > 2**53
    return "large integer" if large else kind


def grown_kinds(known: dict[str, str], tags: Table) -> dict[str, str]:
    """Each tag's kind once these are stored too. Kinds that would lose by mixing are refused."""
    kinds = dict(known)
    for name, column in tags.items():
        new = _kind(column) or known.get(name, "")
        mixed = {known.get(name) or new, new}
        if len(mixed) > 1 and not ("integer" in mixed and mixed <= set(_NUMBERS)):
            raise InvalidInput(f"tag {show(name)} holds {known[name]} values, not {new} ones")
        kinds[name] = (mixed - {"integer"} or mixed).pop()
    if len(kinds) > MAX_TAGS:
        raise InvalidInput(f"a model can have {MAX_TAGS} tags, not {len(kinds)}")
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
        kind = _kind(values)
        if kind and kinds[tag] and kind != kinds[tag] and not {kind, kinds[tag]} <= set(_NUMBERS):
            raise InvalidInput(f"tag {show(tag)} holds {kinds[tag]} values, not {kind} ones")
        predicates.append(Predicate(tag, test, tuple(_plain(values).ravel().tolist())))
    if len(predicates) > MAX_CONDITIONS:
        raise InvalidInput(f"a filter can have {MAX_CONDITIONS} conditions, not {len(predicates)}")
    return tuple(predicates)


def _plain(column: Column) -> Column:
    return column.view(np.int64) if column.dtype.kind == "M" else column


class TagIndex:
    """One tag of one segment: its sorted distinct values, and each row's rank among them."""

    def __init__(self, column: Column) -> None:
        if column.dtype == object:
            words, codes = factorise(column)
            self._values, ranks = np.unique(objects(words), return_inverse=True)
            ranks = np.append(ranks, -1)[codes]
        else:
            self._values, ranks = np.unique(_plain(column), return_inverse=True)
            if len(gaps := np.flatnonzero(missing(column))):
                gap = ranks[gaps[0]]  # NaN sorts last, and a missing time first
                self._values, ranks = np.delete(self._values, gap), ranks - (ranks > gap)
                ranks[gaps] = -1
        self._ranks = ranks.astype(np.int32)

    def _span(self, value: Any) -> tuple[int, int]:
        places, key = range(len(self._values)), self._values.item
        return bisect.bisect_left(places, value, key=key), bisect.bisect_right(
            places, value, key=key
        )

    def passing(self, predicate: Predicate) -> Array:
        passes = np.zeros(len(self._values) + 1, np.bool_)  # the last stands for a missing value
        for value in predicate.values:
            low, high = self._span(value)
            spans = {
                "in": (low, high),
                "<": (0, low),
                "<=": (0, high),
                ">": (high, -1),
                ">=": (low, -1),
            }
            passes[slice(*spans[predicate.operator])] = True
        return passes[self._ranks]
