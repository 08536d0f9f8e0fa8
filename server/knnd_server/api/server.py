"""A running server: its ports, its owner-only socket, and how it drains."""

__lazy_modules__ = ["knnd_server.api.grpc.standard", "knnd_server.api.metrics"]

import contextlib
import functools
import logging
import threading
from pathlib import Path

import grpc

from knnd.local import SOCKET_NAME, ServerOptions, SocketLink
from knnd_server.api.admission import Admission
from knnd_server.api.auth import Tokens, checked_tls
from knnd_server.api.grpc.knn import knn_handler
from knnd_server.api.grpc.standard import Health, add_standard
from knnd_server.api.grpc.transport import admitted, listen
from knnd_server.api.metrics import Metrics
from knnd_server.service.opening import open_catalog
from knnd_server.service.service import Service
from knnd_server.storage.directory import MODELS

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 25.0


class Server:
    def __init__(self, options: ServerOptions) -> None:
        self._servers: list[grpc.Server] = []
        self._health = Health()
        with contextlib.ExitStack() as stack:
            self._start(options, stack)
            self._cleanup = stack.pop_all()

    def _start(self, options: ServerOptions, stack: contextlib.ExitStack) -> None:
        tls, tokens = checked_tls(options), Tokens(options.tokens, options.read_tokens)
        self.service = service = Service(open_catalog(options, stack))
        stack.callback(service.close, tidy=False)

        self.admission = admission = Admission(options.max_queue)
        admit = functools.partial(admitted, admission, tokens)
        host = f"[{options.host.strip('[]')}]" if ":" in options.host else options.host
        public, port = listen(
            f"{host}:{options.port}", [knn_handler(service, admit)], options.max_queue, tls
        )
        self.address = f"{host}:{port}"
        add_standard(public, service, admit, self._health)
        self._servers.append(public)
        if options.health_port is not None:
            self._servers.append(listen(f"{host}:{options.health_port}", [], 0)[0])
            self._health.add_to(self._servers[-1])
        if options.metrics_port is not None:
            stack.callback(Metrics(service, admission, options.host, options.metrics_port).close)
        if service.catalog.directory and not options.read_only:
            self._open_socket(service.catalog.directory.root, stack)
        for server in self._servers:
            server.start()
        threading.Thread(target=service.warm_up, name="knnd-preload", daemon=True).start()
        _log.info("serving", extra={"address": self.address, "directory": str(options.directory)})

    def _open_socket(self, root: Path, stack: contextlib.ExitStack) -> None:
        """Whoever can use this socket can read the files anyway, so it asks for no token."""
        handler = knn_handler(self.service, functools.partial(admitted, self.admission, Tokens()))
        path, link = root / SOCKET_NAME, SocketLink(root)
        stack.callback(link.remove)
        # Bound where only the owner can look, and moved into place once it is owner-only itself.
        private = link.path.parent / MODELS / SOCKET_NAME
        self._servers.append(listen(f"unix:{private}", [handler], self.admission.max_queue)[0])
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
