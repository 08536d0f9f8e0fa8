"""Finds the rows that hold given ids, or given values of a tag."""

import numpy as np

from knnd.values import Array, Column


def _keys(values: Column) -> Array:
    """Strings go by their hashes: sorting a million strings would hold the GIL for seconds."""
    if values.dtype != object:
        return values
    return np.fromiter(map(hash, values.tolist()), np.int64, len(values))


class Lookup:
    """Over a column of int64 values, or of strings."""

    def __init__(self, column: Column) -> None:
        keys, self._column = _keys(column), column
        self._order = keys.argsort(kind="stable")
        self._keys = keys[self._order]

    def find(self, wanted: Column) -> Array:
        """The last row that holds each value, or -1."""
        keys, found = _keys(wanted), np.full(len(wanted), -1)
        pending, places = np.arange(len(wanted)), self._keys.searchsorted(keys, side="right")
        while len(pending) and len(self._keys):  # more than once only where two hashes collide
            alike = (places > 0) & (self._keys[places - 1] == keys[pending])
            pending, places = pending[alike], places[alike] - 1
            rows = self._order[places]
            same = self._column[rows] == wanted[pending]
            found[pending[same]] = rows[same]
            pending, places = pending[~same], places[~same]
        return found
