"""The stated limits, set above what users really bring. docs/operations.md lists them."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from knnd.errors import Full, InvalidInput

MAX_DIMENSIONS = 65_536
MAX_OUTPUTS = 65_536
MAX_POINTS = 2**31 - 2**20  # rows are numbered in 32 bits, with room for padding
MAX_MAGNITUDE = 1e300  # so that no sum of differences overflows
MAX_HELD_OUT = 1_000_000
MAX_TAGS = 256
MAX_CONDITIONS = 256
MAX_REPLY_BYTES = 256 << 20
MAX_REQUEST_ID = 128


def _machine_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or one with no limit
        return physical


def in_units(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


class MemoryBudget:
    """Counts what models hold and what uploads have been promised, against one limit."""

    def __init__(self, limit: int | None, held: Callable[[], int]) -> None:
        self._limit = limit or int(0.8 * _machine_memory())
        self._held = held
        self._promised = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        with self._lock:
            used = self._held() + self._promised
            if size + used > self._limit:
                raise (InvalidInput if size > self._limit else Full)(
                    f"this needs about {in_units(size)} of memory, and models use {in_units(used)} "
                    f"of the server's limit of {in_units(self._limit)} (--max-memory)"
                )
            self._promised += size
        try:
            yield
        finally:
            with self._lock:
                self._promised -= size
