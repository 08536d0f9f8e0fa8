"""Rows and plain arrays as Arrow record batches, and those as IPC bytes."""

import json
import math
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from knnd._data.arrow import to_arrow, to_column
from knnd.values import Array, Rows, Sparse

# Where each field of `Rows` is stored: in a column, or if it is a table, in columns with a prefix.
_COLUMNS = {"ids": "id", "labels": "label", "targets": "target", "points": "point"}
_PREFIXES = {"tags": "tag:", "points": "column:"}


def _lists(offsets: Array, values: Array) -> Any:
    return pa.LargeListArray.from_arrays(to_arrow(offsets.astype(np.int64)), to_arrow(values))


def _batch(columns: dict[str, Any], metadata: dict[str, Any]) -> Any:
    notes = {"knnd": json.dumps(metadata)}
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns), metadata=notes)


def _columns(batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return columns, json.loads(batch.schema.metadata[b"knnd"])


def write_batch(batch: Any, sink: Any) -> None:
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)


def batch_bytes(batch: Any) -> bytes:
    write_batch(batch, sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())


def read_batch(data: Any) -> Any:
    """A batch that shares the memory of `data`."""
    return pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)


def rows_to_batch(rows: Rows, sequence: Array) -> Any:
    columns, metadata = {"sequence": to_arrow(sequence)}, {}
    for field, value in vars(rows).items():
        if isinstance(value, dict):
            columns |= {
                _PREFIXES[field] + n: to_arrow(c, dictionary=True) for n, c in value.items()
            }
        elif isinstance(value, Sparse):
            columns["sparse_columns"] = _lists(value.offsets, value.columns)
            columns["sparse_values"] = _lists(value.offsets, value.values)
            metadata["width"] = value.width
        elif value is not None:
            columns[_COLUMNS[field]] = to_arrow(value, dictionary=True)
    return _batch(columns, metadata)


def batch_to_rows(batch: Any) -> tuple[Rows, Array]:
    """The rows and their sequence numbers. Where points were not read, the numbers stand in."""
    columns, metadata = _columns(batch)
    sequence = to_column(columns["sequence"])

    def read(field: str) -> Any:
        if _COLUMNS.get(field) in columns:
            return to_column(columns[_COLUMNS[field]])
        prefix = _PREFIXES.get(field)
        names = [name for name in columns if prefix and name.startswith(prefix)]
        return {name.partition(":")[2]: to_column(columns[name]) for name in names} or None

    if "sparse_columns" in columns:
        entries, values = columns["sparse_columns"], columns["sparse_values"]
        offsets, places, numbers = map(to_column, (entries.offsets, entries.values, values.values))
        points: Any = Sparse(offsets, places, numbers, metadata["width"])
    else:
        points = sequence if (found := read("points")) is None else found
    others = {field: read(field) for field in _COLUMNS | _PREFIXES if field != "points"}
    return Rows(points, **others), sequence


def read_without_points(file: BinaryIO) -> tuple[Rows, Array, Rows]:
    """As `batch_to_rows`, reading no points. Also gives no rows, with points in their true form."""
    schema, skipped = (
        pa.ipc.open_file(file).schema,
        (_COLUMNS["points"], _PREFIXES["points"], "sparse_"),
    )
    wanted = [at for at, name in enumerate(schema.names) if not name.startswith(skipped)]
    reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=wanted))
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
    return *batch_to_rows(reader.get_batch(0)), batch_to_rows(empty)[0]


def arrays_to_batch(arrays: dict[str, Array], key: str) -> Any:
    """Arrays of any shapes, as one row of lists."""
    columns = {n: _lists(np.array([0, a.size]), a.reshape(-1)) for n, a in arrays.items()}
    return _batch(columns, {"key": key, "shapes": {n: a.shape for n, a in arrays.items()}})


def batch_to_arrays(batch: Any) -> tuple[dict[str, Array], str]:
    columns, metadata = _columns(batch)
    arrays = {
        name: to_column(columns[name].values)[: math.prod(shape)].reshape(shape)
        for name, shape in metadata["shapes"].items()
    }
    return arrays, metadata["key"]
