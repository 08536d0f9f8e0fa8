"""A read-only catalog that follows the manifests which another process publishes."""

import logging
import threading

from knnd.errors import Damaged, Unavailable
from knnd_server.models.catalog import Catalog
from knnd_server.models.model import Model
from knnd_server.models.persistence import Persistence, Sharding
from knnd_server.storage import Commit, DataDirectory, FitStore

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_TRIES = 5


class Replica(Catalog):
    read_only = True
    directory: DataDirectory

    def __init__(self, directory: DataDirectory, sharding: Sharding | None) -> None:
        super().__init__(directory, sharding)
        self._seen: dict[str, tuple[int, int]] = {}
        self._stopped = threading.Event()
        threading.Thread(target=self._follow, name="knnd-replica", daemon=True).start()

    def _commits(self, store: FitStore) -> list[Commit]:
        return []  # the log is the writer's own

    def _load(self, name: str) -> None:
        """Swaps in the latest snapshot, ready to search. Until then, the last one serves."""
        current = self._models.get(name)
        for _ in range(_TRIES):
            stamp = self.directory.stamp(name)
            try:
                saved = Persistence(self._store(name), self.sharding)
                version = saved.load([], current.version if current else None)
            except Damaged as damage:
                if self.directory.stamp(name) != stamp:
                    continue  # the writer has moved on, and removed a file of this snapshot
                _log.error("the latest snapshot of model %s cannot be served: %s", name, damage)
                self._damage |= {} if current else {name: str(damage)}
            else:
                for part in version.parts:
                    part.segment.build_index(version.schema.settings)
                if current and current.version.fit == version.fit:
                    current.version = version
                else:
                    self._models[name] = Model(name, version, None)
                self._damage.pop(name, None)
            self._seen[name] = stamp
            return
        if current is None:
            raise Unavailable(f"model {name} changes faster than this replica can load it")

    def _follow(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            for name in {*self.names(), *self._seen}:
                try:
                    if self.directory.stamp(name) != self._seen.get(name):
                        with self._turn(name):
                            self._load(name)
                except FileNotFoundError:  # dropped
                    for known in (self._models, self._damage, self._seen):
                        known.pop(name, None)
                except Exception:
                    if not self._stopped.is_set():
                        _log.exception("could not follow model %s", name)

    def close(self, tidy: bool) -> None:
        self._stopped.set()
        super().close(tidy=False)
