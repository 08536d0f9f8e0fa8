"""Sends requests from separate processes, so that their cost does not count against the server."""

import asyncio
import collections
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import knnd
import knnd.aio
from knnd.values import Features, count_rows, take
from knnd_cli.load.http_caller import HttpCaller, HttpServer

_MOST_IN_FLIGHT = 1000  # for each process; past it an open loop counts a request as failed, unsent
_GRACE_SECONDS = 10.0


@dataclass(frozen=True)
class Plan:
    """One process's share of one run."""

    address: str
    connect: dict[str, Any]
    model: str
    recall: float
    points: Features
    batch: int
    seconds: float
    warm_up: float
    starts_at: float
    """By the wall clock, which all the processes share."""
    http: HttpServer | None
    """Where to send the requests, if not over gRPC."""
    callers: int = 0
    rate: float = 0.0
    """Requests a second, whatever the server does. With none, each caller waits for its reply."""
    phase: float = 0.0


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    rows: float = 0.0
    """Answered within the measured time."""
    errors: collections.Counter[str] = field(default_factory=collections.Counter)
    lateness: list[float] = field(default_factory=list)
    busy: float = 0.0
    """The share of the time that the sending thread was on a CPU."""


@contextlib.asynccontextmanager
async def _requests(
    plan: Plan, batches: list[Features]
) -> AsyncIterator[list[Callable[[], Awaitable[Any]]]]:
    """For each batch, what sends it."""
    timeout = plan.connect.get("timeout") or _GRACE_SECONDS
    # Each caller stands for a client of its own, so its requests are not merged with the others'.
    options: dict[str, Any] = plan.connect | {"retries": 0, "merge": False, "timeout": timeout}
    async with knnd.aio.connect(plan.address, **options) as client:
        model = await client.model(plan.model)
        route = "neighbors" if (await model.info()).task == "search" else "predict"
        if plan.http is None:
            yield [functools.partial(getattr(model, route), b, recall=plan.recall) for b in batches]
            return
        with contextlib.closing(HttpCaller(plan.http, timeout)) as caller:
            encoded = [plan.http.request(plan.model, route, b, plan.recall) for b in batches]
            await caller.send(encoded[0])  # a wrong port or token stops the test
            yield [functools.partial(caller.send, request) for request in encoded]


async def _drive(plan: Plan) -> Tally:
    tally, count = Tally(), count_rows(plan.points)
    starts, rows = range(0, max(count - plan.batch, 0) + 1, plan.batch), min(plan.batch, count)
    batches = [take(plan.points, slice(first, first + plan.batch)) for first in starts]
    async with _requests(plan, batches) as requests:
        turns = itertools.islice(itertools.cycle(requests), int(plan.phase * len(starts)), None)
        await asyncio.sleep(max(plan.starts_at - time.time(), 0))
        begin = time.perf_counter()
        first, last = begin + plan.warm_up, begin + plan.warm_up + plan.seconds

        async def send(due: float) -> None:
            request, sent = next(turns), time.perf_counter()
            try:
                await request()
            except knnd.Error as error:
                if due >= first:
                    tally.errors[type(error).__name__] += 1
                await asyncio.sleep(0.001)
                return
            now = time.perf_counter()
            # A request that straddles an end of the measured time counts for its part within it.
            tally.rows += rows * max(min(now, last) - max(sent, first), 0) / (now - sent)
            if due >= first:
                tally.latencies.append(now - due)

        async def caller() -> None:
            while (now := time.perf_counter()) < last:
                await send(now)

        cpu = time.thread_time()
        flying = {asyncio.create_task(caller()) for _ in range(plan.callers)}
        for number in range(int(plan.rate * (last - begin))):
            due = begin + (number + plan.phase) / plan.rate
            await asyncio.sleep(max(due - time.perf_counter(), 0))
            tally.lateness.append(time.perf_counter() - due)
            if len(flying) >= _MOST_IN_FLIGHT or time.perf_counter() > last + _GRACE_SECONDS:
                if due >= first:
                    tally.errors["unsent"] += 1
            else:
                flying.add(task := asyncio.create_task(send(due)))
                task.add_done_callback(flying.discard)
        await asyncio.gather(*flying)
        tally.busy = (time.thread_time() - cpu) / (time.perf_counter() - begin)
    return tally


def drive(plan: Plan) -> Tally:
    return asyncio.run(_drive(plan))


def ready(_: int) -> None:
    """Returns once a new process has imported all this."""
    time.sleep(0.2)
