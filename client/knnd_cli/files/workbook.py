"""Excel and OpenDocument workbooks."""

import functools
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import python_calamine

from knnd._data.arrow import strings
from knnd.errors import InvalidInput, show_all
from knnd_cli.files.base import BATCH_ROWS, Batch, Source, as_cell
from knnd_cli.files.layout import find_layout, is_blank
from knnd_cli.flags import FileForm

_VISIBLE = python_calamine.SheetVisibleEnum.Visible


def _as_cell(cell: Any) -> str:
    """An error stays, as it would in a CSV file."""
    return cell.value if isinstance(cell, python_calamine.CellError) else as_cell(cell)


class Workbook(Source):
    textual = True

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        try:
            with path.open("rb") as file:
                book = python_calamine.CalamineWorkbook.from_filelike(file)
            sheet = functools.partial(book.get_sheet_by_name, load_merged_cells=False)
            visible = (own.name for own in book.sheets_metadata if own.visible == _VISIBLE)
            filled = [form.sheet] if form.sheet else [n for n in visible if sheet(n).height]
            if not filled and not any(sheet(name).height for name in book.sheet_names):
                raise InvalidInput("there are no rows in it")
            if len(filled) != 1:
                raise InvalidInput(
                    f"choose a sheet with --sheet; it has {show_all(book.sheet_names)}"
                )
            cells = sheet(filled[0]).to_python(skip_empty_area=False, preserve_errors=True)
        except python_calamine.CalamineError as error:
            raise InvalidInput(f"it cannot be read as a workbook: {error}") from None
        numbered = itertools.islice(
            enumerate(([*map(_as_cell, row)] for row in cells), 1), form.skip_rows, None
        )
        records = [record for record in numbered if not is_blank(record[1])]
        layout = find_layout(records[:400], form, expected)
        self.names, self._records = layout.names, [r for r in records if r[0] >= layout.first_line]
        self.decimal = "."

    def batches(self) -> Iterator[Batch]:
        for first in range(0, max(len(self._records), 1), BATCH_ROWS):
            some = self._records[first : first + BATCH_ROWS]
            columns = {
                name: strings([cells[at] for _, cells in some])
                for at, name in enumerate(self.names)
            }
            yield Batch(
                columns,
                np.array([line - 1 for line, _ in some], np.int64),
                first / max(len(self._records), 1),
            )
