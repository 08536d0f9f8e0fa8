"""What people read: tables, notes and progress bars. Users' text is never taken for markup."""

__lazy_modules__ = ["rich.console", "rich.markup", "rich.progress"]

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn


def printable(value: object) -> str:
    """With control characters spelled out, so that they cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def write_data(data: bytes) -> None:
    """Writes lines of CSV to standard output: as they are, unless that is a terminal."""
    if sys.stdout.isatty():
        data = "\n".join(map(printable, data.decode(errors="replace").split("\n"))).encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def figure(value: object) -> str:
    if isinstance(value, float | np.floating):
        return (
            ""
            if math.isnan(value)
            else f"{value:,.0f}"
            if 1000 <= abs(float(value)) < 1e15
            else f"{value:.4g}"
        )
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def abridged(value: Any, most: int = 48) -> str:
    """Any cell, on one line."""
    if isinstance(value, np.ndarray | list):
        text = f"[{', '.join(map(abridged, value[:8]))}]"
    elif isinstance(value, np.datetime64):
        text = "" if np.isnat(value) else np.datetime_as_string(value, "auto")
    else:
        text = " ".join(figure(value).split()) if type(value) is not int else str(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def table_lines(
    headings: Sequence[str], rows: Iterable[Sequence[object]], indent: str = ""
) -> list[str]:
    cells = [[printable(figure(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in cells)
    return [indent + line.rstrip() for line in lines][not any(headings) :]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(headings, rows):
        print(line)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    text = json.dumps(_plain(value), indent=2, ensure_ascii=False, default=str)
    if sys.stdout.isatty():  # JSON itself escapes only the first 32 control characters
        text = "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
    print(text)


@contextlib.contextmanager
def progress(
    title: str, total: float | None = None, shown: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with how much is done. Shows nothing unless on a terminal.

    Without `shown`, it also stays away from a terminal that results are going to.
    """
    if not (sys.stderr.isatty() and (shown or not sys.stdout.isatty())):
        yield lambda done: None
        return
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(escape(printable(title)), total=total)
        yield lambda done: bar.update(task, completed=done)
