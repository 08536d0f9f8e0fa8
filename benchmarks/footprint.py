"""The server's peak memory under a large batch, and how long a cold command takes."""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import Table, command, race

QUERIES = 200_000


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
