"""evaluate, plot, calibrate, suspects and condense."""

__lazy_modules__ = ["knnd_cli.reports.pages", "knnd_cli.reports"]

import contextlib
from pathlib import Path
from typing import Annotated

import typer

import knnd
from knnd.values import Features, take
from knnd_cli.commands.models import File
from knnd_cli.commands.points import OutputFile
from knnd_cli.files.rows import Roles, read_rows
from knnd_cli.files.writing import spread, write_whole
from knnd_cli.flags import AsJson, Connection, FileForm, Name, Replace, flag, listed
from knnd_cli.reports import charts, maps, tables
from knnd_cli.reports.pages import evaluation_page
from knnd_cli.terminal import note, print_json, print_table, printable, progress

Report = Annotated[Path | None, flag("Also write a self-contained HTML page.")]


def _examples(
    model: knnd.Model, result: knnd.Evaluation, given: Features | None, most: int
) -> tables.Table | None:
    if not (found := result.mistakes):
        return None
    points = None
    if given is not None and found.rows is not None:
        points = take(given, found.rows)
    else:
        with contextlib.suppress(knnd.NotFound):  # one may have been deleted since
            stored = model.get(found.ids)
            points = stored.kept or stored.points if len(stored) == len(found) else None
    return tables.mistakes(found, points, most)


def evaluate(
    name: Name,
    roles: Roles,
    form: FileForm,
    connection: Connection,
    file: Annotated[
        str | None,
        typer.Argument(help="Rows with known answers. Default: leave-one-out.", show_default=False),
    ] = None,
    max_k: Annotated[int, flag("How far to follow the error against k.", show_default=False)] = 0,
    baselines: Annotated[
        bool, flag("Compare with scikit-learn's other learners.", None, "--baselines")
    ] = False,
    as_json: AsJson = False,
    report: Report = None,
) -> None:
    """Measure a model's error, at its own settings and at every other k."""
    with connection.model(name) as model:
        info, points = model.info(), None
        if file is None:
            with progress("Evaluating"):
                result = model.evaluate(max_k=max_k, baselines=baselines)
        else:
            with (
                read_rows(file, form, Roles(roles.classify, roles.regress), info) as (
                    points,
                    given,
                ),
                progress("Evaluating"),
            ):
                result = model.evaluate(points, max_k=max_k, baselines=baselines, **given)
        if report:
            evaluation_page(model, info, result, _examples(model, result, points, 150), report)
        examples = _examples(model, result, points, 15)
    if as_json:
        print_json(result)
        return
    for table in tables.evaluation(result, 30, examples):
        print(f"{printable(table.title)}\n")
        print_table(table.headings, table.rows)
        print()
    for text in result.notes:
        print(printable(text))


def plot(
    name: Name,
    connection: Connection,
    kind: Annotated[
        str, flag("regions, density, k, confusion, precision, residuals or weights.")
    ] = "regions",
    output: Annotated[
        Path | None,
        flag("A .png, .svg or .pdf file. Default: NAME-KIND.png.", None, "--output", "-o"),
    ] = None,
    k: Annotated[
        int | None,
        flag("For regions. At 1, the Voronoi cells are drawn.", None, "--k", "-k", min=1),
    ] = None,
    columns: Annotated[
        list[str] | None, flag("Two columns to draw. Default: a projection.")
    ] = None,
) -> None:
    """Draw a picture of a model."""
    evaluated = {"k": charts.error_against_k, "confusion": charts.confusion}
    evaluated |= {"precision": charts.precision, "residuals": charts.residuals}
    kinds = ("regions", "density", *evaluated, "weights")
    if kind not in kinds:
        raise knnd.InvalidInput(f"--kind takes one of {', '.join(kinds)}, not {kind!r}")
    with connection.model(name) as model, progress("Drawing"):
        info = model.info()
        if kind == "weights":
            figure = charts.column_weights(info)
        elif kind in evaluated:
            figure = evaluated[kind](model.evaluate())
        else:
            plane = maps.Plane.of(model, info, listed(columns))
            figure = (
                maps.density(plane)
                if kind == "density" or info.task == "search"
                else maps.regions(plane, k or info.k)
            )
    path = output or Path(f"{name}-{kind}.png")
    charts.save(figure, path)
    print(f"Wrote {printable(path)}.")


def calibrate(name: Name, file: File, roles: Roles, form: FileForm, connection: Connection) -> None:
    """Have sets, intervals, precision and novelty rest on held-out rows, not on leave-one-out."""
    answers = Roles(roles.classify, roles.regress, tags=roles.tags)
    with (
        connection.model(name) as model,
        read_rows(file, form, answers, model.info(), stored=True) as (points, given),
    ):
        model.calibrate(
            points, **{n: given[n] for n in given.keys() & {"labels", "targets", "tags"}}
        )
    print(f"Calibrated {name}.")


def suspects(
    name: Name,
    connection: Connection,
    k: Annotated[
        int | None, flag("How many neighbours vote. Default: 7.", None, "--k", "-k")
    ] = None,
    output: OutputFile = None,
) -> None:
    """List the points that are probably mislabelled, the most doubtful first."""
    with connection.model(name) as model, progress("Searching"):
        found = model.suspects(k)
    fields = {
        "id": found.ids,
        "label": found.labels,
        "suggested": found.suggested,
        "share": found.shares,
    }
    write_whole({title: spread(title, values)[title] for title, values in fields.items()}, output)
    note(f"{len(found):,} suspects.")


def condense(
    name: Name,
    new_name: Annotated[str, typer.Argument(help="The smaller model's name.", show_default=False)],
    connection: Connection,
    replace: Replace = False,
) -> None:
    """Make a smaller model from only the points that the decisions need."""
    with connection.model(name) as model, progress("Condensing"):
        small = model.condense(new_name, replace=replace)
        kept, info = small.condensation, small.info()
    print(
        f"{new_name} keeps {kept.rows_kept:,} of {kept.rows_before:,} rows "
        f"({kept.rows_kept / kept.rows_before:.1%}), with k={info.k} and {info.weights} weights."
    )
    print(
        f"Accuracy on {kept.rows_tested:,} held-out rows: {kept.accuracy_before:.2%} before, "
        f"{kept.accuracy_after:.2%} after."
    )
