"""Spreads a job's files, and the row groups of Parquet files, over Dask workers."""

__lazy_modules__ = ["distributed"]

import dataclasses
import importlib.util
from collections.abc import Callable
from pathlib import Path

import distributed

import knnd
from knnd_cli.batch.job import Job, Workspace, open_input, score_source
from knnd_cli.files.parquet import Parquet
from knnd_cli.flags import Connection


def _score(
    job: Job, connection: Connection, work: Workspace, name: str, prefix: str, group: int | None
) -> None:
    """Runs on a worker, which must see the input and the output under the same paths."""
    with connection.model(job.model) as model:
        info = model.info()
        with open_input(job, name, info) as source:
            if isinstance(source, Parquet) and group is not None:
                source.groups = [group]
            work.save_all(
                score_source(job, source, prefix, model, info, work.finished), lambda done: None
            )


def run_on_cluster(
    job: Job,
    work: Workspace,
    connection: Connection,
    info: knnd.ModelInfo,
    address: str,
    advance: Callable[[float], None],
) -> None:
    if not (
        connection.server and job.to.output and all(Path(name).is_file() for name in job.files)
    ):
        raise knnd.InvalidInput(
            "--dask needs --server, --output, and input files that the workers can open"
        )
    if importlib.util.find_spec("distributed") is None:
        raise knnd.InvalidInput(
            '--dask needs Dask; install it with `pip install ".[cluster]"` in a checkout of knnd'
        )
    tasks = []
    for number, name in enumerate(job.files):
        with open_input(job, name, info) as source:
            groups: list[int | None] = (
                [*source.groups] if isinstance(source, Parquet) and source.groups else [None]
            )
        tasks += [
            (str(Path(name).resolve()), f"{number:06d}-{group or 0:06d}", group) for group in groups
        ]
    with distributed.Client(address, set_as_default=False) as cluster:  # type: ignore[no-untyped-call]
        remote = dataclasses.replace(connection, data_dir=None)
        futures = [cluster.submit(_score, job, remote, work, *task, pure=False) for task in tasks]
        for done, future in enumerate(distributed.as_completed(futures, loop=cluster.loop), 1):  # type: ignore[no-untyped-call]
            future.result()
            advance(len(job.files) * done / len(futures))
