"""The write-ahead log: the commits made since a model's manifest, in SQLite."""

import contextlib
import json
import sqlite3
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from knnd._files.durable import sync
from knnd.errors import Damaged
from knnd.values import Array, Rows
from knnd_server.storage import batches
from knnd_server.storage.folder import disk_errors
from knnd_server.storage.manifest import Counters

_RECEIPTS_KEPT = 100_000
_SETUP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS commits (
        revision INTEGER PRIMARY KEY, counters TEXT, file TEXT, rows BLOB, deleted BLOB,
        checksum INTEGER
    );
    CREATE TABLE IF NOT EXISTS receipts (request_id TEXT UNIQUE, result INTEGER);
"""


@dataclass(frozen=True)
class Commit:
    counters: Counters
    file: str
    """The segment file that holds the new rows of a bulk write."""
    rows: tuple[Rows, Array] | None
    """Otherwise any new rows themselves, with their sequence numbers."""
    deleted: Array
    """Sequence numbers."""


def _checksum(counters: str, file: str, rows: bytes, deleted: bytes) -> int:
    return zlib.crc32(deleted, zlib.crc32(rows, zlib.crc32((counters + file).encode())))


class Log:
    """The file is made by the first write."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = 0
        """Bytes appended since it was last trimmed."""
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._connection is None:
                    connection = sqlite3.connect(self._path, check_same_thread=False)
                    connection.executescript(_SETUP)
                    sync(self._path.parent)
                    self._connection = connection
                with self._connection:
                    yield self._connection
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):
                    raise
                raise Damaged(f"{self._path.parent.name}/{self._path.name}: {error}") from error

    def _select(self, query: str, *values: Any) -> list[Any]:
        if self._connection is None and not self._path.exists():
            return []
        with self._open() as database:
            return database.execute(query, values).fetchall()

    def append(self, commit: Commit, receipts: dict[str, int | None]) -> None:
        """Durable on return. Receipts are the results to give if a request is sent again."""
        rows = batches.batch_bytes(batches.rows_to_batch(*commit.rows)) if commit.rows else b""
        deleted = commit.deleted.astype("<i8").tobytes()
        record = json.dumps(vars(commit.counters)), commit.file, rows, deleted
        self.size += len(rows) + len(deleted)
        with disk_errors(), self._open() as database:
            database.execute(
                "INSERT OR REPLACE INTO commits VALUES (?, ?, ?, ?, ?, ?)",
                (commit.counters.revision, *record, _checksum(*record)),
            )
            database.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?)", receipts.items())

    def receipts(self, request_ids: list[str]) -> dict[str, int | None]:
        marks = ",".join("?" * len(request_ids))
        return dict(
            self._select(f"SELECT * FROM receipts WHERE request_id IN ({marks})", *request_ids)
        )

    def since(self, revision: int) -> list[Commit]:
        commits: list[Commit] = []
        for number, *record, checksum in self._select(
            "SELECT * FROM commits WHERE revision > ? ORDER BY revision", revision
        ):
            typed = [type(value) for value in record] == [str, str, bytes, bytes]
            if not typed or _checksum(*record) != checksum or number != revision + len(commits) + 1:
                raise Damaged(f"{self._path.parent.name}/{self._path.name} has a damaged commit")
            counters, file, data, deleted = record
            rows = batches.batch_to_rows(batches.read_batch(data)) if data else None
            commits.append(
                Commit(Counters(**json.loads(counters)), file, rows, np.frombuffer(deleted, "<i8"))
            )
        return commits

    def files(self) -> set[str]:
        return {file for (file,) in self._select("SELECT file FROM commits WHERE file != ''")}

    def trim(self, revision: int) -> None:
        """Forgets the commits that a manifest now covers, leaving no trace of their rows."""
        self.size = 0
        self._select("DELETE FROM commits WHERE revision <= ?", revision)
        self._select(
            "DELETE FROM receipts WHERE rowid <= (SELECT MAX(rowid) FROM receipts) - ?",
            _RECEIPTS_KEPT,
        )
        self._select("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None
