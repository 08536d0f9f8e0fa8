"""upsert, update, delete, get and compact."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import knnd
from knnd._data.arrow import to_arrow
from knnd._data.names import match_name
from knnd.errors import show, show_all
from knnd.values import Sparse
from knnd_cli.commands.models import File
from knnd_cli.files.rows import Roles, label_kind, read_rows
from knnd_cli.files.writing import spread, write_whole
from knnd_cli.filters import parse_where
from knnd_cli.flags import Connection, FileForm, Name, flag
from knnd_cli.terminal import progress

_BOOLEANS = {"true": True, "false": False}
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


def _label(text: str, info: knnd.ModelInfo) -> Any:
    kind = label_kind(info) or "text"
    readers: dict[str, Any] = {"integer": int, "float": float, "boolean": _BOOLEANS.__getitem__}
    try:
        return readers[kind](text.lower()) if kind in readers else text
    except KeyError, ValueError:
        raise knnd.InvalidInput(f"this model has {kind} labels, unlike {show(text)}") from None


def _assigned(values: list[str], info: knnd.ModelInfo) -> dict[str, Any]:
    """The values stay strings, which the server reads as each column's kind."""
    given: dict[str, Any] = {}
    for assignment in values:
        name, equals, text = assignment.partition("=")
        places = {"tags": match_name(name, info.tags), "keep": match_name(name, info.kept)}
        if not (equals and any(places.values())):
            raise knnd.InvalidInput(
                f"--set takes NAME=VALUE for a tag or a kept column, not {show(assignment)}; "
                f"those are: {show_all([*info.tags, *info.kept]) or 'none'}"
            )
        for argument, own in places.items():
            if own:
                given.setdefault(argument, {})[own] = text or None
    return given


def update(
    name: Name,
    roles: Roles,
    form: FileForm,
    connection: Connection,
    file: Annotated[
        str | None,
        typer.Argument(help="Ids, with the columns to change.", show_default=False),
    ] = None,
    chosen: Annotated[
        list[str] | None, flag("A point to change. Can be repeated.", "Without a file", "--id")
    ] = None,
    label: Annotated[str | None, flag("Its new label.", "Without a file")] = None,
    target: Annotated[
        list[float] | None, flag("Its new target; once for each output.", "Without a file")
    ] = None,
    weight: Annotated[float | None, flag("Its new sample weight.", "Without a file")] = None,
    values: Annotated[
        list[str] | None,
        flag("NAME=VALUE, for a tag or a kept column. NAME= clears it.", "Without a file", "--set"),
    ] = None,
) -> None:
    """Change labels, targets, weights, tags or kept columns by id. All change, or none."""
    inline = chosen or target or values or label is not None or weight is not None
    if (inline and file is not None) or not (chosen or file):
        raise knnd.InvalidInput(
            "give either a file, or --id with --label, --target, --weight or --set"
        )
    with connection.model(name) as model, progress("Writing"):
        info = model.info()
        if file is None:
            ids, given = _ids(chosen or [], info), _assigned(values or [], info)
            given["labels"] = None if label is None else _label(label, info)
            given["targets"] = target and [target if len(target) > 1 else target[0]] * len(ids)
            count = model.update(ids, sample_weight=weight, **given)
        else:
            with read_rows(
                file, form, roles, info, answers_optional=True, stored=True, with_points=False
            ) as (_, given):
                count = model.update(**given)
    print(f"Updated {count:,} points.")


def delete(
    name: Name,
    connection: Connection,
    ids: Annotated[
        list[str] | None, typer.Argument(help="The points' ids.", show_default=False)
    ] = None,
    passing: Annotated[
        list[str] | None,
        flag("A filter: tenant=a,b or year>=2020. Can be repeated.", None, "--where"),
    ] = None,
) -> None:
    """Remove points by id, or those that pass a filter."""
    with connection.model(name) as model:
        where = parse_where(passing) if passing else None
        count = model.delete(_ids(ids, model.info()) if ids else None, where=where)
    print(f"Deleted {count:,}{f' of {len(ids):,}' if ids else ''} points.")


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
        *(pair for pair in (rows.kept or {}).items() if pair[0] not in (rows.tags or ())),
    ]
    vectors += list(rows.kept or ())
    if rows.sample_weight is not None:
        named.append((info.weight_name or "sample_weight", rows.sample_weight))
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
