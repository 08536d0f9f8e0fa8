"""Rows and plain arrays as Arrow IPC bytes."""

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from knnd.values import Array, Column, Features, Rows, Sparse, factorise, kind_of, objects


def _strings(column: Column) -> Any:
    words, codes = factorise(column)
    data = [word.encode() for word in words]
    buffers = np.cumsum([0, *map(len, data)]), b"".join(data)
    distinct = pa.Array.from_buffers(
        pa.large_string(), len(data), [None, *map(pa.py_buffer, buffers)]
    )
    coded = np.packbits(codes >= 0, bitorder="little"), codes
    places = pa.Array.from_buffers(pa.int32(), len(codes), [*map(pa.py_buffer, coded)])
    return pa.DictionaryArray.from_arrays(places, distinct)


def _to_arrow(array: Array) -> Any:
    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(_to_arrow(array.reshape(-1)), array.shape[1])
    if array.dtype == object:
        return _strings(array) if kind_of(array) == "text" else pa.array(array)
    if array.dtype == np.bool_:
        data = np.packbits(array, bitorder="little")
    else:
        data = np.ascontiguousarray(array).view(np.uint8)
    # Unlike pa.array, this never imports pandas, which would slow every command's start.
    kind = pa.from_numpy_dtype(array.dtype)
    return pa.Array.from_buffers(kind, len(array), [None, pa.py_buffer(data)])


def _to_numpy(column: Any) -> Column:
    kind = column.type
    if pa.types.is_fixed_size_list(kind):
        return _to_numpy(column.values).reshape(len(column), kind.list_size)
    if pa.types.is_dictionary(kind):
        codes = np.frombuffer(column.buffers()[1] or b"", np.int32, len(column))
        if column.null_count:
            valid = np.unpackbits(
                np.frombuffer(column.buffers()[0], np.uint8), count=len(codes), bitorder="little"
            )
            codes = np.where(valid, codes, -1)
        if len(codes) < len(column.dictionary):  # a few rows of a large file
            return objects(column.to_pylist())
        return objects([*column.dictionary.to_pylist(), None])[codes]
    if column.null_count:
        return objects(column.to_pylist())
    data = np.frombuffer(column.buffers()[1] or b"", np.uint8)
    if pa.types.is_boolean(kind):
        return np.unpackbits(data, count=len(column), bitorder="little").view(np.bool_)
    names = {"halffloat": "float16", "float": "float32", "double": "float64"}
    dtype = "datetime64[us]" if pa.types.is_timestamp(kind) else names.get(str(kind), str(kind))
    return np.frombuffer(data, dtype, len(column))


def _lists(offsets: Array, values: Array) -> Any:
    return pa.LargeListArray.from_arrays(_to_arrow(offsets.astype(np.int64)), _to_arrow(values))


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
    sink = pa.BufferOutputStream()
    write_batch(batch, sink)
    return bytes(sink.getvalue())


def read_batch(data: Any) -> Any:
    """A batch that shares the memory of `data`."""
    return pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)


def rows_to_batch(rows: Rows, sequence: Array) -> Any:
    arrays = {"sequence": sequence, "id": rows.ids, "label": rows.labels, "target": rows.targets}
    arrays |= {f"tag:{name}": tag for name, tag in (rows.tags or {}).items()}
    points, sparse, metadata = rows.points, {}, {}
    if isinstance(points, dict):
        arrays |= {f"column:{name}": column for name, column in points.items()}
    elif isinstance(points, Sparse):
        sparse["sparse_columns"] = _lists(points.offsets, points.columns)
        sparse["sparse_values"] = _lists(points.offsets, points.values)
        metadata["width"] = points.width
    else:
        arrays["point"] = points
    columns = {name: _to_arrow(array) for name, array in arrays.items() if array is not None}
    return _batch(columns | sparse, metadata)


def take(batch: Any, rows: Array) -> Any:
    return batch.take(_to_arrow(rows))


def batch_to_rows(batch: Any, with_points: bool = True) -> tuple[Rows, Array]:
    """The rows and their sequence numbers. Without points, the numbers stand in for them."""
    columns, metadata = _columns(batch)
    if not with_points:
        columns = {
            n: c for n, c in columns.items() if not n.startswith(("point", "column:", "sparse_"))
        }
        columns["point"], metadata = columns["sequence"], {}
    arrays = {n: _to_numpy(column) for n, column in columns.items() if not n.startswith("sparse_")}

    def group(prefix: str) -> dict[str, Column]:
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    points: Features = arrays["point"] if "point" in arrays else group("column:")
    if "width" in metadata:
        entries, values = columns["sparse_columns"], columns["sparse_values"]
        offsets, places, numbers = map(_to_numpy, (entries.offsets, entries.values, values.values))
        points = Sparse(offsets, places, numbers, metadata["width"])
    rows = Rows(
        points, arrays.get("label"), arrays.get("target"), arrays.get("id"), group("tag:") or None
    )
    return rows, arrays["sequence"]


def arrays_to_batch(arrays: dict[str, Array], key: str = "") -> Any:
    """Arrays of any shapes, as one row of lists."""
    columns = {n: _lists(np.array([0, a.size]), a.reshape(-1)) for n, a in arrays.items()}
    return _batch(columns, {"key": key, "shapes": {n: a.shape for n, a in arrays.items()}})


def batch_to_arrays(batch: Any) -> tuple[dict[str, Array], str]:
    columns, metadata = _columns(batch)
    arrays = {
        name: _to_numpy(columns[name].values)[: math.prod(shape)].reshape(shape)
        for name, shape in metadata["shapes"].items()
    }
    return arrays, metadata["key"]
