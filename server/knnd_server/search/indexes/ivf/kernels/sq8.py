"""8-bit scalar quantisation of one vector, with the lengths of what it loses.

A vector is cut into *dimension blocks*, each with its own scale. The scan multiplies one block at a
time, and prunes a point as soon as the blocks still to come cannot bring it within the radius.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels.isa import ISA
from knnd_server.search.kernels.jit import inlined, inner, relaxed
from knnd_server.search.kernels.simd import F32, I8, I32, I64, Emitter, emitted, vector

STEP = 8
"""Columns in one step of the innermost loop. Blocks are multiples of it."""
QUERY = 127.0, 258.0 if ISA.halves else 1e9
POINT = float(ISA.point_peak), 127.0 if ISA.halves else 1e9
"""The largest code, and the greatest length of the codes that fall in one half of a lane. By
Cauchy-Schwarz, their products then sum to under 2^15.
"""
OFFSET = ISA.point_peak + 1
UNDERFLOW = 1e-30
"""Covers what float32 loses of very small squares."""

# One vector's codes are a *record* of 32-bit words: HEAD words for its owner, and then for each
# block HEAD words that begin with these, followed by its codes.
HEAD = 4
SCALE, TAIL, OPENING, WHOLE_TAIL = range(HEAD)

_FLOATS, _INTS = vector(F32, STEP), vector(I32, STEP)


@inlined
def block_start(edges: Array, block: int) -> int:
    """The word at which a block begins in a record. Past the last block, the record's length."""
    return int(HEAD * (block + 1) + (edges[block] >> 2))


def _by_half(emit: Emitter, lanes: Any, add: Any) -> list[Any]:
    """The sums of the columns that fall in each half of a lane: 0, 1, 4, 5 and 2, 3, 6, 7."""
    four = add(emit.pick(lanes, range(4)), emit.pick(lanes, range(4, 8)))
    two = add(emit.pick(four, (0, 2)), emit.pick(four, (1, 3)))
    return [emit.ir.extract_element(two, I32(half)) for half in (0, 1)]


@intrinsic  # type: ignore[untyped-decorator]
def _sizes(_: Any, values: Any, first: Any, last: Any) -> Any:
    """The largest square of some columns, and the larger of the two halves' sums of squares."""

    def body(emit: Emitter, values: Any, first: Any, last: Any) -> Any:
        op = emit.ir
        steps = op.udiv(op.sub(last, first), I64(STEP))
        with emit.repeat(steps, [_FLOATS(None)] * 2) as (step, totals):
            value = emit.load(values, first, emit.times(step, STEP), kind=_FLOATS)
            square = op.fmul(value, value)
            totals[:] = emit.larger(totals[0], square), op.fadd(totals[1], square)
        pairs = zip(totals, (emit.larger, op.fadd), strict=True)
        return emit.together(emit.larger(*_by_half(emit, *pair)) for pair in pairs)

    return emitted(types.UniTuple(types.float32, 2)(values, first, last), body)


@intrinsic  # type: ignore[untyped-decorator]
def _write_block(
    _: Any, values: Any, first: Any, last: Any, scale: Any, record: Any, start: Any
) -> Any:
    """Writes a block's codes and opening. Returns the squared error, and the codes' squared length.

    The *opening* is the lane that a query's sums start from, so as to cancel the points' OFFSET.
    """

    def body(
        emit: Emitter, values: Any, first: Any, last: Any, scale: Any, record: Any, start: Any
    ) -> Any:
        op, block = emit.ir, emit.at(record, start)
        scales, inverses = emit.splat(scale, STEP), emit.splat(op.fdiv(F32(1), scale), STEP)
        steps = op.udiv(op.sub(last, first), I64(STEP))
        with emit.repeat(steps, [_FLOATS(None), _FLOATS(None), _INTS(None)]) as (step, totals):
            value = emit.load(values, first, emit.times(step, STEP), kind=_FLOATS)
            code = emit.math("rint", op.fmul(value, inverses))
            whole, gap = op.fptosi(code, _INTS), op.fsub(value, op.fmul(code, scales))
            emit.store(op.trunc(whole, vector(I8, STEP)), block, HEAD, emit.times(step, STEP // 4))
            totals[0] = op.fadd(totals[0], op.fmul(gap, gap))
            totals[1] = op.fadd(totals[1], op.fmul(code, code))
            totals[2] = op.add(totals[2], whole)
        low, high = (op.mul(each, I32(-OFFSET)) for each in _by_half(emit, totals[2], op.add))
        if ISA.halves:
            low, high = op.and_(low, I32(0xFFFF)), op.shl(high, I32(16))
        emit.store(op.add(low, high), block, OPENING)
        return emit.together(op.fadd(*_by_half(emit, each, op.fadd)) for each in totals[:2])

    result = types.UniTuple(types.float32, 2)
    return emitted(result(values, first, last, types.float32, record, start), body)


@inner
def quantise(
    values: Array, edges: Array, dropped: float, most: tuple[float, float], record: Array
) -> tuple[float, float]:
    """Quantises one vector into a record. Returns the lengths of its error and of the result.

    `most` is QUERY or POINT. A block's *tail* is the length of all that follows it, down to the
    directions that the basis leaves out, whose squared length is at most `dropped`.
    """
    errors = squares = 0.0
    for block in range(len(edges) - 1):  # apart from the rest, so that the blocks' roots overlap
        largest, longer = _sizes(values, edges[block], edges[block + 1])
        # Rounding adds at most half a unit to each code of a half.
        room = most[1] - 0.5 * math.sqrt((edges[block + 1] - edges[block]) / 2) - 0.01
        scale = max(math.sqrt(largest) / most[0], math.sqrt(longer) / room, 1e-18)
        record[block_start(edges, block) + SCALE] = scale
    for block in range(len(edges) - 2, -1, -1):
        start = block_start(edges, block)
        scale = record[start + SCALE]
        error, length = _write_block(values, edges[block], edges[block + 1], scale, record, start)
        record[start + TAIL] = math.sqrt(squares + dropped)
        errors += error
        squares += np.float64(length) * scale * scale
    return math.sqrt(errors), math.sqrt(squares)


@relaxed
def dropped_square(projected: Array, dimensions: int, square: float, slack: float) -> float:
    """At least the squared length of what the basis leaves out of a vector."""
    if len(projected) >= dimensions:
        return 0.0
    kept = 0.0
    for at in range(len(projected)):
        kept += np.float64(projected[at]) * projected[at]
    return max(square - kept, 0.0) + slack * square
