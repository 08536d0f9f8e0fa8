"""Bounds what the server spends on waiting for callers: time, threads and buffered bytes.

gRPC buffers a message until it is whole, tells nobody its size, and gives Python no quota to set.
So half-received messages show only as resident memory that the account does not explain. When that
has grown by more than the room that is left, the newer half of the waiting calls are refused.
"""

import asyncio
import ctypes
import mmap
import os
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from knnd.errors import DeadlineExceeded, Error, Overloaded, Unavailable
from knnd_server.memory import MemoryAccount

MAX_WAITING_THREADS = 256
_BUFFERED_BYTES = 96 << 20  # more than one message of the largest size
_FASTEST_BYTES_A_SECOND = 8e9
_SHORTEST_TICK, _LONGEST_TICK = 0.01, 0.5


class Idle(DeadlineExceeded):
    """The caller took too long to send or to read."""


class Draining(Unavailable):
    """The server is stopping."""


@dataclass(slots=True)
class _Wait:
    since: float
    unexplained: int
    """Resident bytes outside the account, when it began."""
    holds_thread: bool
    between_calls: bool
    ended_by: Error | None = None


class Waits:
    """Every task that is waiting for its caller to send or to read. Used on the event loop."""

    def __init__(self, idle_seconds: float, account: MemoryAccount) -> None:
        self.idle_seconds, self.draining = idle_seconds, False
        self._account, self._unexplained = account, 0
        self._waits: dict[asyncio.Task[Any], _Wait] = {}  # the oldest first

    async def on_caller[Result](
        self, io: Awaitable[Result], holds_thread: bool = False, between_calls: bool = False
    ) -> Result:
        """Awaits a read or a write, unless the server gives up first.

        `between_calls` says that nothing is in progress, so that draining need not wait.
        """
        task = asyncio.current_task()
        assert task is not None
        if holds_thread:
            self._make_room_for_a_thread()
        wait = _Wait(time.monotonic(), self._unexplained, holds_thread, between_calls)
        self._waits[task] = wait
        try:
            return await io
        except asyncio.CancelledError:
            if wait.ended_by is not None and task.uncancel() == 0:
                raise wait.ended_by from None
            raise
        finally:
            self._waits.pop(task, None)

    def _end(self, task: asyncio.Task[Any], error: Error) -> None:
        self._waits.pop(task).ended_by = error
        task.cancel()

    def _make_room_for_a_thread(self) -> None:
        if len(self._waits) >= MAX_WAITING_THREADS:
            holders = [task for task, wait in self._waits.items() if wait.holds_thread]
            if len(holders) >= MAX_WAITING_THREADS:
                self._end(
                    holders[0], Overloaded("too many calls are stalled, and this one longest")
                )

    def drain(self) -> None:
        self.draining = True
        for task in [task for task, wait in self._waits.items() if wait.between_calls]:
            self._end(task, Draining("the server is stopping"))

    async def watch(self) -> None:
        """Runs until it is cancelled."""
        gauge = _ResidentMemory()
        try:
            while True:
                self._end_idle()
                resident = gauge.read()
                self._unexplained = resident - self._account.used
                headroom = self._account.limit - resident
                shed = self._shed(max(headroom, _BUFFERED_BYTES))
                tick = min(headroom / _FASTEST_BYTES_A_SECOND, self.idle_seconds / 4, _LONGEST_TICK)
                await asyncio.sleep(_SHORTEST_TICK if shed else max(tick, _SHORTEST_TICK))
                if shed:
                    gauge.trim()
        finally:
            gauge.close()

    def _end_idle(self) -> None:
        oldest = time.monotonic() - self.idle_seconds
        while self._waits and self._waits[task := next(iter(self._waits))].since < oldest:
            text = f"the caller sent or read no whole message in {self.idle_seconds:g} s"
            self._end(task, Idle(text))

    def _shed(self, allowed: int) -> bool:
        if all(self._unexplained - wait.unexplained <= allowed for wait in self._waits.values()):
            return False
        recent = time.monotonic() - _SHORTEST_TICK  # a small message is here sooner than that
        slow = [task for task, wait in self._waits.items() if wait.since < recent]
        if len(slow) < 2:  # so the memory is not in messages
            for wait in self._waits.values():
                wait.unexplained = self._unexplained
            return False
        for task in slow[len(slow) // 2 :]:
            self._end(task, Overloaded("too many large messages are arriving; try again soon"))
        return True


class _ResidentMemory:
    """This process's resident memory, less mapped files. Reads as 0 on systems other than Linux."""

    def __init__(self) -> None:
        statm = "/proc/self/statm"
        self._file = os.open(statm, os.O_RDONLY) if os.path.exists(statm) else None
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def read(self) -> int:
        if self._file is None:
            return 0
        _, resident, shared, *_ = os.pread(self._file, 256, 0).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    def trim(self) -> None:
        """Returns freed buffers to the system, or the next burst would be measured from on top."""
        if self._malloc_trim:
            self._malloc_trim(0)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
