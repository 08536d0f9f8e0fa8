"""Dynamic batching: work starts at once when idle, and what arrives meanwhile forms a batch."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

_MAX_BATCH = 256


@dataclass
class _Queue:
    running: int = 0
    waiting: list[Any] = field(default_factory=list)


class Lanes:
    """The bookkeeping, for threads or tasks: each key can have `count` batches running at once."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._queues: dict[Hashable, _Queue] = {}

    def add(self, key: Hashable, item: Any) -> bool:
        """Queues an item. True if a lane was free: the caller now holds it, and must `take`."""
        queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
        queue.waiting.append(item)
        if free := queue.running < self.count:
            queue.running += 1
        return free

    def take(self, key: Hashable) -> list[Any]:
        """The next batch for a lane. An empty one gives the lane up."""
        queue = self._queues[key]
        batch, queue.waiting = queue.waiting[:_MAX_BATCH], queue.waiting[_MAX_BATCH:]
        if not batch:
            queue.running -= 1
            if not queue.running:
                del self._queues[key]
        return batch


class _Ticket:
    """One caller's place in a queue. It is woken with a result, an error or a batch to lead."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.result: Any = None
        self.error: BaseException | None = None
        self.leads: list[_Ticket] = []
        self.asleep = threading.Lock()
        self.asleep.acquire()


class Batcher[Key: Hashable, Item, Result]:
    """Batching among threads, with none of its own: the first caller in each batch runs it."""

    def __init__(self, run: Callable[[Key, list[Item]], list[Result]], lanes: int = 1) -> None:
        self._run, self._lanes, self._lock = run, Lanes(lanes), threading.Lock()

    def submit(self, key: Key, item: Item) -> Result:
        ticket = _Ticket(item)
        with self._lock:
            if free := self._lanes.add(key, ticket):
                ticket.leads = self._lanes.take(key)
        if not free:
            try:
                ticket.asleep.acquire()
            except KeyboardInterrupt as interrupt:  # others may be counting on this thread to lead
                ticket.asleep.acquire()
                ticket.error = interrupt
        if ticket.leads:
            self._lead(key, ticket)
        if ticket.error is not None:
            raise ticket.error
        return ticket.result  # type: ignore[no-any-return]

    def _lead(self, key: Key, leader: _Ticket) -> None:
        batch, leader.leads = leader.leads, []
        try:
            for ticket, result in zip(batch, self._run(key, [t.item for t in batch]), strict=True):
                ticket.result = result
        except BaseException as error:
            for ticket in batch:
                ticket.error = error
        with self._lock:
            following = self._lanes.take(key)
        if following:
            following[0].leads = following
        for ticket in (*following[:1], *batch[1:]):
            ticket.asleep.release()
