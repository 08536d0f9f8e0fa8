"""Several labels for a row. A row stores its set as one string, a sorted JSON list, so the sets are
numbered as single labels are. For voting, each set is looked up as its members.
"""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.values import Array, Column, Sparse, factorise, kind_of, objects
from knnd_server.limits import MAX_LABELS
from knnd_server.models.classes import NO_LABELS, Classes, Vocabulary
from knnd_server.predict.label_votes import PADDING

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_LONGEST_LITERAL = 1 << 16
_spelled = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class _Token(str):
    """A label that was written with no quotes, and so may be a number."""


def _listed(text: str) -> Any:
    """JSON, or a list as Python prints it, which is how pandas writes one to CSV."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return ast.literal_eval(text[:_LONGEST_LITERAL])


def _members(cell: Any, separator: str) -> list[Any]:
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        parts = cell.split(separator) if separator else [cell]
        return [_Token(part.strip()) for part in parts if part.strip()]
    found = _listed(cell.strip()) if isinstance(cell, str) else cell
    found = [m for m in (found if isinstance(found, list | tuple) else [found]) if m == m]
    found = [int(m) if isinstance(m, float) and m.is_integer() else m for m in found]
    if len(found) > MAX_LABELS or not all(
        type(m) is str or (type(m) is int and -(2**63) <= m < 2**63) for m in found
    ):
        raise ValueError
    return found


def _of_one_kind(sets: list[list[Any]], kind: str) -> list[list[Any]]:
    members = [member for each in sets for member in each]
    words = [member for member in members if isinstance(member, str)]
    numeric = all(_WHOLE.fullmatch(word) and abs(int(word)) < 2**63 for word in set(words))
    if not kind and any(type(word) is str for word in words) and len(words) < len(members):
        raise InvalidInput("the lists of labels mix strings and numbers")
    if not kind:
        kind = "integer" if numeric and all(type(word) is _Token for word in words) else "text"
    if kind == "integer" and not numeric:
        raise InvalidInput("this model has integer labels, and these text ones do not fit")
    return [sorted(set(map(int if kind == "integer" else str, each))) for each in sets]


def as_sets(labels: Column, separator: str, known: Column) -> Column:
    """As they are stored, from lists in strings, separated cells, single labels or matrix rows.

    A gap is no labels. `known` are the model's labels so far.
    """
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        if labels.shape[1] > 1 + bool(len(known)) and len(labels) and np.isin(labels, (0, 1)).all():
            raise InvalidInput(
                "the labels look like a matrix of 0 and 1; give each row's own list of labels"
            )
        labels = objects(list(map(tuple, labels.tolist())))
    if labels.ndim != 1:
        raise InvalidInput(f"each row needs one list of labels, not the shape {labels.shape}")
    cells, codes = factorise(
        np.nan_to_num(labels, nan=np.inf) if labels.dtype.kind == "f" else labels
    )
    sets = []
    for at, cell in enumerate(cells):
        try:
            sets.append([] if cell == np.inf else _members(cell, separator))
            _spelled(sets[-1]).encode()  # an escape can stand for half a character
            if len(sets[-1]) > MAX_LABELS:
                raise ValueError
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InvalidInput(
                f"the labels of row {(codes == at).argmax()} must be a list of up to "
                f"{MAX_LABELS:,} strings or whole numbers, not {show(cell)}"
            ) from None
    sets = _of_one_kind(sets, kind_of(known) if len(known) else "")
    return objects([*map(_spelled, sets), "[]"])[codes]


def _padded(sets: Sparse, values: Array) -> Array:
    """[set, member], from the members' values end to end."""
    sizes = np.diff(sets.offsets)
    out = np.full((len(sizes), sizes.max(initial=1)), PADDING, np.int32)
    out[np.arange(out.shape[1]) < sizes[:, None]] = values
    return out


def _parsed(sets: Column) -> tuple[Array, Column]:
    """Each set's size, and their members end to end."""
    lists = json.loads(f"[{','.join(sets.tolist())}]")
    members = [member for each in lists for member in each]
    texts = bool(members) and isinstance(members[0], str)
    sizes = np.fromiter(map(len, lists), np.int64, len(lists))
    return sizes, objects(members) if texts else np.array(members, np.int64)


@dataclass(frozen=True, eq=False)
class SetVocabulary(Vocabulary):
    """Its `values` are the sets."""

    members: Vocabulary
    sets: Sparse
    """Each set's members, by number, as its columns."""
    widest: int = 0

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.members.nbytes + 4 * len(self.sets.columns)

    def grown(self, labels: Column) -> "SetVocabulary":
        if (own := super().grown(labels)) is self:
            return self
        sizes, named = _parsed(own.values[len(self.values) :])
        members, old = self.members.grown(named), self.sets
        numbers = np.concatenate([old.columns, members.number(named)])
        sets = Sparse(np.append(old.offsets, old.offsets[-1] + sizes.cumsum()), numbers, numbers)
        widest = int(sizes.max(initial=self.widest))
        return SetVocabulary(**vars(own), members=members, sets=sets, widest=widest)

    def _member_counts(self, counts: Array) -> Array:
        each = np.repeat(counts, np.diff(self.sets.offsets[: len(counts) + 1]))
        found = np.bincount(self.sets.columns[: len(each)], each, len(self.members.values))
        return found.astype(np.int64)

    def classes(self, counts: Array) -> "SetClasses":
        return SetClasses(**vars(self.members.classes(self._member_counts(counts))), sets=self.sets)

    def positions(self, labels: Column, classes: Classes) -> Array:
        sizes, named = _parsed(labels)
        ranks = np.append(classes.ranks, -1)[self.members.number(named)]
        return _padded(Sparse(np.append(0, sizes.cumsum()), ranks, ranks), ranks)

    def unseen(self, labels: Column, classes: Classes) -> Column:
        return self.members.unseen(_parsed(labels)[1], classes)

    def emptied(self, labels: Column, counts: Array) -> Array:
        sizes, named = _parsed(labels)
        gone = self.members.emptied(named, self._member_counts(counts))
        return np.bincount(np.arange(len(sizes)).repeat(sizes), gone, len(sizes)) > 0


@dataclass(frozen=True)
class SetClasses(Classes):
    """Its `values` are the members. A set is given as their positions, padded along a last axis."""

    sets: Sparse

    def positions(self, numbers: Array) -> Array:
        own = self.sets[numbers.ravel()]
        padded = _padded(own, self.ranks[own.columns])
        return padded.reshape(*numbers.shape, padded.shape[1])

    def labels(self, positions: Array) -> Column:
        rows = objects(
            list(map(tuple, np.sort(positions.reshape(-1, positions.shape[-1])).tolist()))
        )
        distinct, codes = factorise(rows)
        lists = (self.values[[at for at in row if at >= 0]].tolist() for row in distinct)
        return objects(list(map(_spelled, lists)))[codes].reshape(positions.shape[:-1])


_NO_SETS = Sparse(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.int32))
NO_LABEL_SETS = SetVocabulary(**vars(NO_LABELS), members=NO_LABELS, sets=_NO_SETS)
