"""Keeps each model's conformal calibration in step with its data."""

import math
import threading
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from knnd_server.cancellation import acquired
from knnd_server.insight import validation
from knnd_server.models.model import Model
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Version
from knnd_server.predict.conformal import BREADTH, Calibration, Conformal
from knnd_server.workspace import Kept, room_left, scratch

_ROWS = 5000
_DRIFT = 0.02  # the share of points that may change before it is measured again
_KEPT = 8
_AT_ONCE = 2
_FEW_OUTPUTS = 16  # their scores cost little, so even a query for novelty alone measures them


class Purpose(NamedTuple):
    """What a calibration holds for."""

    k: int
    weighting: str
    predicates: tuple[Predicate, ...]
    recall: float | None
    answers: bool
    """Whether it serves sets or intervals, besides novelty."""


@dataclass(frozen=True)
class _Entry:
    conformal: Conformal
    changes: int
    held_out: object
    memory: Kept

    def serves(self, version: Version) -> bool:
        drift = abs(_changes(version) - self.changes)
        return self.held_out is version.held_out and drift <= _DRIFT * version.counters.count


def _changes(version: Version) -> int:
    """Rows ever added, plus rows ever removed."""
    return 2 * version.counters.next_sequence - version.counters.count


class ConformalCache:
    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[Model, tuple[threading.Lock, dict[Purpose, _Entry]]]
        self._models = weakref.WeakKeyDictionary()
        self._measuring = threading.Semaphore(_AT_ONCE)

    def get(self, model: Model, version: Version, purpose: Purpose) -> Conformal:
        lock, entries = self._models.setdefault(model, (threading.Lock(), {}))
        if version.schema.task.field and math.prod(version.schema.outputs) <= _FEW_OUTPUTS:
            purpose = purpose._replace(answers=True)
        if (conformal := _current(entries.get(purpose), version)) is not None:
            return conformal
        with acquired(lock):
            if (conformal := _current(entries.get(purpose), version)) is not None:
                return conformal
            entries.pop(purpose, None)
            if len(entries) >= _KEPT:
                del entries[next(iter(entries))]
            with acquired(self._measuring):
                entries[purpose] = _measure(version, purpose, entries)
            return entries[purpose].conformal


def _current(entry: _Entry | None, version: Version) -> Conformal | None:
    return entry.conformal if entry and entry.serves(version) else None


def _measure(version: Version, purpose: Purpose, others: dict[Purpose, _Entry]) -> _Entry:
    """The model's other calibrations make way for it, if need be."""
    width, where = max(purpose.k, BREADTH), (purpose.predicates, purpose.recall)
    if version.held_out is None:
        live = version.live_rows(purpose.predicates)
        rows = validation.sample_of(live, min(_ROWS, 10_000_000 // width))
        trial = validation.leave_one_out(version, rows, width, *where)
    else:
        trial = validation.held_out(version, version.held_out, width, *where)
    scores = 8 * trial.count * math.prod(version.schema.outputs) if purpose.answers else 0
    if 2 * scores > room_left():
        others.clear()
    memory = Kept(8 * trial.count + scores)
    calibration = Calibration(trial.count, purpose.k, purpose.weighting)

    def add(piece: validation.Piece) -> None:
        calibration.add_distances(piece.span, piece.found.distances)
        if purpose.answers and piece.truth is not None:
            calibration.add_answers(piece.span, piece.near, piece.truth)

    with scratch(scores):
        trial.map(add)
        return _Entry(calibration.ranked(), _changes(version), version.held_out, memory)
