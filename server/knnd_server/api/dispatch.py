"""Runs the blocking service for front ends that live on an event loop."""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from knnd.errors import Unavailable
from knnd_server.api.admission import Admission, MessageMemory
from knnd_server.api.inline import InlineQueries
from knnd_server.api.waiting import MAX_WAITING_THREADS, Waits
from knnd_server.cancellation import Cancellation
from knnd_server.service.service import Service

type Io = Callable[[], Awaitable[Any]]
_GONE = object()


class LoopThread:
    """An event loop on a thread of its own, for the life of the process."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        threading.Thread(target=loop.run_forever, name="knnd-loop", daemon=True).start()

    def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


class Job:
    """One call's work on its thread, which can ask the call's task to read or write for it."""

    def __init__(self) -> None:
        self.loop, self.cancellation = asyncio.get_running_loop(), Cancellation()
        self.task: Any = asyncio.current_task()
        self.asked: asyncio.Queue[Io | None] = asyncio.Queue()
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.outcome: list[Any] = []

    def on_loop(self, io: Io) -> Any:
        """Blocks until the task has awaited `io`, and returns the result."""
        self.loop.call_soon_threadsafe(self.asked.put_nowait, io)
        if (answer := self.answers.get()) is _GONE:
            self.answers.put(_GONE)
            raise Unavailable("the caller has gone")
        return answer


class Readiness:
    """Whether the server wants calls: it has warmed up, and is not draining."""

    def __init__(self) -> None:
        self.ready, self.changed = False, asyncio.Event()

    def set(self, ready: bool) -> None:
        self.ready, changed, self.changed = ready, self.changed, asyncio.Event()
        changed.set()


class Dispatcher:
    """What all of a server's ports share. Made and used on the event loop."""

    def __init__(self, service: Service, max_queue: int, idle_seconds: float) -> None:
        self.service, self.admission = service, Admission(max_queue)
        self.waits = Waits(idle_seconds, service.memory)
        self.inline = InlineQueries(service.queries, self.admission)
        self.readiness = Readiness()
        self.messages = MessageMemory(service.memory)
        self._threads = ThreadPoolExecutor(max_queue + MAX_WAITING_THREADS + 1, "knnd-call")
        self._watcher = asyncio.create_task(self.waits.watch())

    async def run[Result](self, work: Callable[[Job], Result]) -> Result:
        """Does blocking work on a thread, and cancels it if this task is cancelled.

        The work holds a place in the queue until its thread is done, but not while it waits for
        the caller.
        """
        admission, job = self.admission, Job()
        admission.check()
        self._threads.submit(self._work, work, job)
        admission.queued += 1
        try:
            while (io := await job.asked.get()) is not None:
                admission.queued -= 1
                try:
                    job.answers.put(await self.waits.on_caller(io(), holds_thread=True))
                finally:
                    admission.queued += 1
        except BaseException:
            job.cancellation.cancel()
            job.answers.put(_GONE)
            job.outcome.clear()
            raise
        # Taken out, since a traceback that led back to its own exception would keep the request.
        if isinstance(job.outcome[0], BaseException):
            raise job.outcome.pop()
        return job.outcome.pop()  # type: ignore[no-any-return]

    def _work(self, work: Callable[[Job], Any], job: Job) -> None:
        try:
            with job.cancellation.watching():
                job.outcome.append(work(job))
        except BaseException as error:
            if job.answers.empty():  # or else the caller has gone
                job.outcome.append(error)
        job.loop.call_soon_threadsafe(self._finish, job)

    def _finish(self, job: Job) -> None:
        self.admission.queued -= 1
        job.asked.put_nowait(None)

    def in_background(self, work: Callable[[], None]) -> Awaitable[None]:
        """The server's own work, which takes no place in the queue."""
        return asyncio.wrap_future(self._threads.submit(work))

    async def close(self) -> None:
        self._watcher.cancel()
        await asyncio.to_thread(self._threads.shutdown)
