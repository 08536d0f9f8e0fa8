"""Which lists a query probes, and how far it trusts its dimension blocks' tails.

For a query of radius R and a list of spread r whose centroid is D away, exact search probes while
D <= R + (the list's radius). Approximate search scores each list by E = D^2 + 0.3 r^2, and probes
those within `margin` x R x r of the best score. That has no unit of its own, so a query in a sparse
or a dense region, or far from every list, probes as many lists as it needs.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from knnd.values import Array
from knnd_server.search.indexes.ivf.kernels import sq8
from knnd_server.search.indexes.ivf.kernels.queries import ScanParams
from knnd_server.search.indexes.ivf.kernels.tiles import TILE
from knnd_server.search.kernels.jit import inlined, inner, relaxed
from knnd_server.search.kernels.simd import F32, I64, Emitter, emitted, vector

_SPREAD_WEIGHT = 0.3
_USUAL = 1.3  # spreads from the nearest centroid; a query that is farther out gets more margin
_EXTRA_MARGIN = 0.15  # for each spread farther, up to two
BEST_SCORE, MARGIN, TAILS = range(3)
"""The words of a query's rule."""


@relaxed
def _best_score(to_centroids: Array, spreads: Array) -> float:
    best = np.float32(np.inf)
    for at in range(len(spreads)):
        best = min(best, to_centroids[at] + np.float32(_SPREAD_WEIGHT) * spreads[at] * spreads[at])
    return best  # type: ignore[return-value]


@inner
def set_rule(
    rule: Array, params: ScanParams, effort: float, to_centroids: Array, spreads: Array, home: int
) -> None:
    """Each step of its region's effort widens a query's margin, and trusts its tails less."""
    out = math.sqrt(max(to_centroids[home], 0.0)) / (spreads[home] + 1e-30)
    rule[BEST_SCORE] = min(_best_score(to_centroids, spreads), 1e37)
    margin = params.margin * (1 + 0.1 * effort) + 0.02 * effort * (1 + effort)
    rule[MARGIN] = margin + _EXTRA_MARGIN * min(max(out - _USUAL, 0.0), 2.0)
    rule[TAILS] = 1 - (1 - params.tails) * max(1 - 0.05 * effort * (1 + effort), 0.0)


@inlined
def terms(rules: Array, q: int, radius: Any) -> tuple[Any, Any, Any, Any]:
    """For `reached`. With no rules, the test is the exact one."""
    if len(rules) == 0:
        return radius * radius, np.float32(2) * radius, np.float32(1), radius * radius
    best, margin = rules[q, BEST_SCORE], rules[q, MARGIN]
    return best, margin * radius, np.float32(-_SPREAD_WEIGHT), radius * radius


def _test(lanes: int) -> Any:
    """An intrinsic that gives a bit for each list with D^2 <= max(a + c r^2, R^2 - r^2) + b r.

    The second term keeps a list whose typical point is within the radius, whatever its score.
    """

    def body(emit: Emitter, to_centroids: Any, sizes: Any, first: Any, given: Any) -> Any:
        op, wide = emit.ir, vector(F32, lanes)
        a, b, c, radius_squared = (emit.splat(each, lanes) for each in given)
        size = emit.load(sizes, first, kind=wide)
        square = op.fmul(size, size)
        base = emit.larger(emit.math("fmuladd", c, square, a), op.fsub(radius_squared, square))
        limit = emit.math("fmuladd", b, size, base)
        return emit.bits(op.fcmp_ordered("<=", emit.load(to_centroids, first, kind=wide), limit))

    def typed(_: Any, to_centroids: Any, sizes: Any, first: Any, given: Any) -> Any:
        return emitted(types.int64(to_centroids, sizes, types.int64, given), body)

    return intrinsic(typed)


reached, reaches_one = _test(TILE), _test(1)


@inlined
def open_tails(record: Array, edges: Array, blocks: int, fraction: Any) -> None:
    """Before a query has a radius."""
    for block in range(blocks):
        start = sq8.block_start(edges, block)
        record[start + sq8.TAIL] = fraction * record[start + sq8.WHOLE_TAIL]


@inlined
def set_tails(record: Array, edges: Array, blocks: int, fraction: Any, radius: Any) -> None:
    """Approximate search takes two tails to be at a cosine of `fraction`. In a tight cluster they
    are nearly parallel, so it never lets that account for more than a share of the radius.
    """
    most = np.float32(0.25) * radius * radius
    for block in range(blocks):
        start = sq8.block_start(edges, block)
        tail = record[start + sq8.WHOLE_TAIL]
        doubt = min(tail, most / (tail + np.float32(1e-30)))
        record[start + sq8.TAIL] = tail - (np.float32(1) - fraction) * doubt


@intrinsic  # type: ignore[untyped-decorator]
def claim(_: Any, claims: Any, at: Any) -> Any:
    """True for only the first thread that asks for a list."""

    def body(emit: Emitter, claims: Any, at: Any) -> Any:
        before = emit.ir.atomic_rmw("xchg", emit.at(claims, at), I64(1), "monotonic")
        return emit.ir.icmp_signed("==", before, I64(0))

    return emitted(types.boolean(claims, types.int64), body)
