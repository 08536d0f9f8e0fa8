"""Numbers as people write them: with gaps, decimal commas, grouped digits and currency signs."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnd._data.arrow import strings, to_arrow, to_floats, to_numpy
from knnd.errors import InvalidInput, show
from knnd.values import GAP_WORDS, Array

_DRESSING = re.compile(r"^([-+]?)[$€£¥]\s*|\s*[%$€£¥]$")
_SPACED = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(\D|$))")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{}\d{{3}})+"


def _form(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:{_GROUPED.format(grouping)}|[-+]?\d+)"
    return re.compile(
        rf"(?:{whole}(?:\{decimal}\d*)?|[-+]?\{decimal}\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def _bare(text: str) -> str:
    text = text.replace("\u2212", "-")
    text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text
    return _SPACED.sub("", _DRESSING.sub(r"\1", text))


def decimal_mark(columns: Iterable[Any]) -> str | None:
    """What a file's trimmed cells show its decimal mark to be.

    None where it would change nothing.
    """
    shown = {".": 0, ",": 0}
    doubtful = None
    for column in columns:
        marked = column.filter(
            pc.match_substring_regex(column, r"^\D{0,3}[\d\s.,']*[.,]\d+\S{0,5} ?\S?$")
        )
        for text in map(_bare, marked[:500].to_pylist()):
            fits = [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
            if len(fits) == 1:
                shown[fits[0]] += 1
            elif fits and "," in text:
                doubtful = text
    if any(shown.values()):
        return max(shown, key=shown.__getitem__)
    if doubtful:
        raise InvalidInput(
            f"{show(doubtful)} could have a decimal comma or grouped thousands; pass --decimal , "
            "or --decimal ."
        )
    return None


def is_gap(cells: Any) -> Array:
    return to_numpy(pc.is_in(pc.utf8_lower(cells), value_set=strings(sorted(GAP_WORDS))), bool)


def plain_numbers(cells: Any, decimal: str | None) -> Array | None:
    """The quick way, for a column of nothing but plainly written numbers."""
    try:
        if decimal == ",":
            if pc.any(pc.match_substring(cells, ".")).as_py():
                return None
            cells = pc.replace_substring(cells, ",", ".")
        return to_floats(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def read_numbers(cells: Any, decimal: str | None) -> tuple[Array, Array]:
    """From trimmed strings: float64 values with NaN for a gap, and where a cell is neither."""
    values, bad = plain_numbers(cells, decimal), np.zeros(len(cells), np.bool_)
    if values is not None:
        return values, bad
    values, present = np.full(len(cells), np.nan), ~is_gap(cells)
    cells = cells.filter(to_arrow(present))
    if (found := plain_numbers(cells, decimal)) is None:
        mark, coded = decimal or ".", cells.dictionary_encode()
        bare = [_bare(text) for text in coded.dictionary.to_pylist()]
        swaps = str.maketrans({",": ""} if mark == "." else {".": "", ",": "."})
        numbers = [
            float(text.translate(swaps)) if _FORMS[mark].fullmatch(text) else np.nan
            for text in bare
        ]
        found = np.array(numbers)[to_numpy(coded.indices, np.int32)]
        bad[present] = np.isnan(found)
    values[present] = found
    return values, bad
