"""What a screen remembers for each query: the points that it could not rule out.

Most of a short search is spent here, on comparisons that no CPU can predict. So short sorted lists
are kept with vector minima and maxima instead of branches, and only long ones in heaps. They hold
the bits of float32 values that are not negative, which sort as the values do.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import heaps
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.vectors import I32, Emitter, emitted, vector

OPEN = 1e18
"""The radius before k points are known: past every distance, yet float32 can square it."""
_OPEN_BITS = int(np.float32(OPEN).view(np.int32))
_RUN = 16
_SHORT = 256


class Shortlists(NamedTuple):
    k: int
    rows: Array
    lowers: Array
    """Candidates and their lower bounds, in no order until the lists are closed. [query, width]."""
    sizes: Array
    uppers: Array
    """The k lowest upper bounds, as bits: sorted, or if k is large, a heap."""
    radii: Array
    """A point whose lower bound is past this is of no use to the query."""
    spare: Array


@intrinsic  # type: ignore[untyped-decorator]
def insert(_: Any, ascending: Any, length: Any, key: Any) -> Any:
    """Inserts an int32 in a sorted list, dropping its last. The list is taken in whole runs."""

    def body(emit: Emitter, ascending: Any, length: Any, key: Any) -> None:
        lanes = vector(I32, _RUN)
        keys = emit.splat(emit.ir.trunc(key, I32), _RUN)
        runs = emit.ir.sdiv(emit.ir.add(length, emit.index(_RUN - 1)), emit.index(_RUN))
        with emit.repeat(runs, [lanes([-(2**31)] * _RUN)]) as (run, before):
            old = emit.load(ascending, emit.times(run, _RUN), kind=lanes)
            shifted = emit.ir.shuffle_vector(
                before[0], old, lanes(list(range(_RUN - 1, 2 * _RUN - 1)))
            )
            new = emit.math("smin", old, emit.math("smax", shifted, keys))
            emit.store(new, ascending, emit.times(run, _RUN))
            before[0] = old

    return emitted(types.none(ascending, types.int64, types.int32), body)


@inlined
def to_bits(value: Any) -> Any:
    return max(np.float32(value).view(np.int32), np.int32(0))


@inlined
def from_bits(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


@kernel
def open_lists(count: int, k: int, width: int) -> Shortlists:
    return Shortlists(
        k,
        np.empty((count, width), np.int32),
        np.empty((count, width), np.float32),
        np.zeros(count, np.int64),
        np.full((count, (k + _RUN - 1) // _RUN * _RUN), _OPEN_BITS, np.int32),
        np.full(count, OPEN, np.float32),
        np.zeros((2, max(k, _SHORT)), np.int32),
    )


@inner
def _sort(lists: Shortlists, q: int) -> int:
    """Drops what lies past the radius, and sorts the rest by lower bound. Returns their count."""
    rows, lowers, size = lists.rows[q], lists.lowers[q], 0
    for at in range(lists.sizes[q]):
        rows[size], lowers[size] = rows[at], lowers[at]
        size += lowers[at] <= lists.radii[q]
    if size > _SHORT:
        for at in range(size):
            heaps.push(lowers, rows, at, lowers[at], rows[at])
        heaps.sort(lowers, rows, size)
        return size
    # A bound's last bits make way for its position. That only lowers it.
    keys, saved = lists.spare[0], lists.spare[1]
    for at in range((size + _RUN - 1) // _RUN * _RUN):
        keys[at] = 2**31 - 1
    for at in range(size):
        saved[at] = rows[at]
        insert(keys, at + 1, np.int32(to_bits(lowers[at]) & -_SHORT | at))
    for at in range(size):
        rows[at], lowers[at] = saved[keys[at] & (_SHORT - 1)], from_bits(keys[at] & -_SHORT)
    return size


@inner
def _make_room(lists: Shortlists, q: int) -> None:
    size, most = _sort(lists, q), lists.rows.shape[1] * 3 // 4
    if size > most:  # give up the farthest; the radius becomes the floor that says so
        lists.radii[q] = min(lists.radii[q], lists.lowers[q, most])
    lists.sizes[q] = min(size, most)


@inlined
def offer(lists: Shortlists, q: int, row: Any, lower: Any, upper: Any) -> None:
    """Notes a point whose true distance lies between two float32 bounds."""
    k, size, uppers = lists.k, lists.sizes[q], lists.uppers[q]
    lists.rows[q, size], lists.lowers[q, size] = row, lower
    lists.sizes[q] = size = size + (lower <= lists.radii[q])
    if k <= _SHORT:
        insert(uppers, k, to_bits(upper))
    elif to_bits(upper) < uppers[0]:
        heaps.replace_last(uppers, lists.spare[0], k, to_bits(upper), np.int32(0))
    lists.radii[q] = min(lists.radii[q], from_bits(uppers[k - 1 if k <= _SHORT else 0]))
    if size == lists.rows.shape[1]:
        _make_room(lists, q)


@inner
def close_lists(lists: Shortlists, floors: Array) -> None:
    """Leaves each list sorted by lower bound and ended by -1, and states its floor."""
    for q in range(len(floors)):
        lists.rows[q, _sort(lists, q)] = -1
        floors[q] = lists.radii[q] if lists.radii[q] < np.float32(OPEN) else 0.0
