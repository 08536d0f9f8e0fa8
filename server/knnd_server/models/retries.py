"""Tells a retry from another request that reuses its id, by a fingerprint of what each holds."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from knnd.errors import show
from knnd.messages import RANDOM_ID, Condition
from knnd_server.storage import Kept

_AT_ONCE = 1 << 14  # values


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, Kept):  # wherever its records lie
        yield ascii(value.kinds).encode() + value.places["checksum"].tobytes()
    elif isinstance(value, tuple) and value and isinstance(value[0], Condition):
        for condition in value:
            yield from _pieces(condition)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        for start in range(0, value.size, _AT_ONCE):
            part = value.flat[start : start + _AT_ONCE]
            yield ascii(part.tolist()).encode() if part.dtype == object else part.tobytes()
    elif isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
        fields = value if isinstance(value, dict) else vars(value)
        # A map on the wire has no order, and a later release may have more fields.
        names = sorted(name for name in fields if fields[name] is not None)
        yield ascii(names).encode()
        for name in names:
            yield from _pieces(fields[name])
    else:
        yield ascii(value).encode()


class Fingerprint:
    """32 bits, which is too few to keep anything of rows that have been erased."""

    def __init__(self, request_id: str, *contents: Any) -> None:
        self._hash = hashlib.blake2b(request_id.encode(), digest_size=4)
        self._needed = bool(request_id) and not request_id.startswith(RANDOM_ID)
        for content in contents:
            self.add(content)

    def add(self, content: Any) -> None:
        for piece in _pieces(content) if self._needed else ():
            self._hash.update(piece)

    def of_rows(self, requests: Iterable[Any]) -> Iterator[Any]:
        """Passes an upload on, adding its rows."""
        for request in requests:
            self.add(request.rows)
            yield request

    @property
    def value(self) -> int | None:
        """None where the id cannot have been reused."""
        return int.from_bytes(self._hash.digest()) if self._needed else None


def fingerprint_key(request_id: str) -> str:
    """The receipt that holds a write's fingerprint, beside the one that holds its result."""
    return f"{request_id}\0fingerprint"


def fit_receipt(request_id: str, fingerprint: int | None) -> str:
    """What a manifest keeps of the request that made it."""
    return request_id if fingerprint is None else f"{fingerprint:08x}\0{request_id}"


def reused(request_id: str) -> str:
    return (
        f"the request id {show(request_id)} was used for a different request, so nothing was "
        "written; give each request its own id, and repeat one only to retry that request"
    )
