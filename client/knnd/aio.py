"""The async twin of `knnd.connect`: the same methods, awaited."""

import asyncio
import os
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

import grpc

from knnd.calls import Awaiting, Call
from knnd.channel import Attempts, Endpoint, Links
from knnd.client import DEFAULT_ADDRESS, RETRIES, BaseClient
from knnd.errors import Unavailable
from knnd.messages import ModelResponse
from knnd.model import BaseModel
from knnd.tls import Tls


class Model(BaseModel, Awaiting):
    __doc__ = BaseModel.__doc__


class Client(BaseClient[Model], Awaiting):
    """A connection to knnd, for use within one event loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._links: Links | None = None
        self._closed = False

    async def _run(self, call: Call[Any]) -> Any:
        if self._closed:
            raise Unavailable("this client is closed")
        if self._links is None:  # a channel belongs to the loop that it is made in
            self._links = Links(grpc.aio, self._endpoint)
        attempts = Attempts(self._links, call.rpc, call.request)
        load = attempts.route.response.load
        while True:
            pending = attempts.start()
            try:
                if attempts.route.shape.endswith("unary"):
                    return call.finish([load(await pending)])
                return call.finish([load(reply) async for reply in pending])
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.failed(failure, replied=False))

    def _handle(self, reply: ModelResponse) -> Model:  # type: ignore[override]
        return Model(self._run, reply.info)

    async def close(self) -> None:
        self._closed = True
        for link in self._links.all if self._links else ():
            await link.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close()


def connect(
    address: str | Sequence[str] = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls | bool | str | os.PathLike[str] = False,
    timeout: float | None = None,
    retries: int = RETRIES,
) -> Client:
    """As `knnd.connect`. Use the result in `async with`, or await its `close`."""
    return Client(Endpoint(address, token, tls, timeout, retries))
