"""The async gRPC transport."""

import asyncio
import time
from collections.abc import Hashable
from typing import Any

import grpc

from knnd._transport import merging
from knnd._transport.batcher import Lanes
from knnd._transport.channel import Attempts, Endpoint, Links
from knnd.messages import Rpc


class AsyncRemote:
    """It belongs to the event loop that it is made in."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._links = Links(grpc.aio, endpoint)
        self._lanes = Lanes(self._links.lanes)
        self._senders: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    async def call(self, rpc: Rpc, request: Any) -> list[Any]:
        start = time.monotonic()
        if self._lanes.count and (key := merging.likeness(request)):
            result = asyncio.get_running_loop().create_future()
            if self._lanes.add(key, (request, start, result)):
                self._senders.add(sender := asyncio.create_task(self._send_batches(rpc, key)))
                sender.add_done_callback(self._senders.discard)
            if isinstance(reply := await result, BaseException):
                raise reply
            if reply is not None:
                return [reply]
        return await self._send(rpc, request, start)

    async def _send_batches(self, rpc: Rpc, key: Hashable) -> None:
        while batch := self._lanes.take(key):
            if not (wanted := [call for call in batch if not call[2].done()]):
                continue
            requests, starts, results = map(list, zip(*wanted, strict=True))
            try:
                (reply,) = await self._send(rpc, merging.joined(requests), starts[0])
                outcomes = merging.parted(requests, reply)
            except (Exception, asyncio.CancelledError) as error:  # cancelled by closing the client
                alone = isinstance(error, merging.REFUSALS) and len(requests) > 1
                outcomes = [None if alone else error] * len(requests)
            for result, outcome in zip(results, outcomes, strict=True):
                if not result.done():
                    result.set_result(outcome)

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
