"""A running server: its ports, when it is ready, and how it drains."""

__lazy_modules__ = [
    "knnd_server.api.http.app",
    "knnd_server.api.http.connection",
    "knnd_server.api.metrics",
]

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop

from knnd.local import ServerOptions
from knnd_server.api.auth import Access, TlsFiles, checked_tls
from knnd_server.api.dispatch import Dispatcher, LoopThread
from knnd_server.api.grpc.inference import inference_handler
from knnd_server.api.grpc.knn import knn_handler
from knnd_server.api.grpc.standard import health_handler, reflection_handler
from knnd_server.api.grpc.transport import Port, listen
from knnd_server.api.http.app import App, tls_context
from knnd_server.api.http.connection import Listener
from knnd_server.api.metrics import Metrics
from knnd_server.api.owner_socket import open_owner_socket
from knnd_server.cancellation import Cancellation
from knnd_server.search import POOL
from knnd_server.service.opening import open_catalog
from knnd_server.service.service import Service

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 25.0
_QUICK_START_SECONDS = 0.1  # a server with little to load is ready by the time it is announced


@functools.cache
def _loop_of(process: int) -> LoopThread:
    """All servers share one, since grpc.aio has one completion queue for the process."""
    return LoopThread(uvloop.new_event_loop())


class Server:
    def __init__(self, options: ServerOptions) -> None:
        self._options, self._loop = options, _loop_of(os.getpid())
        self._listeners: list[Callable[[float], Awaitable[None]]] = []
        """For each port, what drains it within some seconds."""
        self.http_address: str | None = None
        tls, access = checked_tls(options), Access(options)
        if options.threads is not None:
            POOL.resize(options.threads)
        with contextlib.ExitStack() as stack:
            self.service = Service(
                open_catalog(options, stack), options.warm_fits, options.allow_embedders
            )
            stack.callback(self.service.close, tidy=False)
            ports = contextlib.AsyncExitStack()
            stack.callback(lambda: self._loop.run(ports.aclose()))
            self._loop.run(self._open_ports(tls, access, ports))
            self._cleanup = stack.pop_all()

    async def _open_ports(
        self, tls: TlsFiles | None, access: Access, stack: contextlib.AsyncExitStack
    ) -> None:
        options = self._options
        self.dispatcher = Dispatcher(self.service, options.max_queue, options.idle_timeout)
        stack.push_async_callback(self.dispatcher.close)
        stack.callback(access.close)
        try:
            await self._open_grpc(tls, access, stack)
            if options.http_port is not None:
                await self._open_http(options.http_port, stack)
            if options.metrics_port is not None:
                admission = self.dispatcher.admission
                metrics = Metrics(self.service, admission, options.host, options.metrics_port)
                stack.push_async_callback(asyncio.to_thread, metrics.close)
        finally:
            stack.push_async_callback(self._drain)
        _log.info("serving", extra={"address": self.address, "directory": str(options.directory)})
        cancellation = Cancellation()
        stack.callback(cancellation.cancel)
        self._warming = asyncio.create_task(self._become_ready(cancellation))
        await asyncio.wait([self._warming], timeout=_QUICK_START_SECONDS)

    async def _open_grpc(
        self, tls: TlsFiles | None, access: Access, stack: contextlib.AsyncExitStack
    ) -> None:
        options, port = self._options, Port(self.dispatcher, access)
        host = f"[{options.host.strip('[]')}]" if ":" in options.host else options.host
        access.listening_on(options.port)  # callers may be waiting for it already
        services = knn_handler, inference_handler, health_handler, reflection_handler
        number = await self._listen(
            [each(port) for each in services], f"{host}:{options.port}", tls
        )
        access.listening_on(number)
        self.address = f"{host}:{number}"
        if options.health_port is not None:
            await self._listen([health_handler(port)], f"{host}:{options.health_port}")
        if options.directory and not options.read_only:
            owner = Port(self.dispatcher, Access(ServerOptions(None, insecure=True)))
            bind = functools.partial(self._listen, [knn_handler(owner)])
            await open_owner_socket(options.directory, bind, stack)

    async def _open_http(self, port: int, stack: contextlib.AsyncExitStack) -> None:
        options, access = self._options, Access(self._options)
        stack.callback(access.close)
        access.listening_on(port)
        app = App(self.dispatcher, access, options)
        listener = Listener(app, options.idle_timeout, self.service.memory.limit)
        port = await listener.open(options.host.strip("[]"), port, tls_context(options))
        self._listeners.append(listener.drain)
        access.listening_on(port)
        self.http_address = f"{self.address.rpartition(':')[0]}:{port}"

    async def _listen(self, handlers: list[Any], address: str, tls: TlsFiles | None = None) -> int:
        listener, port = await listen(address, handlers, self._options.idle_timeout, tls)
        self._listeners.append(listener.stop)
        return port

    async def _become_ready(self, cancellation: Cancellation) -> None:
        """Loads models and kernels, so that no caller has to wait for the disk or the compiler."""

        def warm_up() -> None:
            with cancellation.watching():
                self.service.warm_up()

        try:
            await self.dispatcher.in_background(warm_up)
        except Exception:  # whoever asks for the model at fault is told why
            if not self.dispatcher.waits.draining:
                _log.exception("warming up failed")
        self.dispatcher.readiness.set(not self.dispatcher.waits.draining)

    async def _drain(self) -> None:
        self.dispatcher.waits.drain()
        self.dispatcher.readiness.set(False)
        await asyncio.gather(*(drain(_DRAIN_SECONDS) for drain in self._listeners))

    def stop(self) -> None:
        _log.info("draining")
        self._cleanup.close()
        _log.info("stopped")
