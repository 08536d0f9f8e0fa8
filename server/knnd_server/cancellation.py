"""Lets long work stop when its caller has left. The work checks between its pieces."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from knnd.errors import DeadlineExceeded
from knnd_server.nonblocking import may_block

_current: ContextVar["Cancellation | None"] = ContextVar("cancellation", default=None)


class Cancelled(DeadlineExceeded):
    def __init__(self) -> None:
        super().__init__("the call was cancelled, or ran out of time")


class Cancellation:
    """Any thread may cancel it."""

    cancelled = False

    def cancel(self) -> None:
        self.cancelled = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Within the block, this thread's work stops once this is cancelled."""
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)


def shielded() -> contextlib.AbstractContextManager[None]:
    """For work that one caller does on behalf of others."""
    return Cancellation().watching()


def check_cancelled() -> None:
    if (current := _current.get()) is not None and current.cancelled:
        raise Cancelled


@contextlib.contextmanager
def acquired(lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    """As `with lock`, but it waits only as long as its caller does."""
    may_block()
    while not lock.acquire(timeout=0.1):
        check_cancelled()
    try:
        check_cancelled()
        yield
    finally:
        lock.release()
