"""Between Arrow arrays and NumPy's. Only the commands and the server import this, and pyarrow.

pyarrow's own conversions import pandas, which would slow every command's start.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from knnd.values import TIME, Array, Column, factorise, objects

_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}


def _bits(flags: Array) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def strings(values: list[str], large: bool = False) -> Any:
    data = [value.encode() for value in values]
    offsets = np.cumsum([0, *map(len, data)], dtype=np.int64 if large else np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(data))]
    return pa.Array.from_buffers(pa.large_string() if large else pa.string(), len(data), buffers)


def word(value: str) -> Any:
    return strings([value])[0]


def to_arrow(array: Array, dictionary: bool = False) -> Any:
    """A matrix becomes fixed-size lists. With `dictionary`, strings stay dictionary-encoded."""
    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(to_arrow(array.reshape(-1)), array.shape[1])
    if array.dtype == object and len(array) and isinstance(array[0], list):
        return pa.array(array.tolist())
    if array.dtype.kind in "UO":
        words, codes = factorise(array)
        if all(isinstance(each, str) for each in words):
            buffers = [_bits(codes >= 0), pa.py_buffer(codes)]
            indices = pa.Array.from_buffers(pa.int32(), len(codes), buffers)
            if dictionary:
                return pa.DictionaryArray.from_arrays(indices, strings(words, large=True))
            return strings(words).take(indices)
    if array.dtype.kind == "b":
        return pa.Array.from_buffers(pa.bool_(), len(array), [None, _bits(array)])
    if array.dtype.kind not in "iuf" and not (dictionary and array.dtype == TIME):
        return pa.array(array)
    data = pa.py_buffer(np.ascontiguousarray(array).view(np.uint8))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, data])


def _viewed(array: Any, dtype: DTypeLike) -> Array:
    data, end = array.buffers()[1] or b"", array.offset + len(array)
    if dtype == np.bool_:
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=end, bitorder="little")
        return bits[array.offset :].view(np.bool_)
    return np.frombuffer(data, dtype, end)[array.offset :]


def to_column(array: Any) -> Column:
    """The reverse of `to_arrow`. Numbers share the array's memory."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        return to_column(array.values).reshape(len(array), kind.list_size)
    if pa.types.is_dictionary(kind) and len(array) >= len(array.dictionary):
        codes = _viewed(array.indices, np.int32)
        if array.null_count:
            codes = np.where(_viewed(array.is_null(), np.bool_), -1, codes)
        return objects([*array.dictionary.to_pylist(), None])[codes]
    if array.null_count or pa.types.is_dictionary(kind):
        return objects(array.to_pylist())
    name = _FLOATS.get(str(kind), str(kind))
    return _viewed(array, TIME if pa.types.is_timestamp(kind) else np.dtype(name))


def to_numpy(array: Any, dtype: type = np.float64) -> Array:
    """A copy, as numbers or booleans. What is under a null is unspecified."""
    return _viewed(array.cast(pa.from_numpy_dtype(dtype), safe=False), np.dtype(dtype)).copy()


def to_floats(array: Any) -> Array:
    """With NaN for a null."""
    values = to_numpy(array)
    return np.where(to_numpy(array.is_null(), bool), np.nan, values) if array.null_count else values


def to_objects(array: Any) -> Column:
    """Strings, each distinct one made once, with None for a null."""
    return to_column(array.dictionary_encode())
