"""A running server: its ports, its owner-only socket, and how it drains."""

import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from knnd._transport import wire
from knnd.errors import Error, InvalidInput, Unavailable
from knnd.local import SOCKET_NAME, ServerOptions, SocketLink
from knnd_server.api.access import Tokens, credentials
from knnd_server.api.gate import Gate
from knnd_server.api.handlers import knn_handler
from knnd_server.distributed.cluster import Cluster
from knnd_server.distributed.replica import Replica
from knnd_server.models.catalog import Catalog
from knnd_server.service.service import Service
from knnd_server.storage.directory import MODELS, Directory

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 25.0
_SPARE_THREADS = 16  # to refuse calls, and answer health checks, while the queue is full
_OPTIONS = (
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
)


def listen(
    address: str,
    handlers: list[grpc.GenericRpcHandler],
    room: int,
    secured: grpc.ServerCredentials | None = None,
) -> tuple[grpc.Server, int]:
    """A server that is bound but not yet started, and its port."""
    threads = ThreadPoolExecutor(room + _SPARE_THREADS, thread_name_prefix="knnd-call")
    server = grpc.server(threads, handlers, options=_OPTIONS)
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


def _open_catalog(options: ServerOptions, stack: contextlib.ExitStack) -> Catalog:
    root, cluster = options.directory and options.directory.resolve(), None
    if root is None and (options.dask or options.read_only):
        raise InvalidInput("shards and replicas need a data directory on shared storage")
    if options.dask:
        cluster = Cluster(options.dask)
        stack.callback(cluster.close)
    if root and options.read_only:
        if not root.is_dir():
            raise InvalidInput(f"there is no directory {root} to follow")
        return Replica(Directory(root, None), cluster)
    directory = Directory.claim(root) if root else None
    if root and directory is None:
        raise Unavailable(f"another knnd process holds {root}")
    return Catalog(directory, cluster)


class Server:
    def __init__(self, options: ServerOptions) -> None:
        from knnd_server.api.standard import Health

        self._servers: list[grpc.Server] = []
        self._health = Health()
        with contextlib.ExitStack() as stack:
            self._start(options, stack)
            self._cleanup = stack.pop_all()

    def _start(self, options: ServerOptions, stack: contextlib.ExitStack) -> None:
        from knnd_server.api.standard import add_standard_services

        secured, tokens = credentials(options), Tokens(options.tokens, options.read_tokens)
        self.service = service = Service(_open_catalog(options, stack), options.max_memory)
        stack.callback(service.close, tidy=False)

        self.gate = gate = Gate(room := options.max_queue)
        host = f"[{options.host.strip('[]')}]" if ":" in options.host else options.host
        public, port = listen(
            f"{host}:{options.port}", [knn_handler(service, gate, tokens)], room, secured
        )
        self.address = f"{host}:{port}"
        add_standard_services(public, service, gate, tokens, self._health)
        self._servers.append(public)
        if options.health_port is not None:
            self._servers.append(listen(f"{host}:{options.health_port}", [], 0)[0])
            self._health.add_to(self._servers[-1])
        if options.metrics_port is not None:
            from knnd_server.api.metrics import Metrics

            metrics = Metrics(service, lambda: gate.queued, options.host, options.metrics_port)
            gate.observe = metrics.observe
            stack.callback(metrics.close)
        if service.catalog.directory and not options.read_only:
            self._open_socket(
                service.catalog.directory.root, knn_handler(service, gate, Tokens()), room, stack
            )
        for server in self._servers:
            server.start()
        threading.Thread(target=_preload, args=[service], name="knnd-preload", daemon=True).start()
        _log.info("serving", extra={"address": self.address, "directory": str(options.directory)})

    def _open_socket(
        self, root: Path, handler: grpc.GenericRpcHandler, room: int, stack: contextlib.ExitStack
    ) -> None:
        """Whoever can use this socket can read the files anyway, so it asks for no token."""
        path, link = root / SOCKET_NAME, SocketLink(root)
        stack.callback(link.remove)
        # Bound where only the owner can look, and moved into place once it is owner-only itself.
        private = link.path.parent / MODELS / SOCKET_NAME
        self._servers.append(listen(f"unix:{private}", [handler], room)[0])
        private.chmod(0o600)
        private.replace(path)
        stack.callback(path.unlink, missing_ok=True)

    def stop(self) -> None:
        _log.info("draining")
        self._health.mark_draining()
        for stopped in [server.stop(_DRAIN_SECONDS) for server in self._servers]:
            stopped.wait()
        self._cleanup.close()
        _log.info("stopped")


def _preload(service: Service) -> None:
    """So that no caller has to wait for the disk, or for a kernel to be loaded or compiled."""
    for name in service.catalog.names():
        with contextlib.suppress(Error):  # damage is logged, and reported to whoever asks for it
            version = service.catalog.get(name).version
            version.search(version.points(version.live_rows()[:1]).as_queries(), 1)
