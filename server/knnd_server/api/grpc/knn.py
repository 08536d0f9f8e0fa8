"""Routes KnnService's calls to the service. Handlers take and return bytes."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from knnd._data.outputs import rows_of
from knnd._transport import packing, wire
from knnd.messages import RPCS, QueryResponse, Rpc
from knnd.values import size_in_bytes
from knnd_server.api.grpc.transport import Admit
from knnd_server.service.service import Service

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


def _replies(
    service: Service, rpc: Rpc, route: wire.Route, incoming: Iterable[bytes]
) -> Iterator[bytes]:
    plain = False

    def requests() -> Iterator[Any]:
        nonlocal plain
        for data in incoming:
            message = route.request.parse(data)
            plain = rpc.response is QueryResponse and packing.is_plain(message.points)
            request = wire.read(message, route.request.kind)
            del data, message
            yield request

    splitting = rpc.response is QueryResponse and route.shape.endswith("stream")
    for reply in service.call(rpc, requests()):
        for part in _in_parts(reply, plain) if splitting else (reply,):
            yield route.response.dump(part, plain)


def knn_handler(service: Service, admit: Admit) -> grpc.GenericRpcHandler:
    def handler(rpc: Rpc) -> Any:
        route = wire.route(rpc)
        many_in, many_out = (half == "stream" for half in route.shape.split("_"))

        def handle(incoming: Any, context: Any) -> Any:
            replies = _replies(service, rpc, route, incoming if many_in else (incoming,))
            replies = admit(rpc.name, rpc.writes, context, replies)
            return replies if many_out else list(replies).pop()

        return getattr(grpc, f"{route.shape}_rpc_method_handler")(handle)

    handlers = {rpc.name: handler(rpc) for rpc in RPCS}
    return grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)
