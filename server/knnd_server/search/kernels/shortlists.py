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
_FEW, _SHORT = 32, 512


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
        np.empty((3, 2 * max(k, width, _FEW) + 1), np.int32),
    )


@inlined
def _drop_far(lists: Shortlists, q: int) -> int:
    rows, lowers, size = lists.rows[q], lists.lowers[q], 0
    for at in range(lists.sizes[q]):
        rows[size], lowers[size] = rows[at], lowers[at]
        size += lowers[at] <= lists.radii[q]
    return size


@inner
def _sort(lists: Shortlists, q: int, size: int) -> None:
    """Sorts by lower bound. To do so without branches, it lowers each bound a little further."""
    rows, lowers, keys, saved = lists.rows[q], lists.lowers[q], lists.spare[0], lists.spare[1]
    if size <= _FEW:  # a bound's last bits make way for its position
        for at in range((size + _RUN - 1) // _RUN * _RUN):
            keys[at] = 2**31 - 1
        for at in range(size):
            saved[at] = rows[at]
            insert(keys, at + 1, np.int32(to_bits(lowers[at]) & -_FEW | at))
        for at in range(size):
            rows[at], lowers[at] = saved[keys[at] & (_FEW - 1)], from_bits(keys[at] & -_FEW)
        return
    # A counting sort, in which each bound becomes the least of its bucket.
    least, most, buckets, starts = np.float32(OPEN), np.float32(0), 2 * size, lists.spare[2]
    for at in range(size):
        least, most = min(least, lowers[at]), max(most, lowers[at])
    step = max((np.float64(most) - least) / (buckets - 1), 1e-300)
    for bucket in range(buckets + 1):
        starts[bucket] = 0
    for at in range(size):
        keys[at], saved[at] = np.int32((np.float64(lowers[at]) - least) / step), rows[at]
        starts[keys[at] + 1] += 1
    for bucket in range(buckets):
        starts[bucket + 1] += starts[bucket]
    for at in range(size):
        place = starts[keys[at]]
        rows[place], lowers[place] = saved[at], least + keys[at] * step
        starts[keys[at]] += 1


@inner
def _make_room(lists: Shortlists, q: int) -> None:
    size, most = _drop_far(lists, q), lists.rows.shape[1] * 3 // 4
    if size > most:  # give up the farthest; the radius becomes the floor that says so
        _sort(lists, q, size)
        lists.radii[q] = min(lists.radii[q], lists.lowers[q, most])
    lists.sizes[q] = min(size, most)


@inlined
def offer(lists: Shortlists, q: int, row: Any, lower: Any, upper: Any) -> None:
    """Notes a point whose true distance lies between two float32 bounds."""
    k, size, uppers = lists.k, lists.sizes[q], lists.uppers[q]
    lists.rows[q, size], lists.lowers[q, size] = row, lower
    lists.sizes[q] = size = size + (lower <= lists.radii[q])
    if k <= _SHORT:
        if k <= _FEW or upper < lists.radii[q]:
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
        size = _drop_far(lists, q)
        _sort(lists, q, size)
        lists.rows[q, size] = -1
        floors[q] = lists.radii[q] if lists.radii[q] < np.float32(OPEN) else 0.0
