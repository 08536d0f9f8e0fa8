"""Limits how many long calls run at once, to leave cores for queries."""

import contextlib
import threading
from collections.abc import Iterator

from knnd_server.cancellation import check_cancelled

_AT_ONCE = 2
_BRIEF_BYTES = 4 << 20


class Jobs:
    def __init__(self) -> None:
        self._turns = threading.Semaphore(_AT_ONCE)

    @contextlib.contextmanager
    def turn(self, size: int = _BRIEF_BYTES, searches: bool = False) -> Iterator[None]:
        """Waits as long as its caller does. Work that only stores `size` bytes may need no turn."""
        if size < _BRIEF_BYTES and not searches:
            yield
            return
        while not self._turns.acquire(timeout=0.1):
            check_cancelled()
        try:
            check_cancelled()
            yield
        finally:
            self._turns.release()
