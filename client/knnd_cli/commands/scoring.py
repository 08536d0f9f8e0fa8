"""predict and neighbors."""

from typing import Annotated

import typer

import knnd
from knnd_cli.batch.cluster import run_on_cluster
from knnd_cli.batch.job import Destination, Job, run_here, workspace
from knnd_cli.batch.scorer import Extras, Include, Scorer
from knnd_cli.files.sources import expand
from knnd_cli.files.writing import write_whole, writer_for
from knnd_cli.filters import query_options
from knnd_cli.flags import Connection, FileForm, Name, QueryFlags, flag
from knnd_cli.terminal import note, progress

_FILES = "Files or globs; - is standard input."
Files = Annotated[list[str], typer.Argument(help=_FILES, show_default=False)]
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


def _list_graph(
    name: str, extras: Extras, query: QueryFlags, to: Destination, connection: Connection
) -> None:
    writer_for(to.output)  # an ending that it cannot write is refused before the search
    with connection.model(name) as model:
        columns = Scorer(model, model.info(), extras, query_options(query), False).graph()
    write_whole(columns, to.output)
    if to.output:
        note(f"Wrote {len(columns['id']):,} rows to {to.output}.")


def neighbors(
    name: Name,
    form: FileForm,
    query: QueryFlags,
    to: Destination,
    connection: Connection,
    files: Annotated[list[str] | None, typer.Argument(help=_FILES, show_default=False)] = None,
    include: Include = None,
    dask: Dask = None,
) -> None:
    """List each row's nearest stored points or, with no files, each stored point's."""
    extras = Extras(neighbors=True, include=include)
    if files:
        _run(name, files, form, extras, query, to, connection, dask, predicting=False)
    elif dask or to != Destination(to.output):
        raise knnd.InvalidInput("--keep, --ignore, --rejects, --restart and --dask need files")
    else:
        _list_graph(name, extras, query, to, connection)
