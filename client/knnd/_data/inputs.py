"""Turns what users hold (lists, NumPy, torch, pandas, Polars, Arrow, SciPy) into knnd's values."""

import datetime
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from knnd._data.records import aligned
from knnd.errors import InvalidInput, show
from knnd.messages import Condition
from knnd.values import TIME, Array, Column, Features, Rows, Sparse, Table, kind_of, objects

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


def _from_cells(cells: list[Any], what: str) -> Column:
    """A column of the one type that some Python values share."""
    kinds = set(map(type, cells))
    if kinds - {str, type(None)}:
        for at, cell in enumerate(cells):
            if isinstance(cell, list | tuple | dict | set | np.ndarray):
                raise InvalidInput(f"{what} holds a {type(cell).__name__} in row {at}")
        cells = [None if _is_gap(cell) else cell for cell in cells]
        kinds = set(map(type, cells))
    gaps, kinds = type(None) in kinds, kinds - {type(None)}

    def all_are(*wanted: Any) -> bool:
        return all(issubclass(kind, wanted) for kind in kinds)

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
            if any(cell and not -(2**63) <= cell < 2**63 for cell in cells):
                raise InvalidInput(f"{what} holds an integer that does not fit in 64 bits")
            return objects(cells) if gaps else np.array(cells, plain)
    if all_are(numbers.Number, np.bool_) and not any(issubclass(k, complex) for k in kinds):
        return np.array(cells, np.float64)
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise InvalidInput(
        f"{what} must hold strings, numbers, booleans or dates of one kind, not {found}"
    )


def as_column(value: Any, what: str) -> Column:
    """One value for each row."""
    if hasattr(value, "null_count") or not isinstance(getattr(value, "dtype", TIME), np.dtype):
        # Through NumPy, integers with gaps would become floats, and large ones would collide.
        lister = getattr(value, "to_pylist", None) or getattr(value, "to_list", None)
        if lister and np.asarray(value[:1]).dtype.kind != "M":
            direct = np.asarray(value)
            value = (
                objects(lister()) if direct.dtype.kind == "f" and np.isnan(direct).any() else direct
            )
    array = _as_array(value, what)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InvalidInput(f"{what} must have one value for each row, not the shape {array.shape}")
    if array.dtype.kind == "M":
        return array.astype(TIME)
    if array.dtype.kind == "m":
        return np.asarray(array / np.timedelta64(1, "s"))
    return _from_cells(array.tolist(), what) if array.dtype.kind in "OUST" else array


def as_table(value: Any, what: str) -> Table | None:
    """Named columns, or None if the value is not a table."""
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
    table: Table = {}
    for name, column in pairs:
        if str(name) in table:
            raise InvalidInput(f"{what} has two columns named {show(name)}")
        table[str(name)] = as_column(column, f"column {show(name)}")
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
    array = _as_array(value, "the points")
    if array.ndim == 1 and array.size == 0:
        return array.reshape(0, 0) if array.dtype.kind in "biuf" else objects([])
    if array.ndim == 1:
        if kind_of(column := as_column(array, "the points")) == "text":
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
        raise InvalidInput(f"points must be rows by columns, not of the shape {array.shape}{hint}")
    if array.dtype.kind in "biuf":
        return array
    cells = [as_column(array[:, at], f"column {at}") for at in range(array.shape[1])]
    if any(kind_of(column) in ("text", "time") for column in cells):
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


_READERS = {"labels": as_column, "targets": as_targets, "ids": as_column, "tags": as_tags}


def as_rows(points: Any, columns: Collection[str] = (), /, **values: Any) -> Rows:
    """From points, and any other fields of `Rows`."""
    read: Any = {name: _READERS[name](v, name) for name, v in values.items() if v is not None}
    rows = Rows(as_features(points, columns), **read)
    rows.check_lengths()
    return rows


def as_values(value: Any, what: str) -> Column:
    """One value or several."""
    if isinstance(value, set | frozenset):
        value = list(value)
    single = (
        isinstance(value, str) or getattr(value, "ndim", 1) == 0 or not hasattr(value, "__len__")
    )
    return as_column([value] if single else value, what)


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
