"""Keeps each model's conformal calibration in step with its data."""

import contextlib
import math
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knnd.values import Rows
from knnd_server.cancellation import acquired
from knnd_server.insight import judging, validation
from knnd_server.models.filters import Filters
from knnd_server.models.model import Model
from knnd_server.models.tags import Predicate
from knnd_server.models.tasks import CLASSIFICATION, REGRESSION
from knnd_server.models.version import Version
from knnd_server.predict.conformal import BREADTH, Calibration, Conformal
from knnd_server.workspace import Kept, room_left, scratch

_ROWS = 5000
_DRIFT = 0.02  # the share of the points that pass which may change before it is measured again
_KEPT, _ENTRY_BYTES = 16_384, 2000
_AT_ONCE = 2
FEW_OUTPUTS = 16  # their scores cost little, so even a query for novelty alone measures them


class Purpose(NamedTuple):
    """What a calibration holds for."""

    k: int
    weighting: str
    predicates: tuple[Predicate, ...]
    recall: float | None
    answers: bool
    """Whether it serves sets or intervals, besides novelty."""


def _passing(version: Version, predicates: tuple[Predicate, ...], since: int) -> tuple[int, int]:
    """How many live rows pass, and how many of those have at least that sequence number."""
    count = newer = 0
    for part in version.parts:
        if predicates and (subset := part.segment.filters.subset(predicates)):
            rows = subset.rows if part.alive is None else subset.rows[part.alive[subset.rows]]
        else:
            rows = np.flatnonzero(part.mask(predicates))
        count += len(rows)
        newer += int(np.count_nonzero(part.segment.sequence[rows] >= since))
    return count, newer


def _changes(version: Version) -> int:
    """Rows ever added, plus rows ever removed."""
    return 2 * version.counters.next_sequence - version.counters.count


@dataclass
class _Entry:
    conformal: Conformal
    memory: Kept
    held_out: object
    tuning: object
    next_sequence: int
    passing: int
    holds_until: float
    """While the whole model has had no more changes than this, too few can have been its own."""

    def serves(self, version: Version, predicates: tuple[Predicate, ...]) -> bool:
        if self.held_out is not version.held_out or self.tuning != version.schema.tuning:
            return False
        if _changes(version) > self.holds_until:
            count, added = _passing(version, predicates, self.next_sequence)
            spare = _DRIFT * self.passing - added - abs(self.passing + added - count)
            if spare < 0:
                return False
            self.holds_until = _changes(version) + spare
        return True


_Entries = OrderedDict[Purpose, _Entry]
"""The longest unused first."""


class ConformalCache:
    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[Model, tuple[threading.Lock, _Entries]]
        self._models = weakref.WeakKeyDictionary()
        self._measuring = threading.Semaphore(_AT_ONCE)

    def get(self, model: Model, version: Version, purpose: Purpose) -> Conformal:
        lock, entries = self._models.setdefault(model, (threading.Lock(), OrderedDict()))
        if (
            version.schema.task in (CLASSIFICATION, REGRESSION)
            and math.prod(version.schema.outputs) <= FEW_OUTPUTS
        ):
            purpose = purpose._replace(answers=True)
        if (conformal := _current(entries, purpose, version)) is not None:
            return conformal
        with acquired(lock):
            if (conformal := _current(entries, purpose, version)) is not None:
                return conformal
            entries.pop(purpose, None)
            if len(entries) >= _KEPT:
                entries.popitem(last=False)
            with acquired(self._measuring):
                entries[purpose] = entry = _measure(version, purpose, entries)
            return entry.conformal


def _current(entries: _Entries, purpose: Purpose, version: Version) -> Conformal | None:
    with contextlib.suppress(KeyError):  # another thread can drop it at any time
        if (entry := entries[purpose]).serves(version, purpose.predicates):
            entries.move_to_end(purpose)
            return entry.conformal
    return None


def _held_out(version: Version, predicates: tuple[Predicate, ...]) -> Rows | None:
    """The calibration rows that pass, by whichever of the filter's tags they have."""
    if (rows := version.held_out) is None:
        return None
    if not (own := tuple(each for each in predicates if each.tag in (rows.tags or ()))):
        return rows
    passing = np.flatnonzero(Filters(rows.tags, len(rows)).mask(own))
    return rows[passing] if len(passing) else None


def _measure(version: Version, purpose: Purpose, others: _Entries) -> _Entry:
    """The model's other calibrations make way for it, if need be."""
    width, where = max(purpose.k, BREADTH), (purpose.predicates, purpose.recall)
    if (rows := _held_out(version, purpose.predicates)) is None:
        trial = judging.judged(version, min(_ROWS, 10_000_000 // width), width, *where)
    else:
        trial = validation.held_out(version, rows, width, *where)
    scores = 8 * trial.count * math.prod(version.schema.outputs) if purpose.answers else 0
    size = _ENTRY_BYTES + (25 if purpose.answers else 8) * trial.count + scores
    while others and size + scores > room_left():
        others.popitem(last=False)
    memory = Kept(size)
    calibration = Calibration(trial.count, purpose.k, purpose.weighting)

    def add(piece: validation.Piece) -> None:
        calibration.add_distances(piece.span, piece.found.distances)
        if purpose.answers and piece.truth is not None:
            calibration.add_answers(piece.span, piece.near, piece.truth)

    with scratch(scores):
        trial.map(add)
        conformal = calibration.ranked()
    basis = version.held_out, version.schema.tuning, version.counters.next_sequence
    passing, _ = _passing(version, purpose.predicates, 0)
    return _Entry(conformal, memory, *basis, passing, _changes(version) + _DRIFT * passing)
