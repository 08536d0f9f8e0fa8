"""Which small queries are known to be brief, and so may run on the event loop.

A query is brief if its like last ran briefly, without blocking, on the same version of its model,
and if that model is so small that even a scan of all of it would not take long.
"""

import weakref
from collections.abc import Hashable

from knnd_server.models.version import Version

_BRIEF_SECONDS = 0.003  # of CPU time
_MOST_VALUES = 1 << 27  # stored values x rows: about 10 ms, if nothing can be pruned
_MOST_RISE = 1.5  # of an estimate, at one query
_REMEMBERED = 4096


class BriefQueries:
    def __init__(self) -> None:
        # For each kind of query: its version, that version's stored values, and one row's seconds.
        self._timed: dict[Hashable, tuple[weakref.ref[Version], int, float]] = {}

    def record(self, key: Hashable, version: Version, rows: int, seconds: float) -> None:
        known, each = self._timed.get(key), seconds / rows
        if known and known[0]() is version:
            # One slow query, or one with cold caches, must not send all that follow to threads.
            values, each = known[1], min(each, _MOST_RISE * known[2])
        else:
            values = sum(part.segment.points.size for part in version.parts)
            if len(self._timed) >= _REMEMBERED:
                self._timed.clear()
        self._timed[key] = weakref.ref(version), values, each

    def forget(self, key: Hashable) -> None:
        self._timed.pop(key, None)

    def seconds(self, key: Hashable, version: Version, rows: int) -> float | None:
        """How long the query should take. None unless it is known to be brief."""
        known = self._timed.get(key)
        if known is None or known[0]() is not version or rows * known[1] > _MOST_VALUES:
            return None
        return seconds if (seconds := rows * known[2]) <= _BRIEF_SECONDS else None
