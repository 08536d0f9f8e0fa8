"""A data directory, which one process owns at a time."""

import collections
import contextlib
import fcntl
import os
import re
import shutil
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from knnd._files.durable import sync
from knnd.errors import Error, InvalidInput, Unavailable
from knnd_server.storage.faults import file_errors, flush_rename, names_in, status
from knnd_server.storage.fit_store import FitStore, new_fit_id
from knnd_server.storage.manifest import Counters, Manifest, read_manifest

MODELS = "models"
_DRAFT = re.compile(r"\.[0-9a-f]{12}\.draft")
_FIT_FOLDER = re.compile(r"(.+-[0-9a-f]{8})\.[0-9a-f]{12}")
_claimed: weakref.WeakSet["DataDirectory"] = weakref.WeakSet()


def _stem(name: str) -> str:
    # The checksum keeps "Iris" and "iris" apart on file systems that ignore case.
    return f"{name}-{zlib.crc32(name.encode()):08x}"


def _disown_all() -> None:
    """In a forked child. Closing its copy of a descriptor leaves the lock with the parent."""
    for directory in list(_claimed):
        directory._close_lock()


os.register_at_fork(after_in_child=_disown_all)


class DataDirectory:
    def __init__(self, root: Path, lock: int | None) -> None:
        self.root = root
        self.models = root / MODELS
        self._lock = lock
        self._drafts: set[str] = set()

    @property
    def owned(self) -> bool:
        """Whether this process may write it."""
        return self._lock is not None

    @classmethod
    def claim(cls, root: Path) -> "DataDirectory | None":
        """Takes a directory, making it if need be. None while another process holds it."""
        with file_errors(root):
            try:
                for folder in (root, root / MODELS):
                    with contextlib.suppress(FileExistsError):
                        folder.mkdir(mode=0o700, parents=True)
                lock = os.open(root / "knnd.lock", os.O_CREAT | os.O_RDWR, 0o600)
            except OSError as error:
                # The path is wrong, or else the fault may pass.
                wrong = PermissionError, FileNotFoundError, NotADirectoryError
                kind = InvalidInput if isinstance(error, wrong) else Unavailable
                raise kind(f"cannot use {root} as a data directory: {error.strerror}") from None
            _claimed.add(directory := cls(root, lock))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                sync(root)
                directory._sweep()
            except BaseException as error:
                directory._close_lock()
                if isinstance(error, BlockingIOError):
                    return None
                raise
        return directory

    @classmethod
    def follow(cls, root: Path) -> "DataDirectory":
        """A directory that another process writes."""
        if not root.is_dir():
            raise InvalidInput(f"there is no directory {root} to follow")
        return cls(root, None)

    def _close_lock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def release(self) -> None:
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a child may not have closed its copy yet
        self._close_lock()

    def _manifest(self, name: str) -> Path:
        return self.models / f"{_stem(name)}.json"

    def _awaits_writer(self) -> bool:
        return not self.owned and status(self.models) is None

    def names(self) -> list[str]:
        files = () if self._awaits_writer() else names_in(self.models)
        found = ((file.rpartition("-")[0], file) for file in files if file.endswith(".json"))
        return [name for name, file in found if name.isascii() and file == f"{_stem(name)}.json"]

    def stamp(self, name: str) -> tuple[int, int] | None:
        """Changes whenever a model's manifest is replaced. None if there is no such model."""
        found = None if self._awaits_writer() else status(self._manifest(name))
        return (found.st_ino, found.st_mtime_ns) if found else None

    def open(self, name: str) -> FitStore:
        return FitStore(self._manifest(name), read_manifest(self._manifest(name)))

    @contextlib.contextmanager
    def draft(self, name: str, request_id: str) -> Iterator[FitStore]:
        """An empty store for a new fit. It becomes the model if the block publishes a manifest."""
        folder = f"{_stem(name)}.{new_fit_id()}"
        empty = Manifest(name, folder, request_id, {}, {}, Counters(), [], None, None)
        store = FitStore(self._manifest(name), empty)
        self._drafts.add(folder)
        try:
            with file_errors(store.folder.path):
                store.folder.path.mkdir(mode=0o700)
                sync(self.models)
            yield store
        finally:
            self._drafts.remove(folder)
            if not store.is_published:
                shutil.rmtree(store.folder.path, ignore_errors=True)

    def remove(self, name: str) -> None:
        """Removing the manifest is the moment at which a model ends."""
        with file_errors(self._manifest(name)):
            self._manifest(name).unlink()
        flush_rename(self._manifest(name))

    def remove_fits(self, name: str, but: str) -> None:
        """Removes the folders of a model's earlier fits, whatever state their manifest was in."""
        stem = _stem(name)
        for folder in names_in(self.models):
            own = (
                folder.startswith(stem)
                and (match := _FIT_FOLDER.fullmatch(folder))
                and match[1] == stem
            )
            if own and folder != f"{stem}.{but}" and folder not in self._drafts:
                shutil.rmtree(self.models / folder, ignore_errors=True)

    def _sweep(self) -> None:
        """Removes what a crash left of unfinished fits and drops, and nothing of anyone else's."""
        sync(self.models)
        names, fits = set(names_in(self.models)), collections.defaultdict(list)
        for name in names:
            if _DRAFT.fullmatch(name):
                (self.models / name).unlink()
            elif match := _FIT_FOLDER.fullmatch(name):
                fits[f"{match[1]}.json"].append(name)
        for manifest, folders in fits.items():
            # With a manifest that cannot be read, all stay: their rows may yet be saved.
            with contextlib.suppress(Error):
                if manifest not in names or len(folders) > 1:
                    wanted = manifest in names and read_manifest(self.models / manifest).folder
                    for folder in set(folders) - {wanted}:
                        shutil.rmtree(self.models / folder, ignore_errors=True)
