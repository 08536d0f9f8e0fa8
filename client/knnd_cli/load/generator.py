"""Sends requests from separate processes, so that their cost does not count against the server."""

import asyncio
import collections
import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import knnd
import knnd.aio
from knnd.values import Features, count_rows, take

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


async def _drive(plan: Plan) -> Tally:
    tally, count = Tally(), count_rows(plan.points)
    starts = range(0, max(count - plan.batch, 0) + 1, plan.batch)
    batches = itertools.cycle(
        [take(plan.points, slice(first, first + plan.batch)) for first in starts]
    )
    for _ in range(int(plan.phase * len(starts))):
        next(batches)
    # Each caller stands for a client of its own, so its requests are not merged with the others'.
    options: dict[str, Any] = plan.connect | {
        "retries": 0,
        "merge": False,
        "timeout": plan.connect.get("timeout") or _GRACE_SECONDS,
    }
    async with knnd.aio.connect(plan.address, **options) as client:
        model = await client.model(plan.model)
        ask = model.neighbors if (await model.info()).task == "search" else model.predict
        await asyncio.sleep(max(plan.starts_at - time.time(), 0))
        begin = time.perf_counter()
        first, last = begin + plan.warm_up, begin + plan.warm_up + plan.seconds

        async def send(due: float) -> None:
            points, sent = next(batches), time.perf_counter()
            try:
                await ask(points, recall=plan.recall)
            except knnd.Error as error:
                if due >= first:
                    tally.errors[type(error).__name__] += 1
                await asyncio.sleep(0.001)
                return
            now = time.perf_counter()
            # A request that straddles an end of the measured time counts for its part within it.
            tally.rows += (
                count_rows(points) * max(min(now, last) - max(sent, first), 0) / (now - sent)
            )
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
