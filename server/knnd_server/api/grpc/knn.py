"""Routes KnnService's calls to the service. Handlers take and return bytes."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator
from typing import Any

import grpc

from knnd._data.outputs import rows_of
from knnd._transport import packing, wire
from knnd.messages import RPCS, QueryResponse, Rpc
from knnd.values import size_in_bytes
from knnd_server.api.admission import DECODING_COPIES
from knnd_server.api.dispatch import Job
from knnd_server.api.grpc.transport import Port

_REPLY_BYTES = 2 << 20  # so that clients with gRPC's default 4 MiB limit can read any stream


def _in_parts(answer: QueryResponse, plain: bool) -> Iterator[QueryResponse]:
    by_row = {
        n: v for n, v in vars(answer).items() if n != "classes" and not isinstance(v, str | None)
    }
    parts = -(-size_in_bytes(by_row) // (_REPLY_BYTES // 2 if plain else _REPLY_BYTES))
    if parts <= 1:
        yield answer
        return

    *_, sample = by_row.values()
    count = len(getattr(sample, "ids", sample))
    step = max(count // parts, 1)
    for first in range(0, count, step):
        part = rows_of(answer, slice(first, first + step))
        yield dataclasses.replace(part, classes=None) if first else part


class _Method:
    """One call of KnnService."""

    def __init__(self, port: Port, rpc: Rpc) -> None:
        self._port, self._dispatcher = port, port.dispatcher
        self._rpc, self._route = rpc, wire.route(rpc)
        self.many_replies = self._route.shape.endswith("stream")

    async def __call__(self, context: Any) -> bytes | None:
        received = [await self._port.first(context)]  # in a list, so that it can be let go
        return await self._dispatcher.run(functools.partial(self._work, context, received))

    def _work(self, context: Any, received: list[bytes], job: Job) -> bytes | None:
        rpc, route, plain = self._rpc, self._route, False

        def requests() -> Generator[Any]:
            nonlocal plain
            while isinstance(
                data := received.pop() if received else job.on_loop(context.read), bytes
            ):
                with self._dispatcher.messages.hold(DECODING_COPIES * len(data)):
                    message = route.request.parse(data)
                    del data
                    plain = rpc.response is QueryResponse and packing.is_plain(message.points)
                    request = wire.read(message, route.request.kind)
                    del message
                    yield request
                del request

        with contextlib.closing(requests()) as incoming:
            replies = self._dispatcher.service.call(rpc, incoming)
            if not self.many_replies:
                (reply,) = replies
                return self._held_until_sent(route.response.dump(reply, plain), job)
            for reply in replies:
                for part in _in_parts(reply, plain) if rpc.response is QueryResponse else (reply,):
                    job.on_loop(functools.partial(context.write, route.response.dump(part, plain)))
        return None

    def _held_until_sent(self, reply: bytes, job: Job) -> bytes:
        """Counts a large reply for as long as its caller leaves it unread."""
        if len(reply) > _REPLY_BYTES:
            held = contextlib.ExitStack()
            held.enter_context(self._dispatcher.messages.hold(len(reply)))
            job.loop.call_soon_threadsafe(job.task.add_done_callback, lambda _: held.close())
        return reply


def knn_handler(port: Port) -> Any:
    handlers = {}
    for rpc in RPCS:
        method = _Method(port, rpc)
        handlers[rpc.name] = port.handler(rpc.name, method, rpc.writes, method.many_replies)
    return grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)
