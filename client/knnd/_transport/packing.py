"""Arrays, columns and points to and from the messages of data.proto. Readers trust nothing."""

import math
from typing import Any

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.v1 import data_pb2 as pb
from knnd.values import (
    TIME,
    Array,
    Coded,
    Column,
    Features,
    Sparse,
    Table,
    factorise,
    kind_of,
    missing,
    objects,
    spelled,
)

_DTYPES: dict[int, np.dtype[Any]] = {
    number: TIME if name.endswith("TIMESTAMP") else np.dtype(name.rpartition("_")[2].lower())
    for name, number in pb.DataType.items()
    if number
}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
_PLAIN = {"text": "strings", "integer": "integers", "float": "numbers", "boolean": "booleans"}
_MAX_AXIS = 2**31


def shaped(flat: Array, declared: Any, what: str) -> Array:
    shape = tuple(declared) or (flat.size,)
    if (
        len(shape) > 3
        or not all(0 <= n < _MAX_AXIS for n in shape)
        or math.prod(shape) != flat.size
    ):
        raise InvalidInput(f"{what} has the shape {show(shape)} but holds {flat.size} values")
    return flat.reshape(shape)


def describe_tensor(array: Array, message: Any) -> None:
    message.shape.extend(array.shape)
    message.dtype = _NUMBERS[array.dtype]


def write_tensor(array: Array, message: Any, plain: bool = False) -> None:
    if plain:
        message.shape.extend(array.shape)
        message.numbers.extend(array.ravel().tolist())
    else:
        describe_tensor(array, message)
        message.data = array.tobytes()


def read_tensor(message: Any) -> Array:
    data = message.data
    if not data and not message.dtype:
        return shaped(np.array(message.numbers, np.float64), message.shape, "a tensor")
    dtype = _DTYPES.get(message.dtype)
    if dtype is None or message.numbers:
        raise InvalidInput(
            f"a tensor needs a known dtype and data, or numbers; got dtype {message.dtype}"
        )
    if len(data) % dtype.itemsize:
        raise InvalidInput(f"a tensor's {len(data)} bytes are not a whole number of {dtype} values")
    flat = np.frombuffer(data, np.uint8) != 0 if dtype == np.bool_ else np.frombuffer(data, dtype)
    return shaped(flat, message.shape, "a tensor")


def write_column(column: Column | Coded, message: Any, plain: bool = False) -> None:
    if isinstance(column, Coded) and not plain:
        message.words.extend(column.words.tolist())
        write_tensor(column.codes.astype(np.int32, copy=False), message.codes)
        return
    column = spelled(column)
    kind = kind_of(column)
    if plain and kind in _PLAIN and column.size and column.dtype != np.uint64:
        getattr(message, _PLAIN[kind]).extend(column.ravel().tolist())
        message.shape.extend(column.shape if column.ndim > 1 else ())
    elif kind == "text":
        words, codes = factorise(column)
        message.words.extend(words)
        write_tensor(codes, message.codes)
    elif column.dtype == object:
        gaps = missing(column)
        write_tensor(
            np.where(gaps, 0, column).astype(bool if kind == "boolean" else np.int64),
            message.values,
        )
        write_tensor(~gaps, message.valid)
    else:
        write_tensor(column, message.values)


def read_column(message: Any) -> Column:
    given = {field.name: value for field, value in message.ListFields()}
    forms = given.keys() - {"valid", "words", "shape"}
    if len(forms) > 1:
        raise InvalidInput(f"a column takes one form, not {' and '.join(sorted(forms))}")
    if "codes" in given:
        codes, words = read_tensor(message.codes), objects([*message.words, None])
        if codes.dtype.kind not in "iu" or ((codes < -1) | (codes >= len(words) - 1)).any():
            raise InvalidInput("a column's codes must be positions in its words, or -1")
        return words[codes]
    if "values" in given:
        values = read_tensor(message.values)
        if "valid" not in given:
            return values
        valid = read_tensor(message.valid).astype(bool)
        if valid.shape != values.shape or values.dtype == np.uint64:
            raise InvalidInput(
                "a column's validity mask must match its values, which cannot be uint64"
            )
        if values.dtype.kind in "fM" or valid.all():
            return np.where(
                valid, values, np.array(None).astype(values.dtype) if not valid.all() else values
            )
        return np.where(valid, values.astype(object), None)  # type: ignore[call-overload,no-any-return]
    listed = list(given[forms.pop()]) if forms else []
    flat = objects(listed) if "strings" in given else np.array(listed)
    return shaped(flat, message.shape, "a column")


def write_table(table: Table, message: Any, plain: bool = False) -> None:
    message.SetInParent()
    for name, column in table.items():
        write_column(column, message.columns.add(name=name).column, plain)


def read_table(message: Any) -> Table:
    table = {named.name: read_column(named.column) for named in message.columns}
    if len(table) < len(message.columns):
        raise InvalidInput("a table has two columns of the same name")
    if len({c.shape for c in table.values()}) > 1 or any(c.ndim != 1 for c in table.values()):
        raise InvalidInput("a table's columns must have one dimension and equal lengths")
    return table


def write_points(points: Features, message: Any, plain: bool = False) -> None:
    if isinstance(points, dict):
        write_table(points, message.table)
    elif isinstance(points, Sparse):
        for part in ("offsets", "columns", "values"):
            write_tensor(getattr(points, part), getattr(message.sparse, part))
        message.sparse.width = points.width
    elif points.dtype == object:
        write_column(points, message.texts)
    else:
        write_tensor(points, message.dense)


def _read_sparse(message: Any) -> Sparse:
    offsets, columns, values = map(read_tensor, (message.offsets, message.columns, message.values))
    sound = (
        offsets.ndim == columns.ndim == values.ndim == 1
        and {offsets.dtype.kind, columns.dtype.kind} == {"i"}
        and values.dtype != TIME
        and len(offsets) > 0
        and offsets[0] == 0
        and offsets[-1] == len(columns) == len(values)
        and (offsets[1:] >= offsets[:-1]).all()
        and ((columns >= 0) & (columns < message.width)).all()
        and np.isin(np.flatnonzero(columns[1:] <= columns[:-1]) + 1, offsets).all()
    )
    if not sound:
        raise InvalidInput(
            "a sparse matrix needs signed offsets that rise from 0 to the count of its values, "
            "and signed columns that rise within each row and lie within its width"
        )
    return Sparse(offsets, columns, values, message.width)


def read_points(message: Any) -> Features:
    form = message.WhichOneof("packed")
    if form is None:
        rows = [list(row.values) for row in message.rows]
        if len(set(map(len, rows))) > 1:
            raise InvalidInput("the rows of the points differ in length")
        return np.array(rows, np.float64) if rows else np.empty((0, 0))
    if message.rows:
        raise InvalidInput(f"points take one form, not both rows and {form}")
    if form == "table":
        return read_table(message.table)
    if form == "sparse":
        return _read_sparse(message.sparse)
    if form == "texts":
        texts = read_column(message.texts)
        if texts.ndim != 1 or kind_of(texts) != "text":
            raise InvalidInput("texts must be one string for each row")
        return texts
    dense = read_tensor(message.dense)
    if dense.ndim != 2 or dense.dtype == TIME:
        raise InvalidInput(
            f"dense points must be numbers, rows by columns, not of the shape {dense.shape}"
        )
    return dense


def is_plain(points: Any) -> bool:
    """Whether a Points message was written by hand, so that its reply should be easy to read."""
    if points.HasField("dense"):
        return not points.dense.dtype
    columns = [named.column for named in points.table.columns] or [points.texts]
    packed = (
        points.HasField("sparse") or columns[0].HasField("values") or columns[0].HasField("codes")
    )
    return not packed
