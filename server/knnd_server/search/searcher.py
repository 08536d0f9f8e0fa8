"""One set of points with its indexes: exact always, and approximate where a recall allows it."""

from typing import Any, cast

import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search import indexes
from knnd_server.search.calibration import Calibration, hidden_from
from knnd_server.search.copies import Copies
from knnd_server.search.engine import SearchResult, search
from knnd_server.search.indexes.base import ANY_DISTANCE, Effort, Index, IndexState, Rough
from knnd_server.search.points import Points, PointSet

_LEAST_CALIBRATED = 2048  # points; fewer cannot spare queries, and are quick to search exactly
_LEAST_SHARE = 0.7  # recall is calibrated with all rows allowed, and fails under heavy filters


def _part(state: IndexState | None, prefix: str) -> IndexState | None:
    return {
        n.removeprefix(prefix): a for n, a in (state or {}).items() if n.startswith(prefix)
    } or None


class Searcher:
    def __init__(
        self, points: PointSet, settings: Settings, saved: IndexState | None = None
    ) -> None:
        self._points, self._settings = points, settings
        recipe, separate = indexes.recipes(settings, points)
        vectors = points.as_vectors()
        self._exact: Index[Any] | None = indexes.build(recipe, vectors, _part(saved, "exact."))
        self._rough: Rough | None = None
        self._copies: Copies | None = None
        if len(points) < _LEAST_CALIBRATED or not isinstance(points, Points):
            return
        assert isinstance(vectors, Points)
        self._copies = Copies(points, recipe)
        if self._exact and separate:
            kept = _part(saved, "rough.")
            hidden = (
                np.empty(0, np.int64) if kept else hidden_from(points, self._exact, points.reserved)
            )
            self._rough = indexes.build_approximate(separate, vectors, kept, hidden)
        elif isinstance(self._exact, Rough):
            self._rough = self._exact
        if self._exact and self._rough:
            curve = saved["curve"].tobytes().decode() if saved and "curve" in saved else None
            self._calibration = Calibration(points, self._exact, self._rough, settings.k, curve)
            if self._rough.needs_held_out and curve is None:
                self._calibration.seal()
                self._rough.complete(vectors)
            self.expected_recall()

    def state(self) -> IndexState:
        """What is worth keeping on disk."""
        own = self._exact.state() if self._exact else None
        state = {f"exact.{name}": array for name, array in (own or {}).items()}
        if self._rough is not None:
            if not isinstance(self._rough, Index):
                state |= {f"rough.{name}": array for name, array in self._rough.state().items()}
            state["curve"] = np.frombuffer(self._calibration.state().encode(), np.uint8)
        return state

    def expected_recall(self) -> float | None:
        """On held-out points, at the model's own settings. None where an expert set the effort."""
        k, recall = self._settings.k, self._settings.recall
        if self._rough is None or recall == 1:
            return 1.0
        if self._rough.pinned(k, self._settings):
            return None
        choice = self._calibration.choose(k, recall, self._settings.index == "auto")
        return choice.recall if choice else 1.0

    def _effort(
        self, rough: Rough, k: int, allowed: Array | None, recall: float | None
    ) -> tuple[Effort | None, int]:
        """How hard to look, and for how many. No effort means exactly."""
        settings, target = self._settings, recall or self._settings.recall
        if target == 1 or (
            allowed is not None and np.count_nonzero(allowed) < _LEAST_SHARE * len(allowed)
        ):
            return None, k
        if not recall and (pinned := rough.pinned(k, settings)):
            return pinned, k
        choice = self._calibration.choose(k, target, settings.index == "auto")
        return (choice.effort, choice.k) if choice else (None, k)

    def search(
        self,
        queries: PointSet,
        k: int,
        allowed: Array | None,
        recall: float | None,
        within: Array = ANY_DISTANCE,
    ) -> SearchResult:
        """With no recall, at the model's own setting."""
        if self._copies is None or not isinstance(queries, Points):
            return search(self._points, self._exact, queries, k, allowed, None, within)
        if allowed is None and (thinned := self._copies.thinned(k)):
            return thinned.search(queries, k)
        effort, wanted = self._effort(self._rough, k, allowed, recall) if self._rough else (None, k)
        rough = self._rough.at(effort, wanted) if self._rough and effort else None
        found = search(
            cast(Points, self._points), self._exact, queries, wanted, allowed, rough, within
        )
        if wanted == k:
            return found
        return SearchResult(found.rows[:, :k].copy(), found.distances[:, :k].copy())
