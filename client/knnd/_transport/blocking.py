"""The blocking gRPC transport."""

import math
import os
import threading
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import grpc

from knnd._transport import merging, sessions
from knnd._transport.batcher import Batcher
from knnd._transport.channel import DEFAULT_TIMEOUT, Attempts
from knnd._transport.direct_stream import DirectStream
from knnd._transport.links import Endpoint, Link, Links
from knnd._transport.sessions import SessionPool
from knnd.errors import Error
from knnd.messages import BACKUP, EXPORT_MODEL, QUERY, Rpc

_pools: weakref.WeakSet[SessionPool] = weakref.WeakSet()


def _before_fork() -> None:
    """With gRPC's fork support on, a child waits for every open call of its parent's to end."""
    for pool in list(_pools):
        pool.close_idle(retired_only=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


class _BlockingLink(Link):
    api = grpc

    def stub(self, path: str, shape: str) -> Any:
        stub = super().stub(path, shape)
        # Ctrl-C in a blocking upload would leave it running. A future can be cancelled.
        return stub.future if shape == "stream_unary" else stub

    def _in_background(self, stub: Any, timeout: float) -> Any:
        return stub.future(b"", timeout=timeout)

    def _close(self, channel: Any) -> None:
        channel.close()


class _Watchdog:
    """Ends sessions that are late or old, since a blocking read takes no timeout.

    Its thread runs only while a session is open.
    """

    def __init__(self, pools: list[SessionPool], timeout: float) -> None:
        self._pools, self._tick = pools, min(max(timeout / 4, 0.005), 0.5)
        self._running, self._lock = False, threading.Lock()

    def start(self) -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._watch, name="knnd-sessions", daemon=True).start()
                self._running = True

    def _watch(self) -> None:
        while True:
            wake = (now := time.monotonic()) + self._tick
            for pool in self._pools:
                pool.close_idle()
                for session in pool.open.copy():
                    if (deadline := session.deadline) <= now:
                        session.call.cancel()
                    else:
                        wake = min(wake, deadline)
            with self._lock:
                if not any(pool.open for pool in self._pools):
                    self._running = False
                    return
            time.sleep(wake - now)


class Remote:
    def __init__(self, endpoint: Endpoint) -> None:
        self._links = links = Links(_BlockingLink, endpoint)
        self._batcher = Batcher(self._send_merged, links.lanes)
        pools = [link.sessions for link in links.all]
        _pools.update(pools)
        self._watchdog = _Watchdog(pools, endpoint.timeout or DEFAULT_TIMEOUT)

    def call(self, rpc: Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        (request,), start = requests, time.monotonic()
        key = self._links.lanes and merging.likeness_of_call(rpc, request)
        reply = self._batcher.submit((rpc.name, key), (rpc, request, start)) if key else None
        return self._send(rpc, request, start) if reply is None else iter([reply])

    def _send_merged(self, _: Hashable, calls: list[tuple[Rpc, Any, float]]) -> list[Any]:
        rpc, request, start = calls[0]
        if len(calls) == 1:
            return list(self._send(rpc, request, start))
        requests = [request for _, request, _ in calls]
        return merging.together(requests, lambda whole: list(self._send(rpc, whole, start)).pop())

    def _send(self, rpc: Rpc, request: Any, start: float) -> Iterator[Any]:
        attempts, replied = Attempts(self._links, rpc, request, start), False
        load = attempts.route.response.load
        while True:
            link = attempts.next_link()
            try:
                if rpc is QUERY and (data := self._ask(link, request, attempts.deadline)):
                    yield sessions.load(data)
                    return
                replies = attempts.start()
                if isinstance(replies, bytes):
                    yield load(replies)
                    return
                try:
                    if attempts.route.shape == "stream_unary":
                        yield load(replies.result())
                        return
                    # Replies are gathered first, so that a broken stream can be begun again.
                    # Only files are too large for that.
                    files = rpc in (BACKUP, EXPORT_MODEL)
                    for reply in map(load, replies) if files else list(map(load, replies)):
                        replied = True
                        yield reply
                    return
                finally:
                    replies.cancel()  # so that the server stops, if the reader did
            except (grpc.RpcError, Error, TimeoutError) as failure:
                time.sleep(attempts.failed(failure, replied))

    def _ask(self, link: Link, request: Any, deadline: float) -> bytes | None:
        """A query's reply through a session. None if it must go as a unary call."""
        pool, data = link.sessions, sessions.dump(request)
        if (session := pool.take(channel := link.channel)) is None:
            if not pool.has_room:
                return None
            try:
                stream = DirectStream(channel, sessions.PATH, self._links.metadata)
            except (AttributeError, TypeError):
                pool.supported = False
                return None
            session = pool.add(channel, stream)
            self._watchdog.start()
        sent_at = time.monotonic()
        try:
            session.deadline = deadline
            reply: bytes = session.call.exchange(data)
        except BaseException as failure:
            pool.close(session)
            if not isinstance(failure, grpc.RpcError):
                raise
            return pool.broken(failure, sent_at, deadline)  # type: ignore[func-returns-value]
        session.deadline = math.inf
        pool.idle.append(session)
        return reply

    def close(self) -> None:
        for link in self._links.all:
            link.sessions.close_idle(retired_only=False)
            for channel in link.channels():
                channel.close()
