"""Rows and plain arrays as Arrow record batches, and those as IPC bytes."""

import itertools
import json
import math
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from knnd._data.arrow import to_arrow, to_column
from knnd.values import Array, Rows, Sparse, objects
from knnd_server.storage.kept import Kept, KeptFile, places_of

# Where each field of `Rows` is stored: in a column, or if it is a table, in columns with a prefix.
_COLUMNS = {
    "ids": "id",
    "labels": "label",
    "targets": "target",
    "points": "point",
    "sample_weight": "weight",
}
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


def _kept_columns(kept: Kept, held: bool) -> dict[str, Any]:
    columns = {f"kept_{name}": to_arrow(kept.places[name].copy()) for name in ("size", "checksum")}
    if held:
        offsets = np.concatenate([[0], kept.places["size"].cumsum(dtype=np.int64)])
        columns["kept"] = _lists(offsets, np.frombuffer(b"".join(kept.runs()), np.uint8))
    return columns


def _read_kept(columns: dict[str, Any], metadata: dict[str, Any], folder: Path | None) -> Kept:
    places = places_of(to_column(columns["kept_size"]), to_column(columns["kept_checksum"]))
    kinds = tuple(map(tuple, metadata["kept_kinds"]))
    if "kept" not in columns:
        assert folder is not None
        file = KeptFile.open(folder / metadata["kept_file"])
        return Kept(np.full(len(places), file), places, kinds)
    data, offsets = to_column(columns["kept"].values).tobytes(), to_column(columns["kept"].offsets)
    records = [data[first:last] for first, last in itertools.pairwise(offsets.tolist())]
    return Kept(objects(records), places, kinds)


def kept_file_of(file: BinaryIO) -> str:
    """The name of the file that holds a segment's kept columns, if it does not itself."""
    return str(json.loads(pa.ipc.open_file(file).schema.metadata[b"knnd"]).get("kept_file", ""))


def rows_to_batch(rows: Rows, sequence: Array, kept_file: str = "") -> Any:
    columns, metadata = {"sequence": to_arrow(sequence)}, dict[str, Any]()
    for field, value in vars(rows).items():
        if isinstance(value, dict):
            columns |= {
                _PREFIXES[field] + n: to_arrow(c, dictionary=True) for n, c in value.items()
            }
        elif isinstance(value, Sparse):
            columns["sparse_columns"] = _lists(value.offsets, value.columns)
            columns["sparse_values"] = _lists(value.offsets, value.values)
            metadata["width"] = value.width
        elif isinstance(value, Kept):
            columns |= _kept_columns(value, held=not kept_file)
            metadata |= {"kept_kinds": value.kinds, "kept_file": kept_file}
        elif value is not None:
            columns[_COLUMNS[field]] = to_arrow(value, dictionary=True)
    return _batch(columns, metadata)


def batch_to_rows(batch: Any, folder: Path | None = None) -> tuple[Rows, Array]:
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
    if "kept_size" in columns:
        others["kept"] = _read_kept(columns, metadata, folder)
    return Rows(points, **others), sequence


def read_without_points(file: BinaryIO, folder: Path) -> tuple[Rows, Array, Rows]:
    """As `batch_to_rows`, reading no points. Also gives no rows, with points in their true form."""
    schema, skipped = (
        pa.ipc.open_file(file).schema,
        (_COLUMNS["points"], _PREFIXES["points"], "sparse_"),
    )
    wanted = [at for at, name in enumerate(schema.names) if not name.startswith(skipped)]
    reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=wanted))
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
    return *batch_to_rows(reader.get_batch(0), folder), batch_to_rows(empty, folder)[0]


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
