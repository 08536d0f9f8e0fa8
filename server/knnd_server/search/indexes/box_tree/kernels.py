"""Depth-first search of the box tree, which tests a node's 16 boxes in one SIMD step.

Points are ordered as in a k-d tree, so each run of 16 points, of 16 such runs, and so on, has a
small bounding box. A point is a box of no size, so one step serves every level. Distances are
float32 direct differences, which keep their precision however close the neighbours are.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import shortlists
from knnd_server.search.kernels.jit import inlined, inner, kernel
from knnd_server.search.kernels.scaling import FAR, scale_rows
from knnd_server.search.kernels.shortlists import OFFERED, Shortlists, from_bits, offer
from knnd_server.search.kernels.simd import F32, I32, Emitter, emitted, vector

FAN = 16
_TAKEN = 0x7F800000  # the bits of infinity
_FLOATS, _INTS = vector(F32, FAN), vector(I32, FAN)

Tree = tuple[Array, Array, Array, Array, Array, float]
"""Points, and boxes' lows and highs, each as [run, column, 16]; where each level's runs of boxes
start, from the root down; the stored rows, as [run, 16]; and the metric's power.
"""


@inner
def _select(values: Array, rows: Array, first: int, last: int, middle: int, column: int) -> None:
    """Hoare's quickselect: no row before `middle` is above one after it, in this column."""
    last -= 1
    while first < last:
        a, b, c = values[first, column], values[middle, column], values[last, column]
        pivot, low, high = max(min(a, b), min(max(a, b), c)), first, last
        while low <= high:
            while values[low, column] < pivot:
                low += 1
            while values[high, column] > pivot:
                high -= 1
            if low <= high:
                rows[low], rows[high] = rows[high], rows[low]
                for each in range(values.shape[1]):
                    values[low, each], values[high, each] = values[high, each], values[low, each]
                low, high = low + 1, high - 1
        first, last = (low if high < middle else first), (high if middle < low else last)


@kernel
def arrange(values: Array, rows: Array, largest: int, smallest: int) -> None:
    """Halves each run of `largest` rows along its widest column, and so on down to `smallest`."""
    size = largest
    while size > smallest:
        for first in range(0, len(rows) - size // 2, size):
            last, widest, span = min(first + size, len(rows)), 0, -1.0
            for column in range(values.shape[1]):
                low = high = values[first, column]
                for row in range(first, last, size // 128 + 1):
                    low, high = min(low, values[row, column]), max(high, values[row, column])
                widest, span = (column, high - low) if high - low > span else (widest, span)
            _select(values, rows, first, last, first + size // 2, widest)
        size //= 2


def _keys_step(power: float) -> Any:
    """An intrinsic that writes the distances to 16 boxes, each with its number in its last bits."""

    def body(emit: Emitter, lows: Any, highs: Any, query: Any, columns: Any, keys: Any) -> None:
        with emit.repeat(columns, [_FLOATS(None)]) as (column, totals):
            value = emit.splat(emit.load(query, column), FAN)
            low, high = (emit.load(s, emit.times(column, FAN), kind=_FLOATS) for s in (lows, highs))
            gap = emit.larger(emit.ir.fsub(low, value), emit.ir.fsub(value, high))
            gap = emit.larger(gap, _FLOATS(None))
            if power == math.inf:
                totals[0] = emit.larger(totals[0], gap)
            else:
                totals[0] = emit.ir.fadd(totals[0], emit.ir.fmul(gap, gap) if power == 2 else gap)
        found = emit.math("sqrt", totals[0]) if power == 2 else totals[0]
        bits = emit.ir.and_(emit.view(found, I32), _INTS([-FAN] * FAN))
        emit.store(emit.ir.or_(bits, _INTS(list(range(FAN)))), keys)

    def typed(_: Any, lows: Any, highs: Any, query: Any, columns: Any, keys: Any) -> Any:
        return emitted(types.none(lows, highs, query, columns, keys), body)

    return intrinsic(typed)


_l1_keys, _l2_keys, _max_norm_keys = map(_keys_step, (1, 2, math.inf))


@intrinsic  # type: ignore[untyped-decorator]
def _take_least(_: Any, keys: Any) -> Any:
    def body(emit: Emitter, keys: Any) -> Any:
        old = emit.load(keys, kind=_INTS)
        least = emit.reduce("smin", old)
        chosen = emit.ir.icmp_signed("==", old, emit.splat(least, FAN))
        emit.store(emit.ir.select(chosen, _INTS([_TAKEN] * FAN), old), keys)
        return least

    return emitted(types.int32(keys), body)


@intrinsic  # type: ignore[untyped-decorator]
def _bound_distances(_: Any, keys: Any, doubt: Any, radius: Any, offered: Any) -> Any:
    """Writes the bounds of a run of points, and returns a bit for each within the radius."""

    def body(emit: Emitter, keys: Any, doubt: Any, radius: Any, offered: Any) -> Any:
        op, (shrunk, grown, moved) = emit.ir, (emit.splat(each, FAN) for each in doubt)
        near = emit.view(op.and_(emit.load(keys, kind=_INTS), _INTS([-FAN] * FAN)), F32)
        lower = emit.math("fmuladd", near, shrunk, op.fneg(moved))
        emit.store(lower, offered)
        emit.store(emit.math("fmuladd", near, grown, moved), offered, OFFERED)
        return emit.bits(op.fcmp_ordered("<=", lower, emit.splat(radius, FAN)))

    return emitted(types.int64(keys, doubt, radius, offered), body)


@inlined
def _open(power: float, lows: Array, highs: Array, query: Array, keys: Array) -> None:
    if power == 2:
        _l2_keys(lows, highs, query, len(query), keys)
    elif power == 1:
        _l1_keys(lows, highs, query, len(query), keys)
    else:
        _max_norm_keys(lows, highs, query, len(query), keys)


@inner
def _descend(
    tree: Tree,
    scaled: Array,
    squares: Array,
    allowed: Array,
    lists: Shortlists,
    path: tuple[Array, Array],
) -> int:
    """Opens the nearest box that is left at each level, for each query. Returns how many in all."""
    (points, lows, highs, starts, rows, power), (keys, runs) = tree, path
    rounding = np.float32((2 * scaled.shape[1] + 4 * FAN) * 2.0**-24)
    shrunk = np.float32(1) - rounding
    grown = np.float32(1) + rounding
    opened = 0
    depth = len(starts)
    for q in range(len(scaled)):
        query, level = scaled[q], 0 if squares[q] < FAR * FAR else -1
        # Narrowing to float32 moved the query, and the points near it, by this much at most.
        moved = np.float32(2.0**-22 * math.sqrt(squares[q] * len(query)) + 1e-18)
        _open(power, lows[0], highs[0], query, keys[0])
        while level >= 0:
            key = _take_least(keys[level])
            if from_bits(key & -FAN) * shrunk - moved > lists.radii[q]:
                level -= 1
                continue
            child, opened = np.uint64(runs[level] * FAN + (key & (FAN - 1))), opened + 1
            if level + 1 < depth:
                level += 1
                runs[level], run = child, np.uint64(starts[level]) + child
                _open(power, lows[run], highs[run], query, keys[level])
            else:
                _open(power, points[child], points[child], query, keys[depth])
                doubt = shrunk, grown, moved
                mask = _bound_distances(keys[depth], doubt, lists.radii[q], lists.offered)
                if mask:
                    offer(lists, q, rows[child], mask, allowed)
        shortlists.close(lists, q)
    return opened


@kernel
def scan_boxes(
    tree: Tree,
    scaler: tuple[Array, float],
    batch: tuple[Array, Array],
    k: int,
    width: int,
    allowed: Array,
    radii: Array,
) -> tuple[Array, Array, Array, int]:
    """Up to `width` candidates a query, their lower bounds, a floor under all the rest, and the
    count of runs opened. `radii`, unless empty, is how far each query need look.
    """
    (values, lengths), count, depth = batch, len(batch[0]), len(tree[3])
    scaled = np.empty(values.shape, np.float32)
    squares = scale_rows(values, lengths, scaler[0], scaler[1], scaled)
    lists = shortlists.open_all(count, k, width)
    shortlists.narrow(lists, radii, FAR / 2 / math.sqrt(values.shape[1]))  # in the max norm too
    path = np.empty((depth + 1, FAN), np.int32), np.zeros(depth, np.int64)
    opened = _descend(tree, scaled, squares, allowed, lists, path)
    return lists.rows, lists.lowers, lists.floors, opened
