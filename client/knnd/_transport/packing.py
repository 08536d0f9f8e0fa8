"""Arrays, columns and points to and from the messages of data.proto. Readers trust nothing."""

import enum
import math
from typing import Any

import numpy as np

from knnd._data.times import from_iso, to_iso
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
# For each kind of column: its plain field, and what stands in for a gap.
_PLAIN = {
    "text": ("strings", ""),
    "integer": ("integers", 0),
    "float": ("numbers", math.nan),
    "boolean": ("booleans", False),
    "time": ("times", ""),
}
_PLAIN_TYPES = {"integers": np.int64, "unsigned_integers": np.uint64, "booleans": np.bool_}
_FIRST_WORD = pb.Tensor(dtype=pb.DATA_TYPE_INT32, shape=[1], data=bytes(4)).SerializeToString()
_CODED = {"codes", "words"}
_MAX_AXIS = 2**31
_MAX_LOSSLESS = 1 << 16  # values; the plain form of more is slow


class Form(enum.Enum):
    PACKED = enum.auto()
    PLAIN = enum.auto()
    LOSSLESS = enum.auto()
    """Plain only where a 0.1.0 client reads it back as the very same array."""


def _goes_plain(array: Array, form: Form, kept: tuple[Any, ...]) -> bool:
    if form is not Form.LOSSLESS:
        return form is Form.PLAIN
    if array.dtype not in kept or not 0 < array.size <= _MAX_LOSSLESS:
        return False
    return not missing(array).any()


def shaped(flat: Array, declared: Any, what: str) -> Array:
    shape = tuple(declared[:])
    if shape in ((), (flat.size,)):
        return flat
    if (
        len(shape) > 3
        or not 0 <= min(shape) <= max(shape) < _MAX_AXIS
        or math.prod(shape) != flat.size
    ):
        raise InvalidInput(f"{what} has the shape {show(shape)} but holds {flat.size} values")
    return flat.reshape(shape)


def describe_tensor(array: Array, message: Any) -> None:
    message.shape.extend(array.shape)
    message.dtype = _NUMBERS[array.dtype]


def write_tensor(array: Array, message: Any, form: Form = Form.PACKED) -> None:
    if form is not Form.PACKED and _goes_plain(array, form, (np.float64,)):
        message.shape.extend(array.shape)
        message.numbers.extend(array.ravel().astype(np.float64).tolist())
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


def _write_plain_column(column: Column, message: Any) -> None:
    (field, filler), flat = _PLAIN[kind_of(column)], column.ravel()
    cells = to_iso(flat) if field == "times" else flat.tolist()
    if flat.dtype.kind in "OfM":
        message.gaps.extend(gaps := np.flatnonzero(missing(flat)).tolist())
        for at in gaps:
            cells[at] = filler  # type: ignore[call-overload]
    if flat.dtype == np.uint64 and flat.size and int(flat.max()) >= 2**63:
        field = "unsigned_integers"
    getattr(message, field).extend(cells)
    if column.ndim > 1 or not cells:
        message.shape.extend(column.shape)


def _write_word(word: str, message: Any, form: Form) -> None:
    if form is Form.PACKED:
        message.words.append(word)
        message.codes.MergeFromString(_FIRST_WORD)
    else:
        message.strings.append(word)


def write_column(column: Column | Coded, message: Any, form: Form = Form.PACKED) -> None:
    if isinstance(column, Coded) and form is Form.PACKED:
        message.words.extend(column.words.tolist())
        write_tensor(column.codes.astype(np.int32, copy=False), message.codes)
        return
    column = spelled(column)
    if column.shape == (1,) and isinstance(word := column[0], str):  # most often, one row's label
        _write_word(word, message, form)
        return
    kind = kind_of(column)
    kept = (object,) if kind == "text" else (np.int64, np.float64, np.bool_)
    if _goes_plain(column, form, kept):
        _write_plain_column(column, message)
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
    if given.keys() == _CODED and given["codes"].SerializeToString() == _FIRST_WORD:
        return objects(given["words"][:1])
    forms = given.keys() - {"valid", "words", "shape", "gaps"}
    if len(forms) > 1:
        raise InvalidInput(f"a column takes one form, not {' and '.join(sorted(forms))}")
    if "gaps" in given and not forms.isdisjoint(("codes", "values")):
        raise InvalidInput("gaps belong to a column's plain forms, and valid to its packed one")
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
    return shaped(
        _read_plain_column(message, forms.pop() if forms else "numbers"), message.shape, "a column"
    )


def _read_plain_column(message: Any, field: str) -> Column:
    cells = list(getattr(message, field))
    for at in message.gaps:
        if not 0 <= at < len(cells) or field == "unsigned_integers":
            raise InvalidInput("a column's gaps must be positions in its values, which are signed")
        cells[at] = None
    if field == "times":
        return from_iso(cells, "a column of times")
    if field == "numbers":
        return np.array(cells, np.float64)
    if field == "strings" or message.gaps:
        return objects(cells)
    return np.array(cells, _PLAIN_TYPES[field])


def write_table(table: Table, message: Any, form: Form = Form.PACKED) -> None:
    message.SetInParent()
    for name, column in table.items():
        write_column(column, message.columns.add(name=name).column, form)


def read_named(message: Any) -> Table:
    return {named.name: read_column(named.column) for named in message.columns}


def read_table(message: Any) -> Table:
    table = read_named(message)
    if len(table) < len(message.columns):
        raise InvalidInput("a table has two columns of the same name")
    if len(set(map(len, table.values()))) > 1 or any(
        c.ndim > (2 if c.dtype.kind in "biuf" else 1) for c in table.values()
    ):
        raise InvalidInput(
            "a table's columns must have equal lengths and one dimension, or two for vectors"
        )
    return table


def write_points(points: Features, message: Any, form: Form = Form.PACKED) -> None:
    if isinstance(points, dict):
        write_table(points, message.table, form)
    elif isinstance(points, Sparse):
        for part in ("offsets", "columns", "values"):
            write_tensor(getattr(points, part), getattr(message.sparse, part), form)
        message.sparse.width = points.width
    elif points.dtype == object:
        write_column(points, message.texts, form)
    elif form is not Form.PACKED and _goes_plain(points, form, (np.float64,)):
        message.SetInParent()
        for row in points.astype(np.float64).tolist():
            message.rows.add(values=row)
    else:
        write_tensor(points, message.dense)


def _read_positions(message: Any) -> Array:
    """A plain tensor holds only floats."""
    array = read_tensor(message)
    if not message.dtype and (np.abs(array) < 2**53).all() and (array == array.round()).all():
        return array.astype(np.int64)
    return array


def _read_sparse(message: Any) -> Sparse:
    offsets, columns = _read_positions(message.offsets), _read_positions(message.columns)
    values = read_tensor(message.values)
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
        rows = [np.array(row.values, np.float64) for row in message.rows]
        if len(set(map(len, rows))) > 1:
            raise InvalidInput("the rows of the points differ in length")
        if len(rows) == 1:
            return rows[0][None]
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


def form_of(request: Any) -> Form | None:
    """The form of a request's points or ids. None if it holds neither."""
    fields = request.DESCRIPTOR.fields_by_name
    if "ids" in fields:
        return _column_form(request.ids) if request.HasField("ids") else None
    holder = request.rows if "rows" in fields else request
    if not hasattr(holder, "points") or not holder.HasField("points"):
        return None
    points = holder.points
    match points.WhichOneof("packed"):
        case "dense":
            return Form.PACKED if points.dense.dtype else Form.PLAIN
        case "sparse":
            return Form.PACKED if points.sparse.offsets.dtype else Form.PLAIN
        case "texts":
            return _column_form(points.texts)
        case "table" if points.table.columns:
            return _column_form(points.table.columns[0].column)
    return Form.PLAIN


def _column_form(column: Any) -> Form:
    return Form.PACKED if column.HasField("values") or column.HasField("codes") else Form.PLAIN
