"""fit, tune, models, info, drop, copy, export, load, backup and recover."""

import time
import warnings
from pathlib import Path
from typing import Annotated

import typer

import knnd
from knnd.errors import show
from knnd_cli.files.rows import Roles, read_rows
from knnd_cli.flags import AsJson, Connection, CopyFlags, FileForm, FitFlags, Name, Replace, flag
from knnd_cli.terminal import figure, note, print_json, print_table, printable, progress

File = Annotated[str, typer.Argument(help="A data file; - is standard input.", show_default=False)]
_MOST_LISTED = 60


def _print_info(info: knnd.ModelInfo) -> None:
    facts: dict[str, object] = {"task": info.task, "points": info.count, "columns": info.dimensions}
    if info.classes is not None:
        facts["classes"] = (
            f"{len(info.classes):,}: "
            + ", ".join(map(str, info.classes[:8]))
            + (", ..." if len(info.classes) > 8 else "")
        )
    facts |= {
        name: getattr(info, name) for name in ("k", "weights", "metric", "scale", "index", "device")
    }
    if info.recall < 1:
        source = (
            f"{info.recall_samples:,} live queries" if info.recall_samples else "held-out points"
        )
        facts["recall"] = f"{info.recall:g} asked" + (
            f", {figure(info.measured_recall)} on {source}" if info.measured_recall else ""
        )
    if info.tags:
        facts["tags"] = ", ".join(info.tags)
    if info.kept:
        facts["kept"] = ", ".join(info.kept)
    facts |= {
        name: getattr(info, name) for name in ("guide", "groups", "order") if getattr(info, name)
    }
    if info.calibration_rows:
        facts["calibration"] = f"{info.calibration_rows:,} held-out rows"
    if tuning := info.tuning:
        facts["tuning"] = (
            f"{tuning.measure} {figure(tuning.before)} before and {figure(tuning.after)} after, "
            f"on {tuning.rows:,} rows that it never saw"
        )
    print_table(["", ""], facts.items())
    # Of very many columns, only the ones that are not plain numbers are worth a line.
    columns = [c for c in info.columns if len(info.columns) <= _MOST_LISTED or c.kind != "number"]
    if columns:
        print()
        print_table(
            ["column", "kind", "weight", "treatment"],
            ((c.name, c.kind, None if c.kind == "ignored" else c.weight, c.note) for c in columns),
        )
    for column in info.columns:
        if column.unseen:
            print(f"{column.unseen:,} queried rows had an unseen {printable(column.name)}")
    if len(columns) < len(info.columns):
        print(f"and {len(info.columns) - len(columns):,} columns of numbers")


def fit(
    name: Name,
    file: File,
    roles: Roles,
    flags: FitFlags,
    form: FileForm,
    connection: Connection,
    replace: Replace = False,
) -> None:
    """Fit a model on a file: with --classify, with --regress, or with neither, to search only."""
    start, options = time.perf_counter(), dict(vars(flags))
    with (
        read_rows(file, form, roles, None, options) as (points, given),
        connection.open(create=True) as client,
        progress("Tuning" if flags.tune else "Fitting"),
        warnings.catch_warnings(action="ignore", category=knnd.DataWarning),
    ):
        info = client.fit(name, points, replace=replace, **given, **options).info()
    print(f"Fitted {name} in {time.perf_counter() - start:.1f} s.\n")
    _print_info(info)
    for column in info.columns:
        if column.warning:
            note(f"knnd: warning: column {show(column.name)} {column.warning}")


def tune(
    name: Name,
    connection: Connection,
    k: Annotated[int | None, flag("Keep this k.", None, "--k", "-k")] = None,
    weights: Annotated[str | None, flag("Keep this weighting.")] = None,
    guide: Annotated[
        bool | None, flag("Whether to try a guide.", None, "--guide/--no-guide")
    ] = None,
    groups: Annotated[str | None, flag("A tag whose values are each judged as unseen.")] = None,
    order: Annotated[str | None, flag("A tag by which rows are judged on earlier ones.")] = None,
) -> None:
    """Tune a model again on the points that it holds now, while it serves."""
    start = time.perf_counter()
    with connection.model(name) as model, progress("Tuning"):
        info = model.tune(k=k, weights=weights, guide=guide, groups=groups, order=order)
    print(f"Tuned {name} in {time.perf_counter() - start:.1f} s.\n")
    _print_info(info)


def models(connection: Connection, as_json: AsJson = False) -> None:
    """List the models."""
    listed = []
    if connection.data_dir or not connection.is_absent:  # a new user's own directory has none
        with connection.open() as client:
            listed = client.models()
    if as_json:
        print_json(listed)
    else:
        rows = (
            (i.name, "damaged" if i.damage else i.task, i.count, i.dimensions, i.index, i.damage)
            for i in listed
        )
        print_table(["name", "task", "points", "columns", "index", ""], rows)


def info(name: Name, connection: Connection, as_json: AsJson = False) -> None:
    """Describe a model."""
    with connection.model(name) as model:
        (print_json if as_json else _print_info)(model.info())


def drop(name: Name, connection: Connection) -> None:
    """Remove a model and its files."""
    with connection.open() as client:
        client.drop(name)
    print(f"Dropped {name}.")


def copy(
    name: Name,
    new_name: Annotated[str, typer.Argument(help="The copy's name.", show_default=False)],
    flags: CopyFlags,
    connection: Connection,
    replace: Replace = False,
) -> None:
    """Copy a model. With --replace, the copy takes another's place in one step, under traffic."""
    with connection.model(name) as model, progress("Copying"):
        count = model.copy(new_name, replace=replace, **vars(flags)).info().count
    print(f"Copied {name} to {new_name}, with {count:,} points.")


def export(
    name: Name,
    file: Annotated[Path, typer.Argument(help="The file to write.", show_default=False)],
    connection: Connection,
) -> None:
    """Write one model to one file, which load restores on any machine."""
    with connection.model(name) as model, progress("Exporting"):
        model.export(file)
    print(f"Exported {name} to {printable(file)}.")


def load(
    file: Annotated[Path, typer.Argument(help="A file from export.", show_default=False)],
    flags: CopyFlags,
    connection: Connection,
    load_as: Annotated[
        str | None, flag("The model's name. Default: the one that it had.", None, "--name")
    ] = None,
    replace: Replace = False,
) -> None:
    """Make a model from a file that export wrote."""
    file.stat()  # before any data directory is made
    with connection.open(create=True) as client, progress("Loading"):
        info = client.load(file, load_as, replace=replace, **vars(flags)).info()
    print(f"Loaded {info.name}, with {info.count:,} points.")


def backup(
    directory: Annotated[Path, typer.Argument(help="A new directory.", show_default=False)],
    connection: Connection,
) -> None:
    """Copy every model, consistently, into a directory that can be served as it is."""
    with connection.open() as client, progress("Copying"):
        client.backup(directory)
    print(f"Backed up to {printable(directory)}.")


def recover(name: Name, connection: Connection) -> None:
    """Serve a model whose log is damaged, giving up the writes that the log has lost."""
    with connection.open() as client, progress("Recovering"):
        lost, count = client.recover(name), client.model(name).info().count
    print(f"{name} has {count:,} points. {lost:,} acknowledged commits were lost.")
