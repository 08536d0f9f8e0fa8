"""Between Arrow arrays and NumPy's, without the import of pandas that pyarrow's own calls make."""

from typing import Any

import numpy as np
import pyarrow as pa

from knnd.values import Array, Column, factorise, objects


def strings(values: list[str]) -> Any:
    data = [value.encode() for value in values]
    offsets = np.cumsum([0, *map(len, data)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(data), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(data))]
    )


def word(value: str) -> Any:
    return strings([value])[0]


def to_arrow(array: Array) -> Any:
    if array.dtype.kind in "UO":
        words, codes = factorise(array)
        if all(isinstance(each, str) for each in words) and (codes >= 0).all():
            return strings(words).take(to_arrow(codes))
    if array.dtype.kind == "b":
        return to_arrow(array.astype(np.uint8)).cast(pa.bool_())
    if array.dtype.kind not in "iuf":
        return pa.array(array)
    data = pa.py_buffer(np.ascontiguousarray(array))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, data])


def to_numpy(array: Any, dtype: type = np.float64) -> Array:
    """Numbers or booleans. What is under a null is unspecified."""
    array = array.cast(pa.from_numpy_dtype(np.uint8 if dtype is bool else dtype), safe=False)
    values: Array = np.frombuffer(array.buffers()[1] or b"", np.uint8 if dtype is bool else dtype)
    return values[array.offset : array.offset + len(array)].astype(dtype)


def to_floats(array: Any) -> Array:
    """With NaN for a null."""
    values = to_numpy(array)
    return np.where(to_numpy(array.is_null(), bool), np.nan, values) if array.null_count else values


def to_objects(array: Any) -> Column:
    """Strings, each distinct one made once, with None for a null."""
    coded = array.dictionary_encode(null_encoding="encode")
    return objects(coded.dictionary.to_pylist())[to_numpy(coded.indices, np.int32)]
