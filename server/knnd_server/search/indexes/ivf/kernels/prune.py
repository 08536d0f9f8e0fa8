"""Bound pruning, the IVF scan's innermost step: one tile of points, against several queries.

For a query q with radius R and a point x in a list with centroid c, it keeps half of

    partial = base - 2 (the products of codes, over the blocks so far)

where the base is |quantised x|^2 - |c|^2. With r the quantised residual x - c, and eq, ex the
lengths of the two quantisation errors, the point stays *live* while

    partial - 2 tail(q) tail(x) <= R^2 + 2 R ex + 2 eq |r| - |q - c|^2.

The right side, the query's *limit*, takes the largest ex and |r| of the tile's radius band. A query
drops out once no point of the tile is live for it, so later blocks are multiplied for few.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import sq8
from knnd_server.search.indexes.ivf.kernels.sq8_products import halves, multiply_block
from knnd_server.search.indexes.ivf.kernels.tiles import Term, Tiles
from knnd_server.search.kernels.isa import ISA
from knnd_server.search.kernels.jit import inlined
from knnd_server.search.kernels.shortlists import OFFERED
from knnd_server.search.kernels.simd import F32, I16, I64, Emitter, emitted, vector

# The words that open a query's record. Its last words are its partial sums for the present tile.
LIMIT, TO_CENTROID, ERROR, ROUNDING = range(sq8.HEAD)

RUN = 32
"""How many queries' masks are read at once."""
_TILE, _LANES = ISA.tile, ISA.lanes


@intrinsic  # type: ignore[untyped-decorator]
def _keep_live(_: Any, tile: Any, queries: Any, before: Any, out: Any) -> Any:
    """Adds a block to the partial sums. Lists the queries still live, and counts them."""

    def body(emit: Emitter, tile: Any, queries: Any, before: Any, out: Any) -> Any:
        op, (_, stride, start, listed, count) = emit.ir, queries
        (bases, opening), (live, sums, masks) = before, out
        tails = halves(emit, tile[3], sq8.TAIL * _TILE)

        def less(values: list[Any], factors: list[Any], factor: Any) -> list[Any]:
            by = emit.splat(factor, _LANES)
            pairs = zip(values, factors, strict=True)
            return [emit.math("fmuladd", op.fneg(f), by, v) for v, f in pairs]

        def judge(at: Any, record: Any, products: list[Any]) -> None:
            partials = emit.at(record, stride, -_TILE)
            source = op.select(op.icmp_signed("!=", opening, I64(0)), bases, partials)
            results = less(halves(emit, source, 0), products, emit.load(record, start, sq8.SCALE))
            for half, partial in enumerate(results):
                emit.store(partial, partials, half * _LANES)
            least = emit.smaller(*less(results, tails, emit.load(record, start, sq8.TAIL)))
            limit = emit.splat(emit.load(record, LIMIT), _LANES)
            emit.store(op.trunc(emit.bits(op.fcmp_ordered("<=", least, limit)), I16), masks, at)

        multiply_block(emit, tile, queries, sums, judge)

        # Survivors are listed afterwards. A branch would mispredict, and a store to a place that
        # depends on a comparison would hold up the loads that follow it.
        with emit.repeat(op.udiv(op.add(count, I64(RUN - 1)), I64(RUN)), [I64(0)]) as (word, kept):
            first = emit.times(word, RUN)
            run = emit.load(masks, first, kind=vector(I16, RUN))
            size = op.sub(count, first)
            size = op.select(op.icmp_signed("<", size, I64(RUN)), size, I64(RUN))
            flags = emit.bits(op.icmp_signed("!=", run, run.type(None)))
            flags = op.and_(flags, op.sub(op.shl(I64(1), size), I64(1)))
            with emit.each_bit(flags, kept) as (bit, places):
                emit.store(emit.load(listed, first, bit), live, places[0])
                places[0] = op.add(places[0], I64(1))
            kept[0] = places[0]
        return kept[0]

    return emitted(types.int64(tile, queries, before, out), body)


@inlined
def prune_tile(
    tiles: Tiles,
    tile: int,
    blocks: int,
    records: Array,
    visitors: Array,
    count: Any,
    out: tuple[Array, Array, Array],
) -> tuple[int, int]:
    """Runs the visiting queries through a tile's blocks: how many last, and how many blocks ran.

    `out` gets the lasting queries, and has room for a block's products and masks.
    """
    listed, bases = visitors, tiles.terms[tile, Term.BASE.value]
    for block in range(blocks):
        first, width = tiles.edges[block], tiles.edges[block + 1] - tiles.edges[block]
        queries = records, records.shape[1], sq8.block_start(tiles.edges, block), listed, count
        start = first * tiles.rows.size + tile * _TILE * width
        own = tiles.codes, start, width, tiles.block_terms[block, tile]
        count = _keep_live(own, queries, (bases, np.int64(block == 0)), out)
        if count == 0:
            return 0, block + 1
        listed = out[0]
    return count, blocks


@intrinsic  # type: ignore[untyped-decorator]
def bound_distances(_: Any, tile: Any, query: Any, offered: Any) -> Any:
    """Writes the bounds of a tile's true distances, and returns a bit for each within the radius.

    The tile is its terms, its last block's, and the fraction of its errors that is used.
    The query is its record and the length of that, its last tail and its radius.
    """

    def body(emit: Emitter, tile: Any, query: Any, offered: Any) -> Any:
        op, wide = emit.ir, vector(F32, _TILE)
        (terms, block_terms, fraction), (record, length, tail, radius) = tile, query
        partials = emit.at(record, length, -_TILE)

        def point(term: int, source: Any = terms) -> Any:
            return emit.load(source, term * _TILE, kind=wide)

        def own(word: int) -> Any:
            return emit.splat(emit.load(record, word), _TILE)

        def twice(value: Any) -> Any:
            return op.fadd(value, value)

        def root(value: Any) -> Any:
            return emit.math("sqrt", emit.larger(value, wide(None)))

        # The squared distance to the quantised point is within `doubt` above `least`.
        error = point(Term.ERROR)
        unknown = op.fmul(emit.splat(tail, _TILE), point(sq8.TAIL, block_terms))
        unknown = emit.math("fmuladd", own(ERROR), point(Term.LENGTH), unknown)
        least = twice(op.fsub(op.fadd(own(TO_CENTROID), point(0, partials)), unknown))
        least = emit.math("fmuladd", error, error, least)
        doubt = twice(op.fadd(twice(unknown), op.fadd(own(ROUNDING), point(Term.ROUNDING))))
        error = op.fmul(error, emit.splat(fraction, _TILE))
        lower = op.fsub(root(least), error)
        emit.store(lower, offered)
        emit.store(op.fadd(root(op.fadd(least, doubt)), error), offered, OFFERED)
        return emit.bits(op.fcmp_ordered("<=", lower, emit.splat(radius, _TILE)))

    return emitted(types.int64(tile, query, offered), body)
