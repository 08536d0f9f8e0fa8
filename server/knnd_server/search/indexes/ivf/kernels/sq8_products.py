"""Integer dot products of 8-bit codes: a tile of points against several queries."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import sq8
from knnd_server.search.kernels.isa import ISA
from knnd_server.search.kernels.jit import inner
from knnd_server.search.kernels.simd import F32, I16, I32, I64, Emitter, emitted, vector

_TILE, _LANES = ISA.tile, ISA.lanes
_FLOATS, _INTS = vector(F32, _LANES), vector(I32, _LANES)


def _multiply_group(emit: Emitter, tile: Any, steps: Any, blocks: list[Any]) -> list[Any]:
    openings = [emit.splat(emit.load(each, sq8.OPENING, kind=I32), _LANES) for each in blocks]
    with emit.repeat(steps, [each for each in openings for _ in (0, 1)]) as (step, sums):
        for word in range(sq8.STEP // 4):
            offset = emit.times(step, sq8.STEP * _TILE), 4 * word * _TILE
            points = [emit.load(tile, *offset, 4 * _LANES * half, kind=_INTS) for half in (0, 1)]
            for at, block in enumerate(blocks):
                place = emit.times(step, sq8.STEP // 4), sq8.HEAD + word
                query = emit.splat(emit.load(block, *place, kind=I32), _LANES)
                for half in (0, 1):
                    sums[2 * at + half] = ISA.dot(emit, sums[2 * at + half], points[half], query)
    return sums


def _scaled(emit: Emitter, sums: Any, scales: Any) -> Any:
    if ISA.halves:
        ones = vector(I16, 2 * _LANES)([1] * 2 * _LANES)
        sums = emit.call("llvm.x86.avx2.pmadd.wd", _INTS, emit.view(sums, I16), ones)
    return emit.ir.fmul(emit.ir.sitofp(sums, _FLOATS), scales)


def multiply_block(
    emit: Emitter, tile: Any, queries: Any, scratch: Any, use: Callable[[Any, Any, list[Any]], None]
) -> None:
    """Multiplies one block of a tile by the codes of some records.

    The tile is an array, where its codes start, their count of columns, and the block's terms. The
    queries are all the records, their length, the word at which the block starts, a list of
    records, and its length. `use` is given each place in the list, the record there, and its
    products times the points' scales.
    """
    op, (tile_codes, first, width, block_terms) = emit.ir, tile
    records, stride, start, listed, count = queries
    tile_codes, steps = emit.at(tile_codes, first), op.udiv(width, I64(sq8.STEP))
    scales, done = halves(emit, block_terms, sq8.SCALE * _TILE), I64(0)

    def record(at: Any) -> Any:
        return emit.at(records, emit.times(emit.load(listed, at), stride))

    def finish(at: Any, own: Any, sums: list[Any]) -> None:
        use(at, own, [_scaled(emit, *pair) for pair in zip(sums, scales, strict=True)])

    def set_aside(at: Any, _: Any, sums: list[Any]) -> None:
        for half, total in enumerate(sums):
            emit.store(total, scratch, emit.times(at, _TILE), half * _LANES)

    for group in (ISA.group, *range(ISA.group // 2, 0, -1)):
        groups = op.udiv(op.sub(count, done), I64(group))
        with emit.repeat(groups, []) as (number, _):
            places = [op.add(op.add(done, emit.times(number, group)), I64(n)) for n in range(group)]
            members = list(map(record, places))
            sums = _multiply_group(emit, tile_codes, steps, [emit.at(m, start) for m in members])
            for n in range(group):
                (finish if ISA.roomy else set_aside)(places[n], members[n], sums[2 * n :][:2])
        done = op.add(done, emit.times(groups, group))
    if not ISA.roomy:
        with emit.repeat(count, []) as (at, _):
            finish(at, record(at), halves(emit, scratch, emit.times(at, _TILE), _INTS))


def halves(emit: Emitter, pointer: Any, offset: Any, kind: Any = _FLOATS) -> list[Any]:
    """A word for each slot of a tile, in two registers."""
    return [emit.load(pointer, offset, half * _LANES, kind=kind) for half in (0, 1)]


@intrinsic  # type: ignore[untyped-decorator]
def _add_block(_: Any, tile: Any, queries: Any, scratch: Any, out: Any) -> Any:
    def body(emit: Emitter, tile: Any, queries: Any, scratch: Any, out: Any) -> None:
        start, (totals, spacing, first) = queries[2], out

        def add(q: Any, record: Any, products: list[Any]) -> None:
            scale = emit.splat(emit.load(record, start, sq8.SCALE), _LANES)
            own = emit.at(totals, emit.times(q, spacing), first)
            for half, total in enumerate(halves(emit, own, 0)):
                emit.store(emit.math("fmuladd", products[half], scale, total), own, half * _LANES)

        multiply_block(emit, tile, queries, scratch, add)

    return emitted(types.none(tile, queries, scratch, out), body)


@inner
def multiply_quantised(
    records: Array,
    edges: Array,
    vectors: tuple[Array, Array],
    scratch: tuple[Array, Array],
    out: Array,
) -> None:
    """Multiplies the queries' codes by those of as many vectors as `out` has room for.

    The vectors are their `Tiles.codes` and `Tiles.staged`. The scratch is a list of 0, 1, 2... and
    room for a block's products.
    """
    (vector_codes, block_terms), (everyone, sums), count = vectors, scratch, len(records)
    for q in range(count):
        for column in range(out.shape[1]):
            out[q, column] = 0.0
    for block in range(len(block_terms)):
        first, width = edges[block], edges[block + 1] - edges[block]
        queries = records, records.shape[1], sq8.block_start(edges, block), everyone, count
        for tile in range(out.shape[1] // _TILE):
            start = (first * block_terms.shape[1] + tile * width) * _TILE
            own = vector_codes, start, width, block_terms[block, tile]
            _add_block(own, queries, sums, (out, out.shape[1], tile * _TILE))
