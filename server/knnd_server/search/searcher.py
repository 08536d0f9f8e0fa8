"""Holds one segment's indexes, and picks exact or approximate search for each query."""

from typing import Any, cast

import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search import indexes
from knnd_server.search.duplicates import Duplicates, copy_ranks
from knnd_server.search.engine import SearchResult, search
from knnd_server.search.gpu_routing import GpuRoute, gpu_route
from knnd_server.search.guard import Guarded
from knnd_server.search.indexes.base import ANY_DISTANCE, ApproximateIndex, Index, IndexState
from knnd_server.search.indexes.sizes import LEAST_TUNED
from knnd_server.search.points import Points, PointSet
from knnd_server.search.recall_tuning import RecallTuner, hidden_from

_LEAST_SHARE = 0.7  # recall is tuned with all rows allowed, and fails under heavy filters


def _part(state: IndexState | None, prefix: str) -> IndexState | None:
    found = {n.removeprefix(prefix): a for n, a in (state or {}).items() if n.startswith(prefix)}
    return found or None


class Searcher:
    def __init__(
        self, points: PointSet, settings: Settings, saved: IndexState | None = None
    ) -> None:
        self._points, self._settings = points, settings
        (spec, separate), vectors = indexes.index_specs(settings, points), points.to_index()
        self._exact: Index[Any] | None = indexes.build(spec, vectors, _part(saved, "exact."))
        self._approximate: ApproximateIndex | None = None
        self._duplicates: Duplicates | None = None
        self._gpu: GpuRoute | None = None
        if len(points) < LEAST_TUNED or not isinstance(points, Points):
            return
        assert isinstance(vectors, Points)
        if (ranks := copy_ranks(points)) is not None:
            self._duplicates = Duplicates(points, spec, ranks)
        if self._exact and separate:
            kept = _part(saved, "approximate.")
            hidden = np.empty(0, int) if kept else hidden_from(points, self._exact, points.held_out)
            self._approximate = indexes.build_approximate(separate, vectors, kept, hidden)
        elif isinstance(self._exact, ApproximateIndex):
            self._approximate = self._exact
        if self._exact and self._approximate:
            curve = saved["curve"].tobytes().decode() if saved and "curve" in saved else None
            self._tuner = RecallTuner(points, self._exact, self._approximate, settings.k, curve)
            if self._approximate.needs_held_out and curve is None:
                self._tuner.measure_all()
                self._approximate.add_held_out(vectors)
            self.expected_recall()
        self._gpu = gpu_route(
            points, settings, lambda queries, recall: self.search(queries, settings.k, None, recall)
        )

    @property
    def uses_gpu(self) -> bool:
        """Whether `auto` sends any size of batch to one."""
        return self._gpu is not None and self._gpu.used

    def state(self) -> IndexState:
        """What is worth keeping on disk."""
        own = self._exact.state() if self._exact else None
        state = {f"exact.{name}": array for name, array in (own or {}).items()}
        if self._approximate is not None:
            if not isinstance(self._approximate, Index):
                state |= {f"approximate.{n}": a for n, a in self._approximate.state().items()}
            state["curve"] = np.frombuffer(self._tuner.state().encode(), np.uint8)
        return state

    def expected_recall(self) -> float | None:
        """On held-out points, at the model's settings. None where an expert set the parameters."""
        k, recall = self._settings.k, self._settings.recall
        if self._approximate is None or recall == 1:
            return 1.0
        if self._approximate.expert_params(k, self._settings):
            return None
        choice = self._tuner.choose(k, recall, self._settings.index == "auto")
        return choice.recall if choice else 1.0

    def search(
        self,
        queries: PointSet,
        k: int,
        allowed: Array | None,
        recall: float | None,
        within: Array = ANY_DISTANCE,
    ) -> SearchResult:
        """With no recall, at the model's own setting."""
        settings, target, wanted = self._settings, recall or self._settings.recall, k
        if self._gpu and (gpu := self._gpu.index_for(len(queries), exact=target == 1)):
            return search(cast(Points, self._points), gpu, cast(Points, queries), k, allowed)
        if self._duplicates and allowed is None and (few := self._duplicates.deduplicated(k)):
            found = search(few.points, few.index, cast(Points, queries), k, None)
            return SearchResult(few.rows[found.rows], found.distances)
        index: Index[Any] | None = None
        share = (
            1.0 if target == 1 or allowed is None else int(np.count_nonzero(allowed)) / len(allowed)
        )
        if self._approximate and target < 1 and share >= _LEAST_SHARE:
            if not recall and (params := self._approximate.expert_params(k, settings)):
                index = self._approximate.at(params, k)
            elif choice := self._tuner.choose(k, target, settings.index == "auto"):
                tuned, wanted = self._approximate.at(choice.params, choice.k), choice.k
                index = Guarded(tuned, choice.radii, share, tuned.max_batch)
        found = search(self._points, self._exact, queries, wanted, allowed, index, within)
        if wanted == k:
            return found
        return SearchResult(found.rows[:, :k].copy(), found.distances[:, :k].copy())
