"""The models of one data directory, by name: listing, publishing, dropping and recovering them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator

from knnd.errors import AlreadyExists, Damaged, Error, InvalidInput, show
from knnd.messages import ModelInfo
from knnd_server.cancellation import check_cancelled
from knnd_server.models.cache import ModelCache
from knnd_server.models.compaction import due_merge
from knnd_server.models.model import Model
from knnd_server.models.persistence import Persistence
from knnd_server.models.retries import fit_receipt, reused
from knnd_server.models.schema import settings_from_record
from knnd_server.models.segment_files import write_segment
from knnd_server.models.version import Version
from knnd_server.storage import Counters, new_fit_id

_log = logging.getLogger(__name__)


class Catalog(ModelCache):
    read_only = False

    def listing(self) -> Iterator[ModelInfo]:
        for name in self.names():
            with self._turn(name):
                if model := self.peek(name):
                    info = model.describe(brief=True)
                elif self.exists(name):
                    info = self._listed_from_disk(name)
                else:
                    continue
            yield info

    def _listed_from_disk(self, name: str) -> ModelInfo:
        try:
            if name in self._damage:
                raise Damaged(self._damage[name][0])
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
            kept=tuple(kept := manifest.schema.get("kept_kinds", {})),
            kept_kinds=tuple(kept.values()),
            revision=f"{store.fit}.{counters.revision}",
            **manifest.summary,
        )

    def earlier_fit(
        self, name: str, request_id: str, replace: bool, fingerprint: Callable[[], int | None]
    ) -> Model | None:
        """The model that this very request made, if it is a retry. Refuses a name that is taken."""
        if not self.exists(name):
            return None
        if self.directory and request_id:
            with contextlib.suppress(Damaged):
                kept = self._store(name).manifest.request_id
                if kept == request_id or kept[8:] == f"\0{request_id}":
                    if kept not in (request_id, fit_receipt(request_id, fingerprint())):
                        raise InvalidInput(reused(request_id))
                    (model := self.get(name)).checkpoint()  # the first try may have failed to flush
                    return model
        if not replace:
            raise AlreadyExists(f"a model named {show(name)} exists; set replace to swap it out")
        return None

    @contextlib.contextmanager
    def draft(self, name: str, request_id: str) -> Iterator[Persistence | None]:
        """Room on disk for a new fit, which is removed unless the block publishes it."""
        if self.directory is None:
            yield None
            return
        with self.directory.draft(name, request_id) as store:
            yield Persistence(store, self.sharding)

    def publish(
        self,
        name: str,
        version: Version,
        draft: Persistence | None,
        replace: bool,
        fingerprint: int | None = None,
    ) -> Model:
        """Indexes and stores a new fit, and only then swaps it in."""
        version = dataclasses.replace(version, fit=draft.store.fit if draft else new_fit_id())
        request_id = draft.store.manifest.request_id if draft else ""
        if draft:
            receipt = fit_receipt(request_id, fingerprint)
            draft.store.manifest = dataclasses.replace(draft.store.manifest, request_id=receipt)
        for part in version.parts:
            part.segment.build_index(version.schema.settings)
            part.segment.build_lookups()
            if draft:
                write_segment(draft.folder, part.segment)
        if draft:
            draft.cache_indexes(version)
            draft.store.sweep(part.segment.file for part in version.parts)
        with self._turn(name):
            check_cancelled()
            if not (exists := self.exists(name)) or replace:
                with self._paused(name):
                    try:
                        if draft:
                            draft.checkpoint(version)
                    finally:  # even a failed flush may have put the new manifest in place
                        if draft is None or draft.store.is_published:
                            self._unload(name)
                model = self._add(Model(name, version, draft, self.memory))
                if exists:
                    self._remove_other_fits(name, version.fit)
                return model
        # A rival came first. It may have been our own retry.
        return self.earlier_fit(name, request_id, replace, lambda: fingerprint) or self.get(name)

    def _paused(self, name: str) -> contextlib.AbstractContextManager[bool]:
        return model.paused() if (model := self.peek(name)) else contextlib.nullcontext(True)

    def _remove_other_fits(self, name: str, fit: str) -> None:
        if self.directory:
            with contextlib.suppress(Error):  # then they go at the next start
                self.directory.remove_fits(name, but=fit)

    def drop(self, name: str) -> None:
        with self._turn(name):
            self._require(name)
            with self._paused(name):
                self._unload(name)
            if self.directory:
                self.directory.remove(name)
            self._remove_other_fits(name, "")

    def snapshot(self, name: str, stack: contextlib.ExitStack) -> Iterator[tuple[str, bytes]]:
        """As `FitStore.snapshot`."""
        with self._turn(name), self._paused(name):
            self._require(name)
            model = self.peek(name)
            store = model.saved.store if model and model.saved else self._store(name)
            with contextlib.closing(store.log):
                return store.snapshot(stack)

    def recover(self, name: str) -> int:
        """Goes on from the last sound commit of a damaged log. Returns how many are lost."""
        with self._turn(name):
            self._require(name)
            if self.directory is None:
                return 0
            with self._paused(name):
                model = self.peek(name)
                if model and model.saved:  # it has every write in memory, whatever its log lacks
                    model.checkpoint(new_log=bool(model.saved.store.salvage()[2]))
                    return 0
            saved = Persistence(store := self._store(name), self.sharding)
            with contextlib.closing(store.log), self.memory.reserve(0) as room:
                commits, last, damage = store.salvage()
                self._damage.pop(name, None)
                if not damage:
                    return 0
                version = saved.load(commits, room)
                # Revisions and ids that were once handed out are never used again.
                kept = version.counters
                counters = Counters(
                    max(kept.revision, last.revision) + 1,
                    max(kept.next_id, last.next_id),
                    max(kept.next_sequence, last.next_sequence),
                    kept.count,
                )
                saved.checkpoint(dataclasses.replace(version, counters=counters))
                store.log.discard()
            _log.warning("model %s was recovered, and its lost writes given up: %s", name, damage)
            return max(last.revision - kept.revision, 0)

    def close(self, tidy: bool) -> None:
        """With `tidy`, first does the compaction that is due, as a brief process has not."""
        self.compactor.stop()
        try:
            for model in self.loaded() if self.writable else ():
                with contextlib.suppress(Error):  # no room; the log still holds everything
                    if model.saved and tidy:
                        model.await_merges()
                        if segments := due_merge(model):
                            model.merge(segments)
                with contextlib.suppress(Error):
                    model.checkpoint()
        finally:
            with self._turns:
                self._turns.wait_for(lambda: not self._busy or not self.writable)
                self._closed = True
            for name in list(self._models):
                with self._paused(name) if self.writable else contextlib.nullcontext():
                    self._unload(name)
            if self.directory:
                self.directory.release()
