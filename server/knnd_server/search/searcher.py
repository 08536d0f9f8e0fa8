"""Holds one segment's indexes, and picks exact or approximate search for each query."""

__lazy_modules__ = ["knnd_server.search.indexes.ivf.index", "knnd_server.search.small_batches"]

from typing import Any, cast

import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search import footprint, indexes
from knnd_server.search.duplicates import Duplicates, copy_ranks
from knnd_server.search.engine import SearchResult, search
from knnd_server.search.gpu_routing import GpuRoute, gpu_route
from knnd_server.search.guard import Guarded
from knnd_server.search.indexes.base import (
    ANY_DISTANCE,
    ApproximateIndex,
    Index,
    IndexState,
    RegionalIndex,
)
from knnd_server.search.indexes.ivf.index import IvfScanIndex
from knnd_server.search.indexes.sizes import LEAST_TUNED
from knnd_server.search.points import Points, PointSet
from knnd_server.search.radius import Lists, by_widening, search_within
from knnd_server.search.recall_tuning import ANY_RADIUS, OperatingPoint, RecallTuner
from knnd_server.search.region_tuning import RegionTuner
from knnd_server.search.small_batches import SmallBatches
from knnd_server.search.trials import hidden_from

_LEAST_SHARE = 0.7  # recall is tuned with all rows allowed, and fails under heavy filters
_PLANS_KEPT = 256


def _part(state: IndexState | None, prefix: str) -> IndexState | None:
    found = {n.removeprefix(prefix): a for n, a in (state or {}).items() if n.startswith(prefix)}
    return found or None


def _guarded(tuner: RecallTuner, choice: OperatingPoint, share: float) -> Index[Points]:
    index = tuner.index_at(choice)
    if share == 1 and choice.radii is ANY_RADIUS:
        return index
    return Guarded(index, choice.radii, share, index.max_batch)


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
        self._small: SmallBatches | None = None
        self._plans: dict[tuple[int, float | None, int, float], tuple[Index[Any] | None, int]] = {}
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
            curve, regions = saved.get("curve") if saved else None, None
            if isinstance(self._approximate, RegionalIndex):
                regions = RegionTuner(points, self._exact, self._approximate)
            self._tuner = RecallTuner(
                points, self._exact, self._approximate, settings.k, curve, regions
            )
            if self._approximate.needs_held_out and curve is None:
                self._tuner.measure_all()
                self._approximate.add_held_out(vectors)
            self.expected_recall()
            if regions and footprint.of_graph(settings, points, len(points)):
                self._small = self._small_batches(points, regions, saved)
        self._gpu = gpu_route(
            points, settings, lambda queries, recall: self.search(queries, settings.k, None, recall)
        )

    @property
    def uses_gpu(self) -> bool:
        """Whether `auto` sends any size of batch to one."""
        return self._gpu is not None and self._gpu.used

    def _small_batches(
        self, points: Points, regions: RegionTuner, saved: IndexState | None
    ) -> "SmallBatches | None":
        scan, k, recall = cast("IvfScanIndex", self._exact), self._settings.k, self._settings.recall
        if saved:
            kept = _part(saved, "graph.")
            return SmallBatches.restored(points, scan, regions, k, kept) if kept else None
        usual = self._tuner.choose(k, recall, True)
        return SmallBatches.of(points, scan, regions, usual, recall) if usual else None

    def state(self) -> IndexState:
        """What is worth keeping on disk."""
        own = self._exact.state() if self._exact else None
        state = {f"exact.{name}": array for name, array in (own or {}).items()}
        if self._approximate is not None:
            if not isinstance(self._approximate, Index):
                state |= {f"approximate.{n}": a for n, a in self._approximate.state().items()}
            state["curve"] = self._tuner.state()
        if self._small:
            state |= {f"graph.{name}": array for name, array in self._small.state().items()}
        return state

    def order(self) -> Array | None:
        """As `Index.order`."""
        return self._exact.order() if self._exact else None

    def within(self, queries: PointSet, radius: float, most: int, allowed: Array | None) -> Lists:
        """Exactly, each query's nearest `most` within the radius."""
        if self._exact is None or self._exact.takes_radii:
            return search_within(self._points, self._exact, queries, radius, most, allowed)
        return by_widening(lambda q, k: self.search(q, k, allowed, 1.0), queries, radius, most)

    def expected_recall(self) -> float | None:
        """On held-out points, at the model's settings. None where an expert set the parameters."""
        k, recall = self._settings.k, self._settings.recall
        if self._approximate is None or recall == 1:
            return 1.0
        if self._approximate.expert_params(k, self._settings):
            return None
        choice = self._tuner.choose(k, recall, self._settings.index == "auto")
        return choice.run.recall if choice else 1.0

    def search(
        self,
        queries: PointSet,
        k: int,
        allowed: Array | None,
        recall: float | None,
        within: Array = ANY_DISTANCE,
    ) -> SearchResult:
        """With no recall, at the model's own setting."""
        target, wanted = recall or self._settings.recall, k
        if self._gpu and (gpu := self._gpu.index_for(len(queries), exact=target == 1)):
            return search(cast(Points, self._points), gpu, cast(Points, queries), k, allowed)
        if self._duplicates and allowed is None and (few := self._duplicates.deduplicated(k)):
            found = search(few.points, few.index, cast(Points, queries), k, None)
            return SearchResult(few.rows[found.rows], found.distances)
        index: Index[Any] | None = None
        if target < 1 and self._approximate:
            share = 1.0 if allowed is None else int(np.count_nonzero(allowed)) / len(allowed)
            if (plan := self._plans.get(key := (k, recall, len(queries), share))) is None:
                if len(self._plans) >= _PLANS_KEPT:
                    self._plans.clear()
                plan = self._plans[key] = self._plan(*key)
            index, wanted = plan
        found = search(self._points, self._exact, queries, wanted, allowed, index, within)
        if wanted == k:
            return found
        return SearchResult(found.rows[:, :k].copy(), found.distances[:, :k].copy())

    def _plan(
        self, k: int, recall: float | None, queries: int, share: float
    ) -> tuple[Index[Any] | None, int]:
        """The approximate index to use, if any, and how many neighbours to ask of it."""
        settings, target, tuner = self._settings, recall or self._settings.recall, self._tuner
        if share < _LEAST_SHARE:
            return None, k
        if not recall and (params := tuner.index.expert_params(k, settings)):
            return tuner.index.at(params, k), k
        if (choice := tuner.choose(k, target, settings.index == "auto")) is None:
            return None, k
        index = _guarded(tuner, choice, share)
        if self._small and (walk := self._small.choose(choice, target, queries)):
            scan, index = index, _guarded(self._small.tuner, walk, share)
            index.fallback = scan
        return index, choice.k
