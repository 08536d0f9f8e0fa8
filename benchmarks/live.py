"""A server under concurrent callers, overload and writes. Callers run in this process."""

import asyncio
import collections
import functools
import itertools
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

import knnd
from benchmarks import harness
from benchmarks.harness import Table, race, timed, times

CALLERS, SECONDS, K = 32, 4, 10


def _plain_server(train, ports):
    """FAISS flat, or with no points nothing at all, behind a plain gRPC handler."""
    import faiss

    if train is not None:
        index = faiss.IndexFlatL2(train.shape[1])
        index.add(train)

    def handle(data, context):
        if train is None:
            return b""
        faiss.omp_set_num_threads(1)
        return index.search(np.frombuffer(data, np.float32)[None], K)[1].tobytes()

    handlers = {"Search": grpc.unary_unary_rpc_method_handler(handle)}
    server = grpc.server(
        ThreadPoolExecutor(harness.CORES), [grpc.method_handlers_generic_handler("plain", handlers)]
    )
    ports.put(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination(120)


async def closed_loop(call, items, callers=CALLERS, seconds=SECONDS):
    """Calls a second, and each call's time."""
    await call(items[0])
    turns, latencies, start = itertools.cycle(items), [], time.perf_counter()

    async def caller():
        while (sent := time.perf_counter()) < start + seconds:
            await call(next(turns))
            latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return len(latencies) / (time.perf_counter() - start), latencies


async def plain_rate(train, queries):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_plain_server, args=(train, ports := context.Queue()))
    process.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{ports.get()}") as channel:
            return (
                await closed_loop(
                    channel.unary_unary("/plain/Search"), [row.tobytes() for row in queries]
                )
            )[0]
    finally:
        process.kill()


async def open_loop(call, items, rate, seconds):
    outcomes, flying, start = collections.Counter(), [], time.perf_counter()

    async def send(item):
        try:
            await call(item)
            outcomes["answered"] += 1
        except knnd.Error as error:
            outcomes[type(error).__name__] += 1

    for number in range(int(rate * seconds)):
        await asyncio.sleep(max(start + number / rate - time.perf_counter(), 0))
        flying.append(asyncio.create_task(send(items[number % len(items)])))
    await asyncio.gather(*flying)
    return dict(outcomes)


async def overload(model, data, process, table):
    """Requests hold 50 rows, so that one process can send three times what the server serves."""
    batches = np.split(data.test[:5000], 100)
    capacity, _ = await closed_loop(model.predict, batches, seconds=2)
    memory = []
    for _ in range(3):
        outcomes = await open_loop(model.predict, batches, 3 * capacity, SECONDS)
        memory.append(f"{harness.memory(process, 'VmRSS') / 1e6:.0f}")
    _, latencies = await closed_loop(model.predict, batches, callers=1, seconds=0.2)
    table.row(
        "three times the load",
        f"{outcomes}",
        f"MB after each {SECONDS} s: {', '.join(memory)}; next call {1000 * latencies[0]:.0f} ms",
    )


async def under_writes(model, data, table):
    rows = data.test[:, None]
    _, quiet = await closed_loop(model.predict, rows, callers=1)
    batches = [slice(first, first + 20) for first in range(0, len(data.train) - 20, 20)]

    def overwrite(span):
        return model.upsert(
            data.train[span], labels=data.labels[span], ids=np.arange(span.start, span.stop)
        )

    async def compact():
        await asyncio.sleep(1)
        await model.compact()

    (_, busy), *_ = await asyncio.gather(
        closed_loop(model.predict, rows, callers=1),
        open_loop(overwrite, batches, 50, SECONDS),
        compact(),
    )
    quiet, busy = (1000 * np.quantile(each, 0.99) for each in (quiet, busy))
    table.row(
        "p99 with 1,000 rows a second rewritten, and a compaction",
        f"{busy:.1f} ms",
        f"{times(busy / quiet)} the quiet {quiet:.1f} ms",
    )


async def concurrent(data, address, process, table):
    """Callers that share a client have their calls merged by it.

    Separate clients are one call each.
    """
    rows = data.test[:, None]
    async with (
        knnd.aio.connect(address, retries=0) as shared,
        knnd.aio.connect(address, retries=0, merge=False) as apart,
    ):
        await shared.fit("bench", data.train, labels=data.labels, k=K, replace=True)
        models = {
            "sharing a client": await shared.model("bench"),
            "each its own call": await apart.model("bench"),
        }
        for title, model in models.items():
            ours, _ = await closed_loop(model.predict, rows)
            flat, empty = [await plain_rate(train, data.test) for train in (data.train, None)]
            against = (
                f"{times(ours / flat)} FAISS flat's {flat:,.0f}/s; {ours / empty:.0%} of an empty "
                f"handler's {empty:,.0f}/s"
            )
            table.row(f"{CALLERS} one-row callers, {title}", f"{ours:,.0f}/s", against)
        await overload(model, data, process, table)
        await under_writes(model, data, table)
        for title, model in reversed(models.items()):
            rate, _ = await closed_loop(
                functools.partial(model.upsert, labels=data.labels[:1]), rows
            )
            table.row(f"{CALLERS} one-row writers, {title}", f"{rate:,.0f}/s", "")


def bulk(data, client, table):
    fresh, worn = (
        client.fit(name, data.train, labels=data.labels, k=K) for name in ("fresh", "worn")
    )
    for ids in np.array_split(
        np.random.default_rng(0).permutation(len(data.train))[: len(data.train) // 10], 50
    ):
        worn.upsert(data.train[ids], labels=data.labels[ids], ids=ids)
    seconds, _ = race(
        {model: lambda model=model: model.predict(data.test) for model in (fresh, worn)}
    )
    table.row(
        "batch queries after 10% is rewritten",
        f"{len(data.test) / seconds[worn]:,.0f}/s",
        f"{seconds[worn] / seconds[fresh]:.2f}x the time of a fresh fit",
    )
    spans = [slice(first, first + 10_000) for first in range(0, len(data.train), 10_000)] * 3
    seconds, ids = timed(
        lambda: [fresh.upsert(data.train[span], labels=data.labels[span]) for span in spans]
    )
    table.row("bulk upserts of 10,000 rows", f"{sum(map(len, ids)) / seconds:,.0f} rows/s", "")


def main():
    arguments = harness.parser(__doc__, "goemotions").parse_args()
    for data in harness.datasets(arguments):
        table = Table(f"{data.name}, k={K}, exact", "load", "knnd", "against")
        with harness.server() as (_, process, address):
            asyncio.run(concurrent(data, address, process, table))
        with harness.server() as (client, _, _):
            bulk(data, client, table)


if __name__ == "__main__":
    main()
