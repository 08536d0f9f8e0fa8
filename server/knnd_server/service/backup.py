"""Streams a copy of a data directory, which is whole or says what it lacks."""

import contextlib
from collections.abc import Iterator

from knnd._files.backup import INCOMPLETE
from knnd.errors import Damaged, Error, InvalidInput, NotFound, Unavailable, show, show_all
from knnd.messages import BackupResponse
from knnd_server.models.catalog import Catalog


def backup(catalog: Catalog) -> Iterator[BackupResponse]:
    """It writes nothing and loads no model, so it works with the disk or the memory full."""
    if catalog.directory is None:
        raise InvalidInput("a temporary service has no files to back up; give it a directory")
    failures: dict[str, Error] = {}
    for name in catalog.names():
        try:
            with contextlib.ExitStack() as stack:
                for path, data in catalog.snapshot(name, stack):
                    yield BackupResponse(path, data)
        except NotFound:  # dropped since it was listed
            continue
        except Error as error:
            failures[name] = error
    if failures:
        lines = [f"model {show(name)}: {error}" for name, error in failures.items()]
        yield BackupResponse(INCOMPLETE, "\n".join(["This backup lacks:", *lines, ""]).encode())
        damaged = all(isinstance(error, Damaged) for error in failures.values())
        raise (Damaged if damaged else Unavailable)(
            f"the backup lacks {show_all(failures)}, and holds every other model; {lines[0]}"
        )
