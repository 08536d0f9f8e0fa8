"""Binds a gRPC port, and wraps each call in the access check, its status and its metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from knnd._transport import wire
from knnd.errors import REASON_KEY, InvalidInput, Unavailable
from knnd_server.api.admission import public_error, reason
from knnd_server.api.auth import Access, TlsFiles
from knnd_server.api.dispatch import Dispatcher

_LONGEST_TEXT = 1500  # gRPC drops a status whose encoded text passes about 8 KB
OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.max_send_message_length": -1,
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    # Otherwise any stream, even a refused one, may send megabytes before it is read.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 1 << 18,
    "grpc.http2.max_frame_size": 1 << 18,
    "grpc.max_concurrent_streams": 4096,
    # Clients may ping to find a silent server, and the server pings to find a vanished client.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_time_ms": 120_000,
    "grpc.keepalive_timeout_ms": 60_000,
    # Clients then resolve the name again, and find new replicas. Calls in progress carry on.
    "grpc.max_connection_age_ms": 120_000,
}


async def listen(
    address: str, handlers: list[Any], idle_seconds: float, tls: TlsFiles | None = None
) -> tuple[grpc.aio.Server, int]:
    """A started server, and its port."""
    options = OPTIONS | {"grpc.server_handshake_timeout_ms": int(1000 * idle_seconds)}
    server = grpc.aio.server(handlers=handlers, options=list(options.items()))
    try:
        if tls is None:
            port = server.add_insecure_port(address)
        else:
            secured = grpc.ssl_server_credentials([(tls.key, tls.cert)], tls.ca, tls.ca is not None)
            port = server.add_secure_port(address, secured)
    except RuntimeError:
        also = ", or the TLS key and certificate are not a valid pair" if tls else ""
        raise Unavailable(
            f"cannot listen on {address}: it is in use or not this machine's{also}"
        ) from None
    await server.start()
    return server, port


def _caller(context: Any) -> tuple[str, int]:
    """From ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000."""
    host, _, port = context.peer().partition(":")[2].rpartition(":")
    return host.removeprefix("%5B").removesuffix("%5D").strip("[]"), int(port or 0)


class Port:
    """Makes the handlers for one port. They take and return bytes."""

    def __init__(self, dispatcher: Dispatcher, access: Access) -> None:
        self.dispatcher, self._access = dispatcher, access

    def check(self, context: Any, writes: bool) -> None:
        if self._access.by_user:
            self._access.check_user(_caller(context))
        else:
            metadata = dict(context.invocation_metadata())
            self._access.check_token(metadata.get("authorization", ""), writes)

    async def first(self, context: Any) -> bytes:
        """A call's first request."""
        data = await self.dispatcher.waits.on_caller(context.read())
        if not isinstance(data, bytes):
            raise InvalidInput("the stream holds no message")
        return data

    def handler(
        self,
        method: str,
        body: Callable[[Any], Awaitable[bytes | None]],
        writes: bool = False,
        many_replies: bool = False,
        public: bool = False,
    ) -> Any:
        """Every call is read as a stream, which is the same on the wire. gRPC would otherwise wait
        for a unary request, and buffer it, before anything here could refuse it.
        """
        admission = self.dispatcher.admission

        async def handle(_: Any, context: Any) -> bytes | None:
            start, status = time.perf_counter(), "CANCELLED"
            try:
                if not public:
                    self.check(context, writes)
                reply = await body(context)
                status = "OK"
                return reply
            except grpc.aio.InternalError:  # a write to a caller that has left
                raise asyncio.CancelledError from None
            except Exception as error:
                told = public_error(error, method)
                status, trailers = told.status, ((REASON_KEY, reason(told)),)
                text = str(told).encode(errors="replace")[:_LONGEST_TEXT].decode(errors="ignore")
                del told  # its traceback holds the request
            finally:
                if not public:
                    admission.observe(method, status, time.perf_counter() - start)
            try:
                return await context.abort(grpc.StatusCode[status], text, trailers)  # type: ignore[no-any-return]
            except grpc.aio.InternalError:
                raise asyncio.CancelledError from None

        if many_replies:
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.stream_unary_rpc_method_handler(handle)
