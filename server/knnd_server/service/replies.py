"""Counts a reply that goes as one message, since it cannot be sent in pieces."""

import weakref
from typing import Any

from knnd.values import size_in_bytes
from knnd_server.memory import MemoryAccount

SMALL_REPLY = 2 << 20
"""In bytes. These are not counted."""
COPIES = 4
"""Of a reply, on its way out: its arrays, their bytes, the message and its serialised form."""


def _size(value: Any) -> int:
    if hasattr(value, "__dataclass_fields__") and not hasattr(value, "codes"):
        return sum(map(_size, vars(value).values()))
    return 0 if isinstance(value, str) else size_in_bytes(value)


def reserved_for_sending[Reply](reply: Reply, memory: MemoryAccount) -> Reply:
    """The reply, with room reserved for as long as it lives; or a refusal."""
    if (size := _size(reply)) > SMALL_REPLY:
        room = memory.reserve(COPIES * size, essential=True)
        weakref.finalize(reply, room.resize, 0).atexit = False
    return reply
