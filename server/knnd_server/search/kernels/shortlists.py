"""Each query's top-k state while pruning: its radius, and the candidates not yet ruled out.

Most of a short search is spent here, on comparisons that no CPU can predict, so bounds are compared
many at a time, and seldom branched on. They are held as the bits of float32 values that are not
negative, which sort as the values do.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.simd import F32, I32, I64, Emitter, emitted, vector

OPEN = 1e18
"""The radius before k points are known: past every distance, yet float32 can square it."""
OFFERED = 32
"""The most points in one offer."""
_OPEN_BITS = int(np.float32(OPEN).view(np.int32))
_LAST = 2**31 - 1
_RUN = 16
_INTS = vector(I32, _RUN)
_FEW = 32


class Shortlists(NamedTuple):
    k: int
    width: int
    rows: Array
    lowers: Array
    """Candidates and their lower bounds, in no order until they are closed. [query, place]."""
    uppers: Array
    """Up to a k of 16, the lowest upper bounds, in order down the columns of a 4 x 4 square, which
    makes for few shuffles. Past that, each candidate's.
    """
    sizes: Array
    due: Array
    """The size at which a shortlist is next thinned."""
    radii: Array
    """A point whose lower bound is past this is of no use to the query."""
    floors: Array
    """Once a shortlist is closed, no point that it leaves out is nearer than this."""
    offered: Array
    """Where a kernel puts the lower bounds of an offer, and OFFERED places on, the upper ones."""
    spare: Array


@inlined
def to_bits(value: Any) -> Any:
    return max(np.float32(value).view(np.int32), np.int32(0))


@inlined
def from_bits(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


def _appending(in_order: bool) -> Any:
    """An intrinsic that appends the offered points that a mask picks, and returns the new size."""

    def body(emit: Emitter, own: Any, size: Any, rows: Any, offered: Any, mask: Any) -> Any:
        op, (own_rows, lowers, uppers) = emit.ir, own
        four = vector(I32, 4)
        start = [emit.load(uppers, at, kind=four) for at in range(0, _RUN, 4) if in_order]
        with emit.each_bit(mask, [size, *start]) as (lane, state):
            at, *old = state
            emit.store(emit.load(rows, lane), own_rows, at)
            emit.store(emit.load(offered, lane), lowers, at)
            upper = emit.load(offered, OFFERED, lane, kind=I32)
            if in_order:  # each place takes the new bound, or its neighbour's, or keeps its own
                before = op.shuffle_vector(four(None), old[3], four([0, 4, 5, 6])), *old[:3]
                moved = (emit.math("smax", each, emit.splat(upper, 4)) for each in before)
                state[1:] = (emit.math("smin", *pair) for pair in zip(old, moved, strict=True))
            else:
                emit.store(upper, uppers, at)
            state[0] = op.add(at, I64(1))
        for at, new in enumerate(state[1:]):
            emit.store(new, uppers, 4 * at)
        return state[0]

    def typed(_: Any, own: Any, size: Any, rows: Any, offered: Any, mask: Any) -> Any:
        return emitted(types.int64(own, size, rows, offered, mask), body)

    return intrinsic(typed)


_append_in_order, _append = _appending(in_order=True), _appending(in_order=False)


@intrinsic  # type: ignore[untyped-decorator]
def _count_below(_: Any, keys: Any, count: Any, key: Any) -> Any:
    """Reads whole runs, so the keys must be padded with _LAST."""

    def body(emit: Emitter, keys: Any, count: Any, key: Any) -> Any:
        op, limit = emit.ir, emit.splat(emit.ir.trunc(key, I32), _RUN)
        runs = op.lshr(op.add(count, I64(_RUN - 1)), I64(4))
        with emit.repeat(runs, [_INTS(None)]) as (run, totals):
            below = op.icmp_signed("<", emit.load(keys, emit.times(run, _RUN), kind=_INTS), limit)
            totals[0] = op.add(totals[0], op.zext(below, _INTS))
        return op.zext(emit.reduce("add", totals[0]), I64)

    return emitted(types.int64(keys, types.int64, types.int64), body)


@intrinsic  # type: ignore[untyped-decorator]
def _within(_: Any, lowers: Any, first: Any, radius: Any) -> Any:
    """A bit for each of a run of bounds that is within the radius."""

    def body(emit: Emitter, lowers: Any, first: Any, radius: Any) -> Any:
        run = emit.load(lowers, first, kind=vector(F32, _RUN))
        return emit.bits(emit.ir.fcmp_ordered("<=", run, emit.splat(radius, _RUN)))

    return emitted(types.int64(lowers, first, radius), body)


@inlined
def _pad(keys: Array, size: int) -> None:
    padding = keys[size:]
    for at in range(_RUN):
        padding[at] = _LAST


@kernel
def open_all(count: int, k: int, width: int) -> Shortlists:
    room, few = width + OFFERED + _RUN, k <= _RUN
    return Shortlists(
        k,
        width,
        np.empty((count, room), np.int32),
        np.empty((count, room), np.float32),
        np.full((count, _RUN), _OPEN_BITS, np.int32) if few else np.empty((count, room), np.int32),
        np.zeros(count, np.int64),
        np.full(count, width if few else min(k, width)),
        np.full(count, OPEN, np.float32),
        np.empty(count),
        np.empty(2 * OFFERED, np.float32),
        np.empty((3, 2 * room + 1), np.int32),
    )


@inlined
def narrow(lists: Shortlists, radii: Array, most: float) -> None:
    """Starts each query at its radius, if any are given. One of `most` or more stays open."""
    for q in range(len(radii)):
        if radii[q] < most:
            lists.radii[q] = radii[q] * (1 + 1e-6) + 1e-15  # so that the floor clears it


@inlined
def _kth_upper(uppers: Array, size: int, k: int) -> Any:
    """Or a slightly later one, which takes fewer steps of bisection."""
    least = most = uppers[0]
    for at in range(size):
        least, most = min(least, uppers[at]), max(most, uppers[at])
    _pad(uppers, size)
    low, high, within = np.int64(least), np.int64(most), size
    while low < high and within > k + k // 32:
        middle = (low + high) >> 1
        count = _count_below(uppers, size, middle + 1)
        if count >= k:
            high, within = middle, count
        else:
            low = middle + 1
    return from_bits(high)


@inlined
def _drop_far(lists: Shortlists, q: int) -> int:
    rows, lowers, uppers, listed = lists.rows[q], lists.lowers[q], lists.uppers[q], lists.sizes[q]
    if _RUN < lists.k <= listed:
        lists.radii[q] = min(lists.radii[q], _kth_upper(uppers, listed, lists.k))
    size = np.uint64(0)  # numba would test a signed index for being negative
    for first in range(0, listed, _RUN):
        mask = _within(lowers, first, lists.radii[q]) & ((1 << min(listed - first, _RUN)) - 1)
        while mask:
            at = np.uint64(first + trailing_zeros(mask))
            mask &= mask - 1
            rows[size], lowers[size] = rows[at], lowers[at]
            if lists.k > _RUN:
                uppers[size] = uppers[at]
            size += np.uint64(1)
    return np.int64(size)  # type: ignore[return-value]


@inlined
def _sort(lists: Shortlists, q: int, size: int) -> None:
    """Sorts by lower bound. To do so without branches, it lowers each bound a little further."""
    rows, lowers, keys, saved = lists.rows[q], lists.lowers[q], lists.spare[0], lists.spare[1]
    if size <= _FEW:  # a bound's last bits make way for its position, so that no two are equal
        _pad(keys, size)
        for at in range(size):
            keys[at], saved[at] = to_bits(lowers[at]) & -_FEW | at, rows[at]
        for at in range(size):
            place = _count_below(keys, size, keys[at])
            rows[place], lowers[place] = saved[at], from_bits(keys[at] & -_FEW)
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
        starts[np.uint32(keys[at] + 1)] += 1
    total = np.int32(0)
    for bucket in range(buckets + 1):
        starts[bucket] = total = np.int32(total + starts[bucket])
    for at in range(size):
        key = np.uint32(keys[at])
        place = np.uint32(starts[key])
        rows[place], lowers[place] = saved[at], least + keys[at] * step
        starts[key] += 1


@inlined
def _thinned_size(lists: Shortlists) -> int:
    return lists.width * 3 // 4


@inner
def _thin(lists: Shortlists, q: int, most: int, closing: np.bool_) -> int:
    size = _drop_far(lists, q)
    if closing or size > most:
        _sort(lists, q, size)
    if size > most:  # give up the farthest; the radius becomes the floor that says so
        lists.radii[q], size = min(lists.radii[q], lists.lowers[q, most]), most
    lists.sizes[q] = size
    if lists.k > _RUN:
        lists.due[q] = min(size + max(size, lists.k) // 2, lists.width)
    return size


@inlined
def offer(lists: Shortlists, q: int, rows: Array, mask: Any, allowed: Array) -> None:
    """Notes the rows that a bit mask picks. Their distances lie between `lists.offered` bounds."""
    if len(allowed):
        rest = mask
        while rest:
            lane = trailing_zeros(rest)
            rest &= rest - 1
            mask ^= np.int64(not allowed[rows[lane]]) << lane
    own = lists.rows[q], lists.lowers[q], lists.uppers[q]
    if lists.k <= _RUN:
        size = _append_in_order(own, lists.sizes[q], rows, lists.offered, mask)
        kth = ((lists.k - 1) & 3) * 4 + ((lists.k - 1) >> 2 & 3)
        lists.radii[q] = min(lists.radii[q], from_bits(lists.uppers[q, kth]))
    else:
        size = _append(own, lists.sizes[q], rows, lists.offered, mask)
    lists.sizes[q] = size
    if size >= lists.due[q]:
        _thin(lists, q, _thinned_size(lists), np.bool_(False))


@inlined
def crowded(lists: Shortlists, q: int) -> bool:
    return lists.sizes[q] >= _thinned_size(lists)  # type: ignore[no-any-return]


@inlined
def close(lists: Shortlists, q: int) -> None:
    """Leaves a shortlist sorted by lower bound and ended by -1, and states its floor."""
    lists.rows[q, _thin(lists, q, lists.width, np.bool_(True))] = -1
    lists.floors[q] = lists.radii[q] if lists.radii[q] < np.float32(OPEN) else 0.0
