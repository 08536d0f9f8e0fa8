"""Parquet files."""

__lazy_modules__ = ["pyarrow.parquet"]

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from knnd_cli.files.base import BATCH_BYTES, BATCH_ROWS, Batch, Source
from knnd_cli.flags import FileForm


class Parquet(Source):
    def __init__(self, path: Path, form: FileForm, expected: Collection[str]) -> None:
        self._file = pq.ParquetFile(path.open("rb"), pre_buffer=False, buffer_size=BATCH_BYTES)
        self.names = [
            name for name in self._file.schema_arrow.names if not name.startswith("__index_level_")
        ]
        schema = self._file.schema_arrow
        # pandas writes categories that are numbers as plain numbers, and notes what they were.
        noted = (schema.pandas_metadata or {}).get("columns", ())
        self.categorical = {own.name for own in schema if pa.types.is_dictionary(own.type)} | {
            own.get("field_name") for own in noted if own.get("pandas_type") == "categorical"
        }
        self.groups = list(range(self._file.num_row_groups))
        """The row groups to read."""

    def batches(self) -> Iterator[Batch]:
        sizes = [self._file.metadata.row_group(group) for group in range(self._file.num_row_groups)]
        total = sum(size.num_rows for size in sizes)
        count = sum(s.num_rows for s in sizes[: min(self.groups, default=0)])
        rows = max(
            min(
                8 * BATCH_BYTES * total // max(sum(s.total_byte_size for s in sizes), 1), BATCH_ROWS
            ),
            1,
        )
        start = count
        for batch in self._file.iter_batches(rows, self.groups, self.names, use_threads=False):
            count += len(batch)
            yield Batch(
                dict(zip(self.names, batch.columns, strict=True)),
                np.arange(count - len(batch), count),
                count / total,
            )
        if count == start:
            empty = self._file.schema_arrow.empty_table()
            yield Batch({name: empty[name].combine_chunks() for name in self.names}, np.arange(0))
