"""Packs kept columns into a record for each row, and reads them back in their own types."""

import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.values import TIME, Column, Rows, Table, count_rows, missing, objects, take
from knnd_server.cancellation import check_cancelled
from knnd_server.models.tags import kind_of_values
from knnd_server.storage import HELD_BYTES, Kept, KeptFile
from knnd_server.storage.faults import file_errors
from knnd_server.workspace import claim

_VECTOR = "vector of "
_AT_ONCE = 1024  # rows
_NO_TIME = np.iinfo(np.int64).min
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().decode


def _kind(name: str, column: Column) -> str:
    if column.ndim > 1:
        return f"{_VECTOR}{column.shape[1]}"
    if column.dtype == np.uint64 and int(column.max(initial=0)) >= 2**63:
        raise InvalidInput(f"kept column {show(name)} holds an integer past int64")
    return kind_of_values(column) or ""


def _cells(column: Column) -> list[Any]:
    """As JSON holds them, with None for a gap. A time is microseconds since 1970."""
    cells: list[Any] = (column.view(np.int64) if column.dtype.kind == "M" else column).tolist()
    if column.dtype.kind in "fM" and column.ndim == 1:
        for at in np.flatnonzero(missing(column)).tolist():
            cells[at] = None
    return cells


def _record(values: Iterable[tuple[str, Any]]) -> bytes:
    return (_encode({name: cell for name, cell in values if cell is not None}) + "\n").encode()


def _records(table: Table) -> list[bytes]:
    rows = zip(*map(_cells, table.values()), strict=True)
    return [_record(zip(table, row, strict=True)) for row in rows]


def _parsed(kept: Kept) -> list[dict[str, Any]]:
    return _decode(f"[{b','.join(kept.records()).decode()}]")  # type: ignore[no-any-return]


def typed(cells: list[Any], kind: str) -> Column:
    """From values as `_cells` gives them."""
    if kind == "float":
        return np.array(cells, np.float64)
    if kind == "time":
        return np.array([_NO_TIME if c is None else c for c in cells], np.int64).view(TIME)
    if kind.startswith(_VECTOR):
        gap = [math.nan] * int(kind.removeprefix(_VECTOR))
        return np.array([cell or gap for cell in cells], np.float64).reshape(len(cells), len(gap))
    if kind in ("text", "") or None in cells:
        return objects(cells)
    return np.array(cells, np.bool_ if kind == "boolean" else np.int64)


def unpacked(kept: Kept, kinds: Mapping[str, str]) -> Table:
    """The columns that `kinds` names."""
    rows = _parsed(kept)
    return {name: typed([row.get(name) for row in rows], kind) for name, kind in kinds.items()}


def overlaid(old: Kept, new: Kept) -> Kept:
    """The new records, with the old ones' values in the columns that they do not name."""
    named, records = {name for name, _ in new.kinds}, []
    claim(old.stored_bytes + new.stored_bytes)
    for first in range(0, len(new), _AT_ONCE):
        span = slice(first, first + _AT_ONCE)
        for before, after in zip(_parsed(old[span]), _parsed(new[span]), strict=True):
            others = [pair for pair in before.items() if pair[0] not in named]
            records.append(_record([*others, *after.items()]))
    return Kept.of(records, tuple(dict.fromkeys([*old.kinds, *new.kinds])))


class Packer:
    """Packs one upload's kept columns as they arrive. Past a little, they go to a nameless file in
    the folder, if there is one.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._held, self._written = folder, 0, 0
        self._file: KeptFile | None = None

    def __call__(self, rows: Rows) -> Rows:
        if not (table := rows.kept):
            return rows if table is None else dataclasses.replace(rows, kept=None)
        kinds = tuple((name, _kind(name, column)) for name, column in table.items())
        parts: list[Kept] = []
        for first in range(0, max(count_rows(table), 1), _AT_ONCE):
            check_cancelled()
            records = _records(take(table, slice(first, first + _AT_ONCE)))
            parts.append(self._stored(records, Kept.of(records, kinds)))
        return dataclasses.replace(rows, kept=Kept.join(parts))

    def _stored(self, records: Sequence[bytes], kept: Kept) -> Kept:
        self._held += (size := kept.stored_bytes)
        if self._folder is None or self._held <= HELD_BYTES:
            return kept
        with file_errors(path := self._folder / "upload"):
            if self._file is None:
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    self._file = KeptFile(os.dup(file.fileno()), path)
            with open(self._file.descriptor, "ab", closefd=False) as file:
                file.write(b"".join(records))
        self._written += size
        return kept.moved(self._file, self._written - size)
