"""float32 matrix products that stay on the calling thread, with a known order of summation.

BLAS would start threads of its own beside ours, and promises no order, so no tight error bound.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels.alignment import aligned_copy
from knnd_server.search.kernels.isa import ISA
from knnd_server.search.kernels.jit import inner, kernel
from knnd_server.search.kernels.simd import F32, Emitter, emitted, vector

_TILE, _LANES = ISA.tile, ISA.lanes
LINE = 16
"""Words in a cache line. A register that straddles two takes twice as long to load or store."""
_ROWS = 6
_RUN = 48  # terms summed before they join the total; short runs keep the worst error small
ROW_CHUNK = 16 * _ROWS
"""How many rows of the left matrix stay in the cache together."""


def rounding(depth: int) -> float:
    """Bounds the error of one entry, relative to the product of the two vectors' lengths."""
    return (min(depth, _RUN) + depth / _RUN + 4) * 2.0**-24


def panels(vectors: Array) -> Array:
    """Lays out the right-hand vectors, [count, depth], as [panel, depth, tile], zero-padded."""
    padded = np.zeros((-(-len(vectors) // _TILE) * _TILE, vectors.shape[1]), np.float32)
    padded[: len(vectors)] = vectors
    tiled = padded.reshape(len(padded) // _TILE, _TILE, vectors.shape[1])
    return aligned_copy(tiled.transpose(0, 2, 1))


@kernel
def aligned_matrix(rows: int, columns: int) -> Array:
    """An empty float32 matrix that starts on a cache line. numba's start on any half of one."""
    room = np.empty(rows * columns + LINE, np.float32)
    first = LINE - 1 - (np.int64(room.ctypes.data) // 4 - 1) % LINE
    return room[first : first + rows * columns].reshape(rows, columns)


def _accumulate(rows: int) -> Any:
    """An intrinsic for out[:rows, :tile] += left[:rows, :depth] @ panel[:depth]."""

    def body(emit: Emitter, *arguments: Any) -> None:
        (left, stride, panel, depth, out, out_stride), lanes = arguments, vector(F32, _LANES)
        with emit.repeat(depth, [lanes(None)] * (2 * rows)) as (step, sums):
            first = emit.times(step, _TILE)
            right = [emit.load(panel, first, at, kind=lanes) for at in (0, _LANES)]
            for row in range(rows):
                value = emit.splat(emit.load(left, emit.times(row, stride), step), _LANES)
                for half in (0, 1):
                    at = 2 * row + half
                    sums[at] = emit.math("fmuladd", value, right[half], sums[at])
        for at, total in enumerate(sums):
            place = emit.at(out, emit.times(at // 2, out_stride), at % 2 * _LANES)
            emit.store(emit.ir.fadd(emit.load(place, kind=lanes), total), place)

    def typed(_: Any, left: Any, step: Any, panel: Any, depth: Any, out: Any, out_step: Any) -> Any:
        return emitted(types.none(left, step, panel, depth, out, out_step), body)

    return intrinsic(typed)


_many_rows, _one_row = _accumulate(_ROWS), _accumulate(1)


@inner
def multiply(left: Array, right: Array, out: Array) -> None:
    """out = left @ vectors.T, given `right = panels(vectors)`. Extra columns of left are unused."""
    depth, step, out_step = right.shape[1], left.shape[1], out.shape[1]
    whole = len(left) - len(left) % _ROWS
    for row in range(len(left)):
        for column in range(out_step):
            out[row, column] = 0.0
    for panel in range(len(right)):
        column = panel * _TILE
        for first in range(0, depth, _RUN):
            run, part = min(_RUN, depth - first), right[panel, first:]
            for row in range(0, whole, _ROWS):
                _many_rows(left[row, first:], step, part, run, out[row, column:], out_step)
            for row in range(whole, len(left)):
                _one_row(left[row, first:], step, part, run, out[row, column:], out_step)


@kernel
def product(left: Array, right: Array) -> Array:
    """`multiply`, for any number of rows."""
    out = aligned_matrix(len(left), len(right) * _TILE)
    for first in range(0, len(left), ROW_CHUNK):
        multiply(left[first : first + ROW_CHUNK], right, out[first : first + ROW_CHUNK])
    return out
