"""Binds a gRPC port, and puts each call through admission."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from knnd._transport import wire
from knnd.errors import REASON_KEY, DeadlineExceeded, Error, Unavailable
from knnd_server.api.admission import Admission
from knnd_server.api.auth import TlsFiles, Tokens

type Admit = Callable[[str, bool, Any, Iterator[Any]], Iterator[Any]]
"""`admitted`, with its first two arguments given."""

_LONGEST_TEXT = 1500  # gRPC drops a status whose encoded text passes about 8 KB
_SPARE_THREADS = 16  # to refuse calls, and answer health checks, while the queue is full
_OPTIONS = (
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
)


def listen(
    address: str, handlers: list[Any], max_queue: int, tls: TlsFiles | None = None
) -> tuple[grpc.Server, int]:
    """A server that is bound but not yet started, and its port."""
    threads = ThreadPoolExecutor(max_queue + _SPARE_THREADS, thread_name_prefix="knnd-call")
    server = grpc.server(threads, handlers, options=_OPTIONS)
    try:
        if tls is None:
            return server, server.add_insecure_port(address)
        secured = grpc.ssl_server_credentials([(tls.key, tls.cert)], tls.ca, tls.ca is not None)
        return server, server.add_secure_port(address, secured)
    except RuntimeError:
        also = ", or the TLS key and certificate are not a valid pair" if tls else ""
        raise Unavailable(
            f"cannot listen on {address}: it is in use or not this machine's{also}"
        ) from None


def admitted(
    admission: Admission, tokens: Tokens, method: str, writes: bool, context: Any, replies: Any
) -> Iterator[Any]:
    """A call's lazy replies, begun only if it is admitted. A failure becomes its status."""
    header = dict(context.invocation_metadata()).get("authorization", "")
    try:
        with admission.admit(method, writes, tokens, header):
            if not context.is_active():
                raise DeadlineExceeded("the call ended while it waited")
            try:
                yield from replies
            except grpc.RpcError as error:
                raise ConnectionAbortedError from error
    except Error as error:
        context.set_trailing_metadata([(REASON_KEY, type(error).__name__)])
        text = str(error).encode(errors="replace")[:_LONGEST_TEXT].decode(errors="ignore")
        context.abort(grpc.StatusCode[error.status], text)
