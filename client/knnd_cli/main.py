"""Gathers the commands, and turns failures into one line and an exit status."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import typer

import knnd
from knnd_cli.commands import insight, loadtest, models, points, scoring, serving
from knnd_cli.flags import expanded
from knnd_cli.terminal import printable

COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Start here": [serving.demo, serving.serve, models.fit, scoring.predict],
    "Models": [models.models, models.info, models.drop, models.backup, serving.health],
    "Points": [scoring.neighbors, points.upsert, points.delete, points.get, points.compact],
    "Know a model": [
        insight.evaluate,
        loadtest.loadtest,
        insight.plot,
        insight.calibrate,
        insight.suspects,
        insight.condense,
    ],
}
# What says where and how to work can come from the environment. What says what to do cannot.
_NOT_FROM_VARIABLES = {"help", "output", "report", "rejects", "replace", "restart"}


def build() -> Any:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback(invoke_without_command=True)
    def root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
        """k-nearest-neighbour classification, regression and search, exact and fast."""
        if version:
            print(knnd.__version__)
            raise typer.Exit

    wanted = sys.argv[1:2]
    known = [command.__name__ for commands in COMMANDS.values() for command in commands]
    for panel, commands in COMMANDS.items():
        for command in commands:
            # Building every command would take a noticeable part of a quick one's time.
            if wanted == [command.__name__] or not set(wanted) & set(known):
                app.command(rich_help_panel=panel)(expanded(command))
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():
        for parameter in command.params:
            if parameter.param_type_name == "option" and parameter.name not in _NOT_FROM_VARIABLES:
                parameter.envvar = "KNND_" + parameter.opts[0].lstrip("-").replace("-", "_").upper()
    return group


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # for a locale that cannot show every label
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="knnd: %(message)s")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as errors anyway
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    try:
        build()(prog_name="knnd")
    except (knnd.Error, OSError) as error:
        plain = isinstance(error, OSError) and error.strerror
        text = f"{error.filename or 'input or output'}: {error.strerror}" if plain else str(error)  # type: ignore[union-attr]
        sys.exit(f"knnd: {printable(text)}")
