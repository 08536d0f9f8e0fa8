"""The Triton kernel: a half-precision tensor-core product whose results never leave the chip.

Each program takes a block of queries and every `splits`-th tile of points, so that a small batch
still fills the chip. It scores a pair as |x|^2 - 2 q.x, and does one of two things with the scores:

- To *sample*, it keeps the lowest score in each column of its tiles. The r-th lowest of those is
  at least the r-th lowest of all, which gives each query a threshold.
- To *collect*, it tests each score against the threshold, packs the outcomes 32 to a word, and
  appends the words that are not zero to lists that only this program writes. So there are no
  atomics and no branches, and the loads can be pipelined.
"""

import triton
import triton.language as tl

POINTS = 128
DEPTH = 64
WORD = 32
LAUNCHES = {16: {"num_warps": 4, "num_stages": 3}, 128: {"num_warps": 8, "num_stages": 3}}
"""For each size of query block."""


@triton.jit(do_not_specialize=["query_count", "tiles", "room"])  # type: ignore[untyped-decorator]
def score_tiles(  # type: ignore[no-untyped-def]
    queries,  # float16 [queries padded to whole blocks, COLUMNS]
    factors,  # float32 [padded queries]: turns a product of codes into -2 q.x
    thresholds,  # float32 [padded queries]
    points,  # float16 [tiles * POINTS, COLUMNS]
    squares,  # float32 [tiles * POINTS]: infinite for a row that is not allowed
    lowest,  # float32 [queries, splits, POINTS], when sampling
    lists,  # int64 [queries, splits, POINTS / 32, room]: word number << 32 | bits
    lengths,  # int32 [queries, splits, POINTS / 32]: more than `room` if a list overflowed
    query_count,
    tiles,
    room,
    COLLECT: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    WORDS: tl.constexpr = POINTS // 32
    split, splits = tl.program_id(1), tl.num_programs(1)
    rows = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    real = (rows < query_count)[:, None]
    across, deep, words = tl.arange(0, POINTS), tl.arange(0, DEPTH), tl.arange(0, WORDS)
    factor = tl.load(factors + rows)[:, None]
    threshold = tl.load(thresholds + rows)[:, None]
    own = (rows * splits + split)[:, None]
    bit = (1 << (across % 32))[None, :]
    best = tl.full((QUERIES, POINTS), float("inf"), tl.float32)
    length = tl.zeros((QUERIES, WORDS), tl.int32)

    for tile in range(split, tiles, splits):
        columns = (tile * POINTS + across).to(tl.int64)
        product = tl.zeros((QUERIES, POINTS), tl.float32)
        for first in range(0, COLUMNS, DEPTH):
            left = tl.load(queries + rows[:, None] * COLUMNS + first + deep[None, :])
            right = tl.load(points + columns[None, :] * COLUMNS + first + deep[:, None])
            product = tl.dot(left, right, product)
        scores = product * factor + tl.load(squares + columns)[None, :]
        if COLLECT:
            passed = tl.where(scores <= threshold, bit, 0)
            bits = tl.sum(tl.reshape(passed, (QUERIES, WORDS, 32)), 2)
            number = (tile * WORDS + words[None, :]).to(tl.int64)
            entry = (number << 32) | (bits.to(tl.int64) & 0xFFFFFFFF)
            place = (own * WORDS + words[None, :]) * room + length
            tl.store(lists + place, entry, mask=real & (bits != 0) & (length < room))
            length += (bits != 0).to(tl.int32)
        else:
            best = tl.minimum(best, scores)

    if COLLECT:
        tl.store(lengths + own * WORDS + words[None, :], length, mask=real)
    else:
        tl.store(lowest + own * POINTS + across[None, :], best, mask=real)
