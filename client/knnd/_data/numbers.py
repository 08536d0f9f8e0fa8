"""Numbers as people write them: with gaps, decimal commas, grouped digits and currency signs."""

import math
import re
from collections.abc import Iterable

from knnd.values import GAP_WORDS

FLAGS = {"true": True, "false": False}
MARKED = r"^\D{0,3}[\d\s.,']*[.,]\d+\S{0,5} ?\S?$"
"""Matches the cells that could show a decimal mark."""
_DRESSING = re.compile(r"^([-+]?)[$€£¥]\s*|\s*[%$€£¥]$")
_SPACED = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(\D|$))")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{}\d{{3}})+"


def _form(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:{_GROUPED.format(grouping)}|[-+]?\d+)"
    return re.compile(
        rf"(?:{whole}(?:\{decimal}\d*)?|[-+]?\{decimal}\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_FORMS = {".": _form(".", ","), ",": _form(",", ".")}
_SWAPS = {".": str.maketrans("", "", ","), ",": str.maketrans(",", ".", ".")}


class Ambiguous(ValueError):
    """A value that can be read in two ways. The message says which."""


def is_gap(text: str) -> bool:
    return text.strip().lower() in GAP_WORDS


def _bare(text: str) -> str:
    text = text.strip().replace("\u2212", "-")
    text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text
    return _SPACED.sub("", _DRESSING.sub(r"\1", text))


def number_of(text: str, decimal: str) -> float:
    """NaN unless it is a number with this decimal mark."""
    text = _bare(text)
    return float(text.translate(_SWAPS[decimal])) if _FORMS[decimal].fullmatch(text) else math.nan


def _marks(text: str) -> list[str]:
    text = _bare(text)
    return [mark for mark, form in _FORMS.items() if form.fullmatch(text)]


def decimal_mark(cells: Iterable[str]) -> tuple[str, str]:
    """The mark that most cells show, if any does; and a cell that needs one, such as 1,250."""
    shown, doubtful = {".": 0, ",": 0}, ""
    for text in cells:
        if len(marks := _marks(text)) == 1:
            shown[marks[0]] += 1
        elif marks and "," in text:
            doubtful = text
    return max(shown, key=shown.__getitem__) if any(shown.values()) else "", doubtful


def read_number(text: str, decimal: str = "") -> float:
    """A value that must be a number. `decimal` settles one that either mark would fit."""
    if len(marks := _marks(text)) == 2 and "," in text and not decimal:
        raise Ambiguous("could have a decimal comma or grouped thousands; say which with decimal")
    if marks:
        return number_of(text, decimal if decimal in marks else marks[0])
    return float(FLAGS.get(text.strip().lower(), text))
