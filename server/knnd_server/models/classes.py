"""Class labels. Each keeps the number that it got when it was first seen."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd.errors import InvalidInput
from knnd.values import Array, Coded, Column, factorise, kind_of
from knnd_server.features.lexicon import Lexicon


def _distinct(labels: Column) -> tuple[list[Any], Array]:
    if labels.dtype == object or len(labels) < 64:
        return factorise(labels)
    values, places = np.unique(labels, return_inverse=True)
    return values.tolist(), places


def _shared_type(known: Column, new: Column) -> np.dtype[Any]:
    """The stored labels' type, widened only if the new ones do not fit in it."""
    kinds = kind_of(known), kind_of(new)
    if new.dtype == known.dtype:
        return known.dtype
    if set(kinds) <= {"integer", "float"}:
        wider = np.result_type(known, new) if kinds[0] == kinds[1] else np.dtype(np.int64)
        for dtype in (known.dtype, wider):
            with np.errstate(invalid="ignore", over="ignore"):
                kept = all(part.astype(dtype).tolist() == part.tolist() for part in (known, new))
            if kept and kind_of(np.empty(0, dtype)) == kinds[0]:
                return dtype
    raise InvalidInput(f"this model has {kinds[0]} labels, and these {kinds[1]} ones do not fit")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    values: Column
    """Every label seen, in order of number."""
    lexicon: Lexicon
    order: Array
    """The numbers, in order of label."""
    digest: bytes
    """Equal only for vocabularies of the same labels."""

    @property
    def nbytes(self) -> int:
        return self.lexicon.nbytes + 48 * len(self.values)

    def grown(self, labels: Column) -> "Vocabulary":
        """Its cost follows the new labels, but for copying two arrays."""
        if len(labels) == 0:
            return self
        dtype = _shared_type(self.values, labels) if len(self.values) else labels.dtype
        listed = self.lexicon.lacking(_distinct(labels.astype(dtype))[0])
        if not listed and dtype == self.values.dtype:
            return self
        old, new = self.values.astype(dtype, copy=False), np.array(listed, dtype)
        ranked = new.argsort()
        places = old.searchsorted(new[ranked], sorter=self.order)
        return Vocabulary(
            np.concatenate([old, new]),
            self.lexicon.grown(listed),
            np.insert(self.order, places, ranked + len(old)),
            hashlib.blake2b(self.digest + repr((dtype, listed)).encode()).digest(),
        )

    def number(self, labels: Column) -> Array:
        """-1 for a label that has not been seen."""
        values, places = _distinct(labels)
        return self.lexicon.numbers(values).astype(np.int32)[places]

    def classes(self, counts: Array) -> "Classes":
        """From how many live rows have each number."""
        return Classes.of(self, counts)

    def positions(self, labels: Column, classes: "Classes") -> Array:
        """As `Classes.positions`, with -1 for a label that is not among them."""
        return np.append(classes.ranks, -1)[self.number(labels)]

    def unseen(self, labels: Column, classes: "Classes") -> Column:
        return np.unique(labels[self.positions(labels, classes) < 0])

    def emptied(self, labels: Column, counts: Array) -> Array:
        """Which labels were once stored, and are no longer."""
        return np.asarray(np.append(counts, 1)[self.number(labels)] == 0)


NO_LABELS = Vocabulary(np.empty(0, np.int64), Lexicon(), np.empty(0, np.int64), b"")


@dataclass(frozen=True)
class Classes:
    """The labels that have live points, sorted."""

    values: Column
    ranks: Array
    """Each label number's position in `values`."""
    sizes: Array
    key: str

    @classmethod
    def of(cls, vocabulary: Vocabulary, counts: Array) -> "Classes":
        present = vocabulary.order[counts[vocabulary.order] > 0]
        ranks = np.full(len(counts), -1, np.int32)
        ranks[present] = np.arange(len(present))
        values = vocabulary.values[present]
        values.flags.writeable = False  # embedded clients are handed this very array
        key = hashlib.blake2b(vocabulary.digest + present.tobytes(), digest_size=8).hexdigest()
        return cls(values, ranks, counts[present], key)

    def positions(self, numbers: Array) -> Array:
        """In `values`."""
        return self.ranks.take(numbers)

    def labels(self, positions: Array) -> Column | Coded:
        if self.values.dtype == object and positions.size > 4 * len(self.values):
            return Coded(self.values, positions)
        return self.values.take(positions)
