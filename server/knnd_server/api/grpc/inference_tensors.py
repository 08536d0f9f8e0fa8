"""The Open Inference Protocol's tensors, to and from NumPy."""

import struct
from typing import Any

import numpy as np

from knnd._transport.packing import shaped
from knnd.errors import InvalidInput, show
from knnd.values import Array, objects

# For each datatype: NumPy's, and the field that holds it when it is not sent raw.
_TYPES = {
    "BOOL": ("bool", "bool_contents"),
    **{f"INT{bits}": (f"int{bits}", "int_contents") for bits in (8, 16, 32)},
    **{f"UINT{bits}": (f"uint{bits}", "uint_contents") for bits in (8, 16, 32)},
    "INT64": ("int64", "int64_contents"),
    "UINT64": ("uint64", "uint64_contents"),
    "FP16": ("float16", "fp32_contents"),
    "FP32": ("float32", "fp32_contents"),
    "FP64": ("float64", "fp64_contents"),
    "BYTES": ("object", "bytes_contents"),
}
_NAMES = {np.dtype(dtype): name for name, (dtype, _) in _TYPES.items()}


def datatype(dtype: np.dtype[Any]) -> str:
    return _NAMES[dtype]


def _split(raw: bytes) -> list[bytes]:
    """Raw strings each follow their length, as four bytes."""
    cells, at = [], 0
    while at < len(raw):
        (size,) = struct.unpack_from("<I", raw, at)
        cells.append(struct.unpack_from(f"{size}s", raw, at + 4)[0])
        at += 4 + size
    return cells


def read(tensor: Any, raw: bytes | None) -> Array:
    if tensor.datatype not in _TYPES:
        raise InvalidInput(
            f"the datatype {show(tensor.datatype)} is not one of {', '.join(_TYPES)}"
        )
    dtype, field = _TYPES[tensor.datatype]
    listed = getattr(tensor.contents, field)
    try:
        if tensor.datatype == "BYTES":
            flat = objects([cell.decode() for cell in (listed if raw is None else _split(raw))])
        else:
            flat = np.array(list(listed), dtype) if raw is None else np.frombuffer(raw, dtype)
    except (ValueError, OverflowError, struct.error):
        raise InvalidInput(
            f"input {show(tensor.name)} does not hold whole {tensor.datatype} values"
        ) from None
    return shaped(flat, tensor.shape, f"input {show(tensor.name)}")


def write(name: str, array: Array, response: Any, raw: bool) -> None:
    tensor = response.outputs.add(name=name, datatype=datatype(array.dtype), shape=array.shape)
    cells = [cell.encode() for cell in array.flat] if array.dtype == object else None
    if not raw:
        getattr(tensor.contents, _TYPES[tensor.datatype][1]).extend(cells or array.ravel().tolist())
    elif cells is None:
        response.raw_output_contents.append(array.tobytes())
    else:
        response.raw_output_contents.append(
            b"".join(struct.pack("<I", len(cell)) + cell for cell in cells)
        )
