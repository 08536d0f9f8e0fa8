"""Exact predictions, embedded, on generated inputs that nothing was tuned on."""

import argparse
import functools
from dataclasses import dataclass

import numpy as np

import knnd
from benchmarks import harness
from benchmarks.exact import true_votes
from benchmarks.exact_peers import exact_peers
from benchmarks.harness import Table, race, timed, times

_PEER_WORK = 2e10  # multiplications; past this a peer is timed on a share of the batch


@dataclass(frozen=True)
class Shape:
    count: int
    dimensions: int
    spread: str = "clustered"
    dtype: str = "float32"
    k: int = 10
    classes: int = 2

    def __str__(self):
        title = f"{self.count:,} x {self.dimensions:,} {self.dtype}, {self.spread}"
        return title + f", {self.classes:,} classes" * (self.classes > 2)

    def data(self):
        random, size = np.random.default_rng(1), (self.count + 10_000, self.dimensions)
        if self.spread == "uniform":
            both = random.random(size, np.float32)
        else:  # Gaussian blobs whose columns differ in spread; duplicated data draws on 300 rows
            kinds = 300 if self.spread == "duplicated" else 100
            scales = np.float32(1 + np.arange(self.dimensions)) ** -0.5
            both = (random.standard_normal((kinds, size[1]), np.float32) * scales)[
                random.integers(kinds, size=size[0])
            ]
            noisy = both[self.count :] if self.spread == "duplicated" else both
            noisy += random.standard_normal(noisy.shape, np.float32) * scales * 0.6
        both = np.clip(both * 40 + 128, 0, 255) if self.dtype == "uint8" else both
        both = both.astype(self.dtype, copy=False)
        return (
            both[: self.count],
            random.integers(self.classes, size=self.count),
            both[self.count :],
        )


SHAPES = [
    Shape(100, 8),
    Shape(5000, 32, dtype="float64"),
    Shape(200_000, 2, "uniform", "float64"),
    Shape(2_000_000, 2, "uniform", "float64"),
    Shape(200_000, 3, k=200),
    Shape(100_000, 8, "uniform", k=1),
    Shape(100_000, 16),
    Shape(100_000, 6, "duplicated"),
    Shape(100_000, 64, "duplicated"),
    Shape(50_000, 64, "uniform"),
    Shape(50_000, 256, "uniform", k=200),
    Shape(50_000, 256, dtype="uint8", classes=5000),
    Shape(200_000, 96, k=1),
    Shape(2_000_000, 96, k=1),
    Shape(30_000, 1536),
]


def leads(shape, client):
    train, labels, test = shape.data()
    fitting, model = timed(
        lambda: client.fit("bench", train, labels=labels, k=shape.k, replace=True)
    )
    checked = test[: 20 if shape.count > 10**6 else 100]
    rows, _ = harness.exact_neighbors(train, checked, shape.k)
    assert (model.predict(checked) == true_votes(labels, rows)).all(), "not float64's predictions"
    wide = np.promote_types(train.dtype, np.float32)
    peers, asked = exact_peers(train.astype(wide, copy=False), labels, shape.k), test.astype(wide)
    cells = [fitting]
    for batch in (1, 32, 10_000):
        probe = asked[: min(batch, 100)]
        rough, _ = race(
            {name: functools.partial(peer.predict, probe) for name, peer in peers.items()},
            1 + (train.size < 1e8),
        )
        best = min(rough.values())
        share = (
            batch
            if best * batch < len(probe)
            else min(batch, max(int(_PEER_WORK / train.size), 200))
        )
        calls = {
            n: functools.partial(peers[n].predict, asked[:share])
            for n in peers
            if rough[n] < 3 * best
        }
        seconds, _ = race(
            calls | {"knnd": functools.partial(model.predict, test[:batch])}, 2 if batch > 32 else 5
        )
        ours, name = seconds.pop("knnd"), min(seconds, key=seconds.get)
        cells.append(
            f"{1000 * ours:,.{1 if ours < 0.1 else 0}f} ms, "
            f"{times(seconds[name] * batch / share / ours)} {name}"
        )
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="which shapes, from 0")
    chosen = [SHAPES[at] for at in parser.parse_args().numbers] or SHAPES
    table = Table(
        "Time of a call, and lead over the fastest peer",
        "points",
        "k",
        "fit s",
        "1 row",
        "32 rows",
        "10,000 rows",
    )
    with knnd.embedded() as client:
        for shape in chosen:
            table.row(shape, shape.k, *leads(shape, client))


if __name__ == "__main__":
    main()
