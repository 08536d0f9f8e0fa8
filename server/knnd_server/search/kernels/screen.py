"""The innermost step of the scan: one tile, against a list of queries.

For a query q with radius R and a point x in a cell with centre c, the screen keeps, in halves,

    partial = base - 2 (the stages' coded products so far)

where the base is |coded x|^2 - |c|^2. With r = x - c in coded form, and eq, ex the lengths of the
two coding errors, the point stays in play while

    partial - 2 tail(q) tail(x) <= R^2 + 2 R ex + 2 eq |r| - |q - c|^2.

The right side, the query's *limit*, takes the largest ex and |r| of several tiles. A query leaves
the list once no point of the tile is in play for it, so later stages are multiplied for few.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.kernels import codes
from knnd_server.search.kernels.forms import FORM
from knnd_server.search.kernels.jit import inlined, inner
from knnd_server.search.kernels.shortlists import OFFERED
from knnd_server.search.kernels.tiles import Term, Tiles
from knnd_server.search.kernels.vectors import F32, I16, I32, I64, Emitter, emitted, vector

# The words that open a query's record.
LIMIT, TO_CELL, ERROR, ROUNDING = range(codes.HEAD)

GROUP = FORM.group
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
def _multiply_stage(_: Any, tile: Any, queries: Any, sums: Any) -> Any:
    """The integer products of one stage of a tile with some records' codes, as [listed, slot].

    The tile is an array, where its codes start, and their count of columns. The queries are all the
    records, their length, the word at which the stage starts, a list of records, and its length.
    """

    def body(emit: Emitter, tile: Any, queries: Any, sums: Any) -> None:
        op, (tile_codes, first, width), (records, stride, start, listed, count) = (
            emit.ir,
            tile,
            queries,
        )
        tile_codes, steps = emit.at(tile_codes, first), op.udiv(width, emit.index(codes.STEP))
        records, done = emit.at(records, start), emit.index(0)
        for group in (GROUP, *range(GROUP // 2, 0, -1)):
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


def _scaled_sums(emit: Emitter, sums: Any, at: Any, scales: list[Any]) -> list[Any]:
    """One row of what `_multiply_stage` wrote, times the points' scales: two float registers."""
    found = [emit.load(sums, emit.times(at, _TILE), half * _LANES, kind=_INTS) for half in (0, 1)]
    if FORM.halves:
        ones = vector(I16, 2 * _LANES)([1] * 2 * _LANES)
        found = [emit.call("llvm.x86.avx2.pmadd.wd", _INTS, emit.view(s, I16), ones) for s in found]
    return [
        emit.ir.fmul(emit.ir.sitofp(s, _FLOATS), by) for s, by in zip(found, scales, strict=True)
    ]


def _halves(emit: Emitter, pointer: Any, offset: Any) -> list[Any]:
    """A float for each slot of a tile, in two registers."""
    return [emit.load(pointer, offset, half * _LANES, kind=_FLOATS) for half in (0, 1)]


@intrinsic  # type: ignore[untyped-decorator]
def _keep_in_play(_: Any, staged: Any, queries: Any, before: Any, out: Any) -> Any:
    """Adds a stage to the partial sums, and lists the queries still in play. Returns their count.

    A loop of its own: after each group's products, its long chain of steps would stall the next.
    """

    def body(emit: Emitter, staged: Any, queries: Any, before: Any, out: Any) -> Any:
        op, (records, stride, start, listed, count) = emit.ir, queries
        (earlier, spacing), (live, partials, sums) = before, out
        scales, tails = (_halves(emit, staged, term * _TILE) for term in (codes.SCALE, codes.TAIL))

        def less(values: list[Any], factors: list[Any], factor: Any) -> list[Any]:
            by = emit.splat(factor, _LANES)
            return [
                emit.math("fmuladd", op.fneg(f), by, v)
                for v, f in zip(values, factors, strict=True)
            ]

        def in_play(at: Any) -> Any:
            """As 1 or 0. The new partial sums take the place of the products."""
            record = emit.at(records, emit.times(emit.load(listed, at), stride))
            results = less(
                _halves(emit, earlier, emit.times(at, spacing)),
                _scaled_sums(emit, sums, at, scales),
                emit.load(record, start, codes.SCALE),
            )
            for half, partial in enumerate(results):
                emit.store(partial, sums, emit.times(at, _TILE), half * _LANES)
            least = emit.smaller(*less(results, tails, emit.load(record, start, codes.TAIL)))
            mask = emit.bits(
                op.fcmp_ordered("<=", least, emit.splat(emit.load(record, LIMIT), _LANES))
            )
            return op.lshr(op.add(mask, I64(2**_LANES - 1)), I64(_LANES))  # quicker than comparing

        # Survivors are noted in a word and moved afterwards. A branch would mispredict, and a store
        # to a place that depends on a comparison would hold up all the loads that follow it.
        with emit.repeat(op.lshr(op.add(count, I64(63)), I64(6)), [I64(0)]) as (word, kept):
            first = emit.times(word, 64)
            left = op.sub(count, first)
            size = op.select(op.icmp_signed("<", left, I64(64)), left, I64(64))
            with emit.repeat(size, [I64(0)]) as (bit, flags):
                flags[0] = op.or_(flags[0], op.shl(in_play(op.add(first, bit)), bit))
            with emit.each_bit(flags[0], kept) as (bit, places):
                at, place = op.add(first, bit), places[0]
                emit.store(emit.load(listed, at), live, place)
                moved = emit.load(sums, emit.times(at, _TILE), kind=vector(F32, _TILE))
                emit.store(moved, partials, emit.times(place, _TILE))
                places[0] = op.add(place, I64(1))
            kept[0] = places[0]
        return kept[0]

    return emitted(types.int64(staged, queries, before, out), body)


@intrinsic  # type: ignore[untyped-decorator]
def _add_scaled(_: Any, staged: Any, queries: Any, sums: Any, out: Any) -> Any:
    def body(emit: Emitter, staged: Any, queries: Any, sums: Any, out: Any) -> None:
        (records, stride, start, _, count), (totals, spacing, first) = queries, out
        scales = _halves(emit, staged, codes.SCALE * _TILE)
        with emit.repeat(count, []) as (q, _):
            scale = emit.splat(
                emit.load(records, emit.times(q, stride), start, codes.SCALE), _LANES
            )
            own = emit.at(totals, emit.times(q, spacing), first)
            pairs = zip(_scaled_sums(emit, sums, q, scales), _halves(emit, own, 0), strict=True)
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
            _multiply_stage((vector_codes, start, width), queries, sums)
            _add_scaled(staged[stage, tile], queries, sums, (out, out.shape[1], tile * _TILE))


@inlined
def screen_tile(
    tiles: Tiles,
    tile: int,
    stages: int,
    records: Array,
    visitors: Array,
    count: int,
    out: tuple[Array, Array, Array],
) -> tuple[int, int]:
    """Runs the visiting queries through a tile's stages: how many last, and how many stages ran.

    `out` gets each lasting query and its partial sums, and has room for a stage's products.
    """
    listed, before = visitors, (tiles.terms[tile, Term.BASE.value], 0)
    for stage in range(stages):
        first, width = tiles.edges[stage], tiles.edges[stage + 1] - tiles.edges[stage]
        queries = records, records.shape[1], codes.stage_start(tiles.edges, stage), listed, count
        start = first * tiles.rows.size + tile * _TILE * width
        _multiply_stage((tiles.codes, start, width), queries, out[2])
        count = _keep_in_play(tiles.staged[stage, tile], queries, before, out)
        if count == 0:
            return 0, stage + 1
        listed, before = out[0], (out[1][0], _TILE)
    return count, stages


@intrinsic  # type: ignore[untyped-decorator]
def bound_distances(_: Any, tile: Any, query: Any, partials: Any, offered: Any) -> Any:
    """Writes the bounds of a tile's true distances, and returns a bit for each within the radius.

    The tile is its terms, its last stage's, and the share of its coding errors that is believed.
    The query is its record, its last tail and its radius.
    """

    def body(emit: Emitter, tile: Any, query: Any, partials: Any, offered: Any) -> Any:
        op, wide = emit.ir, vector(F32, _TILE)
        (terms, staged, believed), (record, tail, radius) = tile, query

        def point(term: int, source: Any = terms) -> Any:
            return emit.load(source, term * _TILE, kind=wide)

        def own(word: int) -> Any:
            return emit.splat(emit.load(record, word), _TILE)

        def twice(value: Any) -> Any:
            return op.fadd(value, value)

        def root(value: Any) -> Any:
            return emit.math("sqrt", emit.larger(value, wide(None)))

        # The squared distance to the coded point is within `doubt` above `least`.
        error = point(Term.ERROR)
        unknown = op.fmul(emit.splat(tail, _TILE), point(codes.TAIL, staged))
        unknown = emit.math("fmuladd", own(ERROR), point(Term.LENGTH), unknown)
        least = twice(op.fsub(op.fadd(own(TO_CELL), point(0, partials)), unknown))
        least = emit.math("fmuladd", error, error, least)
        doubt = twice(op.fadd(twice(unknown), op.fadd(own(ROUNDING), point(Term.ROUNDING))))
        error = op.fmul(error, emit.splat(believed, _TILE))
        lower = op.fsub(root(least), error)
        emit.store(lower, offered)
        emit.store(op.fadd(root(op.fadd(least, doubt)), error), offered, OFFERED)
        return emit.bits(op.fcmp_ordered("<=", lower, emit.splat(radius, _TILE)))

    return emitted(types.int64(tile, query, partials, offered), body)
