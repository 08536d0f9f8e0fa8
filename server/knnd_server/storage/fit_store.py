"""One fit of a model on disk: its manifest, its log, and the folder of files that they name."""

import contextlib
import io
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from knnd.errors import Damaged
from knnd_server.storage.folder import INDEX_SUFFIX, Folder, disk_errors, stem_of
from knnd_server.storage.log import Log
from knnd_server.storage.manifest import Manifest, read_manifest, write_manifest


def new_fit_id() -> str:
    return secrets.token_hex(6)


class FitStore:
    """Its owner sees to it that checkpoints take turns, and that no commit runs during `sweep`."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path, self.manifest = path, manifest
        self.folder = Folder(path.parent / manifest.folder)
        self.log = Log(self.folder.path / "log.sqlite")
        self.fit = manifest.folder.rpartition(".")[2]

    def publish(self, manifest: Manifest) -> None:
        """Makes this the model's manifest, and has the log forget the commits that it covers."""
        with disk_errors():
            write_manifest(self._path, manifest)
            self.manifest = manifest
            self.log.trim(manifest.counters.revision)

    def is_published(self) -> bool:
        try:
            return read_manifest(self._path).folder == self.manifest.folder
        except (Damaged, FileNotFoundError):
            return False

    def sweep(self, in_use: Iterable[str]) -> None:
        """Removes the files that are neither in use nor named by the manifest or the log."""
        needed = {*self.manifest.files, *self.log.files(), *in_use}
        caches = {stem_of(name) + INDEX_SUFFIX for name in needed}
        for path in self.folder.path.iterdir():
            kept = path.name in needed or stem_of(path.name) in caches
            if path.suffix in (".arrow", ".draft") and not kept:
                path.unlink()

    def snapshot(self, stack: contextlib.ExitStack) -> dict[str, BinaryIO]:
        """The manifest and its files, by their paths in a data directory, held open."""
        root, paths = self._path.parents[1], (self.folder.path / n for n in self.manifest.files)
        files = {str(p.relative_to(root)): stack.enter_context(p.open("rb")) for p in paths}
        return {**files, str(self._path.relative_to(root)): io.BytesIO(self.manifest.to_bytes())}

    def remove(self) -> None:
        self.log.close()
        shutil.rmtree(self.folder.path, ignore_errors=True)
