"""Numbers for words, categories or labels, which can grow without being copied."""

import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.features.column_values import folded
from knnd_server.nonblocking import may_block
from knnd_server.workspace import claim

_ENTRY_BYTES = 90  # a slot of a dict, and a number
_GROWING_BYTES = 24  # its slot in the table that a growing dict is leaving
_BATCH = 1 << 16


def _bytes(terms: Iterable[Any]) -> int:
    return sum(sys.getsizeof(term) + _ENTRY_BYTES for term in terms)


def _by_spelling(terms: Iterable[str]) -> dict[str, list[str]]:
    """Terms that are their own folded form need no entry."""
    found: dict[str, list[str]] = {}
    for term in terms:
        if (plain := folded(term)) != term:
            found.setdefault(plain, []).append(term)
    return found


@dataclass(frozen=True, eq=False)
class Lexicon:
    """Immutable. Each term has the number that it got when first seen, for as long as it is kept.

    A grown lexicon shares its older terms with its parent, and copies only the few recent ones.
    """

    _older: dict[Any, int] = field(default_factory=dict)
    _recent: dict[Any, int] = field(default_factory=dict)
    size: int = 0
    """The next number. Those of erased terms are not used again."""
    nbytes: int = 0
    _spellings: list[dict[str, list[str]]] = field(default_factory=list)
    """Once needed, the older terms under their folded forms. Shared as the terms are."""

    @classmethod
    def of(cls, terms: Sequence[Any]) -> "Lexicon":
        """From `listed`."""
        numbers = dict(zip(terms, itertools.count()))
        numbers.pop(None, None)
        return cls(numbers, {}, len(terms), _bytes(numbers))

    def listed(self) -> list[Any]:
        """In order of number, with None in the place of an erased term."""
        if len(self) == self.size:
            return [*self._older, *self._recent]
        terms: list[Any] = [None] * self.size
        for term, number in itertools.chain(self._older.items(), self._recent.items()):
            terms[number] = term
        return terms

    def __len__(self) -> int:
        return len(self._older) + len(self._recent)

    def numbers(self, terms: Iterable[Any]) -> Array:
        """-1 for a term that it lacks."""
        unknown: Iterable[int] = itertools.repeat(-1)
        if self._recent:
            terms = list(terms)
            unknown = map(self._recent.get, terms, unknown)
        return np.fromiter(map(self._older.get, terms, unknown), np.int64)

    def lacking(self, terms: Iterable[Any]) -> list[Any]:
        """Each once, in the order of first appearance. None is no term."""
        older, recent = self._older, self._recent
        return [t for t in dict.fromkeys(terms) if not (t is None or t in older or t in recent)]

    def alike(self, word: str) -> str | None:
        """The only term that is another spelling of the word."""
        if not self._spellings:
            may_block()
            self._spellings.append(_by_spelling(self._older))
        plain = folded(word)
        found = [*self._spellings[0].get(plain, ()), *self._recent_spellings.get(plain, ())]
        found += [plain] if plain in self._older or plain in self._recent else []
        return found[0] if len(found) == 1 else None

    @cached_property
    def _recent_spellings(self) -> dict[str, list[str]]:
        return _by_spelling(self._recent)

    def grown(self, terms: Iterable[Any]) -> "Lexicon":
        """The new terms' memory is claimed as they come."""
        older, recent, size, nbytes = self._older, self._recent, self.size, self.nbytes
        for batch in itertools.batched(terms, _BATCH):
            if new := [term for term in self.lacking(batch) if term not in recent]:
                claim((added := _bytes(new)) + _GROWING_BYTES * len(new))
                recent = dict(recent) if recent is self._recent else recent
                recent.update(zip(new, itertools.count(size)))
                size, nbytes = size + len(new), nbytes + added
            if len(batch) == _BATCH:
                check_cancelled()
        if size == self.size:
            return self
        if len(recent) > 4 * math.isqrt(len(older)):
            claim(2 * _GROWING_BYTES * len(older))
            older, recent = (older | recent if older else recent), {}
        return Lexicon(older, recent, size, nbytes, self._spellings if older is self._older else [])

    def keeping(self, numbers: Array) -> "Lexicon":
        """With only the terms that have these numbers."""
        kept = np.zeros(self.size, np.bool_)
        kept[numbers] = True
        if np.count_nonzero(kept) == len(self):
            return self
        pairs = zip(self.listed(), kept.tolist(), strict=True)
        return Lexicon.of([term if wanted else None for term, wanted in pairs])
