"""Limits how many long calls run at once, to leave cores for queries."""

import contextlib
import threading

from knnd_server.cancellation import acquired

_AT_ONCE = 2
_BRIEF_BYTES = 4 << 20


class Jobs:
    def __init__(self) -> None:
        self._turns = threading.Semaphore(_AT_ONCE)

    def turn(
        self, size: int = _BRIEF_BYTES, searches: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Waits as long as its caller does. Work that only stores `size` bytes may need no turn."""
        if size < _BRIEF_BYTES and not searches:
            return contextlib.nullcontext()
        return acquired(self._turns)
