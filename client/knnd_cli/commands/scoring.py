"""predict and neighbors."""

from typing import Annotated

import typer

from knnd_cli.batch.cluster import run_on_cluster
from knnd_cli.batch.job import Destination, Job, run_here, workspace
from knnd_cli.batch.scorer import Extras, Include
from knnd_cli.files.sources import expand
from knnd_cli.filters import query_options
from knnd_cli.flags import Connection, FileForm, Name, QueryFlags, flag
from knnd_cli.terminal import note, progress

Files = Annotated[
    list[str], typer.Argument(help="Files or globs; - is standard input.", show_default=False)
]
Dask = Annotated[str | None, flag("Spread the job over this Dask scheduler's workers.", "Server")]


def _run(
    name: str,
    files: list[str],
    form: FileForm,
    extras: Extras,
    query: QueryFlags,
    to: Destination,
    connection: Connection,
    dask: str | None,
    predicting: bool,
) -> None:
    files = expand(files)
    with connection.model(name) as model:
        info = model.info()
        job = Job(name, files, form, extras, query_options(query), predicting, to)
        with workspace(job, info.revision, bool(dask)) as work:
            with progress("Scoring", len(files), shown=to.output is not None) as advance:
                if dask:
                    run_on_cluster(job, work, connection, info, dask, advance)
                else:
                    run_here(job, work, model, info, advance)
            totals = work.finish()
    if to.output:
        note(f"Wrote {totals['rows']:,} rows to {to.output}.")
    if totals["rejected"]:
        note(f"Rejected {totals['rejected']:,} rows; {to.rejects} lists them.")
    if totals["blank"]:
        note(f"Passed over {totals['blank']:,} blank rows.")


def predict(
    name: Name,
    files: Files,
    form: FileForm,
    extras: Extras,
    query: QueryFlags,
    to: Destination,
    connection: Connection,
    dask: Dask = None,
) -> None:
    """Predict each row of some files. With --output, an interrupted job resumes when run again."""
    _run(name, files, form, extras, query, to, connection, dask, predicting=True)


def neighbors(
    name: Name,
    files: Files,
    form: FileForm,
    query: QueryFlags,
    to: Destination,
    connection: Connection,
    include: Include = None,
    dask: Dask = None,
) -> None:
    """List each row's nearest stored points."""
    _run(
        name,
        files,
        form,
        Extras(neighbors=True, include=include),
        query,
        to,
        connection,
        dask,
        predicting=False,
    )
