"""The models of one data directory, by name. Each is read from disk on first use."""

import contextlib
import dataclasses
import logging
import re
import threading
from collections.abc import Iterator

from knnd.errors import AlreadyExists, Damaged, Error, InvalidInput, NotFound, Unavailable, show
from knnd.messages import ModelInfo
from knnd_server.models.compaction import Compactor, due_merge
from knnd_server.models.model import Model
from knnd_server.models.persistence import Persistence, Sharding
from knnd_server.models.schema import settings_from_record
from knnd_server.models.segment_files import write_segment
from knnd_server.models.version import Version
from knnd_server.storage import Commit, DataDirectory, FitStore, new_fit_id

_log = logging.getLogger(__name__)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"the model name {show(name)} must be 1 to 128 ASCII letters, digits, dots, dashes and "
            "underscores, and cannot start with a dot or a dash"
        )


class Catalog:
    read_only = False

    def __init__(self, directory: DataDirectory | None, sharding: Sharding | None = None) -> None:
        self.directory, self.sharding = directory, sharding
        self.compactor = Compactor(self.loaded)
        self._models: dict[str, Model] = {}
        self._damage: dict[str, str] = {}
        self._in_use: set[str] = set()
        self._turns = threading.Condition()
        self._closed = False

    @contextlib.contextmanager
    def _turn(self, name: str) -> Iterator[None]:
        """One thread at a time loads, publishes or drops a given name."""
        with self._turns:
            self._turns.wait_for(lambda: name not in self._in_use)
            if self._closed:
                raise Unavailable("the service is closed")
            self._in_use.add(name)
        try:
            yield
        finally:
            with self._turns:
                self._in_use.remove(name)
                self._turns.notify_all()

    def loaded(self) -> list[Model]:
        return list(self._models.values())

    def names(self) -> list[str]:
        return sorted(self.directory.names() if self.directory else self._models)

    def exists(self, name: str) -> bool:
        return self.directory.exists(name) if self.directory else name in self._models

    def _require(self, name: str) -> None:
        check_name(name)
        if not self.exists(name):
            raise NotFound(f"there is no model named {show(name)}")

    def _store(self, name: str) -> FitStore:
        assert self.directory is not None
        return self.directory.open(name)

    def _commits(self, store: FitStore) -> list[Commit]:
        return store.log.since(store.manifest.counters.revision)

    def get(self, name: str) -> Model:
        if (model := self._models.get(name)) and not model.retired:
            return model
        with self._turn(name):
            self._require(name)
            if name not in self._models and name not in self._damage:
                self._load(name)
            if name in self._damage:
                raise Damaged(f"model {show(name)} cannot be served: {self._damage[name]}")
            return self._models[name]

    def _load(self, name: str) -> None:
        try:
            saved = Persistence(store := self._store(name), self.sharding)
            with contextlib.closing(store.log):
                version = saved.load(self._commits(store))
                saved.sweep(version)
        except Damaged as damage:
            _log.error("model %s cannot be served: %s", name, damage)
            self._damage[name] = str(damage)
        else:
            self._models[name] = Model(name, version, saved)
            self.compactor.wake()

    def listing(self) -> Iterator[ModelInfo]:
        for name in self.names():
            with self._turn(name):
                if name in self._models:
                    info = self._models[name].describe(brief=True)
                elif self.exists(name):
                    info = self._listed_from_disk(name)
                else:
                    continue
            yield info

    def _listed_from_disk(self, name: str) -> ModelInfo:
        try:
            if name in self._damage:
                raise Damaged(self._damage[name])
            store = self._store(name)
            with contextlib.closing(store.log):
                commits = self._commits(store)
        except Damaged as damage:
            return ModelInfo(name, damage=str(damage))
        manifest = store.manifest
        counters = commits[-1].counters if commits else manifest.counters
        return ModelInfo(
            name,
            count=counters.count,
            settings=settings_from_record(manifest.schema),
            tags=tuple(manifest.schema["tag_kinds"]),
            tag_kinds=tuple(manifest.schema["tag_kinds"].values()),
            revision=f"{store.fit}.{counters.revision}",
            **manifest.summary,
        )

    def earlier_fit(self, name: str, request_id: str, replace: bool) -> Model | None:
        """The model that this very request made, if it is a retry. Refuses a name that is taken."""
        if not self.exists(name):
            return None
        if self.directory and request_id:
            with contextlib.suppress(Damaged, FileNotFoundError):
                if self._store(name).manifest.request_id == request_id:
                    return self.get(name)
        if not replace:
            raise AlreadyExists(f"a model named {show(name)} exists; set replace to swap it out")
        return None

    @contextlib.contextmanager
    def draft(self, name: str, request_id: str) -> Iterator[Persistence | None]:
        """Room on disk for a new fit, which is removed unless the block publishes it."""
        store = self.directory.create(name, request_id) if self.directory else None
        try:
            yield Persistence(store, self.sharding) if store else None
        finally:
            if store and not store.is_published():
                store.remove()

    def publish(
        self, name: str, version: Version, draft: Persistence | None, replace: bool
    ) -> Model:
        """Indexes and stores a new fit, and only then swaps it in."""
        version = dataclasses.replace(version, fit=draft.store.fit if draft else new_fit_id())
        for part in version.parts:
            part.segment.build_index(version.schema.settings)
            if draft:
                write_segment(draft.folder, part.segment)
        if draft:
            draft.cache_indexes(version)
            draft.sweep(version)
        with self._turn(name):
            if replace or not self.exists(name):
                with self._replacing(name):
                    if draft:
                        draft.checkpoint(version)
                    model = self._models[name] = Model(name, version, draft)
                return model
        # A rival came first. It may have been our own retry.
        request_id = draft.store.manifest.request_id if draft else ""
        return self.earlier_fit(name, request_id, replace) or self.get(name)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[None]:
        """Ends the fit that has this name, if the block replaces or removes its manifest."""
        model = self._models.get(name)
        store = model.saved.store if model and model.saved else None
        if model is None and self.directory:
            with contextlib.suppress(Damaged, FileNotFoundError):
                store = self._store(name)
        with model.retiring() if model else contextlib.nullcontext():
            yield
        self._damage.pop(name, None)
        if store:
            store.remove()

    def drop(self, name: str) -> None:
        with self._turn(name):
            self._require(name)
            with self._replacing(name):
                if self.directory:
                    self.directory.remove(name)
                self._models.pop(name, None)

    def close(self, tidy: bool) -> None:
        """With `tidy`, first does the compaction that is due, as a brief process has not."""
        self.compactor.stop()
        with self._turns:
            self._turns.wait_for(lambda: not self._in_use)
            self._closed = True
        try:
            for model in self.loaded():
                if model.saved and tidy:
                    model.await_merges()
                    if segments := due_merge(model):
                        model.merge(segments)
                with contextlib.suppress(Error):  # a full disk; the log still holds everything
                    model.checkpoint()
        finally:
            for model in self.loaded():
                with model.retiring():
                    del self._models[model.name]
            if self.directory:
                self.directory.release()
