"""Radius search: every allowed row within a distance of each query, nearest first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from knnd.values import Array
from knnd_server.search.engine import SearchResult, search
from knnd_server.search.indexes.base import EVERY_ROW, Index
from knnd_server.search.kernels.refine import reaches
from knnd_server.search.kernels.within import refine_within
from knnd_server.search.points import PointSet, frozen
from knnd_server.search.threads import POOL
from knnd_server.workspace import claim, spans

_FIRST_K, _FIRST_WIDTH, _WIDENING = 16, 1024, 8
_UNCLAIMED = 1 << 22  # candidates, whose neighbours are claimed only once they are counted
_LEAST_BLOCK = 32  # queries
_REFINED_PER_SECOND = 3e7  # values, under the slowest metric
NEIGHBOR_BYTES = 64
"""A listed neighbour's row and distance, and their copies on the way to a reply."""


@dataclass(slots=True)
class Lists:
    """How many neighbours each query has, and all their rows and distances end to end."""

    counts: Array
    rows: Array
    distances: Array

    @staticmethod
    def gathered(parts: Sequence[tuple[Array, "Lists"]]) -> "Lists":
        """In the order of the queries, from parts that each come with the numbers of theirs."""
        parts = sorted((part for part in parts if len(part[0])), key=lambda part: part[0][0])
        if not parts:
            return Lists(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        if len(parts) == 1:
            return parts[0][1]
        fields = ((numbers, own.counts, own.rows, own.distances) for numbers, own in parts)
        numbers, counts, rows, distances = map(np.concatenate, zip(*fields, strict=True))
        if (numbers[1:] > numbers[:-1]).all():
            return Lists(counts, rows, distances)
        order = numbers.argsort()
        ends, counts = counts.cumsum()[order], counts[order]
        places = np.repeat(ends - counts.cumsum(), counts)
        places += np.arange(len(places))
        return Lists(counts, rows.take(places), distances.take(places))

    @staticmethod
    def merge(parts: Sequence["Lists"], starts: Array) -> "Lists":
        """Over consecutive runs of rows, each numbered on from its start."""
        if len(parts) == 1:
            return parts[0]
        owners = np.concatenate([np.repeat(np.arange(len(p.counts)), p.counts) for p in parts])
        rows = np.concatenate([p.rows + start for p, start in zip(parts, starts, strict=False)])
        distances = np.concatenate([part.distances for part in parts])
        # Complex numbers sort by their real part first, and a stable sort merges the sorted runs.
        keys = np.empty(len(rows), complex)
        keys.real, keys.imag = owners, distances
        order = keys.argsort(kind="stable")
        return Lists(np.sum([part.counts for part in parts], axis=0), rows[order], distances[order])

    def nearest(self, most: int) -> "Lists":
        if self.counts.max(initial=0) <= most:
            return self
        ranks = np.arange(len(self.rows)) - np.repeat(
            self.counts.cumsum() - self.counts, self.counts
        )
        kept = ranks < most
        return Lists(np.minimum(self.counts, most), self.rows[kept], self.distances[kept])


def by_widening[P: PointSet](
    find: Callable[[P, int], SearchResult], queries: P, radius: float, most: int, k: int = _FIRST_K
) -> Lists:
    """With any search for the k nearest: asks for ever more, until the last is past the radius."""
    pending, parts = np.arange(len(queries)), list[tuple[Array, Lists]]()
    while len(pending):
        k, again = min(k, most), []
        for span in spans(len(pending), 48 * k):
            found = find(queries[pending[span]], k)
            inside = found.distances <= radius
            counts = inside.sum(axis=1)
            done = (counts < k) | (k == most)
            inside[~done] = False
            own = Lists(counts[done], found.rows[inside], found.distances[inside])
            claim(NEIGHBOR_BYTES * len(own.rows))
            parts.append((pending[span][done], own))
            again.append(pending[span][~done])
        pending, k = np.concatenate(again), k * _WIDENING
    return Lists.gathered(parts)


def search_within[P: PointSet](
    points: P, index: Index[P] | None, queries: P, radius: float, most: int, allowed: Array | None
) -> Lists:
    """Each query's nearest `most` within the radius. The index must be one that `takes_radii`.

    It prunes by the radius from the start. A query that runs out of room is given more.
    """
    pending, parts = np.arange(len(queries)), list[tuple[Array, Lists]]()
    scan = _Scan(points, queries, radius, most, allowed, parts)
    width, enough = min(2 * most + 64, _FIRST_WIDTH), 2 * min(most, len(points))
    while index and len(pending) and most > _FIRST_K:
        pending = scan.run(index, pending, min(width, enough + 64))
        if width > enough:
            break
        width *= _WIDENING
    if len(pending) and (most >= len(points) or (index is None and most > _FIRST_K)):
        scan.run(None, pending, len(points))
    elif len(pending):

        def find(asked: P, k: int) -> SearchResult:
            return search(points, index, asked, k, allowed, within=np.full(len(asked), radius))

        parts.append((pending, by_widening(find, queries[pending], radius, most, most)))
    return Lists.gathered(parts)


@dataclass(slots=True)
class _Scan[P: PointSet]:
    points: P
    queries: P
    radius: float
    most: int
    allowed: Array | None
    parts: list[tuple[Array, Lists]]
    """Gets the lists of the queries that are settled."""

    def run(self, index: Index[P] | None, pending: Array, width: int) -> Array:
        """Returns the queries that need more than `width` candidates. With no index, none do."""
        width, left = max(width, 1), list[Array]()
        block = min(index.max_batch, index.max_candidates // width) if index else 256
        block = max(min(block, _UNCLAIMED // width), 1)
        step = max(_UNCLAIMED // width, block * POOL.threads_here())
        speed = index.values_per_second if index else _REFINED_PER_SECOND
        for first in range(0, len(pending), step):
            numbers, before = pending[first : first + step], len(self.parts)

            def work(part: slice, numbers: Array = numbers) -> None:
                left.append(self._settle(index, numbers[part], width))

            POOL.run_paced(work, len(numbers), block, self.points.size / speed + 1e-9, _LEAST_BLOCK)
            claim(NEIGHBOR_BYTES * sum(len(own.rows) for _, own in self.parts[before:]))
        return np.sort(np.concatenate(left))

    def _settle(self, index: Index[P] | None, numbers: Array, width: int) -> Array:
        points, allowed, (first, last) = self.points, self.allowed, numbers[[0, -1]]
        whole = last - first + 1 == len(numbers)
        queries = self.queries[first : last + 1] if whole else self.queries[numbers]
        if index is None:
            rows = np.arange(len(points)) if allowed is None else np.flatnonzero(allowed)
            candidates, proven = rows.astype(np.int32)[None], np.ones(len(numbers), np.bool_)
        else:
            radii = reaches(points.metric.operand[0], np.full(len(numbers), self.radius))
            mask = EVERY_ROW if allowed is None else frozen(allowed)
            found = index.candidates_within(queries.as_vectors(), width - 1, width, mask, radii)
            candidates, proven = found.rows, found.floors * found.unit > radii
        given = points.metric.operand, points.operand, queries.operand, queries.scratch, candidates
        own = refine_within(*given, np.flatnonzero(proven), self.radius, self.most)
        self.parts.append((numbers[proven], Lists(*own)))
        return np.asarray(numbers[~proven])
