"""JSON files: an object on each line, or one list of objects."""

import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from knnd._data.arrow import strings
from knnd.errors import InvalidInput
from knnd_cli.files.base import BATCH_ROWS, Batch, Source, as_cell
from knnd_cli.files.delimited import open_text
from knnd_cli.flags import FileForm


class _Number(str):
    """As it was written."""


_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number)


class JsonLines(Source):
    textual, decimal = True, "."

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        self._path, self._encoding = path, form.encoding
        with open_text(path, form.encoding) as (text, _):
            self._listed = text.read(4096).lstrip().startswith("[")
        kinds = dict.fromkeys(
            (name, type(cell)) for _, row, _ in self._rows() if row for name, cell in row.items()
        )
        self.names = list(dict.fromkeys(name for name, _ in kinds))
        self.lists = {name for name, kind in kinds if kind is list}
        self.strings = {name for name, kind in kinds if kind is str} - {
            name for name, kind in kinds if kind not in (str, type(None))
        }

    def _rows(self) -> Iterator[tuple[int, dict[str, Any] | None, float]]:
        size = max(self._path.stat().st_size, 1)
        with open_text(self._path, self._encoding) as (text, raw):
            if self._listed:
                try:
                    rows = _DECODER.decode(text.read())
                except (json.JSONDecodeError, RecursionError) as error:
                    raise InvalidInput(f"it is not one JSON list of objects: {error}") from None
                for number, row in enumerate(rows):
                    yield number, row if isinstance(row, dict) else None, number / len(rows)
            for number, line in enumerate(text):
                if line.strip():
                    try:
                        row = _DECODER.decode(line)
                    except ValueError, RecursionError:
                        row = None
                    yield number, row if isinstance(row, dict) else None, raw.tell() / size

    def place(self, number: int) -> str:
        return f"{'record' if self._listed else 'line'} {number + 1}"

    def batches(self) -> Iterator[Batch]:
        rows = self._rows()
        for turn in itertools.count():
            some = list(itertools.islice(rows, BATCH_ROWS // 4))
            if turn and not some:
                return
            good = {number: row for number, row, _ in some if row is not None}
            yield Batch(
                {
                    name: strings([as_cell(row.get(name)) for row in good.values()])
                    for name in self.names
                },
                np.array(list(good), np.int64),
                some[-1][2] if some else 1.0,
                broken=[
                    (self.place(n), "it is not a JSON object") for n, row, _ in some if row is None
                ],
            )
