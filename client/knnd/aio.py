"""The async twin of `knnd.connect`: the same methods, awaited."""

import asyncio
import os
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from knnd._transport import progress
from knnd._transport.asynchronous import AsyncRemote
from knnd._transport.calls import Awaiting, Call
from knnd._transport.links import Endpoint
from knnd.client import DEFAULT_ADDRESS, RETRIES, BaseClient
from knnd.errors import Unavailable
from knnd.messages import ModelResponse
from knnd.model import BaseModel
from knnd.tls import Tls


class Model(BaseModel, Awaiting):
    __doc__ = BaseModel.__doc__


class Client(BaseClient[Model], Awaiting):
    """A connection to knnd, with channels of its own for each event loop that uses it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._remotes: dict[asyncio.AbstractEventLoop, AsyncRemote] = {}
        self._closed = False

    async def _run(self, call: Call[Any]) -> Any:
        if self._closed:
            raise Unavailable("this client is closed")
        if (remote := self._remotes.get(loop := asyncio.get_running_loop())) is None:
            self._remotes = {
                own: kept for own, kept in self._remotes.items() if not own.is_closed()
            }
            remote = self._remotes[loop] = AsyncRemote(self._endpoint)
        with progress.shown(call.rpc, call.request):
            return call.finish(await remote.call(call.rpc, call.request))

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._endpoint,)

    def _handle(self, reply: ModelResponse) -> Model:
        return Model(self._run, reply.info)

    async def close(self) -> None:
        self._closed = True
        if remote := self._remotes.pop(asyncio.get_running_loop(), None):
            await remote.close()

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
    merge: bool = True,
) -> Client:
    """As `knnd.connect`. Use the result in `async with`, or await its `close`."""
    return Client(Endpoint(address, token, tls, timeout, retries, merge))
