"""Products of 8-bit codes: a tile's, against those of a list of queries."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import codes
from knnd_server.search.kernels.forms import FORM
from knnd_server.search.kernels.jit import inner
from knnd_server.search.kernels.vectors import F32, I16, I32, Emitter, emitted, vector

_TILE, _LANES = FORM.tile, FORM.lanes
_FLOATS, _INTS = vector(F32, _LANES), vector(I32, _LANES)


def _multiply_group(emit: Emitter, tile: Any, steps: Any, stages: list[Any], out: Any) -> None:
    openings = [emit.splat(emit.load(each, codes.OPENING, kind=I32), _LANES) for each in stages]
    with emit.repeat(steps, [each for each in openings for _ in (0, 1)]) as (step, sums):
        for word in range(codes.STEP // 4):
            offset = emit.times(step, codes.STEP * _TILE), 4 * word * _TILE
            points = [emit.load(tile, *offset, 4 * _LANES * half, kind=_INTS) for half in (0, 1)]
            for at, stage in enumerate(stages):
                place = emit.times(step, codes.STEP // 4), codes.HEAD + word
                query = emit.splat(emit.load(stage, *place, kind=I32), _LANES)
                for half in (0, 1):
                    sums[2 * at + half] = FORM.dot(emit, sums[2 * at + half], points[half], query)
    for at, total in enumerate(sums):
        emit.store(total, out, at * _LANES)


@intrinsic  # type: ignore[untyped-decorator]
def multiply_stage(_: Any, tile: Any, queries: Any, sums: Any) -> Any:
    """The integer products of one stage of a tile with some records' codes, as [listed, slot].

    The tile is an array, where its codes start, and their count of columns. The queries are all the
    records, their length, the word at which the stage starts, a list of records, and its length.
    """

    def body(emit: Emitter, tile: Any, queries: Any, sums: Any) -> None:
        op = emit.ir
        tile_codes, first, width = tile
        records, stride, start, listed, count = queries
        tile_codes, steps = emit.at(tile_codes, first), op.udiv(width, emit.index(codes.STEP))
        records, done = emit.at(records, start), emit.index(0)
        for group in (FORM.group, *range(FORM.group // 2, 0, -1)):
            groups = op.udiv(op.sub(count, done), emit.index(group))
            with emit.repeat(groups, []) as (number, _):
                at = op.add(done, emit.times(number, group))
                members = (emit.load(listed, at, member) for member in range(group))
                stages = [emit.at(records, emit.times(q, stride)) for q in members]
                _multiply_group(
                    emit, tile_codes, steps, stages, emit.at(sums, emit.times(at, _TILE))
                )
            done = op.add(done, emit.times(groups, group))

    return emitted(types.none(tile, queries, sums), body)


def scaled_sums(emit: Emitter, sums: Any, at: Any, scales: list[Any]) -> list[Any]:
    """One row of what `multiply_stage` wrote, times the points' scales: two float registers."""
    found = [emit.load(sums, emit.times(at, _TILE), half * _LANES, kind=_INTS) for half in (0, 1)]
    if FORM.halves:
        ones = vector(I16, 2 * _LANES)([1] * 2 * _LANES)
        found = [emit.call("llvm.x86.avx2.pmadd.wd", _INTS, emit.view(s, I16), ones) for s in found]
    return [
        emit.ir.fmul(emit.ir.sitofp(s, _FLOATS), by) for s, by in zip(found, scales, strict=True)
    ]


def halves(emit: Emitter, pointer: Any, offset: Any) -> list[Any]:
    """A float for each slot of a tile, in two registers."""
    return [emit.load(pointer, offset, half * _LANES, kind=_FLOATS) for half in (0, 1)]


@intrinsic  # type: ignore[untyped-decorator]
def _add_scaled(_: Any, staged: Any, queries: Any, sums: Any, out: Any) -> Any:
    def body(emit: Emitter, staged: Any, queries: Any, sums: Any, out: Any) -> None:
        (records, stride, start, _, count), (totals, spacing, first) = queries, out
        scales = halves(emit, staged, codes.SCALE * _TILE)
        with emit.repeat(count, []) as (q, _):
            scale = emit.splat(
                emit.load(records, emit.times(q, stride), start, codes.SCALE), _LANES
            )
            own = emit.at(totals, emit.times(q, spacing), first)
            pairs = zip(scaled_sums(emit, sums, q, scales), halves(emit, own, 0), strict=True)
            for half, (product, total) in enumerate(pairs):
                emit.store(emit.math("fmuladd", product, scale, total), own, half * _LANES)

    return emitted(types.none(staged, queries, sums, out), body)


@inner
def multiply_roughly(
    records: Array,
    edges: Array,
    vectors: tuple[Array, Array],
    scratch: tuple[Array, Array],
    out: Array,
) -> None:
    """The products of coded queries with the first coded vectors, as many as `out` has room for.

    The vectors are their `Tiles.codes` and `Tiles.staged`. The scratch is a list of 0, 1, 2... and
    room for a stage's products.
    """
    (vector_codes, staged), (everyone, sums), count = vectors, scratch, len(records)
    for q in range(count):
        for column in range(out.shape[1]):
            out[q, column] = 0.0
    for stage in range(len(staged)):
        first, width = edges[stage], edges[stage + 1] - edges[stage]
        queries = records, records.shape[1], codes.stage_start(edges, stage), everyone, count
        for tile in range(out.shape[1] // _TILE):
            start = (first * staged.shape[1] + tile * width) * _TILE
            multiply_stage((vector_codes, start, width), queries, sums)
            _add_scaled(staged[stage, tile], queries, sums, (out, out.shape[1], tile * _TILE))
