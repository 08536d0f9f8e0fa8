"""Exact search on one and on two one-thread Dask workers, and the front server's memory."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import distributed
import numpy as np

from benchmarks import harness
from benchmarks.harness import Table, race, times

K, BATCH = 10, 1000


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address=None,
        silence_logs=50,
    )


def gaussian(count, dimensions, queries):
    """With no structure, no cell can be skipped, and the work is in proportion to the points."""
    both = np.random.default_rng(0).standard_normal((count + queries, dimensions), np.float32)
    labels = np.arange(len(both)) % 10
    return harness.Dataset(
        f"Gaussian {count:,} x {dimensions}",
        both[:count],
        labels[:count],
        both[count:],
        labels[count:],
    )


def measure(data, servers, table):
    batches = np.split(data.test, 4)
    true = harness.exact_neighbors(data.train, data.test[:100], K)[1]
    calls, threads = {}, ThreadPoolExecutor(2)
    for workers, (client, _, _) in servers.items():
        model = client.fit(
            "bench", data.train, labels=data.labels, k=K, shards=workers, replace=True
        )
        assert np.allclose(model.neighbors(data.test[:100]).distances, true, rtol=1e-12, atol=0)
        # Two calls are in flight, so that the workers need not wait for each round trip.
        calls[workers] = lambda model=model: list(threads.map(model.predict, batches))
    seconds, _ = race(calls)
    peak = harness.memory(servers[2][1]) / 1e6
    table.row(
        data.name,
        *(len(data.test) / each for each in seconds.values()),
        times(seconds[1] / seconds[2]),
        peak,
    )


def main():
    table = Table(
        f"Rows a second, in batches of {BATCH:,}",
        "set",
        "1 worker",
        "2 workers",
        "gain",
        "front's peak MB",
    )
    with contextlib.ExitStack() as stack:
        clusters = {workers: stack.enter_context(local_cluster(workers)) for workers in (1, 2)}
        servers = {
            n: stack.enter_context(harness.server("--dask", c.scheduler_address))
            for n, c in clusters.items()
        }
        for make, count in (
            (gaussian, 100_000),
            (gaussian, 1_000_000),
            (harness.clustered, 1_000_000),
        ):
            measure(make(count, 128, queries=4 * BATCH), servers, table)


if __name__ == "__main__":
    main()
