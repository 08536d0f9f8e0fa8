"""Turns what users hold (lists, NumPy, torch, pandas, Polars, Arrow, SciPy) into knnd's values."""

import datetime
import functools
import json
import numbers
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from knnd._data.records import aligned
from knnd._data.stand_ins import stand_in
from knnd.errors import InvalidInput, show
from knnd.messages import Condition
from knnd.values import TIME, Array, Column, Features, Rows, Sparse, Table, kind_of, objects

_LISTS = list, tuple, set, frozenset, np.ndarray
_FEW_ROWS, _PLAIN = 200, set(map(np.dtype, "?bBhHiIlLqQfd"))
_TESTS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<=", "==": "in", "eq": "in"}


def _as_array(value: Any, what: str) -> Array:
    if hasattr(value, "detach"):  # torch, on any device; NumPy has no bfloat16
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if np.ma.is_masked(value):
        value = value.astype(object).filled(None)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidInput(f"the rows of {what} differ in length") from None
    except (RuntimeError, TypeError):  # tensors that need gradients, or are on a GPU
        if not isinstance(value, list | tuple):
            raise
        array = _as_array([_as_array(each, what) for each in value], what)
    if array.dtype.kind == "V" and "float" in array.dtype.name:  # bfloat16 and its kin
        array = array.astype(np.float32)
    if array.dtype.kind in "US" and not isinstance(value, np.ndarray):
        array = np.asarray(value, object)  # NumPy would have turned any numbers into strings
    if array.dtype.kind in "cV":
        raise InvalidInput(f"{what} cannot hold values of type {array.dtype}")
    if array.dtype.kind == "f" and array.itemsize > 8:
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_gap(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def as_utc(cell: Any) -> Any:
    if getattr(cell, "tzinfo", None) is not None:
        return cell.astimezone(datetime.UTC).replace(tzinfo=None)
    return cell


def _is_nested(kind: type) -> bool:
    return issubclass(kind, list | tuple | dict | set | frozenset | np.ndarray) or hasattr(
        kind, "detach"
    )


def _spelled(cell: Any) -> str:
    """As a CSV file would hold it."""
    if not _is_nested(type(cell)):
        return str(cell).lower() if isinstance(cell, bool | np.bool_) else str(cell)
    return json.dumps(cell, ensure_ascii=False, default=_for_json)


def _for_json(cell: Any) -> Any:
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    return cell.tolist() if hasattr(cell, "tolist") else str(stand_in(cell))


def _vectors(cells: list[Any], what: str) -> Array | None:
    """A matrix with a row of NaN for a gap, if the cells are lists of numbers of one length."""
    present = [at for at, cell in enumerate(cells) if cell is not None]
    try:
        found = _as_array([cells[at] for at in present], what)
        if found.dtype == object and not any(isinstance(cell, str) for cell in found.flat):
            found = found.astype(np.float64)
    except (TypeError, ValueError):
        return None
    if found.ndim != 2 or found.dtype.kind not in "biuf":
        return None
    if len(present) == len(cells):
        return found
    matrix = np.full((len(cells), found.shape[1]), np.nan, np.result_type(found, np.float32))
    matrix[present] = found
    return matrix


def _plain(cell: Any) -> Any:
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    return cell.isoformat() if isinstance(cell, datetime.time) else stand_in(cell)


def _from_cells(cells: list[Any], what: str, in_table: bool) -> Column:
    """A column of the one type that some Python values share.

    In a table they can be vectors, and any other mixture becomes strings for the server to read.
    """
    kinds = set(map(type, cells))
    if kinds - {str, type(None)}:
        nested = set(filter(_is_nested, kinds))
        if nested and not in_table:
            at = next(at for at, cell in enumerate(cells) if type(cell) in nested)
            raise InvalidInput(f"{what} holds a {type(cells[at]).__name__} in row {at}")
        cells = [c if type(c) in nested or not _is_gap(c) else None for c in cells]
        if nested and (matrix := _vectors(cells, what)) is not None:
            return matrix
        if any(
            issubclass(k, bytes | uuid.UUID | datetime.time | datetime.timedelta) for k in kinds
        ):
            cells = list(map(_plain, cells))
        kinds = set(map(type, cells))
    gaps, kinds = type(None) in kinds, kinds - {type(None)}

    def all_are(*wanted: Any) -> bool:
        return all(issubclass(kind, wanted) for kind in kinds)

    def as_strings() -> Column:
        return _from_cells([c if c is None else _spelled(c) for c in cells], what, False)

    if all_are(str):
        try:
            "".join(filter(None, cells)).encode()
        except UnicodeEncodeError:
            raise InvalidInput(f"{what} holds a string that is not valid Unicode") from None
        return objects(cells if kinds <= {str} else [c if c is None else "".join(c) for c in cells])
    if all_are(datetime.date, np.datetime64):
        return np.array([as_utc(cell) for cell in cells], TIME)
    for plain, wanted in ((bool, (bool, np.bool_)), (int, (numbers.Integral,))):
        if all_are(*wanted):
            cells = [cell if cell is None else plain(cell) for cell in cells]
            if all(-(2**63) <= cell < 2**63 for cell in cells if cell):
                return objects(cells) if gaps else np.array(cells, plain)
            unsigned = not gaps and all(0 <= cell < 2**64 for cell in cells)
            return np.array(cells, np.uint64) if unsigned else as_strings()
    if all_are(numbers.Number, np.bool_) and not any(issubclass(k, complex) for k in kinds):
        return np.array(cells, np.float64)
    if in_table and any(kind is str or _is_nested(kind) for kind in kinds):
        return as_strings()
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise InvalidInput(
        f"{what} must hold strings, numbers, booleans or dates of one kind, not {found}"
    )


def as_column(value: Any, what: str, in_table: bool = False) -> Column:
    """One value for each row. In a table, that can be a vector."""
    if "uuid" in str(getattr(value, "type", "")):  # Arrow's, which NumPy would take for bytes
        value = value.to_pylist()
    if isinstance(value, list | tuple) and value:
        # NumPy would round large integers, cut NULs from bytes, and refuse gaps among vectors.
        first = type(value[0])
        if first in (int, bytes) or (in_table and (_is_nested(first) or _is_gap(value[0]))):
            value = objects(value)
    elif hasattr(value, "null_count") or not isinstance(getattr(value, "dtype", TIME), np.dtype):
        # Through NumPy, integers with gaps would become floats, and large ones would collide.
        lister = getattr(value, "to_pylist", None) or getattr(value, "to_list", None)
        if lister and np.asarray(value[:1]).dtype.kind != "M":
            direct = np.asarray(value)
            gaps = direct.ndim == 1 and direct.dtype.kind == "f" and np.isnan(direct).any()
            value = objects(lister()) if gaps else direct
    array = _as_array(value, what)
    if array.ndim in (1, 2) and array.dtype.kind in "OUST":
        cells = array[:, 0] if array.shape[1:] == (1,) else array
        array = _from_cells(cells.tolist(), what, in_table)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 and not (in_table and array.ndim == 2 and array.dtype.kind in "biuf"):
        raise InvalidInput(f"{what} must have one value for each row, not the shape {array.shape}")
    if array.dtype.kind == "M":
        return array.astype(TIME)
    return np.asarray(array / np.timedelta64(1, "s")) if array.dtype.kind == "m" else array


def is_categorical(column: Any) -> bool:
    """Whether pandas, Polars or Arrow has it declared so."""
    declared = str(getattr(column, "dtype", None) or getattr(column, "type", ""))
    return declared.startswith(("category", "Categorical", "Enum", "dictionary"))


def columns_of(value: Any, what: str = "the table") -> dict[str, Any] | None:
    """A table's columns as the user holds them, or None if the value is not a table."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif hasattr(value, "column_names"):  # Arrow
        pairs = list(zip(value.column_names, value.columns, strict=True))
    elif hasattr(value, "get_columns"):  # Polars
        pairs = [(column.name, column) for column in value.get_columns()]
    elif hasattr(value, "columns") and hasattr(value, "items"):  # pandas
        pairs = list(value.items())
    elif isinstance(value, np.ndarray) and value.dtype.names:
        pairs = [(name, value[name]) for name in value.dtype.names]
    elif isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        names = dict.fromkeys(name for row in value for name in row)
        pairs = [(name, objects([row.get(name) for row in value])) for name in names]
    else:
        return None
    columns: dict[str, Any] = {}
    for name, column in pairs:
        if str(name) in columns:
            raise InvalidInput(f"{what} has two columns named {show(name)}")
        columns[str(name)] = column
    return columns


def _few_numbers(frame: Any) -> Table | None:
    """A short pandas frame of plain numbers, without the cost of a Series for each column."""
    if not hasattr(frame, "iloc") or frame.ndim != 2 or len(frame) > _FEW_ROWS:
        return None
    names, types = list(map(str, frame.columns.tolist())), frame.dtypes.tolist()
    if len(set(names)) < len(names) or not _PLAIN.issuperset(types):
        return None
    columns = frame.to_numpy(object if len(set(types)) > 1 else None).T
    return {n: column.astype(own) for n, column, own in zip(names, columns, types, strict=True)}


def as_table(value: Any, what: str) -> Table | None:
    """Named columns, or None if the value is not a table."""
    if few := _few_numbers(value):
        return few
    if (columns := columns_of(value, what)) is None:
        return None
    table = {name: as_column(own, f"column {show(name)}", True) for name, own in columns.items()}
    if len({len(column) for column in table.values()}) > 1:
        lengths = ", ".join(f"{show(n)} has {len(c)}" for n, c in list(table.items())[:8])
        raise InvalidInput(f"the columns of {what} differ in length: {lengths}")
    return table


def as_features(value: Any, columns: Collection[str] = ()) -> Features:
    """Points in any accepted form. `columns` are those of the model that they are for."""
    if type(value) is np.ndarray and value.ndim == 2 and value.dtype == np.float32:
        return value
    if isinstance(value, Sparse):
        return value
    if hasattr(value, "tocsr") and value.ndim == 2:
        matrix = value.tocsr(copy=True)
        matrix.sum_duplicates()  # which sorts each row too
        return Sparse(matrix.indptr, matrix.indices, _as_array(matrix.data, "X"), matrix.shape[1])
    if (table := as_table(aligned(value, columns), "the table")) is not None:
        # A pandas frame made from an array numbers its columns, and they are not names.
        unnamed = type(getattr(value, "columns", None)).__name__ == "RangeIndex"
        if not (unnamed and table and all(c.dtype.kind in "biuf" for c in table.values())):
            return table
        if any(column.ndim > 1 for column in table.values()):
            return table
    array = _as_array(value, "the points")
    if array.ndim == 1 and array.size == 0:
        return array.reshape(0, 0) if array.dtype.kind in "biuf" else objects([])
    if array.ndim == 1:
        column = as_column(array, "the points", in_table=True)
        if column.ndim == 2 or kind_of(column) == "text":
            return column
        if isinstance(value, list | tuple):
            raise InvalidInput(
                f"a flat list of {array.size} numbers is ambiguous: write [[1, 2]] for one point, "
                "or [[1], [2]] for points with one column"
            )
        raise InvalidInput(
            f"a one-dimensional array of {array.size} numbers is ambiguous: pass [X] or "
            "X.reshape(1, -1) for one point, or X.reshape(-1, 1) for points with one column"
        )
    if array.ndim != 2:
        hint = "; put a single text in a list" if isinstance(value, str) else ""
        hint = "; collect() a lazy frame first" if hasattr(value, "collect") else hint
        raise InvalidInput(f"points must be rows by columns, not of the shape {array.shape}{hint}")
    if array.dtype.kind in "biuf":
        return array
    cells = [as_column(array[:, at], f"column {at}", True) for at in range(array.shape[1])]
    if any(column.ndim > 1 or kind_of(column) in ("text", "time") for column in cells):
        return {str(at): column for at, column in enumerate(cells)}
    return np.column_stack([column.astype(np.float64) for column in cells])


def as_targets(value: Any, what: str) -> Array:
    array = _as_array(value, what)
    try:
        if array.dtype.kind in "biufO" and array.ndim in (1, 2):
            return array.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise InvalidInput(
        "targets must be one number for each row, or rows by outputs; to predict classes, pass "
        "labels="
    )


def as_tags(value: Any, what: str) -> Table | None:
    if (table := as_table(value, what)) is None:
        raise InvalidInput(f'{what} must be named columns, such as {{"tenant": [...]}}')
    return table or None


def as_weights(value: Any, what: str) -> Array:
    column = as_column(value, what)
    if len(column) and kind_of(column) in ("text", "time"):
        raise InvalidInput(f"{what} must be one number for each row")
    return column.astype(np.float64)


_READERS = {
    "labels": as_column,
    "targets": as_targets,
    "ids": as_column,
    "tags": as_tags,
    "sample_weight": as_weights,
    "keep": as_tags,
}


def field_of(argument: str) -> str:
    """The field of `Rows` that an argument of `fit` fills."""
    return "kept" if argument == "keep" else argument


def holds_lists(labels: Any) -> bool:
    """Whether some rows' labels are lists. An array of two dimensions is not taken for them."""
    declared = str(getattr(labels, "type", None) or getattr(labels, "dtype", "object")).lower()
    if declared != "object":
        return declared.startswith(("list", "large_list", "fixed_size_list", "array"))
    if is_single(labels) or getattr(labels, "ndim", 1) != 1:
        return False
    return any(issubclass(kind, _LISTS) for kind in set(map(type, labels)))


def _fields(values: Mapping[str, Any], multilabel: bool) -> dict[str, Any]:
    # A row's list travels as JSON or, among lists of numbers of one length, as a matrix's row.
    lists: Any = {"labels": functools.partial(as_column, in_table=True)}
    readers = _READERS | lists if multilabel else _READERS
    return {field_of(n): readers[n](v, n) for n, v in values.items() if v is not None}


def as_rows(
    points: Any, columns: Collection[str] = (), /, multilabel: bool = False, **values: Any
) -> Rows:
    """From points, and what the arguments of `fit` give beside them."""
    rows = Rows(as_features(points, columns), **_fields(values, multilabel))
    rows.check_lengths()
    return rows


def is_single(value: Any) -> bool:
    return (
        isinstance(value, str | bytes)
        or getattr(value, "ndim", 1) == 0
        or not hasattr(value, "__len__")
    )


def as_values(value: Any, what: str) -> Column:
    """One value or several."""
    if isinstance(value, set | frozenset):
        value = list(value)
    return as_column([value] if is_single(value) else value, what)


def as_changes(ids: Any, /, multilabel: bool = False, **values: Any) -> Rows:
    """Rows with no points, for an update. A single value stands for that value in every row."""
    count = len(listed := as_values(ids, "ids"))

    labels = values.get("labels")
    several = is_single(ids) or isinstance(labels, set | frozenset)
    if multilabel and several and not (is_single(labels) or holds_lists(labels)):
        values["labels"] = [labels]

    def spread(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: spread(own) for name, own in value.items()}
        if isinstance(value, list) and len(value) == 1 and not is_single(value[0]):
            return value * count
        return [value] * count if is_single(value) else value

    given = {name: spread(value) for name, value in values.items() if value is not None}
    rows = Rows(ids=listed, **_fields(given, multilabel))
    rows.check_lengths()
    return rows


def as_names(include: Any) -> tuple[str, ...]:
    """From one name, several, or True for all."""
    if isinstance(include, bool | None):
        return ("*",) if include else ()
    return tuple(map(str, [include] if is_single(include) else include))


def as_removal(where: Mapping[str, Any]) -> tuple[Condition, ...]:
    """As `as_conditions`, for a delete, where a test that is left out would take too much."""
    conditions = as_conditions(where)
    if not conditions or len({condition.tag for condition in conditions}) < len(where):
        raise InvalidInput(
            "an empty filter would pass every point, so nothing was deleted; to remove them all, "
            "drop the model"
        )
    return conditions


def as_conditions(where: Mapping[str, Any] | None) -> tuple[Condition, ...]:
    """From {"tenant": "a", "year": [2025, 2026], "price": {">=": 10}}."""
    if where is None:
        return ()
    if not isinstance(where, Mapping):
        raise InvalidInput('where must map tags to values, such as {"tenant": "a"}')
    return tuple(
        Condition(str(tag), _TESTS.get(test, str(test)), as_values(values, f"where[{show(tag)}]"))
        for tag, wanted in where.items()
        for test, values in (wanted if isinstance(wanted, Mapping) else {"in": wanted}).items()
    )
