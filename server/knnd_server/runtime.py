"""The `knnd.runtime` entry point, by which the library starts the server without importing it."""

import gc
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from knnd.local import RunningServer, ServerOptions
from knnd.messages import Rpc, Transport
from knnd_server.models.catalog import Catalog
from knnd_server.service.service import Service
from knnd_server.storage import DataDirectory

_lock = threading.Lock()
_shared: dict[tuple[int, Path], "_SharedService"] = {}


class _SharedService:
    """A directory's service, closed when the last of this process's clients lets go of it."""

    def __init__(self, key: tuple[int, Path], service: Service) -> None:
        self._key, self._service = key, service
        self.users = 0

    def call(self, rpc: Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        return self._service.call(rpc, requests)

    def close(self) -> None:
        with _lock:
            self.users -= 1
            if self.users == 0:
                del _shared[self._key]
                self._service.close()


def open_service(directory: Path | None) -> Transport | None:
    if directory is None:
        return Service(Catalog(None))
    key = os.getpid(), directory.resolve()  # a forked child is another process
    with _lock:
        if key not in _shared:
            claimed = DataDirectory.claim(key[1])
            if claimed is None:
                return None
            _shared[key] = _SharedService(key, Service(Catalog(claimed)))
        _shared[key].users += 1
        return _shared[key]


def own_this_process() -> None:
    """Settings for a process that does nothing but serve. An embedding program keeps its own."""
    import threadpoolctl

    # Indexes are built with NumPy's BLAS, whose threads would spin on the cores that queries need.
    threadpoolctl.threadpool_limits(1, "blas")
    gc.freeze()  # or each full collection would walk every imported module, and stall the queries
    gc.set_threshold(10_000)
    sys.setswitchinterval(0.0002)  # how long background work may hold up a query


def start_server(options: ServerOptions) -> RunningServer:
    from knnd_server.api.server import Server

    return Server(options)
