"""The async gRPC transport."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Hashable
from typing import Any

import grpc

from knnd._transport import merging, sessions
from knnd._transport.batcher import Lanes
from knnd._transport.channel import Attempts
from knnd._transport.links import Endpoint, Link, Links
from knnd.errors import Error
from knnd.messages import QUERY, Rpc

_tasks: set[asyncio.Future[Any]] = set()  # the loop holds tasks only weakly


def _spawn(work: Awaitable[Any]) -> asyncio.Future[Any]:
    _tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_tasks.discard)
    return task


class _AsyncLink(Link):
    api = grpc.aio

    def _in_background(self, stub: Any, timeout: float) -> Any:
        return _spawn(stub(b"", timeout=timeout))

    def _close(self, channel: Any) -> None:
        _spawn(channel.close())


class AsyncRemote:
    """It belongs to the event loop that it is made in."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._links = Links(_AsyncLink, endpoint)
        self._lanes = Lanes(self._links.lanes)

    async def call(self, rpc: Rpc, request: Any) -> list[Any]:
        start = time.monotonic()
        if self._lanes.count and (key := merging.likeness_of_call(rpc, request)):
            result = asyncio.get_running_loop().create_future()
            if self._lanes.add(key, (request, start, result)):
                _spawn(self._send_batches(rpc, key))
            if isinstance(reply := await result, BaseException):
                raise reply
            if reply is not None:
                return [reply]
        return await self._send(rpc, request, start)

    async def _send_batches(self, rpc: Rpc, key: Hashable) -> None:
        while batch := self._lanes.take(key):
            if wanted := [call for call in batch if not call[2].done()]:
                await self._send_batch(rpc, *map(list, zip(*wanted, strict=True)))

    async def _send_batch(
        self, rpc: Rpc, requests: list[Any], starts: list[float], results: list[Any]
    ) -> None:
        sender: Any = asyncio.current_task()
        waiting = set(results)

        def abandoned(result: Any) -> None:
            if result in waiting:
                waiting.remove(result)
                if not waiting:  # the last caller was cancelled, so the call is too
                    sender.cancel()

        for result in results:
            result.add_done_callback(abandoned)
        try:
            (reply,) = await self._send(rpc, merging.joined(requests), starts[0])
            outcomes = merging.parted(requests, reply)
        except (Exception, asyncio.CancelledError) as error:
            sender.uncancel()
            alone = isinstance(error, merging.REFUSALS) and len(requests) > 1
            outcomes = [None if alone else error] * len(requests)
        waiting.clear()
        for result, outcome in zip(results, outcomes, strict=True):
            if not result.done():
                result.set_result(outcome)

    async def _send(self, rpc: Rpc, request: Any, start: float) -> list[Any]:
        attempts = Attempts(self._links, rpc, request, start)
        load = attempts.route.response.load
        while True:
            link = attempts.next_link()
            try:
                if rpc is QUERY and (data := await self._ask(link, request, attempts.deadline)):
                    return [sessions.load(data)]
                pending = attempts.start()
                if attempts.route.shape.endswith("unary"):
                    return [load(await pending)]
                return [load(reply) async for reply in pending]
            except (grpc.RpcError, Error, TimeoutError) as failure:
                await asyncio.sleep(attempts.failed(failure, replied=False))

    async def _ask(self, link: Link, request: Any, deadline: float) -> bytes | None:
        """A query's reply through a session. None if it must go as a unary call."""
        pool, data = link.sessions, sessions.dump(request)
        if (session := pool.take(link.channel)) is None:
            if not pool.has_room:
                return None
            call = link.stub(sessions.PATH, "stream_stream")(metadata=self._links.metadata)
            session = pool.add(link.channel, call)
            asyncio.get_running_loop().call_later(pool.life + 1, pool.close_idle)
        reply, failure, sent_at = None, None, time.monotonic()
        try:
            async with asyncio.timeout(deadline - sent_at):
                with contextlib.suppress(asyncio.InvalidStateError):  # it has ended: read says why
                    await session.call.write(data)
                reply = await session.call.read()
        except (grpc.RpcError, grpc.aio.InternalError) as error:
            failure = error
        finally:
            if isinstance(reply, bytes) and time.monotonic() < session.retires_at:
                pool.idle.append(session)
            else:
                pool.close(session)
        if isinstance(reply, bytes):
            return reply
        return pool.broken(failure, sent_at, deadline)  # type: ignore[func-returns-value]

    async def close(self) -> None:
        for link in self._links.all:
            for channel in link.channels():
                await channel.close()
