"""Turns the fields of a batch of records, from any file, into the values that the library takes."""

import collections
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnd._data.arrow import to_numpy, to_objects
from knnd._data.inputs import as_column
from knnd.errors import InvalidInput, show
from knnd.values import Array, Column, Features, missing
from knnd_cli.files import numbers
from knnd_cli.files.base import Batch, Source

NUMBER, WORD, GUESS = "number", "word", "guess"
_NEARLY_ALL = 0.9
_FEW_CATEGORIES = 12
_MEASURE = re.compile(r"[-+]?\d[\d.,]* ?([^\W\d]{1,8}(?:/\w{1,3})?|°[CF]?)")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def _trimmed(cells: Any) -> Any:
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
            filled = np.logical_or.reduce(
                [to_numpy(pc.binary_length(c), np.int32) for c in columns.values()]
            )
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
        return as_column(cells, f"column {show(name)}")

    def numbers(self, name: str) -> Column:
        if not self.source.textual:
            return self._vectors(name) if _is_list(self.batch.columns[name]) else self._typed(name)
        values, bad = numbers.read_numbers(self.batch.columns[name], self.source.decimal)
        self._fault(bad, name, "must hold numbers, not {}")
        return values

    def guessed(self, name: str) -> Column:
        """Numbers where the cells are numbers. Where only nearly all are, the others are faults."""
        cells = self.batch.columns[name]
        if not self.source.textual:
            return self._typed(name)
        values, bad = numbers.read_numbers(cells[:2000], self.source.decimal)
        if len(cells) > 2000 and bad.mean() < 0.5:
            values, bad = numbers.read_numbers(cells, self.source.decimal)
        good, odd = int((values == values).sum()), int(bad.sum())
        if odd and good < _NEARLY_ALL * (good + odd):
            strays = len(set(self.words(name)[: len(bad)][bad]))
            if not (
                good > odd
                and strays <= 2
                and len(np.unique(values[values == values])) > 2 * strays + 1
            ):
                return self._unless_measures(name)
        self._fault(
            bad, name, "holds numbers, but also {}; mend it, or pass --categorical or --ignore"
        )
        return values

    def _unless_measures(self, name: str) -> Column:
        """The words. Many different numbers with one unit are not categories, and are refused."""
        words = self.words(name)
        distinct = set(words[:2000]) - {None}
        units = collections.Counter(m[1] for word in distinct if (m := _MEASURE.fullmatch(word)))
        if max(units.values(), default=0) > max(_NEARLY_ALL * len(distinct), _FEW_CATEGORIES):
            advice = "holds numbers with a unit, such as {}; remove it, or pass --categorical"
            self._fault(~missing(words), name, advice)
        return words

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
        if not self.source.textual or kind == "text":
            return words
        cells = self.batch.columns[name]
        whole = to_numpy(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,18})$"), bool)
        gaps = numbers.is_gap(cells)
        if kind == "boolean":
            flags = np.array([(word or "").lower() for word in words])
            self._fault(
                ~gaps & ~np.isin(flags, ["true", "false"]), name, "must hold true or false, not {}"
            )
            return as_column(np.where(gaps, None, flags == "true"), name)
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

    def _vectors(self, name: str) -> Array:
        cells = self.batch.columns[name]
        try:
            if self.source.textual:
                return np.array(list(map(json.loads, cells.to_pylist())), np.float64)
            sizes, flat = set(pc.list_value_length(cells).unique().to_pylist()), cells.flatten()
            return np.asarray(flat).reshape(len(cells), *(sizes or [0]))
        except ValueError, TypeError:
            raise self.source.refusal(
                f"column {show(name)} must hold lists of numbers, all of one length"
            ) from None

    def features(self, kinds: dict[str, str]) -> Features:
        """The points, from these columns. A lone column of lists is an array."""
        if self.batch.matrix is not None:
            return self.batch.matrix
        if len(kinds) == 1:
            cells = self.batch.columns[name := next(iter(kinds))]
            if _is_list(cells) or (
                self.source.textual
                and len(cells)
                and re.fullmatch(r"\[[-\d.,eE+ ]+\]", cells[0].as_py())
            ):
                return self._vectors(name)
        self.settle_decimal([name for name, kind in kinds.items() if kind != WORD])
        readers = {NUMBER: self.numbers, WORD: self.words, GUESS: self.guessed}
        return {name: readers[kind](name) for name, kind in kinds.items()}
