"""What the benchmarks share: data, float64 answers, timing, a server and a printed table."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@dataclass(frozen=True)
class Dataset:
    name: str
    train: np.ndarray
    labels: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray


def parser(description, *sets):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("folder", type=Path, help="holds the data files")
    made.add_argument(
        "sets", nargs="*", default=list(sets), help="file names, without their ending"
    )
    return made


def load(folder, name):
    """An .npz file of train, train_labels, test and test_labels. Narrow types become float32."""
    with np.load(Path(folder, f"{name}.npz")) as file:
        wide = np.promote_types(file["train"].dtype, np.float32)
        train, test = (file[part].astype(wide) for part in ("train", "test"))
        return Dataset(name, train, file["train_labels"], test, file["test_labels"])


def datasets(arguments):
    names = arguments.sets or sorted(path.stem for path in arguments.folder.glob("*.npz"))
    return (load(arguments.folder, name) for name in names)


def clustered(count, dimensions, queries=2000, classes=10, seed=0):
    """1,000 overlapping clusters, each spread mostly along 16 directions of a shared 48."""
    random = np.random.default_rng(seed)
    shared = np.linalg.qr(random.normal(size=(dimensions, min(48, dimensions))))[0].T.astype(
        np.float32
    )
    centres = random.normal(size=(1000, len(shared))).astype(np.float32)
    spreads = (random.random(centres.shape) < 1 / 3) * np.float32(0.8) + np.float32(0.1)
    owners = random.integers(1000, size=count + queries)
    rows = np.empty((count + queries, dimensions), np.float32)
    for first in range(0, len(rows), 65536):
        own = owners[first : first + 65536]
        inner = centres[own] + spreads[own] * random.standard_normal(
            (len(own), len(shared)), np.float32
        )
        noise = random.standard_normal((len(own), dimensions), np.float32)
        rows[first : first + len(own)] = inner @ shared + noise * np.float32(dimensions**-0.5)
    labels = owners % classes
    name = f"clustered {count:,} x {dimensions}"
    return Dataset(name, rows[:count], labels[:count], rows[count:], labels[count:])


def distances_to(train, queries, rows):
    """float64 euclidean distances, by direct differences, from each query to its listed rows."""
    pairs = zip(queries.astype(np.float64), rows, strict=True)
    return np.array([np.sqrt(((train[own] - query) ** 2).sum(axis=1)) for query, own in pairs])


def exact_neighbors(train, queries, k):
    """float64 brute force: rows and distances. A float64 product only rules out the hopeless."""
    centre = train[:10_000].mean(axis=0, dtype=np.float64)
    asked, near = queries - centre, [[] for _ in queries]
    for first in range(0, len(train), 100_000):
        part = train[first : first + 100_000] - centre
        squares = np.einsum("ij,ij->i", part, part)
        for start in range(0, len(asked), 256):
            block = asked[start : start + 256]
            scores = squares - 2 * block @ part.T
            kth = np.partition(scores, min(k, len(part)) - 1)[:, min(k, len(part)) - 1]
            limits = kth + 1e-11 * (squares.max() + (block**2).sum(axis=1))
            for at, (row, limit) in enumerate(zip(scores, limits, strict=True)):
                near[start + at].append(first + np.flatnonzero(row <= limit))
    near = [np.concatenate(parts) for parts in near]
    true = [distances_to(train, q[None], [rows])[0] for q, rows in zip(queries, near, strict=True)]
    best = [each.argsort(kind="stable")[:k] for each in true]
    return tuple(np.array([a[b] for a, b in zip(x, best, strict=True)]) for x in (near, true))


def recall(train, queries, rows, true):
    """The share of rows no farther than the true k-th neighbour. A -1 is a miss."""
    hits = distances_to(train, queries, rows) <= true[:, -1:] * (1 + 1e-12)
    return float((hits & (rows >= 0)).mean())


class Timed(NamedTuple):
    seconds: float
    result: object


def timed(work):
    """Work that is done in another process returns its own timing, which leaves out the journey."""
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    return result if isinstance(result, Timed) else Timed(seconds, result)


def race(contenders, rounds=3):
    """Each one's best time and last result. They take turns, so that noise falls on all alike.

    Brief work runs up to four times a turn, since its first run also pays for waking the cores.
    """
    best, results = dict.fromkeys(contenders, float("inf")), {}
    for _ in range(rounds):
        for name, work in contenders.items():
            for _ in range(4):
                seconds, results[name] = timed(work)
                best[name] = min(best[name], seconds)
                if seconds > 0.1:
                    break
            # OpenMP and BLAS threads spin for a while after a call.
            time.sleep(0.1 if seconds > 0.003 else 0.02)
    return best, results


def command(*arguments):
    return [sys.executable, "-m", "knnd_cli", *map(str, arguments)]


@contextlib.contextmanager
def server(*flags, directory=None):
    """A client of `knnd serve` in another process, with that process and its address."""
    import knnd  # not at the top: the peers' interpreter imports this file, and has no knnd

    with tempfile.TemporaryDirectory() as scratch:
        serve = command("serve", "--port", 0, "--data-dir", directory or scratch, *flags)
        with subprocess.Popen(
            serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            try:
                address = process.stdout.readline().split()[-1]
                with knnd.connect(address) as client:
                    yield client, process, address
            finally:
                process.terminate()


def memory(process, field="VmHWM"):
    """A process's peak resident bytes, or with VmRSS its present ones. Linux only."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024


class Table:
    """Prints Markdown rows as they come."""

    def __init__(self, title, *headings):
        print(f"\n{title}\n")
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def row(self, *cells):
        print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio):
    return f"{ratio:.2f}x" if ratio < 1 else f"{ratio:.1f}x"
