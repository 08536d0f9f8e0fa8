"""The one thread pool on which kernels run."""

import contextlib
import contextvars
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from knnd_server.cancellation import check_cancelled
from knnd_server.cores import usable_cores

_BLOCK_SECONDS = 0.5  # how long a cancelled call's work may carry on
_GROWTH = 2.5


class _Role(threading.local):
    alone = False


_this_thread = _Role()


@contextlib.contextmanager
def working_alone() -> Iterator[None]:
    """Keeps the calling thread's work to itself, where the other cores have enough to do."""
    before, _this_thread.alone = _this_thread.alone, True
    try:
        yield
    finally:
        _this_thread.alone = before


def work_in_background() -> None:
    """From now on the calling thread works alone, and gives way to queries."""
    _this_thread.alone = True
    # Not a lower priority: it could then be put aside while it holds the GIL.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Pool:
    """Runs blocks of rows side by side. The calling thread works too, so calls may nest."""

    def __init__(self, size: int) -> None:
        self._openmp_lost = False
        self.resize(size)

    def after_fork(self) -> None:
        """A child has none of its parent's threads, and OpenMP would wait for them for good."""
        self._openmp_lost = "faiss" in sys.modules or "torch" in sys.modules
        self.resize(self.size)

    def resize(self, size: int) -> None:
        self.size = size
        self._helpers = ThreadPoolExecutor(max(size - 1, 1), thread_name_prefix="knnd-kernel")

    def threads_here(self) -> int:
        """How many threads the calling thread's work may use."""
        return 1 if _this_thread.alone else self.size

    def openmp_threads(self) -> int:
        """How many it may have FAISS or torch use."""
        return 1 if self._openmp_lost else self.threads_here()

    def map_blocks[Result](
        self,
        work: Callable[[slice], Result],
        count: int,
        most: int,
        least: int = 1,
        alone: bool = False,
    ) -> list[Result]:
        """Results for even blocks of at most `most` rows, in order.

        Unless `alone`, rows are shared among as many threads as can each have `least` of them.
        No block starts once the call is cancelled.
        """
        check_cancelled()
        sharers = 1 if alone else max(min(self.threads_here(), count // least), 1)
        parts = -(-count // (most * sharers)) * sharers
        if parts <= 1:
            return [work(slice(0, count))]
        parts = min(parts, count)
        results: dict[int, Result] = {}
        waiting = iter(range(parts))  # taking from it is atomic

        def drain() -> None:
            try:
                for part in waiting:
                    check_cancelled()
                    results[part] = work(slice(count * part // parts, count * (part + 1) // parts))
            finally:
                for _ in waiting:  # after a failure, leave the others nothing to start
                    pass

        # A cancelled task stays queued until a helper is free, and must not keep the work's arrays.
        task = weakref.proxy(drain)
        helping = [
            self._helpers.submit(contextvars.copy_context().run, task) for _ in range(sharers - 1)
        ]
        try:
            drain()
        finally:
            started = [helper for helper in helping if not helper.cancel()]
        for helper in started:
            helper.result()
        return [results[part] for part in range(parts)]

    def run_paced(
        self,
        work: Callable[[slice], object],
        count: int,
        most: int,
        row_seconds: float,
        least: int = 1,
        alone: bool = False,
    ) -> None:
        """As `map_blocks`, with blocks that are bounded in time too.

        `row_seconds` is a pessimistic guess that sizes the first ones. Later ones go by the clock.
        """
        done, threads, quickest = 0, 1 if alone else self.threads_here(), math.inf
        brief = min(most, count / threads) * row_seconds <= _BLOCK_SECONDS
        size = most if brief else max(int(_BLOCK_SECONDS / _GROWTH**2 / row_seconds), 1)
        while done < count:
            rows = count - done if size == most else min(size * threads, count - done)

            def shifted(block: slice, first: int = done) -> None:
                work(slice(first + block.start, first + block.stop))

            start = time.perf_counter()
            self.map_blocks(shifted, rows, size, min(least, size), alone)
            seconds = time.perf_counter() - start + 1e-9
            # A block of any size may need a whole pass over the points, which must not dominate.
            quickest = min(quickest, seconds)
            wanted = max(_BLOCK_SECONDS, _GROWTH * quickest)
            done, size = done + rows, max(min(int(size * wanted / seconds), most), 1)


POOL = Pool(usable_cores())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.after_fork)
