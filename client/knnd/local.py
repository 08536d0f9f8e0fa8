"""Running the service in this process, or reaching the process that holds its directory."""

__lazy_modules__ = ["knnd._transport.links", "knnd._transport.blocking"]

import contextlib
import importlib.metadata
import logging
import os
import socket
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, cast

from knnd._transport.blocking import Remote
from knnd._transport.links import Endpoint
from knnd.client import RETRIES, Client
from knnd.errors import Unavailable
from knnd.messages import Transport

SOCKET_NAME = "knnd.sock"
LIVENESS, READINESS = "liveness", "readiness"
"""Service names for the standard health check."""
_log = logging.getLogger("knnd")


@dataclass(frozen=True)
class ServerOptions:
    """How to serve. docs/operations.md explains each."""

    directory: Path | None
    host: str = "127.0.0.1"
    port: int = 50051
    tls_cert: Path | None = None
    tls_key: Path | None = None
    client_ca: Path | None = None
    tokens: tuple[str, ...] = field(default=(), repr=False)
    read_tokens: tuple[str, ...] = field(default=(), repr=False)
    insecure: bool = False
    health_port: int | None = None
    metrics_port: int | None = None
    max_queue: int = 128
    max_memory: int | None = None
    dask: str | None = None
    read_only: bool = False
    threads: int | None = None
    idle_timeout: float = 30.0
    http_port: int | None = None
    allow_hosts: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] = ()
    warm_fits: bool = False
    """Whether a fit ends with a search, which compiles what queries will need."""
    allow_embedders: tuple[str, ...] = ()


class RunningServer(Protocol):
    address: str
    http_address: str | None

    def stop(self) -> None:
        """Refuses new calls, lets the running ones finish, and releases the directory."""


class Runtime(Protocol):
    """What the server package offers, through the entry point `knnd.runtime`."""

    def open_service(self, directory: Path | None) -> Transport | None:
        """The service on a directory, or in memory. None while another process holds it."""

    def own_this_process(self) -> None: ...

    def start_server(self, options: ServerOptions) -> RunningServer: ...


def runtime() -> Runtime:
    for entry in importlib.metadata.entry_points(group="knnd.runtime"):
        return cast(Runtime, entry.load())
    raise Unavailable(
        "this needs the knnd package, and only knnd-client is installed; use knnd.connect instead"
    )


class SocketLink:
    """A short, plain path to a directory's socket. Socket paths stop at about 100 bytes."""

    def __init__(self, directory: Path) -> None:
        self._holder: tempfile.TemporaryDirectory[str] | None = None
        self.directory = directory.resolve()
        with contextlib.suppress(OSError):  # on a full disk, the path itself may be short enough
            self._holder = tempfile.TemporaryDirectory(prefix="knnd-")
            (link := Path(self._holder.name, "to")).symlink_to(self.directory)
            self.directory = link
        self.path = self.directory / SOCKET_NAME

    def spare(self) -> Path:
        """Where a server listens if its directory cannot hold a socket."""
        if self._holder is None:
            raise Unavailable("the temporary directory cannot be written")
        return Path(self._holder.name, SOCKET_NAME)

    def answers(self) -> bool:
        """Whether a server is there. A plain file in the socket's place names its spare."""
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as probe:
            if self.path.is_file():
                spare = Path(os.fsdecode(self.path.read_bytes()))
                # After a crash, another user could have made a folder of that name.
                if spare.parent.lstat().st_uid not in (os.geteuid(), self.path.stat().st_uid):
                    return False
                self.path = spare
            return probe.connect_ex(str(self.path)) == 0
        return False

    def remove(self) -> None:
        if self._holder:
            self._holder.cleanup()


def _through_socket(directory: Path) -> Transport | None:
    link = SocketLink(directory)
    if not link.answers():
        link.remove()
        return None

    class Linked(Remote):
        def close(self) -> None:
            super().close()
            link.remove()

    return Linked(Endpoint(f"unix:{link.path}", None, False, None, RETRIES))


def embedded(directory: str | os.PathLike[str] | None = None, *, wait: float = 60.0) -> Client:
    """The service itself, in this process. It opens no port.

    directory
        Where models are kept. With none, they last until the client is closed. If `knnd serve`
        holds the directory, calls go through that server.
    wait
        How many seconds to wait for any other process that holds the directory.
    """
    path = None if directory is None else Path(directory).expanduser()
    deadline, told = time.monotonic() + wait, False
    while True:
        served = path and os.path.exists(path / SOCKET_NAME) and _through_socket(path)
        transport = served or runtime().open_service(path)
        if transport is not None:
            return Client(transport)
        if time.monotonic() >= deadline:
            raise Unavailable(f"another process holds {path}; run `knnd serve` there to share it")
        if not told:
            _log.warning("waiting for the process that holds %s", path)
            told = True
        time.sleep(0.05)
