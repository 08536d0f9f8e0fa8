"""The write-ahead log: the commits made since a model's manifest, in SQLite."""

import contextlib
import hashlib
import json
import resource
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
from knnd_server.storage.faults import file_errors, short, status
from knnd_server.storage.manifest import Counters

_RECEIPTS_KEPT = 100_000
_MOST_OPEN = 64
_OPENING = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    PRAGMA cache_size = -256;
"""
_CREATING = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    BEGIN;
    CREATE TABLE IF NOT EXISTS commits (
        revision INTEGER PRIMARY KEY, counters TEXT, file TEXT, rows BLOB, deleted BLOB,
        checksum INTEGER
    );
    CREATE TABLE IF NOT EXISTS receipts (request_id TEXT UNIQUE, result INTEGER);
    COMMIT;
"""
_open_logs: dict["Log", None] = {}
"""Those with a connection, the longest unused first."""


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


def _digest(request_id: str) -> bytes:
    """A caller may have made a request id from a row, and receipts outlast rows."""
    return hashlib.blake2b(request_id.encode(), digest_size=16).digest()


def _close_unused() -> None:
    """Each connection takes two descriptors, and there may be thousands of models."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = _MOST_OPEN if descriptors < 0 else min(descriptors // 16 + 1, _MOST_OPEN)
    for log in list(_open_logs)[:-most]:
        if log._lock.acquire(blocking=False):
            try:
                log.close()
            finally:
                log._lock.release()


class Log:
    """The first write makes the file. Reading writes nothing, so it works on a full disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = 0
        """Bytes appended since it was last trimmed."""
        self._trimmed_to = -1
        self._connection: sqlite3.Connection | None = None
        self._created = False
        self._failed: tuple[int, list[tuple[bytes]]] | None = None
        """The revision and receipts of a failed commit, which may yet have reached the disk."""
        self._lock = threading.RLock()

    def _connect(self) -> sqlite3.Connection:
        _close_unused()
        database = self._connection = sqlite3.connect(self._path, check_same_thread=False)
        # Closing then writes nothing: it cannot fail, or destroy what is left of a damaged log.
        database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        database.executescript(_OPENING)
        tables = database.execute("SELECT 1 FROM sqlite_schema WHERE name = 'receipts'")
        self._created = bool(tables.fetchall())
        sync(self._path.parent)
        return database

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, file_errors(self._path):
            try:
                database = self._connection or self._connect()
                _open_logs.pop(self, None)
                _open_logs[self] = None
                if self._failed and self._created:
                    with database:
                        database.execute("DELETE FROM commits WHERE revision = ?", self._failed[:1])
                        database.executemany(
                            "DELETE FROM receipts WHERE request_id = ?", self._failed[1]
                        )
                self._failed = None
                with database:
                    yield database
            except BaseException:
                self.close()  # the next use starts afresh, from what is on the disk
                raise

    def _execute(self, statement: str, *values: Any) -> list[Any]:
        """On a log that has not been made, it does nothing."""
        with self._lock:
            if self._connection is None and status(self._path) is None:
                return []
            with self._transaction() as database:
                return database.execute(statement, values).fetchall() if self._created else []

    def append(self, commit: Commit, receipts: dict[str, int | None]) -> None:
        """Durable on return. Receipts are the results to give if a request is sent again."""
        rows = batches.batch_bytes(batches.rows_to_batch(*commit.rows)) if commit.rows else b""
        deleted, revision = commit.deleted.astype("<i8").tobytes(), commit.counters.revision
        record = json.dumps(vars(commit.counters)), commit.file, rows, deleted
        results = [(_digest(request_id), result) for request_id, result in receipts.items()]
        with self._lock:
            with self._transaction() as database:
                if not self._created:
                    database.executescript(_CREATING)
                    sync(self._path.parent)
                    self._created = True
                self._failed = revision, [result[:1] for result in results]
                database.execute(
                    "INSERT OR REPLACE INTO commits VALUES (?, ?, ?, ?, ?, ?)",
                    (revision, *record, _checksum(*record)),
                )
                database.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?)", results)
            self._failed = None
            self.size += len(rows) + len(deleted)

    def receipts(self, request_ids: list[str]) -> dict[str, int | None]:
        # Release 0.1.0 stored the ids themselves, which stay so until the log is trimmed.
        known = {key: each for each in request_ids for key in (each, _digest(each))}
        query = f"SELECT * FROM receipts WHERE request_id IN ({','.join('?' * len(known))})"
        return {known[key]: result for key, result in self._execute(query, *known)}

    def since(self, revision: int) -> Iterator[Commit]:
        """In order, as far as the first that is damaged."""
        query = "SELECT * FROM commits WHERE revision > ? ORDER BY revision"
        for wanted, found in enumerate(self._execute(query, revision), revision + 1):
            number, *record, checksum = found
            typed = [type(value) for value in record] == [str, str, bytes, bytes]
            if not typed or _checksum(*record) != checksum or number != wanted:
                raise Damaged(f"{short(self._path)} has a damaged commit")
            counters, file, data, deleted = record
            rows = batches.batch_to_rows(batches.read_batch(data)) if data else None
            yield Commit(
                Counters(**json.loads(counters)), file, rows, np.frombuffer(deleted, "<i8")
            )

    def files(self) -> set[str]:
        return {file for (file,) in self._execute("SELECT file FROM commits WHERE file != ''")}

    def copy(self) -> bytes:
        """The whole log, as the contents of one file."""
        with self._transaction() as database:
            return database.serialize()

    def trim(self, revision: int) -> None:
        """Forgets the commits that a manifest now covers, leaving no trace of their rows."""
        with self._lock:
            if revision == self._trimmed_to:
                return
            self._execute("DELETE FROM commits WHERE revision <= ?", revision)
            newest = "(SELECT MAX(rowid) FROM receipts)"
            self._execute(f"DELETE FROM receipts WHERE rowid <= {newest} - ?", _RECEIPTS_KEPT)
            # Text sorts before any blob, so the index finds the ids that are not digests.
            if plain := self._execute("SELECT request_id FROM receipts WHERE request_id < x''"):
                with self._transaction() as database:
                    renaming = "UPDATE OR REPLACE receipts SET request_id = ? WHERE request_id = ?"
                    database.executemany(renaming, [(_digest(each), each) for (each,) in plain])
            self._execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._trimmed_to, self.size = revision, 0

    def discard(self) -> None:
        with self._lock, file_errors(self._path):
            self.close()
            self._failed, self._created, self.size = None, False, 0
            for ending in ("-wal", "-journal", ""):
                Path(f"{self._path}{ending}").unlink(missing_ok=True)

    def close(self) -> None:
        """The next use opens it again."""
        with self._lock:
            _open_logs.pop(self, None)
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()
