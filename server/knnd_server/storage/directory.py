"""A data directory, which one process owns at a time."""

import fcntl
import os
import shutil
import zlib
from pathlib import Path

from knnd._files.durable import sync
from knnd.errors import Damaged, InvalidInput
from knnd_server.storage.fit_store import FitStore, new_fit_id
from knnd_server.storage.folder import disk_errors
from knnd_server.storage.manifest import Counters, Manifest, read_manifest

MODELS = "models"


def _stem(name: str) -> str:
    # The checksum keeps "Iris" and "iris" apart on file systems that ignore case.
    return f"{name}-{zlib.crc32(name.encode()):08x}"


class DataDirectory:
    def __init__(self, root: Path, lock: int | None) -> None:
        self.root = root
        self.models = root / MODELS
        self._lock = lock

    @classmethod
    def claim(cls, root: Path) -> "DataDirectory | None":
        """Takes a directory, making it if need be. None while another process holds it."""
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (root / MODELS).mkdir(mode=0o700, exist_ok=True)
            lock = os.open(root / "knnd.lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise InvalidInput(f"cannot use {root} as a data directory: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
        directory = cls(root, lock)
        sync(root)
        directory._sweep()
        return directory

    @classmethod
    def follow(cls, root: Path) -> "DataDirectory":
        """A directory that another process writes."""
        if not root.is_dir():
            raise InvalidInput(f"there is no directory {root} to follow")
        return cls(root, None)

    def release(self) -> None:
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a forked child may still hold the descriptor
            os.close(self._lock)
            self._lock = None

    def _manifest(self, name: str) -> Path:
        return self.models / f"{_stem(name)}.json"

    def names(self) -> list[str]:
        found = (path.stem.rpartition("-")[0] for path in self.models.glob("*.json"))
        return [name for name in found if self.exists(name)]

    def exists(self, name: str) -> bool:
        return self._manifest(name).exists()

    def stamp(self, name: str) -> tuple[int, int]:
        """Changes whenever a model's manifest is replaced."""
        status = self._manifest(name).stat()
        return status.st_ino, status.st_mtime_ns

    def open(self, name: str) -> FitStore:
        return FitStore(self._manifest(name), read_manifest(self._manifest(name)))

    def create(self, name: str, request_id: str) -> FitStore:
        """An empty store for a new fit. It becomes the model when it publishes a manifest."""
        folder = f"{_stem(name)}.{new_fit_id()}"
        with disk_errors():
            (self.models / folder).mkdir(mode=0o700)
            sync(self.models)
        empty = Manifest(name, folder, request_id, {}, {}, Counters(), [], None, None)
        return FitStore(self._manifest(name), empty)

    def remove(self, name: str) -> None:
        """Removing the manifest is the moment at which a model ends."""
        self._manifest(name).unlink()
        sync(self.models)

    def _sweep(self) -> None:
        """Removes what a crash left of unfinished fits and drops, and nothing of anyone else's."""
        for draft in self.models.glob(f".{'[0-9a-f]' * 12}.draft"):
            draft.unlink()
        for folder in self.models.glob(f"*-{'[0-9a-f]' * 8}.{'[0-9a-f]' * 12}"):
            manifest = folder.with_suffix(".json")
            try:
                wanted = manifest.exists() and read_manifest(manifest).folder == folder.name
            except Damaged:
                wanted = True  # its rows may yet be saved
            if not wanted:
                shutil.rmtree(folder, ignore_errors=True)
