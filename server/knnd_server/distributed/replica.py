"""A read-only catalog that follows the manifests which another process publishes."""

import contextlib
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from knnd.errors import Damaged, Error, Overloaded, Unavailable
from knnd_server.cancellation import Cancellation
from knnd_server.models.catalog import Catalog
from knnd_server.models.model import Model
from knnd_server.models.persistence import Persistence, Sharding
from knnd_server.storage import Commit, DataDirectory, FitStore
from knnd_server.workspace import keeping

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_TRIES = 5
_LOADERS = 16  # so that a few models whose indexes take long to build hold up no other


class Replica(Catalog):
    read_only = True
    directory: DataDirectory

    def __init__(
        self, directory: DataDirectory, sharding: Sharding | None, max_memory: int | None
    ) -> None:
        super().__init__(directory, sharding, max_memory)
        self._seen = {name: directory.stamp(name) for name in directory.names()}
        """The manifest of each model that was last acted on."""
        self._stopped, self._loading = threading.Event(), Cancellation()
        threading.Thread(target=self._follow, name="knnd-replica", daemon=True).start()

    def _commits(self, store: FitStore) -> list[Commit]:
        return []  # the log is the writer's own

    def _read(self, name: str) -> Model:
        """Swaps in the latest snapshot, ready to search. Until then, the last one serves."""
        current = self.peek(name)
        for _ in range(_TRIES):
            stamp = self.directory.stamp(name)
            with self.memory.reserve(0) as room, keeping(self.memory):
                try:
                    saved = Persistence(self._store(name), self.sharding)
                    version = saved.load([], room, current.version if current else None)
                except Error:
                    self._require(name)
                    if self.directory.stamp(name) == stamp:
                        raise
                    continue  # the writer has moved on, and removed a file of this snapshot
                for part in version.parts:
                    part.segment.build_index(version.schema.settings)
                    part.segment.build_lookups()
                self._seen[name] = stamp
                if current and current.version.fit == version.fit:
                    current.swap(version)
                    return current
                self._unload(name)
                return self._add(Model(name, version, None, self.memory))
        raise Unavailable(f"model {name} changes faster than this replica can load it")

    def _refresh(self, name: str, stamp: tuple[int, int] | None) -> None:
        try:
            with self._loading.watching():
                with self._turn(name):
                    self._damage.pop(name, None)
                    if stamp is None:
                        self._unload(name)
                    elif self.peek(name):
                        self._read(name)
                        return
                    self._seen[name] = stamp
                if stamp:
                    self.preload(name)
        except Overloaded:  # no room for both snapshots, so the next call loads the new one
            with self._turn(name):
                self._unload(name)
        except Exception as error:
            if isinstance(error, Damaged):
                self._seen[name] = stamp  # a later snapshot may be sound
            if not self._stopped.is_set():
                _log.error(
                    "could not follow model %s: %s",
                    name,
                    error,
                    exc_info=not isinstance(error, Error),
                )

    def _follow(self) -> None:
        loading: dict[str, Future[None]] = {}
        with ThreadPoolExecutor(_LOADERS, "knnd-replica") as loaders:
            while not self._stopped.wait(_POLL_SECONDS):
                loading = {name: load for name, load in loading.items() if not load.done()}
                with contextlib.suppress(Error):  # while the volume is away, what is loaded serves
                    for name in {*self.names(), *self._seen} - loading.keys():
                        if (stamp := self.directory.stamp(name)) != self._seen.get(name):
                            loading[name] = loaders.submit(self._refresh, name, stamp)
                        elif stamp is None:
                            del self._seen[name]

    def close(self, tidy: bool) -> None:
        self._stopped.set()
        self._loading.cancel()
        super().close(tidy=False)
