"""Exact neighbours in few dimensions, embedded, against bare trees and FAISS."""

import functools

import numpy as np

import knnd
from benchmarks import harness
from benchmarks.exact_peers import exact_peers
from benchmarks.harness import Table, race, times
from benchmarks.shapes import SHAPES

RIVALS = ("SciPy cKDTree", "pykdtree", "scikit-learn-intelex", "FAISS flat")
CHECKED = 50


def cases(arguments):
    for data in harness.datasets(arguments):
        yield data.name, data.train, data.test, 10
    for shape in SHAPES:
        if shape.dimensions <= 16:
            train, _, test = shape.data()
            yield str(shape), train, test, shape.k


def main():
    arguments = harness.parser(__doc__, "geonames", "shuttle", "letter").parse_args()
    table = Table("Thousands of rows a second", "points", "k", "knnd", *RIVALS, "lead")
    with knnd.embedded() as client:
        for name, train, test, k in cases(arguments):
            model = client.fit("bench", train, k=k, replace=True)
            peers = exact_peers(train, np.arange(len(train)) % 2, k)
            calls = {n: functools.partial(peers[n].neighbors, test) for n in RIVALS if n in peers}
            rough, _ = race(
                calls if train.size < 10**6 else {n: calls[n] for n in calls if n != "FAISS flat"},
                1,
            )
            close = {n: calls[n] for n in rough if rough[n] < 2 * min(rough.values())}
            seconds, found = race(close | {"knnd": functools.partial(model.neighbors, test)}, 7)
            true = harness.exact_neighbors(train, test[:CHECKED], k)[1]
            assert np.allclose(found["knnd"].distances[:CHECKED], true, rtol=1e-12, atol=0)
            ours = seconds.pop("knnd")
            seconds = rough | seconds
            rates = (len(test) / 1000 / seconds[n] if n in seconds else "" for n in RIVALS)
            table.row(name, k, len(test) / 1000 / ours, *rates, times(min(seconds.values()) / ours))


if __name__ == "__main__":
    main()
