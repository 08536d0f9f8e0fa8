"""One row at a time against PostgreSQL with pgvector, both as servers on this machine."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psycopg
from pgvector.psycopg import register_vector

from benchmarks import harness
from benchmarks.harness import Table, race, timed, times

K, ASKED = 10, 100


@contextlib.contextmanager
def postgres(programs):
    """A private server that listens only on a socket in a temporary directory."""
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as scratch:
        if user:
            shutil.chown(scratch, user)

        def run(program, *arguments):
            subprocess.run(
                [programs / program, "-D", f"{scratch}/data", *arguments],
                user=user,
                cwd=scratch,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        run("initdb", "-U", "bench")
        tuned = "-c shared_buffers=2GB -c maintenance_work_mem=2GB -c jit=off"
        run("pg_ctl", "-w", "-l", f"{scratch}/log", "-o", f"-h '' -k {scratch} {tuned}", "start")
        try:
            with psycopg.connect(
                host=scratch, user="bench", dbname="postgres", autocommit=True
            ) as connection:
                connection.execute("CREATE EXTENSION vector")
                register_vector(connection)
                yield connection
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


def compare(data, database, client, table):
    queries = data.test[:: len(data.test) // ASKED][:ASKED]
    true = harness.exact_neighbors(data.train, queries, K)[1]
    database.execute("DROP TABLE IF EXISTS points")
    database.execute(
        f"CREATE TABLE points (id integer, x vector({data.train.shape[1]}) STORAGE PLAIN)"
    )
    with database.cursor().copy("COPY points FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types(["int4", "vector"])
        for row in enumerate(data.train):
            copy.write_row(row)
    database.execute("VACUUM ANALYZE points")
    fitting, model = timed(lambda: client.fit("bench", data.train, k=K, recall=0.95, replace=True))

    def theirs():
        sql = f"SELECT id FROM points ORDER BY x <-> %b LIMIT {K}"
        return np.array(
            [database.execute(sql, [query], prepare=True).fetchall() for query in queries]
        )[:, :, 0]

    def ours(recall):
        return np.vstack([model.neighbors(query[None], recall=recall).ids for query in queries])

    for target, building in ((1.0, ""), (0.95, None)):
        if target < 1:
            building, _ = timed(
                lambda: database.execute("CREATE INDEX ON points USING hnsw (x vector_l2_ops)")
            )
            for breadth in (10, 14, 20, 28, 40, 56, 80, 120, 200, 400):
                database.execute(f"SET hnsw.ef_search = {breadth}")
                if harness.recall(data.train, queries, theirs(), true) >= target:
                    break
        seconds, _ = race({"knnd": functools.partial(ours, target), "pgvector": theirs})
        table.row(
            data.name,
            target,
            *(1000 * s / ASKED for s in seconds.values()),
            times(seconds["pgvector"] / seconds["knnd"]),
            fitting,
            building,
        )


def main():
    parser = harness.parser(__doc__, "clinc150", "goemotions")
    parser.add_argument("--programs", type=Path, required=True, help="PostgreSQL's bin directory")
    arguments = parser.parse_args()
    table = Table(
        f"One row at a time, k={K}",
        "set",
        "recall",
        "knnd ms",
        "pgvector ms",
        "lead",
        "knnd's fit s",
        "its index build s",
    )
    with postgres(arguments.programs) as database, harness.server() as (client, _, _):
        for data in harness.datasets(arguments):
            compare(data, database, client, table)


if __name__ == "__main__":
    main()
