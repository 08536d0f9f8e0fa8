"""Weka's ARFF files, read by SciPy."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.io.arff

from knnd.errors import InvalidInput
from knnd_cli.files.base import Batch, Source, batches_of_table
from knnd_cli.files.delimited import open_text
from knnd_cli.flags import FileForm


def _as_arrow(column: Any) -> Any:
    if column.dtype.kind == "S":
        return pa.array([None if cell == b"?" else cell.decode() for cell in column], pa.string())
    return pa.array(column.astype("datetime64[us]") if column.dtype.kind == "M" else column)


class Arff(Source):
    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        with open_text(path, form.encoding) as (text, _):
            try:
                rows, header = scipy.io.arff.loadarff(text)
            except UnicodeDecodeError:
                raise
            except (ValueError, OSError, NotImplementedError, StopIteration, IndexError) as error:
                raise InvalidInput(
                    f"it cannot be read as ARFF ({error or 'it ends too soon'}); string "
                    "attributes, sparse rows and values outside ASCII are not read, so use CSV"
                ) from None
        self._columns = {name: _as_arrow(np.ascontiguousarray(rows[name])) for name in header}
        self.names = list(self._columns)
        self.categorical = [name for name in header if header[name][0] == "nominal"]

    def batches(self) -> Iterator[Batch]:
        return batches_of_table(self._columns)
