"""Arrays as a manifest's JSON holds them."""

import base64
import dataclasses
from typing import Any, Self

import numpy as np

from knnd.errors import Damaged
from knnd.values import Array

_TYPES = "<f2", "<f4", "<f8", "<i4", "<u4", "|u1"


def _dumped(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    data = base64.b64encode(value.tobytes()).decode()
    return {"type": value.dtype.str, "shape": value.shape, "data": data}


def _loaded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    require(value["type"] in _TYPES)
    array: Array = np.frombuffer(base64.b64decode(value["data"]), value["type"])
    return array.reshape(value["shape"]).copy()


def require(condition: object) -> None:
    """Kernels index without checking, and a model's file may have come from anywhere."""
    if not condition:
        raise Damaged("the model's guide is not valid")


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """Its fields are arrays, numbers or strings."""

    def _fields(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in dataclasses.fields(self)}

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 64) for value in self._fields().values())

    def to_record(self) -> dict[str, Any]:
        return {name: _dumped(value) for name, value in self._fields().items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(**{name: _loaded(value) for name, value in record.items()})
