"""libsvm and svmlight files, read by scikit-learn: sparse points, and a column named `label`."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file

from knnd._data.arrow import to_arrow
from knnd._data.inputs import as_features
from knnd.errors import InvalidInput
from knnd.values import take
from knnd_cli.files.base import Batch, Source, batches_of_table
from knnd_cli.files.delimited import open_text
from knnd_cli.flags import FileForm


class Libsvm(Source):
    has_points = True

    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        with open_text(path, form.encoding) as (text, _):
            try:  # an index is its column as written, so that any two files agree
                self._matrix, labels = load_svmlight_file(text.buffer, zero_based=True)
            except (ValueError, OverflowError) as error:
                raise InvalidInput(f"it cannot be read as libsvm: {error}") from None
        whole = (np.abs(labels) < 2**53).all() and (labels == labels.round()).all()
        self._labels, self.names = labels.astype(np.int64) if whole else labels, ["label"]

    def expect_width(self, width: int) -> None:
        """Such a file does not state its width. A feature that no stored point has is dropped."""
        self._matrix.resize(self._matrix.shape[0], width)

    def batches(self) -> Iterator[Batch]:
        points = as_features(self._matrix)
        for batch in batches_of_table({"label": to_arrow(self._labels)}):
            batch.matrix = take(points, batch.numbers)
            yield batch
