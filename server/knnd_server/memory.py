"""The one account of memory: what models hold and what calls have reserved, against one limit.

Whatever grows with a request or a model is reserved here before it is allocated. Work that goes in
pieces of bounded size needs no reservation, since few pieces are in progress at once.
"""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from knnd.errors import Full, InvalidInput, Overloaded
from knnd_server.cancellation import check_cancelled
from knnd_server.nonblocking import may_block

_OVERDRAFT = 128 << 20  # for the calls by which users read a full server, and make room in it
_WORTH_TRIMMING = 16 << 20
_PATIENCE = 5.0  # seconds


def _machine_memory() -> int:
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroups 2, and 1
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (text := path.read_text().strip()).isdecimal():
            sizes.append(int(text))
    return min(sizes)


def in_units(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _trim_soon() -> None:
    """glibc keeps freed memory unless asked. The delay lets a call drop its last references."""
    if platform.libc_ver()[0] == "glibc":
        timer = threading.Timer(0.2, ctypes.CDLL(None).malloc_trim, [0])
        timer.daemon = True
        timer.start()


class MemoryAccount:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit or int(0.8 * _machine_memory())
        self.held = 0
        """By models."""
        self.reserved = 0
        """By calls and compactions in progress."""
        self.evict: Callable[[], bool] = lambda: False
        """Unloads one idle model, if there is one."""
        self._released = 0
        self._lock = threading.RLock()  # the collector may free a cache while it is held

    @property
    def used(self) -> int:
        return self.held + self.reserved

    @property
    def free(self) -> int:
        return self.limit - self.used

    def reserve(self, size: int, essential: bool = False) -> "Reservation":
        """Use the result in `with`. An `essential` one may run a little past the limit."""
        reservation = Reservation(self, essential)
        reservation.resize(size)
        return reservation

    def require(self, size: int, beside: int = 0) -> None:
        """Refuses what could not fit even with nothing else in memory but `beside` bytes."""
        if size + beside > self.limit:
            raise self._refusal(size, beside, Full)

    def hold(self, change: int) -> None:
        """Counts a change in what models hold. It was reserved first, so it is never refused."""
        with self._lock:
            self.held += change
        self._note(change)

    def _refusal(self, size: int, used: int, kind: type[Exception]) -> Exception:
        return (InvalidInput if size > self.limit else kind)(
            f"this needs about {in_units(size)} of memory, and {in_units(used)} of the server's "
            f"limit of {in_units(self.limit)} is in use (--max-memory)"
        )

    def _take(self, change: int, force: bool) -> bool:
        with self._lock:
            if fits := force or change <= max(self.free, 0):
                self.reserved += change
        self._note(change)
        return fits

    def _note(self, change: int) -> None:
        self._released += max(-change, 0)
        if self._released >= _WORTH_TRIMMING:
            self._released = 0
            _trim_soon()


class Reservation:
    """Memory set aside until the end of a `with` block."""

    def __init__(self, account: MemoryAccount, essential: bool) -> None:
        self.account, self._essential = account, essential
        self.size = 0

    def _grow_to(self, size: int) -> bool:
        account, change = self.account, size - self.size
        while not account._take(change, force=False):
            may_block()
            if not account.evict():
                overdraft = self._essential and account.reserved + change <= _OVERDRAFT
                if not account._take(change, force=overdraft):
                    return False
                break
        self.size = size
        return True

    def resize(self, size: int) -> None:
        """Unloads idle models to make room. If that is not enough, it refuses."""
        account = self.account
        if (size > account.limit and not self._essential) or not self._grow_to(size):
            # Other calls will end, so it is worth trying again unless models are in the way.
            kind = Full if size + account.held > account.limit else Overloaded
            raise account._refusal(size, account.used - self.size, kind)

    def insist(self, size: int) -> None:
        """For loading what is stored. It waits for room, and lets a lone model pass the limit."""
        account, deadline = self.account, time.monotonic() + _PATIENCE
        while not self._grow_to(size):
            others = account.used - self.size
            if account.held == 0 and others < min(size, _OVERDRAFT):
                account._take(size - self.size, force=True)
                self.size = size
            elif time.monotonic() > deadline:
                raise account._refusal(min(size, account.limit), others, Overloaded)
            else:
                check_cancelled()
                time.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)
