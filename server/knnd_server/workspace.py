"""A call's working memory, which code at any depth claims just before it allocates.

Outside a `Workspace`, claims are free: a Dask worker or a bare index has no account.
"""

import bisect
import contextlib
import math
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

from knnd.errors import Full, InvalidInput, Overloaded
from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.memory import MemoryAccount, Reservation

PIECE_BYTES = 32 << 20
"""What one piece of long work may take. A call has this much without a reservation."""
NO_ROOM = Full, Overloaded
"""How a claim is refused."""
_SMALL_CACHE = 1 << 20  # even a full server keeps these, so that it can answer

_current: ContextVar["Workspace | None"] = ContextVar("workspace", default=None)
_keeper: ContextVar[MemoryAccount | None] = ContextVar("keeper", default=None)


@contextlib.contextmanager
def _as_full() -> Iterator[None]:
    """Deep in a call, `InvalidInput` would be taken for a fault in the rows."""
    try:
        yield
    except InvalidInput as refusal:
        raise Full(str(refusal)) from None


class Workspace:
    """Within its `with` block, this thread's claims are reserved from an account.

    When `loading`, they are added to that reservation, and wait for room as it does.
    """

    __slots__ = ("_base", "_before", "_loading", "_room", "account", "claimed")

    def __init__(self, account: MemoryAccount, loading: Reservation | None = None) -> None:
        self.account, self.claimed = account, 0
        self._room, self._loading = loading, loading is not None
        self._base = loading.size if loading else 0

    def resize(self, claimed: int) -> None:
        if claimed > PIECE_BYTES or self.claimed > PIECE_BYTES:
            room = self._room = self._room or self.account.reserve(0)
            resize = room.insist if self._loading else room.resize
            with _as_full():
                resize(self._base + max(claimed - PIECE_BYTES, 0))
        self.claimed = claimed

    def __enter__(self) -> None:
        self._before = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._before)
        if self.claimed:
            self.resize(0)


def claim(size: int) -> None:
    """Until the end of the innermost `scratch` block, or else of the workspace."""
    if space := _current.get():
        space.resize(space.claimed + size)


def granted(size: int) -> bool:
    """A claim for a short cut, which the caller can do without."""
    with contextlib.suppress(*NO_ROOM):
        claim(size)
        return True
    return False


@contextlib.contextmanager
def scratch(size: int = 0) -> Iterator[None]:
    """Claims `size` for the block. What is claimed within it is given back at its end too."""
    space = _current.get()
    before = space.claimed if space else 0
    claim(size)
    try:
        yield
    finally:
        if space:
            space.resize(before)


def require(size: int) -> None:
    """Refuses now, before any long work, what a later claim would."""
    with scratch(size):
        pass


@contextlib.contextmanager
def keeping(account: MemoryAccount) -> Iterator[None]:
    """For work whose memory is reserved already: claims stay free, and what is `Kept` counts."""
    before = _keeper.set(account)
    try:
        yield
    finally:
        _keeper.reset(before)


class Kept:
    """Counts a cache as held for as long as this lives. Make it first, since it can be refused."""

    def __init__(self, size: int) -> None:
        if account := space.account if (space := _current.get()) else _keeper.get():
            with _as_full(), account.reserve(size, essential=size <= _SMALL_CACHE):
                account.hold(size)
            weakref.finalize(self, account.hold, -size).atexit = False


def room_left() -> float:
    """What can be claimed without unloading any model."""
    return space.account.free if (space := _current.get()) else math.inf


def spans(count: int, row_bytes: int) -> Iterator[slice]:
    """Even runs of rows that take at most a piece's worth of memory each, or else single rows."""
    parts = -(-count // max(PIECE_BYTES // max(row_bytes, 1), 1))
    for part in range(parts):
        check_cancelled()
        yield slice(count * part // parts, count * (part + 1) // parts)


def uneven_spans(ends: Array) -> Iterator[tuple[slice, int]]:
    """As `spans`, from the rows' cumulative bytes, and with each run's. There is at least one."""
    first = done = 0
    while first < len(ends):
        check_cancelled()
        last = max(bisect.bisect_right(ends, done + PIECE_BYTES, first), first + 1)
        yield slice(first, last), int(ends[last - 1]) - done
        first, done = last, int(ends[last - 1])
    if first == 0:
        yield slice(0, 0), 0


def beyond_a_piece(size: int) -> int:
    """What to claim for a span whose rows take this much."""
    return max(size - PIECE_BYTES, 0)
