"""What kept columns cost a server: memory, `include` in a one-row call, and an update."""

import argparse
import itertools
import tempfile
import time

import numpy as np

from benchmarks import harness
from benchmarks.harness import Table

TEXT_BYTES, BATCH, CALLS = 1000, 50_000, 300


def texts(random, count):
    return random.integers(97, 123, (count, TEXT_BYTES), np.uint8).view(f"S{TEXT_BYTES}")[:, 0]


def fill(client, data, keeps):
    random = np.random.default_rng(0)
    model = client.fit("m", data.train[:0], labels=data.labels[:0], k=10)
    for first in range(0, len(data.train), BATCH):
        rows = slice(first, first + BATCH)
        kept = {"body": texts(random, len(data.train[rows])).astype(str)} if keeps else None
        model.upsert(data.train[rows], labels=data.labels[rows], keep=kept)
    model.compact()


def medians(calls):
    """Milliseconds. The calls take turns, and each is given the number of the turn."""
    taken = {name: [] for name in calls}
    for turn, (name, call) in itertools.product(range(CALLS), calls.items()):
        start = time.perf_counter()
        call(turn)
        taken[name].append(1000 * (time.perf_counter() - start))
    return {name: float(np.median(each)) for name, each in taken.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    data = harness.clustered(parser.parse_args().points, 32, CALLS)
    table = Table(f"{data.name}, with {TEXT_BYTES:,} bytes of kept text each", "what", "result")
    for keeps in (False, True):
        name = "with the text" if keeps else "without"
        with tempfile.TemporaryDirectory() as directory:
            with harness.server(directory=directory) as (client, process, _):
                fill(client, data, keeps)
                table.row(f"MB once filled, {name}", harness.memory(process, "VmRSS") / 1e6)
            with harness.server(directory=directory) as (client, process, _):
                (model := client.model("m")).neighbors(data.test)
                table.row(f"MB after a restart, {name}", harness.memory(process, "VmRSS") / 1e6)
                if keeps:
                    for what, taken in timings(model, data).items():
                        table.row(f"{what}, ms", taken)


def timings(model, data):
    rows, body = data.test[:, None], {"body": ["x" * TEXT_BYTES]}
    reads = {
        "one row's neighbours": lambda at: model.neighbors(rows[at]),
        "with their text": lambda at: model.neighbors(rows[at], include=["body"]),
    }
    writes = {
        "upsert": lambda at: model.upsert(rows[at], labels=[1], ids=[2 * at], keep=body),
        "update": lambda at: model.update([2 * at + 1], labels=[1]),
    }
    return medians(reads) | medians(writes)


if __name__ == "__main__":
    main()
