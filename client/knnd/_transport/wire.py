"""Converts `messages` values to and from protobuf, by matching field names."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import UInt64Value

from knnd._transport import packing
from knnd._transport.packing import Form
from knnd.errors import InvalidInput
from knnd.messages import DELETE_POINTS, UPDATE_POINTS, UPSERT_POINTS, QueryRequest, Rpc
from knnd.v1 import service_pb2
from knnd.values import Array

SERVICE = service_pb2.DESCRIPTOR.services_by_name["KnnService"]
MAX_MESSAGE_BYTES = 64 << 20
FORM_KEY = "knnd-form"
UNARY_FORMS = {"Upsert": UPSERT_POINTS, "Update": UPDATE_POINTS, "Delete": DELETE_POINTS}
"""Methods that are another call with one request."""
_LARGE = 1 << 17  # bytes
_LENGTH_DELIMITED = 2
_SCALARS = str, int, float, bytes

_PACKED: dict[str, tuple[Callable[[Any, Any, Form], None], Callable[[Any], Any]]] = {
    "Tensor": (packing.write_tensor, packing.read_tensor),
    "Column": (packing.write_column, packing.read_column),
    "Table": (packing.write_table, packing.read_table),
    "NeighborColumns": (packing.write_table, packing.read_named),
    "Points": (packing.write_points, packing.read_points),
}


def write(value: Any, message: Any, form: Form = Form.PACKED) -> None:
    """Fills a protobuf message from a dataclass or a dict."""
    if packed := _PACKED.get(message.DESCRIPTOR.name):
        packed[0](value, message, form)
        return
    message.SetInParent()
    for name, item in (value if isinstance(value, dict) else vars(value)).items():
        if item is None:
            continue
        if isinstance(item, _SCALARS):
            setattr(message, name, item)
        elif not isinstance(item, tuple):
            write(item, getattr(message, name), form)
        elif item and not isinstance(item[0], _SCALARS) and dataclasses.is_dataclass(item[0]):
            for each in item:
                write(each, getattr(message, name).add(), form)
        elif item:
            getattr(message, name).extend(item)


@functools.cache
def _fields(descriptor: Any, kind: type) -> dict[Any, tuple[str, Callable[[Any], Any] | None]]:
    """For each field of a message: its name, and what reads it if it holds messages."""
    hints, fields = typing.get_type_hints(kind), {}
    for field in descriptor.fields:
        reader: Callable[[Any], Any] | None = None
        if field.message_type is not None and field.message_type.name in _PACKED:
            reader = _PACKED[field.message_type.name][1]
        elif field.message_type is not None:
            # The dataclass that it holds, alone, in a tuple or beside None. Otherwise a dict.
            hint = hints.get(field.name)
            held: Any = next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), dict)
            reader = functools.partial(_read_nested, held)
        fields[field] = field.name, reader
    return fields


def _read_nested(kind: type, item: Any) -> Any:
    if hasattr(item, "ListFields"):
        return read(item, kind)
    return tuple(read(each, kind) for each in item)


def read(message: Any, kind: type) -> Any:
    """A dataclass, or a dict, of the fields that are set."""
    fields, found = _fields(message.DESCRIPTOR, kind), {}
    for field, item in message.ListFields():
        name, reader = fields[field]
        if reader is not None:
            found[name] = reader(item)
        else:
            found[name] = item if isinstance(item, _SCALARS) else tuple(item[:])
    try:
        return kind(**found)
    except TypeError:
        raise InvalidInput(
            f"a {message.DESCRIPTOR.name} message lacks a field that it needs"
        ) from None


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InvalidInput(f"the bytes are not a valid {message_type.DESCRIPTOR.name}") from None


def _holds_large_matrix(request: Any) -> bool:
    points = getattr(getattr(request, "rows", request), "points", None)
    return isinstance(points, np.ndarray) and points.nbytes > _LARGE and points.dtype != object


def _narrowed(queries: Array) -> Array:
    """Pixels and descriptors are often bytes held as floats, and as bytes they travel quicker."""
    if queries.itemsize == 1:
        return queries
    with np.errstate(invalid="ignore"):
        for part in (queries[:1], queries):
            if not np.array_equal(narrow := part.astype(np.uint8), part):
                return queries
    return narrow


def _field(message: Any, name: str, runs: list[Any]) -> list[Any]:
    """Some runs of bytes, after the tag and the length that make them one field of a message."""
    tag = message.DESCRIPTOR.fields_by_name[name].number << 3 | _LENGTH_DELIMITED
    varints = (UInt64Value(value=n).SerializeToString()[1:] for n in (tag, sum(map(len, runs))))
    return [*varints, *runs]


def _runs(value: Any, message: Any) -> list[Any]:
    """A serialised message that ends in a view of its matrix. protobuf would copy it four times."""
    if isinstance(value, np.ndarray):
        packing.describe_tensor(value, tensor := message.dense)
        data = _field(tensor, "data", [value.ravel().data.cast("B")])
        return _field(message, "dense", [tensor.SerializeToString(), *data])
    name = "rows" if hasattr(value, "rows") else "points"
    write(vars(value) | {name: None}, message)
    rest = message.SerializeToString()
    return [rest, *_field(message, name, _runs(getattr(value, name), getattr(message, name)))]


@dataclasses.dataclass(frozen=True)
class Codec:
    """One direction of one call."""

    message: Any
    kind: type
    inner: str
    """Where the message only wraps another call's, the field that holds it."""

    def dump(self, value: Any, form: Form = Form.PACKED) -> bytes:
        message = self.message()
        if form is Form.PACKED and _holds_large_matrix(value):
            if isinstance(value, QueryRequest) and isinstance(value.points, np.ndarray):
                value = dataclasses.replace(value, points=_narrowed(value.points))
            runs = _runs(value, getattr(message, self.inner) if self.inner else message)
            return b"".join(_field(message, self.inner, runs) if self.inner else runs)
        write(value, getattr(message, self.inner) if self.inner else message, form)
        return typing.cast(bytes, message.SerializeToString())

    def parse(self, data: bytes) -> Any:
        message = parse(self.message, data)
        return getattr(message, self.inner) if self.inner else message

    def load(self, data: bytes) -> Any:
        return read(self.parse(data), self.kind)


@dataclasses.dataclass(frozen=True)
class Route:
    """How one call travels."""

    path: str
    shape: str
    """unary_unary, stream_unary, unary_stream or stream_stream, as gRPC spells them."""
    request: Codec
    response: Codec


@functools.cache
def route(rpc: Rpc, name: str = "") -> Route:
    method = SERVICE.methods_by_name[name or rpc.name]

    def codec(descriptor: Any, kind: type) -> Codec:
        inner = descriptor.fields[0].name if descriptor.name.startswith("Stream") else ""
        return Codec(getattr(service_pb2, descriptor.name), kind, inner)

    streams = method.client_streaming, method.server_streaming
    return Route(
        f"/{SERVICE.full_name}/{method.name}",
        "_".join("stream" if many else "unary" for many in streams),
        codec(method.input_type, rpc.request),
        codec(method.output_type, rpc.response),
    )
