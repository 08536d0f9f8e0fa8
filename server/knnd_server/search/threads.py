"""The one thread pool on which kernels run."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor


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


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Pool:
    """Runs blocks of rows side by side. The calling thread works too, so calls may nest."""

    def __init__(self, size: int) -> None:
        self.resize(size)

    def resize(self, size: int) -> None:
        self.size = size
        self._helpers = ThreadPoolExecutor(max(size - 1, 1), thread_name_prefix="knnd-kernel")

    def threads_here(self) -> int:
        """How many threads the calling thread's work may use."""
        return 1 if _this_thread.alone else self.size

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
        """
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
                    results[part] = work(slice(count * part // parts, count * (part + 1) // parts))
            finally:
                for _ in waiting:  # after a failure, leave the others nothing to start
                    pass

        # A cancelled task stays queued until a helper is free, and must not keep the work's arrays.
        task = weakref.proxy(drain)
        helping = [self._helpers.submit(task) for _ in range(sharers - 1)]
        try:
            drain()
        finally:
            started = [helper for helper in helping if not helper.cancel()]
        for helper in started:
            helper.result()
        return [results[part] for part in range(parts)]


POOL = Pool(_usable_cores())
if hasattr(os, "register_at_fork"):  # a forked child has the pool but none of its threads
    os.register_at_fork(after_in_child=lambda: POOL.resize(POOL.size))
