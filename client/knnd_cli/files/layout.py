"""Finds the table in a file's first rows: where it starts, and what its columns are called."""

import collections
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from knnd._data.names import match_name
from knnd.errors import InvalidInput, show
from knnd.values import GAP_WORDS
from knnd_cli.flags import FileForm

Record = tuple[int, list[str]]
"""The line that a row starts on, counted from 1, and its cells."""
_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]?\s?-?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%$€£)]?")
_MOST_TITLES = 30


@dataclass(frozen=True)
class Layout:
    first_line: int
    """Of the data."""
    names: list[str]


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_numeric(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if cell.strip().lower() not in GAP_WORDS]
    return sum(map(_is_number, present)) > len(present) / 2


def usual_width(records: Sequence[Record]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    widths = collections.Counter(len(cells) for _, cells in records)
    width = max(widths, key=lambda each: (widths[each], each))
    return width, widths[width] / len(records)


def _without_titles(records: list[Record], width: int, form: FileForm) -> list[Record]:
    """A title fills fewer cells than the header below it.

    Only a header can vouch for passing it over.
    """
    if form.skip_rows is not None or form.header is False:
        return records
    typical = sorted(_filled(cells) for _, cells in records)[len(records) // 2]
    for at, (_, cells) in enumerate(records[:_MOST_TITLES]):
        if len(cells) >= width - 1 and _filled(cells) >= min(
            max(2, typical - 1, (typical + 1) // 2), typical
        ):
            if at and _has_header(records[at:], width, ()) is False:
                if any(
                    len(title) == width and any(map(_is_number, title)) for _, title in records[:at]
                ):
                    return records
                raise InvalidInput(
                    f"line {records[0][0]} may be a title or a short row; if a title, pass "
                    "--skip-rows"
                )
            return records[at:]
    return records


def _has_header(records: list[Record], width: int, expected: Collection[str]) -> bool | None:
    """None where the rows do not show."""
    first = [cell.strip() for cell in records[0][1]]
    if any(match_name(name, first) for name in expected if not name.isdecimal()):
        return True
    body = [cells for _, cells in records[1:] if len(cells) == width]
    columns = list(zip(first, zip(*body, strict=True), strict=False))
    numeric = [head for head, cells in columns if is_numeric(cells)]
    if any(not _is_number(head) and head.lower() not in GAP_WORDS for head in numeric):
        return True
    if len(numeric) > 2 and list(filter(None, numeric)) == [
        str(n) for n in range(len(list(filter(None, numeric))))
    ]:
        return True  # as pandas writes an array
    words = [
        (head, [cell.strip() for cell in cells])
        for head, cells in columns
        if head and not is_numeric(cells)
    ]
    if any(head in cells for head, cells in words):
        return False
    categories = any(len(set(cells)) <= len(cells) / 4 for _, cells in words)
    if numeric or (not body and any(map(_is_number, first))):
        return None if categories else False  # years over the columns, or a rare first category
    return True if categories or not body else None


def _names(header: list[str], body: list[list[str]], width: int) -> list[str]:
    header = [" ".join(cell.split()) for cell in header]
    while len(header) > width and not header[-1]:
        header.pop()
    if len(header) == width - 1:  # rows end in a separator, or begin with R's row names
        header = [*header, ""] if all(not cells[-1].strip() for cells in body) else ["", *header]
    if len(header) != width:
        raise InvalidInput(
            f"the header has {len(header)} names but the rows have {width} values; "
            "check --separator and --skip-rows"
        )
    for name, count in collections.Counter(filter(None, header)).items():
        if count > 1:
            raise InvalidInput(f"two columns are named {show(name)}")
    return [name or f"unnamed {at}" for at, name in enumerate(header, 1)]


def find_layout(records: list[Record], form: FileForm, expected: Collection[str]) -> Layout:
    """From the first records that are not blank. `expected` names columns that should be there."""
    if not records:
        raise InvalidInput("there are no rows in it")
    width = usual_width(records[len(records) > 1 :])[0]
    records = _without_titles(records, width, form)
    header = form.header
    if header is None and expected and all(re.fullmatch(r"column\d+", name) for name in expected):
        header = _has_header(records, width, expected) or False
    if header is None and (header := _has_header(records, width, expected)) is None:
        raise InvalidInput(
            f"cannot tell whether line {records[0][0]} names the columns; pass --header or "
            "--no-header"
        )
    if not header:
        return Layout(records[0][0], [f"column{at}" for at in range(1, width + 1)])
    names = _names(records[0][1], [cells for _, cells in records[1:] if len(cells) == width], width)
    return Layout(records[1][0] if len(records) > 1 else 2**31, names)
