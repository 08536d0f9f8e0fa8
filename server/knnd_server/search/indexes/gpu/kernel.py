"""The Triton kernels. They find candidates with no distance matrix, and no help from the host.

`screen` takes a tensor-core product with every point, and keeps only the lowest squared distance in
each group of 32 points. It keeps that as a *key*: the top 16 bits of the float32, which order as
the distances do. Then come two rounds, each of three kernels:

1. `list_groups` raises the query's *limit*, a key, and lists the groups within it.
2. `list_points` opens those groups, and appends the points that the new limit lets in.
3. `measure` takes the float32 distances of those points, over all of their columns.

The first limit lets in a few more than k groups. The second covers the k-th distance that the
first round measured, so every point that is left out is farther. Often it adds nothing.
"""

# Triton reads annotations itself, and takes only `constexpr`.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

GROUP = tl.constexpr(32)
LAST_KEY = tl.constexpr(0x7F7F)  # the next stands for infinity

# A query's state is this many int32s, at these offsets.
STATE = tl.constexpr(8)
LIMIT = tl.constexpr(0)
EARLIER_LIMIT = tl.constexpr(1)
GROUPS = tl.constexpr(2)  # how many are listed
PASSED = tl.constexpr(3)  # how many points are within the limit; more than `room` if some are lost
MEASURED = tl.constexpr(4)  # how many of those were measured in the round before


@triton.jit
def _key(squared):
    return tl.maximum(squared, 0.0).to(tl.int32, bitcast=True) >> 16


@triton.jit
def _lowest(keys, rank):
    """The rank-th lowest, found a bit at a time."""
    found = 0
    for bit in tl.static_range(14, -1, -1):
        trial = found | (1 << bit)
        found = tl.where(tl.sum((keys < trial).to(tl.int32), 0) < rank, trial, found)
    return tl.minimum(found, LAST_KEY)


@triton.jit(do_not_specialize=["count", "span"])
def screen(
    queries,  # float16 [count, COLUMNS]
    query_squares,  # float32 [count]
    points,  # float16 [groups * GROUP, COLUMNS]
    squares,  # float32 [groups * GROUP]: infinite for a row that is not allowed
    keys,  # int16 [count, groups]
    groups,
    count,
    span,  # tiles for each program
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Programs that start together take the same points, so those come from the L2 cache."""
    EACH: tl.constexpr = POINTS // GROUP
    rows = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    real = (rows < count)[:, None]
    rows = tl.minimum(rows, count - 1)
    across, deep = tl.arange(0, POINTS), tl.arange(0, DEPTH)
    own = queries + rows[:, None] * COLUMNS + deep[None, :]
    own_squares = tl.load(query_squares + rows)[:, None]
    out = keys + rows.to(tl.int64)[:, None] * groups + tl.arange(0, EACH)[None, :]
    within_tile = across[None, :] * COLUMNS + deep[:, None]
    if DEPTH == COLUMNS:
        left = tl.load(own)
    first = tl.program_id(1) * span
    for tile in range(first, tl.minimum(first + span, groups // EACH)):
        other = points + tl.cast(tile, tl.int64) * (POINTS * COLUMNS) + within_tile
        if DEPTH == COLUMNS:
            product = tl.dot(left, tl.load(other))
        else:
            product = tl.zeros((QUERIES, POINTS), tl.float32)
            for column in range(0, COLUMNS, DEPTH):
                product = tl.dot(tl.load(own + column), tl.load(other + column), product)
        scores = tl.load(squares + tile * POINTS + across)[None, :] - 2 * product
        lowest = tl.min(tl.reshape(scores, (QUERIES, EACH, GROUP)), 2)
        tl.store(out + tile * EACH, _key(lowest + own_squares).to(tl.int16), mask=real)


@triton.jit(do_not_specialize=["rank", "room"])
def list_groups(
    keys,
    query_squares,
    distances,  # float32 [count, room]
    states,  # int32 [count, STATE]
    listed,  # int32 [count, room]
    groups,
    rank,
    room,
    stretch,  # these three turn a distance into the farthest that its codes can be apart
    drift,
    slack,
    error,  # of a squared distance between codes, relative to their squared lengths
    FIRST: tl.constexpr,
    BINS: tl.constexpr,
):
    """The rank-th lowest of some bins' minima is at least the rank-th lowest of all."""
    query, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BINS)
    state, own = states + query * STATE, keys + query * groups
    bins = tl.full((BINS,), LAST_KEY + 1, tl.int32)
    if FIRST:
        earlier, passed = -1, 0
        for at in range(0, groups, BINS):
            seen = tl.load(own + at + lanes, mask=at + lanes < groups, other=LAST_KEY + 1)
            bins = tl.minimum(bins, seen.to(tl.int32))
        limit = _lowest(bins, rank)
    else:
        earlier, passed = tl.load(state + LIMIT), tl.load(state + PASSED)
        known = tl.minimum(passed, room)
        for at in range(0, known, BINS):
            found = distances + query * room + at + lanes
            found = tl.load(found, mask=at + lanes < known, other=float("inf"))
            bins = tl.minimum(bins, _key(found * found))
        radius = tl.sqrt(((_lowest(bins, rank) + 1) << 16).to(tl.float32, bitcast=True))
        square = tl.load(query_squares + query)
        reach = radius * stretch + drift * tl.sqrt(square) + slack
        limit = _key(reach * reach * (1 + 5 * error) + 2.25 * error * square)
        limit = tl.maximum(tl.minimum(limit, LAST_KEY), earlier)
    count = 0
    if limit > earlier:
        for at in range(0, groups, BINS):
            seen = tl.load(own + at + lanes, mask=at + lanes < groups, other=LAST_KEY + 1)
            within = (seen <= limit).to(tl.int32)
            slots = count + tl.cumsum(within, 0) - 1
            tl.store(listed + query * room + slots, at + lanes, mask=(within > 0) & (slots < room))
            count += tl.sum(within, 0)
    tl.store(state + LIMIT, tl.where(count > room, earlier, limit))
    tl.store(state + EARLIER_LIMIT, earlier)
    tl.store(state + GROUPS, tl.where(count > room, 0, count))
    tl.store(state + PASSED, passed)
    tl.store(state + MEASURED, passed)


@triton.jit(do_not_specialize=["room"])
def list_points(
    queries,
    points,
    squares,
    states,
    listed,
    places,  # int32 [count, room]
    room,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    query, lanes, deep = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS), tl.arange(0, 64)
    state = states + query * STATE
    count, earlier = tl.load(state + GROUPS) * GROUP, tl.load(state + EARLIER_LIMIT)
    limit = tl.load(state + LIMIT)
    for at in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        real = at + lanes < count
        group = tl.load(listed + query * room + (at + lanes) // GROUP, mask=real, other=0)
        rows = group * GROUP + lanes % GROUP
        other = points + rows.to(tl.int64)[:, None] * COLUMNS + deep[None, :]
        total = tl.zeros((ROWS, 64), tl.float32)
        for column in range(0, COLUMNS, 64):
            own = tl.load(queries + query * COLUMNS + column + deep).to(tl.float32)
            gaps = tl.load(other + column).to(tl.float32) - own[None, :]
            total += gaps * gaps
        key = _key(tl.sum(total, 1))
        allowed = real & (tl.load(squares + rows) < float("inf"))
        new = (allowed & (key > earlier) & (key <= limit)).to(tl.int32)
        slots = tl.atomic_add(state + PASSED, tl.sum(new, 0), sem="relaxed") + tl.cumsum(new, 0) - 1
        tl.store(places + query * room + slots, rows, mask=(new > 0) & (slots < room))


@triton.jit(do_not_specialize=["room"])
def measure(
    queries,  # float32 [count, dimensions]
    points,  # float32 [groups * GROUP, dimensions]
    states,
    places,
    distances,
    dimensions,
    room,
    ROWS: tl.constexpr,
):
    query, lanes, deep = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS), tl.arange(0, 128)
    first = tl.load(states + query * STATE + MEASURED) + tl.program_id(1) * ROWS
    count = tl.minimum(tl.load(states + query * STATE + PASSED), room)
    for at in range(first, count, tl.num_programs(1) * ROWS):
        slots, real = query * room + at + lanes, at + lanes < count
        other = points + tl.load(places + slots, mask=real, other=0).to(tl.int64) * dimensions
        total = tl.zeros((ROWS, 128), tl.float32)
        for column in range(0, dimensions, 128):
            columns = column + deep
            inside = columns < dimensions
            own = tl.load(queries + query * dimensions + columns, mask=inside, other=0.0)
            values = tl.load(other[:, None] + columns[None, :], mask=inside[None, :], other=0.0)
            gaps = values - own[None, :]
            total += gaps * gaps
        tl.store(distances + slots, tl.sqrt(tl.sum(total, 1)), mask=real)
