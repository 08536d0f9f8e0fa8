"""Output files. Each is written as parts, which are joined once all are there."""

__lazy_modules__ = ["pyarrow.parquet"]

import json
import math
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from knnd._data.arrow import strings, to_arrow, word
from knnd._files.durable import replacing
from knnd.errors import InvalidInput
from knnd_cli.terminal import write_data

Columns = dict[str, Any]
"""Arrow arrays."""

_FORMULA = r"^[=+\-@\t\r]"
_HARMLESS = r"^([-+]|[-+]?[\d.,]+([eE][-+]?\d+)?)$"


def spread(name: str, array: Any, suffixes: Iterable[object] | None = None) -> Columns:
    """A NumPy array as one column, or as one for each of its own."""
    if array.ndim == 1:
        return {name: to_arrow(array)}
    numbered = suffixes if suffixes is not None else range(1, array.shape[1] + 1)
    return {
        f"{name}_{suffix}": to_arrow(column)
        for suffix, column in zip(numbered, array.swapaxes(0, 1), strict=True)
    }


def _spelled(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell)


def _csv_cells(column: Any, separator: str, alone: bool) -> Any:
    if isinstance(column.type, pa.BaseExtensionType) or "binary" in str(column.type):
        column = strings([_spelled(cell) for cell in column.to_pylist()])
    if pa.types.is_nested(column.type):
        column = strings(
            [json.dumps(cell, ensure_ascii=False, default=str) for cell in column.to_pylist()]
        )
    numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    cells = (
        pc.fill_null(column.cast(pa.string()), word(""))
        if column.null_count
        else column.cast(pa.string())
    )
    if numeric and not (alone and column.null_count):
        return cells
    # A spreadsheet would run such text as a formula. An apostrophe marks it as text.
    risky = pc.match_substring_regex(cells, _FORMULA)
    if pc.any(risky).as_py():
        risky = pc.and_not(risky, pc.match_substring_regex(cells, _HARMLESS))
        cells = pc.if_else(risky, pc.binary_join_element_wise(word("'"), cells, word("")), cells)
    special = pc.match_substring_regex(
        cells, f'[",;\\r\\n{re.escape(separator)}]' + ("|^$" if alone else "")
    )
    if not pc.any(special).as_py():
        return cells
    quoted = pc.binary_join_element_wise(
        word('"'), pc.replace_substring(cells, '"', '""'), word('"'), word("")
    )
    return pc.if_else(special, quoted, cells)


class Csv:
    separator = ","

    def _lines(self, columns: list[Any]) -> bytes:
        cells = [_csv_cells(column, self.separator, len(columns) == 1) for column in columns]
        lines = pc.binary_join_element_wise(*cells, word(self.separator))
        lines = pc.binary_join_element_wise(lines, word(""), word("\n"))
        ends = np.frombuffer(lines.buffers()[1] or bytes(4), np.int32)
        return bytes(lines.buffers()[2][ends[0] : ends[len(lines)]]) if len(lines) else b""

    def part(self, columns: Columns, first: bool) -> bytes:
        header = self._lines([strings([name]) for name in columns]) if first else b""
        return header + self._lines(list(columns.values()))

    def join(self, parts: Iterable[Path], out: BinaryIO) -> None:
        for part in parts:
            with part.open("rb") as file:
                shutil.copyfileobj(file, out)


class Tsv(Csv):
    separator = "\t"


class JsonLines(Csv):
    def part(self, columns: Columns, first: bool) -> bytes:
        encode = json.JSONEncoder(ensure_ascii=False, default=_spelled).encode
        lists = [
            [None if isinstance(v, float) and not math.isfinite(v) else v for v in c.to_pylist()]
            for c in columns.values()
        ]
        return "".join(
            encode(dict(zip(columns, row, strict=True))) + "\n" for row in zip(*lists, strict=True)
        ).encode()


class Parquet(Csv):
    def part(self, columns: Columns, first: bool) -> bytes:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_arrays(list(columns.values()), list(columns)), sink)
        return bytes(sink.getvalue())

    def join(self, parts: Iterable[Path], out: BinaryIO) -> None:
        parts = list(parts)
        filled = [part for part in parts if pq.read_metadata(part).num_rows] or parts[:1]
        try:
            schema = pa.unify_schemas(
                [pq.read_schema(part) for part in filled], promote_options="permissive"
            )
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InvalidInput(
                f"the kept columns differ in type from file to file: {error}"
            ) from None
        with pq.ParquetWriter(out, schema) as writer:
            for part in filled:
                writer.write_table(pq.ParquetFile(part).read().cast(schema))


_WRITERS = {
    ".csv": Csv,
    ".txt": Csv,
    "": Csv,
    ".tsv": Tsv,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".parquet": Parquet,
}


def writer_for(path: Path | None) -> Csv:
    ending = path.suffix.lower() if path else ""
    if ending not in _WRITERS:
        raise InvalidInput(f"cannot write {ending} files; use .csv, .tsv, .jsonl or .parquet")
    return _WRITERS[ending]()


def write_whole(columns: Columns, path: Path | None) -> None:
    """To a file that appears only when complete, or as CSV to standard output."""
    data = writer_for(path).part(columns, first=True)
    if path is None:
        write_data(data)
    else:
        with replacing(path) as draft:
            draft.write_bytes(data)
