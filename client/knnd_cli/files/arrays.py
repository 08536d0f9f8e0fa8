"""NumPy files."""

import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from knnd._data.arrow import to_arrow
from knnd.errors import InvalidInput, show, show_all
from knnd.values import Array
from knnd_cli.files.base import BATCH_BYTES, BATCH_ROWS, Batch, Source
from knnd_cli.flags import FileForm


def _points_name(arrays: dict[str, Array], features: str | None, expected: Collection[str]) -> str:
    others = [name for name in arrays if name not in expected]
    found = (
        [features] if features else [n for n in others if arrays[n].ndim == 2 or len(others) == 1]
    )
    if len(found) != 1 or found[0] not in arrays:
        raise InvalidInput(f"name the array of points with --features; it has {show_all(arrays)}")
    return found[0]


class Arrays(Source):
    """An .npy file, or an .npz file whose other arrays stand as columns beside the points."""

    has_points = True

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        arrays: dict[str, Array] = {}
        try:
            loaded = np.load(path, mmap_mode="r")
            if not isinstance(loaded, np.ndarray):
                with loaded as file:
                    arrays = dict(file)
        except ValueError, EOFError, zipfile.BadZipFile:
            raise InvalidInput(
                "it is not a NumPy file of plain arrays; pickled objects are not read"
            ) from None
        self._points = (
            loaded
            if isinstance(loaded, np.ndarray)
            else arrays.pop(_points_name(arrays, form.features, expected))
        )
        if self._points.ndim == 0:
            raise InvalidInput("it holds one value, not rows")
        self._shapes = {name: array.shape for name, array in arrays.items()}
        self._columns = {
            name: array
            for name, array in arrays.items()
            if array.shape[:1] == self._points.shape[:1] and (array.ndim == 1 or name in expected)
        }
        self.names = list(self._columns)

    def find(self, column: str) -> str:
        if column in self._shapes and column not in self._columns:
            raise self.refusal(
                f"the points have the shape {self._points.shape}, but {show(column)} has "
                f"{self._shapes[column]}"
            )
        return super().find(column)

    def batches(self) -> Iterator[Batch]:
        count = len(self._points)
        step = max(min(8 * BATCH_BYTES // max(self._points[:1].nbytes, 1), 4 * BATCH_ROWS), 1)
        for first in range(0, max(count, 1), step):
            rows = slice(first, first + step)
            columns = {name: _as_arrow(array[rows]) for name, array in self._columns.items()}
            yield Batch(
                columns,
                np.arange(first, min(first + step, count)),
                first / max(count, 1),
                np.asarray(self._points[rows]),
            )

    def place(self, number: int) -> str:
        return f"row {number}"


def _as_arrow(array: Array) -> Any:
    array = (
        array.astype(str)
        if array.dtype.kind == "S"
        else array.astype(array.dtype.newbyteorder("="))
    )
    if array.ndim == 1 or array[:1].size == 1:
        return to_arrow(array.ravel())
    return to_arrow(array.reshape(len(array), int(np.prod(array.shape[1:]))))
