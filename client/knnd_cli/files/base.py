"""What every kind of input file looks like to the rest of the commands."""

import datetime
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from knnd._data.arrow import to_arrow
from knnd._data.names import match_name
from knnd.errors import InvalidInput, show, show_all
from knnd.values import Array, Sparse

BATCH_BYTES, BATCH_ROWS = 2 << 20, 16_384


@dataclass
class Batch:
    """Consecutive rows. Fields of text files are strings as typed; other files keep their types."""

    columns: dict[str, Any]
    """Arrow arrays."""
    numbers: Array
    """Each row's position among the file's rows, for `Source.place`."""
    done: float = 0.0
    """The share of the file that has been read."""
    matrix: Array | Sparse | None = None
    """The points, where the file holds them as an array."""
    broken: list[tuple[str, str]] = field(default_factory=list)
    """Lines with the wrong number of values: the place of each, and what is wrong."""

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Array) -> Batch:
        places = to_arrow(rows)
        columns = {name: column.take(places) for name, column in self.columns.items()}
        matrix = None if self.matrix is None else self.matrix[rows]
        return Batch(columns, self.numbers[rows], self.done, matrix, self.broken)


class Source(ABC):
    title: str
    """The file's name, for messages."""
    names: list[str]
    textual = False
    """Whether its cells are all strings, whose types must be worked out."""
    decimal: str | None = None
    has_points = False
    """Whether it holds the points as an array, apart from its named columns."""
    strings: Collection[str] = ()
    """Of a textual file, the columns that it declares to hold strings."""
    lists: Collection[str] = ()
    """Likewise those that hold lists."""
    categorical: Collection[str] = ()
    """The columns that it declares to hold categories."""

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """At least one, and the same ones each time."""

    def expect_width(self, width: int) -> None:  # noqa: B027
        """Tells a file of sparse points how wide the model's are."""

    def place(self, number: int) -> str:
        """Where a row is, in the terms of whoever opens the file."""
        return f"row {number + 1}"

    def refusal(self, text: str) -> InvalidInput:
        return InvalidInput(f"{self.title}: {text}")

    def find(self, column: str) -> str:
        """A column by its name, its position from 1, or `last`."""
        if (name := match_name(column, self.names)) is not None:
            return name
        if self.names and column.lower() in ("last", "-1"):
            return self.names[-1]
        if column.isdecimal() and 1 <= int(column) <= len(self.names):
            return self.names[int(column) - 1]
        hint = "positions count from 1, and " if column.isdecimal() else ""
        raise self.refusal(
            f"there is no column {show(column)}; {hint}it has "
            f"{show_all(self.names, 20) or 'only points'}"
        )


def batches_of_table(columns: dict[str, Any]) -> Iterator[Batch]:
    """Of Arrow arrays that are all in memory."""
    count = len(next(iter(columns.values()), ()))
    for first in range(0, max(count, 1), BATCH_ROWS):
        last = min(first + BATCH_ROWS, count)
        some = {name: column[first:last] for name, column in columns.items()}
        yield Batch(some, np.arange(first, last), first / max(count, 1))


def as_cell(cell: Any) -> str:
    """A typed cell as it would stand in a CSV file."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, list) and any(type(each) is str for each in cell):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, list):
        return f"[{', '.join('nan' if each is None else as_cell(each) for each in cell)}]"
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return (
        ""
        if cell is None
        else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    )
