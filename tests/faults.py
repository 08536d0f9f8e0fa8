"""Makes the nth file operation fail, as SQLite's own tests do."""

import contextlib
import errno
import io
import os
import sqlite3
import threading

import pytest

_SQLITE = {
    errno.ENOSPC: ("SQLITE_FULL", "database or disk is full"),
    errno.EMFILE: ("SQLITE_CANTOPEN", "unable to open database file"),
    errno.EIO: ("SQLITE_IOERR_FSYNC", "disk I/O error"),
}


class Faults:
    """Counts this thread's operations in a directory. A `lasting` fault fails all from the nth."""

    def __init__(self, directory, code, nth, lasting):
        self.directory, self.code, self.nth, self.lasting = str(directory), code, nth, lasting
        self.count, self.thread, self.armed = 0, threading.current_thread(), False

    @property
    def reached(self):
        return self.count >= self.nth

    def due(self):
        if not self.armed or threading.current_thread() is not self.thread:
            return False
        self.count += 1
        return self.count == self.nth or (self.lasting and self.count > self.nth)

    def step(self):
        if self.due():
            raise OSError(self.code, os.strerror(self.code))

    def sqlite_step(self):
        if self.due():
            error = sqlite3.OperationalError(_SQLITE[self.code][1])
            error.sqlite_errorname = _SQLITE[self.code][0]
            raise error

    def _guarded(self, real):
        def call(target, *rest, **options):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target
            if "dir_fd" in options or str(path).startswith(self.directory):
                self.step()
            return real(target, *rest, **options)

        return call

    def _opener(self, real):
        faults = self

        class File(io.FileIO):
            def write(self, data):
                faults.step()
                return super().write(data)

            def readinto(self, buffer):
                faults.step()
                return super().readinto(buffer)

            def read(self, *size):
                faults.step()
                return super().read(*size)

        def opened(path, mode="r", *rest, **options):
            if "b" not in mode or not str(path).startswith(self.directory):
                return real(path, mode, *rest, **options)
            self.step()
            return File(path, mode)

        return opened

    def _connector(self, real):
        faults = self

        class Connection(sqlite3.Connection):
            def execute(self, *given):
                faults.sqlite_step()
                return super().execute(*given)

            def executemany(self, *given):
                faults.sqlite_step()
                return super().executemany(*given)

            def executescript(self, script):
                for statement in script.split(";"):
                    self.execute(statement)

            def __exit__(self, *failure):
                committing = self.in_transaction and failure[0] is None
                super().__exit__(*failure)
                if committing:  # the worst case: it reached the disk, and is reported as failed
                    faults.sqlite_step()

        def connect(*given, **options):
            self.sqlite_step()
            return real(*given, factory=Connection, **options)

        return connect

    @contextlib.contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in (
                "open",
                "write",
                "fsync",
                "stat",
                "listdir",
                "scandir",
                "mkdir",
                "replace",
                "unlink",
                "rmdir",
            ):
                patch.setattr(os, name, self._guarded(getattr(os, name)))
            patch.setattr(io, "open", self._opener(io.open))
            patch.setattr(sqlite3, "connect", self._connector(sqlite3.connect))
            yield self

    @contextlib.contextmanager
    def failing(self):
        self.armed = True
        try:
            yield
        finally:
            self.armed = False
