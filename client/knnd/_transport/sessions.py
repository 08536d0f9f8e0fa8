"""Streams that are held open for small queries, since starting a call costs more than a search.

A session carries one query at a time, so a deadline or a Ctrl-C simply cancels its stream.
"""

import collections
import math
import time
from typing import Any

from knnd import errors
from knnd._transport import wire
from knnd._transport.direct_stream import DirectStream
from knnd.messages import QueryRequest, QueryResponse
from knnd.v1 import service_pb2 as pb

PATH = f"/{wire.SERVICE.full_name}/QuerySession"
LIFE_SECONDS = 10.0
"""Then a session is closed, so that queries follow the connections as servers come and go."""
_AT_ONCE_SECONDS = 0.25
_MOST = 64  # to one address; more queries at once go as unary calls
# A stream stays with one of a dns: name's servers, so several take turns, and each is short-lived.
_ROTATION, _ROTATING_LIFE_SECONDS = 6, 2.0


def dump(request: QueryRequest) -> bytes:
    wire.write(request, (message := pb.QuerySessionRequest()).query)
    return message.SerializeToString()


def load(data: bytes) -> QueryResponse:
    message = wire.parse(pb.QuerySessionResponse, data)
    if message.HasField("error"):
        raise errors.BY_REASON.get(message.error.reason, errors.Error)(message.error.message)
    return wire.read(message.answer, QueryResponse)  # type: ignore[no-any-return]


class Session:
    def __init__(self, channel: Any, call: Any, life: float) -> None:
        self.channel, self.call = channel, call
        self.retires_at = time.monotonic() + life
        self.deadline = math.inf
        """Of the query that it is carrying."""


class SessionPool:
    """One link's sessions. Its operations are atomic, so threads need no lock."""

    def __init__(self, balanced: bool) -> None:
        self.supported = True
        self.open: set[Session] = set()
        self.idle: collections.deque[Session] = collections.deque()
        self._least_idle = _ROTATION if balanced else 1
        self.life = _ROTATING_LIFE_SECONDS if balanced else LIFE_SECONDS

    @property
    def has_room(self) -> bool:
        return self.supported and len(self.open) < _MOST

    def add(self, channel: Any, call: Any) -> Session:
        self.open.add(session := Session(channel, call, self.life))
        return session

    def take(self, channel: Any) -> Session | None:
        """The session that has been idle longest. None if it is time to open another."""
        while len(self.idle) >= self._least_idle:
            try:
                session = self.idle.popleft()
            except IndexError:  # another thread took it
                break
            fresh = session.channel is channel and time.monotonic() < session.retires_at
            if fresh and not session.call.done():
                return session
            self.close(session)
        return None

    def close(self, session: Session) -> None:
        """For whoever has taken the session."""
        self.open.discard(session)
        session.call.cancel()
        if isinstance(session.call, DirectStream):
            session.call.release()

    def close_idle(self, retired_only: bool = True) -> None:
        for session in self.idle.copy():
            if time.monotonic() >= session.retires_at or not retired_only:
                try:
                    self.idle.remove(session)
                except (ValueError, IndexError, RuntimeError):  # it, or another, was just taken
                    continue
                self.close(session)

    def broken(self, failure: Any, sent_at: float, deadline: float) -> None:
        """Raises what a failed stream means for its query, unless a unary call should find out."""
        if time.monotonic() >= deadline:
            raise TimeoutError
        status = failure.code().name if hasattr(failure, "code") else ""
        # A stream that broke while it was idle fails at once, and says nothing of its server now.
        if status == "UNAVAILABLE" and time.monotonic() - sent_at > _AT_ONCE_SECONDS:
            raise failure
        if status == "UNIMPLEMENTED":  # an older server
            self.supported = False
