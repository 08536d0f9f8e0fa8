"""A running server: its port, its owner-only socket, and how it drains."""

import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from knnd import wire
from knnd.errors import Error, Unavailable
from knnd.local import SOCKET_NAME, ServerOptions, SocketLink
from knnd_server.api.access import Tokens, credentials
from knnd_server.api.gate import Gate
from knnd_server.api.handlers import knn_handler
from knnd_server.service.service import Service
from knnd_server.store.directory import Directory

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 25.0
_SPARE_THREADS = 16  # to refuse calls, and answer health checks, while the queue is full
_OPTIONS = (
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
)


def listen(
    service: Service,
    gate: Gate,
    tokens: Tokens,
    room: int,
    address: str,
    secured: grpc.ServerCredentials | None,
) -> tuple[grpc.Server, int]:
    """A server that is bound but not yet started, and its port."""
    threads = ThreadPoolExecutor(room + _SPARE_THREADS, thread_name_prefix="knnd-call")
    server = grpc.server(threads, [knn_handler(service, gate, tokens)], options=_OPTIONS)
    try:
        port = (
            server.add_secure_port(address, secured)
            if secured
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        also = ", or the TLS key and certificate are not a valid pair" if secured else ""
        raise Unavailable(
            f"cannot listen on {address}: it is in use or not this machine's{also}"
        ) from None
    return server, port


class Server:
    def __init__(self, options: ServerOptions) -> None:
        self._servers: list[grpc.Server] = []
        with contextlib.ExitStack() as stack:
            self._start(options, stack)
            self._cleanup = stack.pop_all()

    def _start(self, options: ServerOptions, stack: contextlib.ExitStack) -> None:
        from knnd_server.api.standard import add_standard_services

        secured, tokens = credentials(options), Tokens(options.tokens, options.read_tokens)
        directory = options.directory and Directory.claim(options.directory)
        if options.directory and directory is None:
            raise Unavailable(f"another knnd process holds {options.directory}")
        service, gate = Service(directory, options.max_memory), Gate(options.max_queue)
        stack.callback(service.close, tidy=False)

        host = f"[{options.host.strip('[]')}]" if ":" in options.host else options.host
        public, port = listen(
            service, gate, tokens, options.max_queue, f"{host}:{options.port}", secured
        )
        self.address = f"{host}:{port}"
        self._mark_draining = add_standard_services(public, gate, tokens)
        self._servers.append(public)
        if options.metrics_port is not None:
            from knnd_server.api.metrics import Metrics

            metrics = Metrics(service, lambda: gate.queued, options.host, options.metrics_port)
            gate.observe = metrics.observe
            stack.callback(metrics.close)
        if directory:
            self._open_socket(directory.root, service, gate, options.max_queue, stack)
        for server in self._servers:
            server.start()
        threading.Thread(target=_preload, args=[service], name="knnd-preload", daemon=True).start()
        _log.info("serving", extra={"address": self.address, "directory": str(options.directory)})

    def _open_socket(
        self, root: Path, service: Service, gate: Gate, room: int, stack: contextlib.ExitStack
    ) -> None:
        """Whoever can use this socket can read the files anyway, so it asks for no token."""
        path, link = root / SOCKET_NAME, SocketLink(root)
        stack.callback(link.remove)
        path.unlink(missing_ok=True)
        # Bound where only the owner can look, and moved into place once it is owner-only itself.
        private = link.path.parent / "models" / SOCKET_NAME
        self._servers.append(listen(service, gate, Tokens(), room, f"unix:{private}", None)[0])
        private.chmod(0o600)
        private.replace(path)
        stack.callback(path.unlink, missing_ok=True)

    def stop(self) -> None:
        _log.info("draining")
        self._mark_draining()
        for stopped in [server.stop(_DRAIN_SECONDS) for server in self._servers]:
            stopped.wait()
        self._cleanup.close()
        _log.info("stopped")


def _preload(service: Service) -> None:
    for name in service.catalog.names():
        with contextlib.suppress(Error):  # damage is logged, and reported to whoever asks for it
            service.catalog.get(name)
