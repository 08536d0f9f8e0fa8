"""Parquet, JSON Lines, workbooks and NumPy files."""

import datetime
import functools
import itertools
import json
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show, show_all
from knnd.values import Array
from knnd_cli.files.arrow import strings, to_arrow
from knnd_cli.files.base import BATCH_BYTES, Batch, Source
from knnd_cli.flags import FileForm

_ROWS = 16_384


class Parquet(Source):
    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        import pyarrow.parquet

        self._file = pyarrow.parquet.ParquetFile(
            path.open("rb"), pre_buffer=False, buffer_size=BATCH_BYTES
        )
        self.names = [
            name for name in self._file.schema_arrow.names if not name.startswith("__index_level_")
        ]
        self.groups = list(range(self._file.num_row_groups))
        """The row groups to read."""

    def batches(self) -> Iterator[Batch]:
        sizes = [self._file.metadata.row_group(group) for group in range(self._file.num_row_groups)]
        total = sum(size.num_rows for size in sizes)
        count = sum(s.num_rows for s in sizes[: min(self.groups, default=0)])
        rows = max(
            min(8 * BATCH_BYTES * total // max(sum(s.total_byte_size for s in sizes), 1), _ROWS), 1
        )
        start = count
        for batch in self._file.iter_batches(rows, self.groups, self.names, use_threads=False):
            count += len(batch)
            yield Batch(
                dict(zip(self.names, batch.columns, strict=True)),
                np.arange(count - len(batch), count),
                count / total,
            )
        if count == start:
            empty = self._file.schema_arrow.empty_table()
            yield Batch({name: empty[name].combine_chunks() for name in self.names}, np.arange(0))


def _spelled(cell: Any) -> str:
    """A typed cell as it would stand in a CSV file."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, list):
        return f"[{','.join(map(_spelled, cell))}]"
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return (
        ""
        if cell is None
        else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    )


class JsonLines(Source):
    textual, decimal = True, "."

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        self._path, self._encoding = path, form.encoding
        self.names = list(dict.fromkeys(name for _, row, _ in self._rows() if row for name in row))

    def _rows(self) -> Iterator[tuple[int, dict[str, Any] | None, float]]:
        from knnd_cli.files.delimited import open_text

        size = max(self._path.stat().st_size, 1)
        decode = json.JSONDecoder(parse_float=str, parse_int=str).decode
        with open_text(self._path, self._encoding) as (text, raw):
            for number, line in enumerate(text):
                if line.strip():
                    try:
                        row = decode(line)
                    except (ValueError, RecursionError):
                        row = None
                    yield number, row if isinstance(row, dict) else None, raw.tell() / size

    def place(self, number: int) -> str:
        return f"line {number + 1}"

    def batches(self) -> Iterator[Batch]:
        rows = self._rows()
        for turn in itertools.count():
            some = list(itertools.islice(rows, _ROWS // 4))
            if turn and not some:
                return
            good = {number: row for number, row, _ in some if row is not None}
            yield Batch(
                {
                    name: strings([_spelled(row.get(name)) for row in good.values()])
                    for name in self.names
                },
                np.array(list(good), np.int64),
                some[-1][2] if some else 1.0,
                broken=[
                    (self.place(n), "it is not a JSON object") for n, row, _ in some if row is None
                ],
            )


class Workbook(Source):
    textual = True

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        import python_calamine

        from knnd_cli.files.layout import find_layout, is_blank

        try:
            with path.open("rb") as file:
                book = python_calamine.CalamineWorkbook.from_filelike(file)
            sheet = functools.partial(book.get_sheet_by_name, load_merged_cells=False)
            filled = (
                [form.sheet] if form.sheet else [n for n in book.sheet_names if sheet(n).height]
            )
            if len(filled) != 1:
                raise InvalidInput(
                    f"choose a sheet with --sheet; it has {show_all(book.sheet_names)}"
                )
            cells = sheet(filled[0]).to_python(skip_empty_area=False)
        except python_calamine.CalamineError as error:
            raise InvalidInput(f"it cannot be read as a workbook: {error}") from None
        numbered = itertools.islice(
            enumerate(([*map(_spelled, row)] for row in cells), 1), form.skip_rows, None
        )
        records = [record for record in numbered if not is_blank(record[1])]
        layout = find_layout(records[:400], form, expected)
        self.names, self._records = layout.names, [r for r in records if r[0] >= layout.first_line]
        self.decimal = "."

    def batches(self) -> Iterator[Batch]:
        for first in range(0, max(len(self._records), 1), _ROWS):
            some = self._records[first : first + _ROWS]
            columns = {
                name: strings([cells[at] for _, cells in some])
                for at, name in enumerate(self.names)
            }
            yield Batch(
                columns,
                np.array([line - 1 for line, _ in some], np.int64),
                first / max(len(self._records), 1),
            )


def _points_name(arrays: dict[str, Array], features: str | None, expected: Collection[str]) -> str:
    others = [name for name in arrays if name not in expected]
    found = (
        [features] if features else [n for n in others if arrays[n].ndim == 2 or len(others) == 1]
    )
    if len(found) != 1 or found[0] not in arrays:
        raise InvalidInput(f"name the array of points with --features; it has {show_all(arrays)}")
    return found[0]


class Arrays(Source):
    """An .npy file, or an .npz file whose other arrays stand as columns beside the points."""

    has_points = True

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        arrays: dict[str, Array] = {}
        try:
            loaded = np.load(path, mmap_mode="r")
            if not isinstance(loaded, np.ndarray):
                with loaded as file:
                    arrays = dict(file)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise InvalidInput(
                "it is not a NumPy file of plain arrays; pickled objects are not read"
            ) from None
        self._points = (
            loaded
            if isinstance(loaded, np.ndarray)
            else arrays.pop(_points_name(arrays, form.features, expected))
        )
        if self._points.ndim == 0:
            raise InvalidInput("it holds one value, not rows")
        self._shapes = {name: array.shape for name, array in arrays.items()}
        self._columns = {
            name: array
            for name, array in arrays.items()
            if array.shape[:1] == self._points.shape[:1] and (array.ndim == 1 or name in expected)
        }
        self.names = list(self._columns)

    def find(self, column: str) -> str:
        if column in self._shapes and column not in self._columns:
            raise self.refusal(
                f"the points have the shape {self._points.shape}, but {show(column)} has "
                f"{self._shapes[column]}"
            )
        return super().find(column)

    def batches(self) -> Iterator[Batch]:
        count = len(self._points)
        step = max(min(8 * BATCH_BYTES // max(self._points[:1].nbytes, 1), 4 * _ROWS), 1)
        for first in range(0, max(count, 1), step):
            rows = slice(first, first + step)
            columns = {name: _as_arrow(array[rows]) for name, array in self._columns.items()}
            yield Batch(
                columns,
                np.arange(first, min(first + step, count)),
                first / max(count, 1),
                np.asarray(self._points[rows]),
            )

    def place(self, number: int) -> str:
        return f"row {number}"


def _as_arrow(array: Array) -> Any:
    import pyarrow as pa

    array = (
        array.astype(str)
        if array.dtype.kind == "S"
        else array.astype(array.dtype.newbyteorder("="))
    )
    if array.ndim == 1 or array[:1].size == 1:
        return to_arrow(array.ravel())
    return pa.FixedSizeListArray.from_arrays(to_arrow(array.ravel()), int(np.prod(array.shape[1:])))
