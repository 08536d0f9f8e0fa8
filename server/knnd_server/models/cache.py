"""The models that are in memory. Each is loaded on first use, and unloaded when room is needed."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Iterator

from knnd.errors import Damaged, Error, InvalidInput, NotFound, Unavailable, show
from knnd_server.memory import MemoryAccount, in_units
from knnd_server.models.compaction import Compactor
from knnd_server.models.model import Model
from knnd_server.models.persistence import Persistence, Sharding
from knnd_server.nonblocking import may_block
from knnd_server.storage import Commit, DataDirectory, FitStore

_log = logging.getLogger(__name__)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_QUICK_LOAD = 0.25  # seconds; a damaged model that takes longer is not read again for every call


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"the model name {show(name)} must be 1 to 128 ASCII letters, digits, dots, dashes and "
            "underscores, and cannot start with a dot or a dash"
        )


class ModelCache:
    def __init__(
        self,
        directory: DataDirectory | None,
        sharding: Sharding | None = None,
        max_memory: int | None = None,
    ) -> None:
        self.directory, self.sharding = directory, sharding
        self.memory, self.compactor = MemoryAccount(max_memory), Compactor()
        if directory:
            self.memory.evict = self._evict
        self._models: dict[str, Model] = {}
        self._damage: dict[str, tuple[str, float]] = {}
        """What was found wrong with a model's files, and when to look again."""
        self._busy: set[str] = set()
        self._turns = threading.Condition()
        self._closed = False

    @property
    def writable(self) -> bool:
        return self.directory is None or self.directory.owned

    @contextlib.contextmanager
    def _turn(self, name: str, wait: bool = True) -> Iterator[bool]:
        """One thread at a time loads, unloads or replaces a name. Yields whether this one may."""
        with self._turns:
            if taken := self._turns.wait_for(lambda: name not in self._busy, None if wait else 0):
                if self._closed:
                    raise Unavailable("the service is closed")
                self._busy.add(name)
        try:
            yield taken
        finally:
            if taken:
                with self._turns:
                    self._busy.remove(name)
                    self._turns.notify_all()

    def loaded(self) -> list[Model]:
        return [model for model in list(self._models.values()) if not model.retired]

    def names(self) -> list[str]:
        return sorted(self.directory.names() if self.directory else self._models)

    def exists(self, name: str) -> bool:
        return self.directory.stamp(name) is not None if self.directory else name in self._models

    def _require(self, name: str) -> None:
        check_name(name)
        if not self.exists(name):
            raise NotFound(f"there is no model named {show(name)}")

    def _store(self, name: str) -> FitStore:
        assert self.directory is not None
        return self.directory.open(name)

    def _commits(self, store: FitStore) -> list[Commit]:
        return store.commits()

    def peek(self, name: str) -> Model | None:
        """The model, if it is in memory. This never waits."""
        model = self._models.get(name)
        return None if model is None or model.retired else model

    def get(self, name: str) -> Model:
        """For brief use. Long work takes the model with `using`."""
        model = self._models.get(name)
        if model is None or model.retired:
            may_block()
            with self._turn(name):
                self._require(name)
                model = self.peek(name) or self._load(name)
        model.used_at = time.monotonic()
        return model

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[Model]:
        """The model, which stays in memory until the block ends."""
        model = self.get(name)
        with model.in_use():
            yield model

    def preload(self, name: str) -> Model | None:
        """Loads a model only where no other has to make way. Its callers will hear of any fault."""
        with contextlib.suppress(Error):
            if self.peek(name) or 3 * self._store(name).size() < self.memory.free:
                return self.get(name)
        return None

    def _load(self, name: str) -> Model:
        known, retry_at = self._damage.get(name, ("", 0.0))
        if (start := time.monotonic()) >= retry_at:
            try:
                model = self._read(name)
            except Damaged as damage:
                if str(damage) != known:
                    _log.error("model %s cannot be served: %s", name, damage)
                took = time.monotonic() - start
                self._damage[name] = str(damage), start + 10 * took if took > _QUICK_LOAD else 0.0
            else:
                self._damage.pop(name, None)
                return model
        raise Damaged(f"model {show(name)} cannot be served: {self._damage[name][0]}")

    def _read(self, name: str) -> Model:
        saved = Persistence(store := self._store(name), self.sharding)
        with contextlib.closing(store.log), self.memory.reserve(0) as room:
            version = saved.load(self._commits(store), room)
            if self.writable:
                with contextlib.suppress(Error):  # the next checkpoint tries again
                    saved.tidy(version)
            return self._add(Model(name, version, saved, self.memory))

    def _add(self, model: Model) -> Model:
        self._models[model.name] = model
        if model.version.size > self.memory.limit:
            size = in_units(model.version.size)
            _log.warning("model %s alone takes %s, which is past --max-memory", model.name, size)
        if self.writable:
            self.compactor.watch(model)
        return model

    def _unload(self, name: str) -> None:
        self._damage.pop(name, None)
        if model := self._models.pop(name, None):
            model.retire()

    def _evict(self) -> bool:
        """Unloads the model that has gone unused for longest. It never waits for a lock."""
        for model in sorted(self.loaded(), key=lambda model: model.used_at):
            if model.idle:
                with self._turn(model.name, wait=False) as turn, model.paused(wait=False) as paused:
                    if turn and paused and model.idle and not model.retired:
                        if self.writable:
                            with contextlib.suppress(Error):  # the log still holds everything
                                model.checkpoint()
                        self._unload(model.name)
                        return True
        return False
