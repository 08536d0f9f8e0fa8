"""CSV and its kin.

Python's csv module finds the layout and line numbers, and pyarrow reads the bulk.

pyarrow is told everything and left to guess nothing, since its guesses, like other readers', lose
data.
"""

__lazy_modules__ = ["lzma"]

import collections
import contextlib
import csv
import io
import itertools
import lzma
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from knnd.errors import InvalidInput, show
from knnd_cli.files.base import BATCH_BYTES, Batch, Source
from knnd_cli.files.layout import Record, find_layout, is_blank, is_numeric, usual_width
from knnd_cli.flags import FileForm

_SEPARATORS = ("\t", ";", "|", ",", " ")  # the likelier to be meant, the earlier
_SAMPLE_LINES = 400
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
csv.field_size_limit(BATCH_BYTES)


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[tuple[io.TextIOWrapper, Any]]:
    """The file's text, and the raw file, whose position shows progress."""
    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(path.open("rb"))
        raw, suffix = stream, path.suffix.lower()
        if suffix == ".xz":
            stream = stack.enter_context(lzma.open(raw))
        elif suffix in _COMPRESSED:
            stream = stack.enter_context(pa.CompressedInputStream(raw, _COMPRESSED[suffix]))
        try:
            yield (
                io.TextIOWrapper(
                    stream, "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
                ),
                raw,
            )
        except UnicodeError:
            raise InvalidInput(
                f"it is not {encoding} text; name its encoding with --encoding"
            ) from None
        except LookupError as error:
            if type(error) is not LookupError:
                raise
            raise InvalidInput(f"there is no encoding named {show(encoding)}") from None


def _records(
    lines: Any, separator: str, first_line: int = 1, strict: bool = False, quoted: bool = True
) -> Iterator[Record]:
    """All but empty lines."""
    lines = (line.strip() + "\n" for line in lines) if separator == " " else lines
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=separator == " ",
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = first_line
    try:
        for cells in reader:
            if cells:
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InvalidInput(
            f"line {line} has a quote that is not properly closed ({error})"
        ) from None


def _has_line_break(cells: Any) -> bool:
    return b"\n" in bytes(cells.buffers()[2] or b"")


def _quotes_close(lines: Iterable[str], whole: bool = True) -> bool:
    """Whether quotes wrap values. Many programs write TSV with none, and a quote is then text."""
    try:
        collections.deque(csv.reader(lines, delimiter="\t", strict=True), 0)
    except csv.Error as error:
        return not whole and "end of data" in str(error) and len([*lines]) == _SAMPLE_LINES
    return True


def _lined_up(records: list[Record], width: int) -> bool:
    """Whether spaces part the columns of a table, and not the words of one column of text."""
    if any(map(str.isdigit, records[-1][1][0])):
        return True
    body = [cells for _, cells in records[1:] if len(cells) == width]
    numeric = sum(map(is_numeric, zip(*body, strict=True)))
    even = len(body) >= 0.95 * (len(records) - 1)
    return even and numeric >= (1 if len(records[0][1]) == width else width / 2)


def _separator(lines: list[str], form: FileForm) -> str:
    if form.separator:
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(form.separator, form.separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
            raise InvalidInput(
                f"--separator takes one ASCII character, or tab, not {show(separator)}"
            )
        return separator
    best, best_share = ",", 0.7
    for separator in _SEPARATORS:
        quoted = separator != "\t" or _quotes_close(lines, whole=False)
        records = [r for r in _records(lines, separator, quoted=quoted) if not is_blank(r[1])]
        if records:
            # The later rows count, since titles above a small table would outvote it.
            width, share = usual_width(records[len(records) // 3 :])
            if width > 1 and all(len(cells) == width for _, cells in records):
                share += (
                    0.06  # it parts the header too, so it is not within the cells of one column
                )
            prose = separator == " " and (best_share > 0.7 or not _lined_up(records, width))
            if width > 1 and share > best_share + (0.05 if best_share > 0.7 else 0) and not prose:
                best, best_share = separator, share
    return best


class Delimited(Source):
    textual = True

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        self._path, self._encoding, skipped = path, form.encoding, form.skip_rows or 0
        with open_text(path, form.encoding) as (text, _):
            lines = list(itertools.islice(text, skipped, skipped + _SAMPLE_LINES))
        if "\0" in "".join(lines[:5]):
            raise InvalidInput(
                "it is not plain text; check --format, or name its encoding with --encoding"
            )
        self._separator = _separator(lines, form)
        self._quoted = self._separator != "\t" or self._quotes_close(skipped)
        records = [r for r in self._records(lines, skipped + 1) if not is_blank(r[1])]
        layout = find_layout(
            records[:-1] if len(lines) == _SAMPLE_LINES and len(records) > 2 else records,
            form,
            expected,
        )
        self.names, self._first_line = layout.names, layout.first_line
        self._cursor: tuple[int, Iterator[int]] = 0, self._lines()
        self._lock = threading.Lock()

    def _quotes_close(self, skipped: int) -> bool:
        with open_text(self._path, self._encoding) as (text, _):
            if not any('"' in some for some in iter(lambda: text.read(BATCH_BYTES), "")):
                return True
        with open_text(self._path, self._encoding) as (text, _):
            return _quotes_close(itertools.islice(text, skipped, None))

    def _records(self, lines: Any, first_line: int, strict: bool = False) -> Iterator[Record]:
        return _records(lines, self._separator, first_line, strict, self._quoted)

    @contextlib.contextmanager
    def _data(self) -> Iterator[tuple[io.TextIOWrapper, Any]]:
        with open_text(self._path, self._encoding) as (text, raw):
            for _ in itertools.islice(text, self._first_line - 1):
                pass
            yield text, raw

    def _lines(self) -> Iterator[int]:
        """The line of each row that has the right number of values."""
        with self._data() as (text, _):
            for line, cells in self._records(text, self._first_line):
                if len(cells) == len(self.names):
                    yield line

    def place(self, number: int) -> str:
        """Reads the file again up to that row, carrying on from the last time where it can."""
        with self._lock:
            passed, lines = self._cursor if number >= self._cursor[0] else (0, self._lines())
            self._cursor = number + 1, lines
            return f"line {next(itertools.islice(lines, number - passed, None))}"

    def _parse(self, text: str) -> tuple[list[Any], bool]:
        """The columns of the rows that have the right number of values, and whether any has not."""
        if self._separator == " ":  # columns lined up with runs of spaces
            text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
        data, uneven = (text + "\n").encode(), []

        def skip(row: Any) -> str:
            uneven.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data), column_names=self.names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                quote_char='"' if self._quoted else False,
                newlines_in_values=True,
                invalid_row_handler=skip,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(self.names, pa.string()), check_utf8=False
            ),
        )
        return [column.combine_chunks() for column in table.columns], bool(uneven)

    def _inspect(
        self, text: str, rest: io.TextIOWrapper, line: int
    ) -> tuple[str, list[tuple[str, str]]]:
        """The slow, strict way: the text carried on to the end of its last row, and its uneven
        lines.
        """
        own, extra, broken = io.StringIO(text), list[str](), []

        def lines() -> Iterator[str]:
            yield from own
            for more in rest:
                extra.append(more)
                yield more

        for number, cells in self._records(lines(), line, strict=True):
            if len(cells) != len(self.names) and not is_blank(cells):
                shown = show(self._separator.join(cells))
                broken.append(
                    (
                        f"line {number}",
                        f"it has {len(cells)} values, not {len(self.names)}: {shown}",
                    )
                )
            if own.tell() == len(text):
                break
        return text + "".join(extra), broken

    def batches(self) -> Iterator[Batch]:
        count, line, size = 0, self._first_line, max(self._path.stat().st_size, 1)
        with self._data() as (rest, raw):
            while (text := rest.read(BATCH_BYTES) + rest.readline()) or line == self._first_line:
                (columns, uneven), broken = self._parse(text), list[tuple[str, str]]()
                # A value with a line break may go on past this text, or be a stray quote that has
                # swallowed the rows after it.
                if uneven or ('"' in text and any(map(_has_line_break, columns))):
                    text, broken = self._inspect(text, rest, line)
                    columns, _ = self._parse(text)
                numbers = count + np.arange(len(columns[0]))
                yield Batch(
                    dict(zip(self.names, columns, strict=True)),
                    numbers,
                    raw.tell() / size,
                    broken=broken,
                )
                count, line = count + len(numbers), line + max(text.count("\n"), 1)
