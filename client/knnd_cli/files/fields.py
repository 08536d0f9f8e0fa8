"""Turns the fields of a batch of records, from any file, into the values that the library takes.

Only numbers are read here, since the file shows their decimal mark. The server reads all other
strings, as it does for any caller.
"""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnd._data.arrow import to_column, to_floats, to_numpy, to_objects
from knnd._data.inputs import as_column
from knnd.errors import InvalidInput, show
from knnd.values import Array, Column, Features, missing
from knnd_cli.files import numbers
from knnd_cli.files.base import Batch, Source

NUMBER, UNNAMED, WORD, GUESS = "number", "unnamed number", "word", "guess"
_SAMPLE = 2000
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def _trimmed(cells: Any) -> Any:
    # Most columns hold no space, control character or quote, nor a byte past ASCII.
    if np.frombuffer(cells.buffers()[2] or b"", np.int8).min(initial=127) > ord('"'):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(
        pc.starts_with(cells, '"')
    ).as_py():  # a space before the quote hid it from the reader
        cells = pc.replace_substring_regex(cells, r'^"\s*([^"]*?)\s*"$', r"\1")
    return cells


def _is_list(column: Any) -> bool:
    return bool(
        pa.types.is_list(column.type)
        or pa.types.is_fixed_size_list(column.type)
        or pa.types.is_large_list(column.type)
    )


class Fields:
    """One batch, less its blank rows. Fields that cannot be read are noted in `faults`, by row."""

    def __init__(self, source: Source, batch: Batch, kept: Collection[str]) -> None:
        self.source, self.faults, self.blank_rows = source, dict[int, str](), 0
        columns = {name: batch.columns[name] for name in kept}
        if source.textual:
            columns = {name: _trimmed(column) for name, column in columns.items()}
        self.batch = Batch(columns, batch.numbers, batch.done, batch.matrix, batch.broken)
        if source.textual and columns:
            filled = np.zeros(len(batch), np.bool_)
            for cells in columns.values():
                if not filled.all():
                    filled |= to_numpy(pc.binary_length(cells), np.int32) > 0
            self.blank_rows = len(batch) - int(filled.sum())
            self.batch = self.batch.take(np.flatnonzero(filled)) if self.blank_rows else self.batch

    def place(self, row: int) -> str:
        return self.source.place(int(self.batch.numbers[row]))

    def located(self, refusal: InvalidInput, first_row: int = 0) -> InvalidInput:
        """The server's refusal, with its row named as the file's reader would name it."""

        def place(match: re.Match[str]) -> str:
            row = first_row + int(match[1])
            return self.place(row) if row < len(self.batch) else match[0]

        text = re.sub(r"\brow (\d+)", place, str(refusal), count=1)
        return refusal if text == str(refusal) else self.source.refusal(text)

    def stop_at_faults(self, hint: str = "") -> None:
        for place, fault in self.batch.broken[:1]:
            raise self.source.refusal(f"{place}: {fault}{hint}")
        for row in sorted(self.faults)[:1]:
            raise self.source.refusal(f"{self.place(row)}: {self.faults[row]}{hint}")

    def _fault(self, rows: Array, name: str, text: str) -> None:
        cells = self.batch.columns[name]
        for row in np.flatnonzero(rows).tolist():
            self.faults.setdefault(
                row, f"column {show(name)} {text.replace('{}', show(cells[row].as_py()))}"
            )

    def settle_decimal(self, names: Collection[str]) -> None:
        if self.source.textual and self.source.decimal is None:
            try:
                self.source.decimal = numbers.decimal_mark(
                    self.batch.columns[name] for name in names
                )
            except InvalidInput as refusal:
                raise self.source.refusal(str(refusal)) from None

    def words(self, name: str) -> Column:
        """As typed. Only an empty cell is missing, so the country NA stays."""
        cells = self.batch.columns[name]
        if not self.source.textual:
            return self._typed(name)
        words = to_objects(cells)
        words[to_numpy(pc.binary_length(cells), np.int32) == 0] = None
        return words

    def _typed(self, name: str) -> Column:
        cells = self.batch.columns[name]
        cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            return to_objects(cells)
        if pa.types.is_integer(cells.type) and not cells.null_count:
            return to_numpy(cells, np.dtype(str(cells.type)).type)
        if pa.types.is_floating(cells.type):
            return to_floats(cells)
        if _is_list(cells) and len(cells) and pa.types.is_floating(cells.type.value_type):
            sizes, flat = pc.list_value_length(cells).unique().to_pylist(), cells.flatten()
            if len(sizes) == 1 and sizes[0] and sizes[0] > 1 and not flat.null_count:
                return to_column(flat).reshape(len(cells), -1)
        return as_column(cells, f"column {show(name)}", in_table=True)

    def numbers(self, name: str) -> Column:
        if not self.source.textual:
            return self._typed(name)
        values, bad = numbers.read_numbers(self.batch.columns[name], self.source.decimal, True)
        self._fault(bad, name, "must hold numbers, not {}")
        return values

    def guessed(self, name: str) -> Column:
        """Numbers if every cell is one or a gap, and otherwise the words."""
        cells = self.batch.columns[name]
        if self.source.textual and name not in self.source.strings:
            for some in (cells[:_SAMPLE], cells):
                values, bad = numbers.read_numbers(some, self.source.decimal)
                if bad.any():
                    break
                if len(some) == len(cells):
                    return values
        return self.words(name)

    def refuse_total_row(self) -> None:
        """A spreadsheet's closing sums would be stored as one wild point."""
        for name, cells in self.batch.columns.items() if self.source.textual else ():
            last = cells[-1] if len(cells) > 2 else None
            if (
                last
                and _TOTAL.fullmatch(last.as_py())
                and pc.sum(pc.equal(cells, last)).as_py() == 1
            ):
                rows = np.arange(len(cells)) == len(cells) - 1
                self._fault(rows, name, "says {}, so this looks like a row of sums; remove it")

    def exact(self, name: str, kind: str | None = None) -> Column:
        """A label, an id or a tag: whole numbers where each is written as one, and otherwise as
        typed.
        """
        words = self.words(name)
        if not self.source.textual or kind == "text" or (not kind and name in self.source.strings):
            return words
        cells = self.batch.columns[name]
        whole = to_numpy(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,18})$"), bool)
        gaps = numbers.is_gap(cells)
        if kind == "time":
            return words
        if kind == "boolean":
            flags = np.array([(word or "").lower() for word in words])
            self._fault(
                ~gaps & ~np.isin(flags, ["true", "false", "1", "0"]),
                name,
                "must hold true or false, not {}",
            )
            return as_column(np.where(gaps, None, np.isin(flags, ["true", "1"])), name)  # type: ignore[call-overload]
        if (
            (whole | gaps).all()
            and (whole.any() or kind)
            and all(abs(int(w)) < 2**63 for w in set(words[whole]))
        ):
            return as_column(
                [None if gap else int(word) for word, gap in zip(words, gaps, strict=True)], name
            )
        return words if kind is None else self.numbers(name)

    def required(self, column: Column, name: str) -> Column:
        gaps = np.asarray(missing(column).any(axis=tuple(range(1, column.ndim))))
        self._fault(gaps, name, "has no value")
        return column

    def holds_lists(self, name: str) -> bool:
        """Of labels. In CSV, [0, 10] may be one label for a range, so numbers do not count."""
        cells = self.batch.columns[name]
        if not self.source.textual:
            return _is_list(cells)
        start = r"^\[" if name in self.source.lists else r"""^\[\s*["'\]]"""
        lists = to_numpy(pc.match_substring_regex(cells, start + "|^$"), bool)
        return bool(lists.all() and to_numpy(pc.binary_length(cells), np.int32).any())

    def _holds_vectors(self, name: str) -> bool:
        cells = self.batch.columns[name]
        if self.source.textual:
            return bool(pc.any(pc.match_substring_regex(cells[:20], r"^\[\s*[-+.\d]")).as_py())
        return _is_list(cells)

    def features(self, kinds: dict[str, str]) -> Features:
        """The points, from these columns."""
        if self.batch.matrix is not None:
            return self.batch.matrix
        # A model of unnamed numbers takes a column of vectors in their place.
        if set(kinds.values()) == {UNNAMED} and (found := list(filter(self._holds_vectors, kinds))):
            return {name: self.words(name) for name in found}
        self.settle_decimal([name for name, kind in kinds.items() if kind != WORD])
        readers = {WORD: self.words, GUESS: self.guessed}
        return {name: readers.get(kind, self.numbers)(name) for name, kind in kinds.items()}
