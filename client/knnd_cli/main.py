"""Gathers the commands, and turns failures into one line and an exit status."""

__lazy_modules__ = ["knnd_cli.flags", "knnd_cli.terminal"]

import ctypes
import importlib
import io
import logging
import os
import signal
import sys
from typing import Any

import typer

import knnd
from knnd_cli.flags import expanded
from knnd_cli.terminal import printable

# For each panel of the help: its commands, and the module of `knnd_cli.commands` that has each.
COMMANDS = {
    "Start here": {"demo": "serving", "serve": "serving", "fit": "models", "predict": "scoring"},
    "Models": dict.fromkeys(
        ["models", "info", "tune", "drop", "copy", "export", "load", "backup", "recover"], "models"
    )
    | {"health": "serving"},
    "Points": {"neighbors": "scoring"}
    | dict.fromkeys(["upsert", "update", "delete", "get", "compact"], "points"),
    "Know a model": {"evaluate": "insight", "loadtest": "loadtest"}
    | dict.fromkeys(["plot", "calibrate", "suspects", "condense"], "insight"),
}
# What says where and how to work can come from the environment. What says what to do cannot.
_NOT_FROM_VARIABLES = {"help", "output", "report", "rejects", "replace", "restart"}
_NOT_FROM_VARIABLES |= {
    "kept",
    "passing",
    "chosen",
    "label",
    "target",
    "weight",
    "values",
    "load_as",
}


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


def build() -> Any:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback(invoke_without_command=True)
    def root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
        """k-nearest-neighbour classification, regression and search, exact and fast."""
        if version:
            print(knnd.__version__)
            raise typer.Exit

    # Importing and building every command would take a large part of a quick one's time.
    first = sys.argv[1] if len(sys.argv) > 1 else ""
    only_one = first == "--version" or any(first in names for names in COMMANDS.values())
    for panel, modules in COMMANDS.items():
        for name, module in modules.items():
            if name == first or not only_one:
                command = getattr(importlib.import_module(f"knnd_cli.commands.{module}"), name)
                app.command(rich_help_panel=panel)(expanded(command))
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():
        for parameter in command.params:
            if parameter.param_type_name == "option" and parameter.name not in _NOT_FROM_VARIABLES:
                parameter.envvar = "KNND_" + parameter.opts[0].lstrip("-").replace("-", "_").upper()
    return group


def _tune_malloc() -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # With an arena for each of many threads, freed messages would pile up as resident memory.
        # With lower thresholds, each batch would map and clear its working memory anew.
        arena_max, mmap_threshold, trim_threshold = -8, -3, -1
        mallopt(arena_max, 2)
        mallopt(mmap_threshold, 20 << 20)
        mallopt(trim_threshold, 64 << 20)


def run() -> None:
    _tune_malloc()
    os.environ["KNND_PROGRESS"] = "0"  # the commands draw their own
    if isinstance(sys.stdout, io.TextIOWrapper):  # for a locale that cannot show every label
        sys.stdout.reconfigure(errors="backslashreplace")
    (handler := logging.StreamHandler()).setFormatter(_Printable("knnd: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("knnd_server.service.compile_notice").setLevel(logging.INFO)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as errors anyway
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    try:
        build()(prog_name="knnd")
    except (knnd.Error, OSError) as error:
        plain = isinstance(error, OSError) and error.strerror
        text = f"{error.filename or 'input or output'}: {error.strerror}" if plain else str(error)  # type: ignore[union-attr]
        sys.exit(f"knnd: {printable(text)}")
