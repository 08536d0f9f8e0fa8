"""Admission control: the token check, the bounded queue, and what a caller is told of a failure."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from knnd.errors import Error, Full, Overloaded
from knnd_server.api.auth import Tokens

_log = logging.getLogger(__name__)


class Admission:
    """Counts the calls that are running or waiting, over all of a server's ports."""

    def __init__(self, max_queue: int) -> None:
        self.queued, self.max_queue = 0, max_queue
        self.observe: Callable[[str, str, float], object] = lambda method, status, seconds: None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def admit(self, method: str, writes: bool, tokens: Tokens, header: str) -> Iterator[None]:
        """Holds a place while the block runs. Raises only errors that are fit for the caller."""
        start, status = time.perf_counter(), "CANCELLED"
        with self._lock:
            self.queued += 1
            full = self.queued > self.max_queue
        try:
            tokens.check(header, writes)
            if full:
                raise Overloaded(
                    f"{self.max_queue} calls are running or waiting already; try again soon"
                )
            yield
            status = "OK"
        except ConnectionAbortedError:  # the caller has left, so there is nobody to tell
            raise
        except Exception as error:
            public = _public_error(error, method)
            status = public.status
            raise public from None
        finally:
            with self._lock:
                self.queued -= 1
            self.observe(method, status, time.perf_counter() - start)


def _public_error(error: Exception, method: str) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return Full("the server ran out of memory")
    incident = secrets.token_hex(4)
    _log.error("%s failed", method, exc_info=error, extra={"incident": incident})
    return Error(f"internal error; the server's log has it as incident {incident}")
