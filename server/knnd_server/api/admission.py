"""Admission control: the bounded queue, memory for messages, and what a failed call is told."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable, Iterator

from knnd._transport.wire import MAX_MESSAGE_BYTES
from knnd.errors import BY_REASON, Error, Full, Overloaded
from knnd_server.memory import MemoryAccount

_log = logging.getLogger(__name__)
DECODING_COPIES = 3
"""A request is held as bytes, as a parsed message, and as arrays."""
_SMALL_BYTES = 1 << 19  # the queue alone bounds what such messages take
_SPARE_BYTES = DECODING_COPIES * MAX_MESSAGE_BYTES


class Admission:
    """Counts the calls that the server is working on, over all ports. Used on the event loop."""

    def __init__(self, max_queue: int) -> None:
        self.queued, self._max_queue = 0, max_queue
        self.observe: Callable[[str, str, float], object] = lambda method, status, seconds: None

    def check(self) -> None:
        """Refuses a call if there is no place for it."""
        if self.queued >= self._max_queue:
            raise Overloaded(
                f"{self._max_queue} calls are running or waiting already; try again soon"
            )


class MessageMemory:
    """Bounds the large requests and replies in hand to a quarter of the memory limit.

    The first `_SPARE_BYTES` are outside the account, so that a full server still answers.
    """

    def __init__(self, account: MemoryAccount) -> None:
        self._account, self._held, self._lock = account, 0, threading.Lock()

    @contextlib.contextmanager
    def hold(self, size: int) -> Iterator[None]:
        if size <= _SMALL_BYTES:
            yield
            return
        with contextlib.ExitStack() as stack:
            held = self._add(size)
            stack.callback(self._add, -size)
            if held > _SPARE_BYTES:
                if held > max(size, self._account.limit // 4):
                    raise Overloaded("too many large messages are in hand; try again soon")
                stack.enter_context(self._account.reserve(size))
            yield

    def _add(self, size: int) -> int:
        with self._lock:
            self._held += size
            return self._held


def reason(error: Error) -> str:
    """The name of the nearest class that clients know."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in BY_REASON)


def public_error(error: Exception, method: str) -> Error:
    """What to tell the caller. The details of an internal error go only to the log."""
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return Full("the server ran out of memory")
    incident = secrets.token_hex(4)
    _log.error("%s failed", method, exc_info=error, extra={"incident": incident})
    return Error(f"internal error; the server's log has it as incident {incident}")
