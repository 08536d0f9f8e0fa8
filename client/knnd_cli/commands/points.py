"""upsert, delete, get and compact."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import knnd
from knnd._data.arrow import to_arrow
from knnd.errors import show_all
from knnd.values import Sparse
from knnd_cli.commands.models import File
from knnd_cli.files.rows import Roles, read_rows
from knnd_cli.files.writing import spread, write_whole
from knnd_cli.filters import parse_where
from knnd_cli.flags import Connection, FileForm, Name, flag
from knnd_cli.terminal import progress

OutputFile = Annotated[
    Path | None,
    flag(
        "A .csv, .tsv, .jsonl or .parquet file. Default: CSV on standard output.",
        None,
        "--output",
        "-o",
    ),
]


def _ids(given: list[str], info: knnd.ModelInfo) -> list[Any]:
    try:
        return list(map(int if info.id_kind == "integer" else str, given))
    except ValueError:
        raise knnd.InvalidInput(
            f"this model's ids are integers, unlike {show_all(given)}"
        ) from None


def upsert(name: Name, file: File, roles: Roles, form: FileForm, connection: Connection) -> None:
    """Add a file's rows to a model, or overwrite those whose ids exist. All are added, or none."""
    with (
        connection.model(name) as model,
        read_rows(file, form, roles, model.info(), stored=True) as (points, given),
        progress("Writing"),
    ):
        ids = model.upsert(points, **given)
    print(
        f"Upserted {len(ids):,} points"
        + (f", with ids {ids[0]} to {ids[-1]}." if len(ids) and "ids" not in given else ".")
    )


def delete(
    name: Name,
    ids: Annotated[list[str], typer.Argument(help="The points' ids.", show_default=False)],
    connection: Connection,
) -> None:
    """Remove points by id."""
    with connection.model(name) as model:
        print(f"Deleted {model.delete(_ids(ids, model.info())):,} of {len(ids):,} points.")


def get(
    name: Name,
    connection: Connection,
    ids: Annotated[
        list[str] | None, typer.Argument(help="The points' ids. Default: all.", show_default=False)
    ] = None,
    where: Annotated[
        list[str] | None, flag("A filter: tenant=a,b or year>=2020. Can be repeated.")
    ] = None,
    output: OutputFile = None,
) -> None:
    """Read stored points back."""
    with connection.model(name) as model:
        info = model.info()
        rows = model.get(_ids(ids, info) if ids else None, where=parse_where(where))
    if isinstance(rows.points, Sparse):
        raise knnd.InvalidInput("sparse points cannot be written as a table; use the library's get")
    vectors = [column.name for column in info.columns if column.kind == "vector"]
    points = (
        rows.points
        if isinstance(rows.points, dict)
        else {"text" if rows.points.ndim == 1 else [*vectors, "x"][0]: rows.points}
    )
    answers = rows.labels if rows.targets is None else rows.targets
    named: list[tuple[str, Any]] = [
        ("id", rows.ids),
        *points.items(),
        *(tag for tag in (rows.tags or {}).items() if tag[0] not in points),
    ]
    if answers is not None and len(info.answer_names) > 1:
        named += zip(info.answer_names, np.asarray(answers).T, strict=True)
    elif answers is not None:
        named.append(
            ((*info.answer_names, "label" if rows.targets is None else "target")[0], answers)
        )
    columns: dict[str, Any] = {}
    for title, values in named:
        title = f"{title}_" if title in columns else title
        # A vector stays one column, so that the file can be read in again.
        columns |= {title: to_arrow(values)} if title in vectors else spread(title, values)
    write_whole(columns, output)


def compact(name: Name, connection: Connection) -> None:
    """Rewrite a model now, so that its deleted points leave the disk."""
    with connection.model(name) as model, progress("Compacting"):
        model.compact()
    print(f"Compacted {name}.")
