"""The innermost step of the scan: one stage of one tile, against a list of queries.

For a query q with radius R and a point x in a cell with centre c, the screen keeps, in halves,

    partial = |q - c|^2 + base - 2 eq |r| - 2 (the stages' coded products so far)

where r is x - c in coded form and eq, ex are the lengths of the two coding errors. The point stays
in play while `partial <= R^2 + 2 R ex + 2 tail(q) tail(x)`. A query leaves the list once no point
of the tile is in play for it, so later stages are multiplied for few queries.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import codes
from knnd_server.search.kernels.forms import FORM
from knnd_server.search.kernels.jit import inlined
from knnd_server.search.kernels.vectors import F32, I16, I32, Emitter, emitted, vector

# Columns of a query's terms. Stage s has its scale at STAGES + 2 s and its tail just after.
TO_CELL, ERROR, RADIUS, HALF_SQUARE, STAGES = range(5)

GROUP = FORM.group
_TILE, _LANES = FORM.tile, FORM.lanes
_FLOATS, _INTS = vector(F32, _LANES), vector(I32, _LANES)


def _products(emit: Emitter, tile: Any, steps: Any, rows: list[Any], openings: list[Any]) -> Any:
    """Integer products of each query's codes with the tile's, as two float registers a query."""
    start = [emit.splat(opening, _LANES) for opening in openings for _ in (0, 1)]
    with emit.repeat(steps, start) as (step, sums):
        for column in range(0, codes.STEP, 4):
            offset = emit.times(step, codes.STEP * _TILE), column * _TILE
            points = [emit.load(tile, *offset, 4 * _LANES * half, kind=_INTS) for half in (0, 1)]
            for at, row in enumerate(rows):
                four = emit.load(row, emit.times(step, codes.STEP), column, kind=I32)
                query = emit.splat(four, _LANES)
                for half in (0, 1):
                    sums[2 * at + half] = FORM.dot(emit, sums[2 * at + half], points[half], query)
    if FORM.halves:
        ones = vector(I16, 2 * _LANES)([1] * 2 * _LANES)
        sums = [emit.call("llvm.x86.avx2.pmadd.wd", _INTS, emit.view(s, I16), ones) for s in sums]
    return [emit.ir.sitofp(total, _FLOATS) for total in sums]


def _stage_step(group: int, first: bool) -> Any:
    """An intrinsic that screens `group` listed queries, and appends those still in play."""

    def body(emit: Emitter, tile: Any, queries: Any, lists: Any, at: Any, kept: Any) -> Any:
        tile_codes, steps, point_terms, slots, stage = tile
        query_codes, code_step, query_terms, term_step, openings, opening_step = queries
        source, count, live, masks, partials = lists
        op = emit.ir
        # A short last group repeats its last query, and that result is not kept.
        places = [op.add(at, emit.index(member)) for member in range(group)]
        real = [op.icmp_signed("<", place, count) for place in places]
        members = [
            emit.load(source, op.select(r, p, at)) for r, p in zip(real, places, strict=True)
        ]
        products = _products(
            emit,
            tile_codes,
            steps,
            [emit.at(query_codes, emit.times(q, code_step)) for q in members],
            [emit.load(openings, emit.times(q, opening_step), stage) for q in members],
        )
        staged = emit.times(stage, 2)

        def point(half: int, row: int, shift: Any = 0) -> Any:
            offsets = emit.times(row, slots), emit.times(shift, slots), half * _LANES
            return emit.load(point_terms, *offsets, kind=_FLOATS)

        def query(q: Any, column: int, shift: Any = 0) -> Any:
            return emit.splat(
                emit.load(query_terms, emit.times(q, term_step), column, shift), _LANES
            )

        def fused(a: Any, b: Any, c: Any) -> Any:
            return emit.math("fmuladd", a, b, c)

        for member, q in enumerate(members):
            results, in_play = [], []
            for half in (0, 1):
                if first:
                    partial = op.fadd(query(q, TO_CELL), point(half, codes.BASE))
                    partial = fused(op.fneg(query(q, ERROR)), point(half, codes.LENGTH), partial)
                else:
                    offsets = emit.times(places[member], _TILE), half * _LANES
                    partial = emit.load(partials, *offsets, kind=_FLOATS)
                product = op.fmul(products[2 * member + half], point(half, codes.STAGES, staged))
                partial = fused(op.fneg(product), query(q, STAGES, staged), partial)
                limit = fused(query(q, RADIUS), point(half, codes.ERROR), query(q, HALF_SQUARE))
                limit = fused(
                    query(q, STAGES + 1, staged), point(half, codes.STAGES + 1, staged), limit
                )
                results.append(partial)
                in_play.append(op.fcmp_ordered("<=", partial, limit))
            mask = emit.bits(op.shuffle_vector(*in_play, vector(I32, _TILE)(list(range(_TILE)))))
            # Written either way and kept only by moving on, since a branch here would mispredict.
            for half, partial in enumerate(results):
                emit.store(partial, partials, emit.times(kept, _TILE), half * _LANES)
            emit.store(q, live, kept)
            emit.store(mask, masks, kept)
            stays = op.and_(real[member], op.icmp_unsigned("!=", mask, emit.index(0)))
            kept = op.add(kept, op.zext(stays, kept.type))
        return kept

    def typed(_: Any, tile: Any, queries: Any, lists: Any, at: Any, kept: Any) -> Any:
        return emitted(types.int64(tile, queries, lists, types.int64, types.int64), body)

    return intrinsic(typed)


_HALF_GROUP = GROUP // 2
_open_full, _open_half, _open_one = (_stage_step(n, first=True) for n in (GROUP, _HALF_GROUP, 1))
_next_full, _next_half, _next_one = (_stage_step(n, first=False) for n in (GROUP, _HALF_GROUP, 1))


@inlined
def screen_tile(
    tiles: codes.Tiles,
    tile: int,
    coded: tuple[Array, Array, Array],
    visitors: Array,
    survivors: tuple[Array, Array, Array],
) -> tuple[int, int]:
    """Runs the visiting queries through a tile's stages: how many last, and how many stages ran.

    `coded` holds the queries' codes, terms and opening sums. `survivors` gets each lasting query,
    the bit mask of its points in play, and its partial sums; they need GROUP spare places.
    """
    query_codes, terms, openings = coded
    live, masks, partials = survivors
    slots, count = len(tiles.rows), len(visitors)
    for stage in range(openings.shape[1]):
        first = tiles.edges[stage]
        width = tiles.edges[stage + 1] - first
        points = (
            tiles.codes[first * slots + tile * _TILE * width :],
            width // codes.STEP,
            tiles.terms[0, tile * _TILE :],
            slots,
            stage,
        )
        queries = (
            query_codes[0, first:],
            query_codes.shape[1],
            terms,
            terms.shape[1],
            openings,
            openings.shape[1],
        )
        at = kept = 0
        if stage == 0:
            lists = (visitors, count, live, masks, partials)
            while count - at > _HALF_GROUP:
                kept = _open_full(points, queries, lists, at, kept)
                at += GROUP
            if count - at > 1:
                kept = _open_half(points, queries, lists, at, kept)
            elif count > at:
                kept = _open_one(points, queries, lists, at, kept)
        else:
            lists = (live, count, live, masks, partials)
            while count - at > _HALF_GROUP:
                kept = _next_full(points, queries, lists, at, kept)
                at += GROUP
            if count - at > 1:
                kept = _next_half(points, queries, lists, at, kept)
            elif count > at:
                kept = _next_one(points, queries, lists, at, kept)
        count = kept
        if count == 0:
            return 0, stage + 1
    return count, openings.shape[1]
