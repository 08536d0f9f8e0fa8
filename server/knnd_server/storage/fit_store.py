"""One fit of a model on disk: its manifest, its log, and the folder of files that they name."""

import contextlib
import io
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from knnd.errors import Damaged
from knnd_server.storage.acknowledged import read_note, write_note
from knnd_server.storage.batches import kept_file_of
from knnd_server.storage.faults import file_errors, flush_rename, names_in
from knnd_server.storage.folder import INDEX_SUFFIX, KEPT_SUFFIX, Folder, stem_of, verify
from knnd_server.storage.log import Commit, Log
from knnd_server.storage.manifest import Counters, Manifest, write_manifest

_LOG, _NOTE = "log.sqlite", "acknowledged"
_CHUNK_BYTES = 2 << 20


def new_fit_id() -> str:
    return secrets.token_hex(6)


def _kept_file(path: Path, file: BinaryIO) -> str:
    try:
        return kept_file_of(file)
    except Exception:
        file.seek(0)
        verify(path, file)  # damage is the likely cause, and this names it
        raise
    finally:
        file.seek(0)


class FitStore:
    """Its owner sees to it that checkpoints take turns, and that no commit runs during `sweep`."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path, self.manifest = path, manifest
        self.folder = Folder(path.parent / manifest.folder)
        self.log = Log(self.folder.path / _LOG)
        self.fit = manifest.folder.rpartition(".")[2]
        self._synced = False
        """Whether the rename that published the manifest is known to be on the disk."""

    @property
    def is_published(self) -> bool:
        return bool(self.manifest.segments)

    def size(self) -> int:
        return sum(map(self.folder.size, self.manifest.files))

    def publish(self, manifest: Manifest) -> None:
        """Makes this the model's manifest. If it fails, `manifest` says which one is in place."""
        write_manifest(self._path, manifest)
        self.manifest, self._synced = manifest, False
        self._settle()

    def _settle(self) -> None:
        """Nothing may rest on a manifest that a power cut could still take back."""
        if not self._synced:
            flush_rename(self._path)
            self._synced = True

    def commit(self, commit: Commit, receipts: dict[str, int | None]) -> None:
        self._settle()
        self.log.append(commit, receipts)
        write_note(self.folder.path / _NOTE, commit.counters)

    def salvage(self) -> tuple[list[Commit], Counters, str]:
        """The log's sound commits, the last acknowledged counters, and any damage."""
        commits, revision, damage = [], self.manifest.counters.revision, ""
        acknowledged = read_note(self.folder.path / _NOTE)
        try:
            for commit in self.log.since(revision):
                commits.append(commit)
        except Damaged as error:
            damage = str(error)
        if not damage and (last := revision + len(commits)) < acknowledged.revision:
            damage = (
                f"{self.manifest.folder}/{_LOG} ends at revision {last}, but writes up to revision "
                f"{acknowledged.revision} were acknowledged"
            )
        return commits, acknowledged, damage

    def commits(self) -> list[Commit]:
        """All that follow the manifest."""
        commits, _, damage = self.salvage()
        if damage:
            raise Damaged(
                f"{damage}; restore a backup, or accept the loss with `knnd recover "
                f"{self.manifest.name} --data-dir DIRECTORY`"
            )
        return commits

    def trim(self) -> None:
        self._settle()
        self.log.trim(self.manifest.counters.revision)

    def sweep(self, in_use: Iterable[str]) -> None:
        """Removes the files that are neither in use nor named by the manifest or the log."""
        self._settle()
        needed = {*self.manifest.files, *self.log.files(), *in_use}
        caches = {stem_of(name) + end for name in needed for end in (INDEX_SUFFIX, KEPT_SUFFIX)}
        for name in names_in(self.folder.path):
            kept = name in needed or stem_of(name) in caches
            if name.endswith(".draft") or (name.endswith((".arrow", ".jsonl")) and not kept):
                with file_errors(path := self.folder.path / name):
                    path.unlink(missing_ok=True)

    def snapshot(self, stack: contextlib.ExitStack) -> Iterator[tuple[str, bytes]]:
        """The model as it stands now, as chunks of files, each with its path in a data directory.

        The files stay open until `stack` ends, so the chunks can be read after any later change.
        """
        files: dict[Path, BinaryIO] = {}
        commits = self.commits()
        names = [*self.manifest.files, *(commit.file for commit in commits if commit.file)]
        for name in names:  # it grows by the files of kept columns that these name
            with file_errors(path := self.folder.path / name, required=True):
                files[path] = file = stack.enter_context(path.open("rb"))
                if path.suffix == ".arrow" and (kept := _kept_file(path, file)):
                    names.append(kept)
        others = {self.folder.path / _LOG: io.BytesIO(self.log.copy())} if commits else {}
        others[self._path] = io.BytesIO(self.manifest.to_bytes())  # last, as it makes the model

        def chunks() -> Iterator[tuple[str, bytes]]:
            for path, file in files.items():
                verify(path, file)
            for path, file in (files | others).items():
                with file_errors(path):
                    file.seek(0)
                    while data := file.read(_CHUNK_BYTES):
                        yield str(path.relative_to(self._path.parents[1])), data

        return chunks()
