"""The library's reading of numbers, over whole Arrow columns of trimmed strings."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnd._data import numbers
from knnd._data.arrow import strings, to_arrow, to_floats, to_numpy
from knnd.errors import InvalidInput, show
from knnd.values import GAP_WORDS, Array


def _marked(column: Any) -> list[str]:
    if not any(pc.any(pc.match_substring(column, mark)).as_py() for mark in ".,"):
        return []
    return column.filter(pc.match_substring_regex(column, numbers.MARKED))[:500].to_pylist()  # type: ignore[no-any-return]


def decimal_mark(columns: Iterable[Any]) -> str | None:
    """What a file's cells show its decimal mark to be. None where it would change nothing."""
    mark, doubtful = numbers.decimal_mark(itertools.chain.from_iterable(map(_marked, columns)))
    if doubtful and not mark:
        raise InvalidInput(
            f"{show(doubtful)} could have a decimal comma or grouped thousands; pass --decimal , "
            "or --decimal ."
        )
    return mark or None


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


def read_numbers(cells: Any, decimal: str | None, flags: bool = False) -> tuple[Array, Array]:
    """float64 values with NaN for a gap, and where a cell is neither.

    With `flags`, true and false count as 1 and 0.
    """
    values, bad = plain_numbers(cells, decimal), np.zeros(len(cells), np.bool_)
    if values is not None:
        return values, bad
    values, present = np.full(len(cells), np.nan), ~is_gap(cells)
    cells = cells.filter(to_arrow(present))
    if (found := plain_numbers(cells, decimal)) is None:
        coded, known = cells.dictionary_encode(), numbers.FLAGS if flags else {}
        distinct = [
            known.get(text.lower(), numbers.number_of(text, decimal or "."))
            for text in coded.dictionary.to_pylist()
        ]
        found = np.array(distinct, np.float64)[to_numpy(coded.indices, np.int32)]
        bad[present] = np.isnan(found)
    values[present] = found
    return values, bad
