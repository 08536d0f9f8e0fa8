"""Keeps each model's conformal calibration in step with its data."""

import threading
import weakref
from dataclasses import dataclass

from knnd_server.insight import validation
from knnd_server.models.model import Model
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Version
from knnd_server.predict.conformal import BREADTH, Conformal

_ROWS = 5000
_DRIFT = 0.02  # the share of points that may change before it is measured again
_KEPT = 8


@dataclass(frozen=True)
class _Entry:
    conformal: Conformal
    changes: int
    held_out: object


def _changes(version: Version) -> int:
    """Rows ever added, plus rows ever removed."""
    return 2 * version.counters.next_sequence - version.counters.count


class ConformalCache:
    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[Model, tuple[threading.Lock, dict[object, _Entry]]]
        self._models = weakref.WeakKeyDictionary()

    def get(
        self,
        model: Model,
        version: Version,
        k: int,
        weighting: str,
        predicates: tuple[Predicate, ...],
        recall: float | None,
    ) -> Conformal:
        lock, entries = self._models.setdefault(model, (threading.Lock(), {}))
        key = k, weighting, predicates, recall
        with lock:
            entry = entries.get(key)
            if (
                entry is None
                or entry.held_out is not version.held_out
                or abs(_changes(version) - entry.changes) > _DRIFT * version.counters.count
            ):
                if len(entries) >= _KEPT:
                    del entries[next(iter(entries))]
                entry = entries[key] = _Entry(
                    _measure(version, *key), _changes(version), version.held_out
                )
            return entry.conformal


def _measure(
    version: Version,
    k: int,
    weighting: str,
    predicates: tuple[Predicate, ...],
    recall: float | None,
) -> Conformal:
    width = max(k, BREADTH)
    if version.held_out is None:
        rows = validation.sample_of(version.live_rows(predicates), min(_ROWS, 10_000_000 // width))
        trial = validation.leave_one_out(version, rows, width, predicates, recall)
    else:
        trial = validation.held_out(version, version.held_out, width, predicates, recall)
    near = None if trial.truth is None else trial.near
    return Conformal(trial.found.distances, near, trial.truth, k, weighting)
