"""Under `auto`, which batches go to a GPU: those that it searches quicker, by the clock."""

import bisect
import logging
import time
from collections.abc import Callable

from knnd._options.indexes import INDEXES
from knnd.settings import Settings
from knnd_server.search import indexes
from knnd_server.search.engine import search
from knnd_server.search.indexes.base import Index, IndexSpec
from knnd_server.search.indexes.gpu import devices
from knnd_server.search.points import Points
from knnd_server.search.threads import POOL
from knnd_server.workspace import NO_ROOM

_log = logging.getLogger(__name__)
_LEAST_VALUES = 1 << 22  # with fewer, even the slowest CPU is not worth timing
_BATCHES = 1, 8, 64, 512, 4096
_BETWEEN = 3, 23, 181, 1448
_LONG_ENOUGH = 0.02  # seconds; larger batches are then taken to cost in proportion
_GPU_CALL, _GPU_ROW = 3e-4, 1e-6  # seconds that the host spends, however quick the GPU is


def _timed(work: Callable[[Points], object], queries: Points) -> list[float]:
    """Seconds for each size of batch."""
    seconds: list[float] = []
    for size in _BATCHES:
        if len(seconds) > 1 and seconds[-1] > _LONG_ENOUGH:
            seconds.append(seconds[-1] * size / _BATCHES[len(seconds) - 1])
            continue
        runs = []
        for turn in range(3):  # the first may compile
            batch = queries[turn * size % len(queries) :][:size]
            start = time.perf_counter()
            work(batch)
            runs.append((time.perf_counter() - start) * size / len(batch))
        seconds.append(min(runs))
    return seconds


def _queries(points: Points) -> Points:
    return points.sample(min(_BATCHES[-1], 4 * points.chunk_rows)).as_queries()


class GpuRoute:
    def __init__(self, points: Points, k: int, on_cpu: dict[bool, list[float]]) -> None:
        """`on_cpu` has the CPU's seconds for exact search, and for approximate."""
        self._points, self._k, self._on_cpu = points, k, on_cpu
        index = indexes.build(IndexSpec("torch", "cuda"), points.to_index())
        assert index is not None
        self._index = index
        self._measure()

    def _measure(self) -> None:
        points, index = self._points, self._index
        self._settled = index.settle()
        seconds = _timed(
            lambda batch: search(points, index, batch, self._k, None), _queries(points)
        )
        self._quicker = {
            exact: [gpu < cpu for gpu, cpu in zip(seconds, times, strict=True)]
            for exact, times in self._on_cpu.items()
        }

    @property
    def used(self) -> bool:
        return any(map(any, self._quicker.values()))

    @property
    def worth_keeping(self) -> bool:
        """An index that was timed while it streamed may win once there is room for it."""
        return self.used or not self._settled

    def index_for(self, queries: int, exact: bool) -> Index[Points] | None:
        if not self._settled and self._index.settle():
            self._measure()
        return self._index if self._quicker[exact][bisect.bisect(_BETWEEN, queries)] else None


def gpu_route(
    points: Points, settings: Settings, on_cpu: Callable[[Points, float | None], object]
) -> GpuRoute | None:
    """`on_cpu` searches at a recall, or with None at the model's own. None where no GPU helps."""
    chosen = settings.index == settings.device == "auto" and points.size >= _LEAST_VALUES
    if not (chosen and INDEXES["torch"].serves(points.metric.power) and devices.has_driver()):
        return None

    def cpu_seconds(recall: float | None) -> list[float]:
        one, *more = _timed(lambda batch: on_cpu(batch, recall), _queries(points))
        # A compaction works alone, but the queries that follow it will not.
        return [one, *(each * POOL.threads_here() / POOL.size for each in more)]

    exact = cpu_seconds(1.0)
    beatable = (
        cpu > _GPU_CALL + size * _GPU_ROW for cpu, size in zip(exact, _BATCHES, strict=True)
    )
    if not (any(beatable) and devices.usable("cuda")):
        return None
    times = {True: exact, False: exact if settings.recall == 1 else cpu_seconds(None)}
    try:
        route = GpuRoute(points, settings.k, times)
    except (*NO_ROOM, RuntimeError) as error:  # torch raises the last
        _log.warning("a model stays on the CPU, since the GPU cannot take it: %s", error)
        return None
    return route if route.worth_keeping else None
