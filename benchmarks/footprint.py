"""The server's peak memory, how it and time grow with the points, and a cold command's time."""

import functools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import Table, command, race
from benchmarks.shapes import Shape

QUERIES = 200_000


def growth():
    headings = "points", "their MB", "fit s", "10,000 rows, ms", "peak MB", "restart s"
    table = Table("Through gRPC, with k=10. Memory is above that of a small model", *headings)
    for dimensions, spread in ((2, "uniform"), (96, "clustered")):
        for count in (200_000, 2_000_000):
            train, labels, test = (shape := Shape(count, dimensions, spread)).data()
            with tempfile.TemporaryDirectory() as directory:
                with harness.server(directory=directory) as (client, process, _):
                    client.fit("warm", train[:5000], labels=labels[:5000]).predict(test[:100])
                    idle = harness.memory(process)
                    fit = functools.partial(client.fit, "m", train, labels=labels, k=10)
                    fitting, model = harness.timed(fit)
                    seconds, _ = race({"predict": functools.partial(model.predict, test)})
                    peak = harness.memory(process) - idle
                start = time.perf_counter()
                with harness.server(directory=directory) as (client, _, _):
                    client.model("m").predict(test[:100])
                    restart = time.perf_counter() - start
            table.row(
                shape, train.nbytes / 1e6, fitting, 1000 * seconds["predict"], peak / 1e6, restart
            )


def main():
    arguments = harness.parser(__doc__, "fashion-mnist").parse_args()
    table = Table(
        f"A fit, then one batch of {QUERIES:,} rows", "set", "points' MB", "the server's peak MB"
    )
    for data in harness.datasets(arguments):
        with harness.server() as (client, process, _):
            model = client.fit("bench", data.train, labels=data.labels, k=10)
            model.predict(np.resize(data.test, (QUERIES, data.test.shape[1])))
            table.row(data.name, data.train.nbytes / 1e6, harness.memory(process) / 1e6)

    growth()
    with tempfile.TemporaryDirectory() as scratch:
        rows = np.random.default_rng(0).integers(10, size=(2000, 40))
        np.savetxt(Path(scratch, "rows.csv"), rows, "%d", ",")
        lines = {"fit": "fit m rows.csv --classify last --replace", "predict": "predict m rows.csv"}
        run = functools.partial(subprocess.run, cwd=scratch, check=True, capture_output=True)
        seconds, _ = race(
            {
                name: functools.partial(run, command(*line.split(), "--data-dir", "data"))
                for name, line in lines.items()
            }
        )
    Table("A new process, on 2,000 rows", "fit s", "predict s").row(*seconds.values())


if __name__ == "__main__":
    main()
