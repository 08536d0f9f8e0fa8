"""Merges concurrent requests into batches, with no thread of its own and no waiting when idle."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

MOST = 256
"""Items in one batch."""


class _Ticket:
    """One caller's place in a queue."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.result: Any = None
        self.error: BaseException | None = None
        self.leads: list[_Ticket] = []
        self.gate = threading.Lock()
        self.gate.acquire()


@dataclass
class _Queue:
    running: int = 0
    waiting: list[_Ticket] = field(default_factory=list)


class Batcher[Key: Hashable, Item, Result]:
    """A caller runs its item at once if a lane is free. Otherwise it waits, and when a lane frees,
    the first who waits runs everything that has gathered under the same key.
    """

    def __init__(self, run: Callable[[Key, list[Item]], list[Result]], lanes: int = 1) -> None:
        self._run, self._lanes = run, lanes
        self._queues: dict[Key, _Queue] = {}
        self._lock = threading.Lock()

    def submit(self, key: Key, item: Item) -> Result:
        ticket = _Ticket(item)
        with self._lock:
            queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
            if free := queue.running < self._lanes:
                queue.running += 1
                ticket.leads = [ticket]
            else:
                queue.waiting.append(ticket)
        if not free:
            self._wait(ticket)
        if ticket.leads:
            self._lead(key, queue, ticket)
        if ticket.error is not None:
            raise ticket.error
        return ticket.result  # type: ignore[no-any-return]

    @staticmethod
    def _wait(ticket: _Ticket) -> None:
        try:
            ticket.gate.acquire()
        except KeyboardInterrupt as interrupt:  # others may be counting on this thread to lead
            ticket.gate.acquire()
            ticket.error = interrupt

    def _lead(self, key: Key, queue: _Queue, leader: _Ticket) -> None:
        batch, leader.leads = leader.leads, []
        try:
            for ticket, result in zip(batch, self._run(key, [t.item for t in batch]), strict=True):
                ticket.result = result
        except BaseException as error:
            for ticket in batch:
                ticket.error = error
        with self._lock:
            following, queue.waiting = queue.waiting[:MOST], queue.waiting[MOST:]
            queue.running -= not following
            if not queue.running:
                del self._queues[key]
        if following:
            following[0].leads = following
        for ticket in (*following[:1], *batch[1:]):
            ticket.gate.release()
