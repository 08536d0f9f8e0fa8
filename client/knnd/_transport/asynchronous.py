"""The async gRPC transport."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import grpc

from knnd._transport import merging
from knnd._transport.batcher import MOST
from knnd._transport.channel import Attempts, Endpoint, Links
from knnd.messages import Rpc


@dataclass
class _Queue:
    senders: set[asyncio.Task[None]] = field(default_factory=set)
    waiting: list[tuple[Any, float, asyncio.Future[Any]]] = field(default_factory=list)


class AsyncRemote:
    """It belongs to the event loop that it is made in."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._links = Links(grpc.aio, endpoint)
        self._queues: dict[Hashable, _Queue] = {}

    async def call(self, rpc: Rpc, request: Any) -> list[Any]:
        start = time.monotonic()
        if self._links.lanes and (like := merging.likeness(request)):
            queue = self._queues.setdefault(like, _Queue())
            result = asyncio.get_running_loop().create_future()
            queue.waiting.append((request, start, result))
            if len(queue.senders) < self._links.lanes:
                queue.senders.add(asyncio.create_task(self._drain(rpc, like, queue)))
            if (reply := await result) is not None:
                return [reply]
        return await self._send(rpc, request, start)

    async def _drain(self, rpc: Rpc, like: Hashable, queue: _Queue) -> None:
        """Sends all that has gathered as one request, again and again."""
        calls = queue.waiting[:0]
        try:
            while wanted := [call for call in queue.waiting if not call[2].done()]:
                calls, queue.waiting = wanted[:MOST], wanted[MOST:]
                requests = [request for request, _, _ in calls]
                try:
                    (reply,) = await self._send(rpc, merging.joined(requests), calls[0][1])
                    outcomes = merging.parted(requests, reply)
                except Exception as error:
                    alone = isinstance(error, merging.REFUSALS) and len(calls) > 1
                    outcomes = [None if alone else error] * len(calls)
                for (_, _, result), outcome in zip(calls, outcomes, strict=True):
                    if not result.done():
                        (
                            result.set_exception
                            if isinstance(outcome, Exception)
                            else result.set_result
                        )(outcome)
        except asyncio.CancelledError:  # the client was closed
            for _, _, result in calls + queue.waiting:
                result.cancel()
            raise
        finally:
            queue.senders.discard(asyncio.current_task())
            if not queue.senders:
                del self._queues[like]

    async def _send(self, rpc: Rpc, request: Any, start: float) -> list[Any]:
        attempts = Attempts(self._links, rpc, request, start)
        load = attempts.route.response.load
        while True:
            pending = attempts.start()
            try:
                if attempts.route.shape.endswith("unary"):
                    return [load(await pending)]
                return [load(reply) async for reply in pending]
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.failed(failure, replied=False))

    async def close(self) -> None:
        for link in self._links.all:
            await link.channel.close()
