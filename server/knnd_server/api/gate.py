"""What surrounds every call: the token check, the bounded queue, and how failures are reported."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from knnd.errors import REASON_KEY, DeadlineExceeded, Error, Full, Overloaded
from knnd_server.api.access import Tokens

_log = logging.getLogger(__name__)
_LONGEST_TEXT = 1500  # gRPC drops a status whose encoded text passes about 8 KB


class Gate:
    def __init__(self, room: int) -> None:
        self.queued = 0
        self.observe: Callable[[str, str, float], object] = lambda method, status, seconds: None
        self._room = room
        self._lock = threading.Lock()

    def through(
        self, method: str, writes: bool, tokens: Tokens, context: Any, replies: Iterator[Any]
    ) -> Iterator[Any]:
        """The replies, not begun unless the call is let in, nor continued once it ends."""
        start, status, failure = time.perf_counter(), "CANCELLED", None
        with self._lock:
            self.queued += 1
            full = self.queued > self._room
        try:
            tokens.check(context, writes)
            if full:
                raise Overloaded(
                    f"{self._room} calls are running or waiting already; try again soon"
                )
            if not context.is_active():
                raise DeadlineExceeded("the call ended while it waited")
            yield from replies
            status = "OK"
        except grpc.RpcError:  # the caller went away in mid-stream
            raise
        except Exception as error:
            failure = _presentable(error, method)
            status = failure.status
        finally:
            with self._lock:
                self.queued -= 1
            self.observe(method, status, time.perf_counter() - start)
        if failure is not None:
            context.set_trailing_metadata([(REASON_KEY, type(failure).__name__)])
            text = str(failure).encode(errors="replace")[:_LONGEST_TEXT].decode(errors="ignore")
            context.abort(grpc.StatusCode[status], text)

    def only(
        self, method: str, writes: bool, tokens: Tokens, context: Any, replies: Iterator[Any]
    ) -> Any:
        """For a call with one reply."""
        (reply,) = self.through(method, writes, tokens, context, replies)
        return reply


def _presentable(error: Exception, method: str) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return Full("the server ran out of memory")
    incident = secrets.token_hex(4)
    _log.error("%s failed", method, exc_info=error, extra={"incident": incident})
    return Error(f"internal error; the server's log has it as incident {incident}")
