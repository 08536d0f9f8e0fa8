"""A server under strain: more models than its memory and descriptors hold, and a long soak."""

import argparse
import itertools
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import harness
from benchmarks.harness import Table

ROWS, COLUMNS, CALLERS = 100, 32, 4
MODEL_BYTES = 62_000  # as the server counts one of these


def points_of(number, count=ROWS):
    return np.random.default_rng(number).normal(size=(count, COLUMNS)).astype(np.float32)


def tenants(count):
    """Each model is written to and queried, in random order. Any error ends the run."""
    table = Table(
        f"{count:,} models, 1,024 descriptors, and memory for a tenth of them",
        *("step", "calls a second", "server's MB", "descriptors"),
    )
    with (
        harness.server("--max-memory", f"{count * MODEL_BYTES // 10_000}KB") as (client, server, _),
        ThreadPoolExecutor(CALLERS) as callers,
    ):
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        models, random = {}, np.random.default_rng(0)

        def fit(number):
            models[number] = client.fit(f"t{number}", points_of(number), labels=np.zeros(ROWS), k=1)

        def write(number):
            assert models[number].upsert(points_of(count + number, 1), labels=[number]) == [ROWS]

        def query(number):
            assert models[number].predict(points_of(count + number, 1)) == [number]

        for step in (fit, write, query):
            order = random.permutation(count).tolist()
            seconds, _ = harness.timed(lambda step=step, order=order: [*callers.map(step, order)])
            opened = len(os.listdir(f"/proc/{server.pid}/fd"))
            table.row(step.__name__, count / seconds, harness.memory(server, "VmRSS") / 1e6, opened)


def soak(minutes):
    """Rounds of fits, replacements, writes and drops. Each round leaves the same models."""
    table = Table("A soak", "minute", "rounds", "server's MB", "of that at one minute")
    with harness.server("--max-memory", "500MB") as (client, server, _):
        live = client.fit("live", points_of(0, 20_000), ids=[f"id {n}" for n in range(20_000)])
        start, minute, first = time.monotonic(), 1, None
        for turn in itertools.count(1):
            random = np.random.default_rng(turn)
            points, labels = points_of(turn, 30_000), random.integers(50, size=30_000)
            texts = [f"word{a} word{b}" for a, b in random.integers(10**9, size=(3000, 2))]
            replaced = client.fit("replaced", points, labels=labels, replace=True)
            dropped = client.fit(f"dropped-{turn}", texts, labels=labels[:3000])
            replaced.predict(points[:500])
            dropped.upsert(texts[:100], labels=labels[:100])
            dropped.predict(texts[:100])
            for row in range(10):
                chosen = random.choice(20_000, 20, replace=False)
                live.upsert(points[row * 20 :][:20], ids=[f"id {n}" for n in chosen])
                live.neighbors(points[row : row + 1])
            client.drop(dropped.name)
            if time.monotonic() - start > 60 * minute:
                time.sleep(1)
                now = harness.memory(server, "VmRSS")
                table.row(minute, turn, now / 1e6, f"{now / (first := first or now):.0%}")
                if (minute := minute + 1) > minutes:
                    return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10_000)
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.models:
        tenants(arguments.models)
    if arguments.minutes:
        soak(arguments.minutes)


if __name__ == "__main__":
    main()
