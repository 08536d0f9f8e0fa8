"""One set of points with its indexes: exact always, and approximate where a recall allows it."""

import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search import indexes
from knnd_server.search.calibration import Calibration, hold_out
from knnd_server.search.engine import Found, search
from knnd_server.search.indexes.base import Rough, State
from knnd_server.search.sparse_points import AnyPoints

_LEAST_CALIBRATED = (
    2048  # points; fewer cannot spare enough queries, and are quick to search exactly
)
_LEAST_SHARE = (
    0.7  # recall was calibrated with all rows allowed, and does not hold under heavy filters
)


def _part(state: State | None, prefix: str) -> State | None:
    return {
        n.removeprefix(prefix): a for n, a in (state or {}).items() if n.startswith(prefix)
    } or None


class Searcher:
    def __init__(self, points: AnyPoints, settings: Settings, saved: State | None = None) -> None:
        self._points, self._settings = points, settings
        exact, rough = indexes.recipes(settings, points)
        plain = points.plain() if exact or rough else points
        self._exact = exact and indexes.build(exact, plain, _part(saved, "exact."))
        self._rough: Rough | None = None
        if len(points) < _LEAST_CALIBRATED or self._exact is None:
            return
        if rough:
            kept = _part(saved, "rough.")
            hidden = np.empty(0, np.int64) if kept else hold_out(points, self._exact)[1]
            self._rough = indexes.build(rough, plain, kept, hidden)
        elif isinstance(self._exact, Rough):
            self._rough = self._exact
        else:
            return
        curve = saved["curve"].tobytes().decode() if saved and "curve" in saved else None
        self._calibration = Calibration(points, self._exact, self._rough, settings.k, curve)
        if self._rough.needs_held_out and curve is None:
            self._calibration.seal()
            self._rough.complete(plain)
        self.expected_recall()

    def state(self) -> State:
        """What is worth keeping on disk."""
        state = {f"exact.{n}": a for n, a in ((self._exact and self._exact.state()) or {}).items()}
        if self._rough is not None:
            if self._rough is not self._exact:
                state |= {f"rough.{name}": array for name, array in self._rough.state().items()}
            state["curve"] = np.frombuffer(self._calibration.state().encode(), np.uint8)
        return state

    def expected_recall(self) -> float | None:
        """On held-out points, at the model's own settings. None where an expert has set the effort."""
        k, recall = self._settings.k, self._settings.recall
        if self._rough is None or recall == 1:
            return 1.0
        if self._rough.pinned(k, self._settings):
            return None
        choice = self._calibration.choose(k, recall, self._settings.index == "auto")
        return choice.recall if choice else 1.0

    def search(
        self, queries: AnyPoints, k: int, allowed: Array | None, recall: float | None
    ) -> Found:
        """With no recall, at the model's own setting."""
        settings, rough = self._settings, self._rough
        target = recall or settings.recall
        if (
            rough
            and target < 1
            and (allowed is None or np.count_nonzero(allowed) >= _LEAST_SHARE * len(allowed))
        ):
            effort, wanted = None if recall else rough.pinned(k, settings), k
            if effort is None and (
                choice := self._calibration.choose(k, target, settings.index == "auto")
            ):
                effort, wanted = choice.effort, choice.k
            if effort is not None:
                found = search(
                    self._points, self._exact, queries, wanted, allowed, rough.at(effort, wanted)
                )
                return (
                    found
                    if wanted == k
                    else Found(found.rows[:, :k].copy(), found.distances[:, :k].copy())
                )
        return search(self._points, self._exact, queries, k, allowed)
