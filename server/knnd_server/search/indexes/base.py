"""The interfaces of exact and approximate indexes, and the candidates that they return."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search.kernels import regions
from knnd_server.search.points import Points, PointSet, frozen

IndexState = dict[str, Array]
SearchParams = tuple[float, ...]
"""An approximate index's own numbers that trade speed for recall, such as nprobe or efSearch."""
EVERY_ROW = frozen(np.empty(0, np.bool_))
ANY_DISTANCE = np.empty(0)
_NO_BOUNDS = np.empty((1, 0), np.float32)
_ANY_ORDER = np.empty(0, np.int32)


@dataclass(slots=True)
class Candidates:
    """Rows that may be a query's neighbours, and what is proven of the others.

    Bounds are in the norm of the metric's power, between the points as vectors.
    """

    rows: Array
    """int32 [query, width]. A -1 ends a query's list. Rows that are not allowed are ignored."""
    floors: Array
    """float64 [query]. No allowed row that was left out is nearer than this."""
    unit: float = 1.0
    """What floors and bounds are multiplied by."""
    bounds: Array = field(default_factory=lambda: _NO_BOUNDS)
    """Optional float32 [query, width] lower bounds, ascending, that let refining stop early."""
    order: Array = field(default_factory=lambda: _ANY_ORDER)
    """Optional int32: similar queries side by side, so that refining finds rows in the cache."""
    least: Array = field(default_factory=lambda: ANY_DISTANCE)
    """Optional float64 [query]. An approximate search is void if the k-th is nearer than this."""

    def __getitem__(self, queries: slice) -> "Candidates":
        bounds = self.bounds[queries] if self.bounds.size else _NO_BOUNDS
        return Candidates(self.rows[queries], self.floors[queries], self.unit, bounds)

    @property
    def operand(self) -> tuple[Array, Array, Array, float, Array, Array]:
        """As the refine step takes them."""
        return self.rows, self.bounds, self.floors, self.unit, self.order, self.least

    @staticmethod
    def stack(parts: Sequence["Candidates"]) -> "Candidates":
        """Candidates with bounds, for consecutive queries, as one."""
        if len(parts) == 1:
            return parts[0]
        width = max(part.rows.shape[1] for part in parts)

        def padded(array: Array, filler: float) -> Array:
            return np.pad(array, ((0, 0), (0, width - array.shape[1])), constant_values=filler)

        rows = np.concatenate([padded(part.rows, -1) for part in parts])
        bounds = np.concatenate([padded(part.bounds, np.inf) for part in parts])
        return Candidates(rows, np.concatenate([part.floors for part in parts]), bounds=bounds)

    @staticmethod
    def merge(parts: Sequence["Candidates"], width: int) -> "Candidates":
        """Candidates with bounds, among separate rows for the same queries, as one."""
        if len(parts) == 1:
            return parts[0]
        rows = np.hstack([part.rows for part in parts])
        bounds = np.where(rows < 0, np.inf, np.hstack([part.bounds for part in parts]))
        order = np.arange(len(rows))[:, None], bounds.argsort(axis=1)
        rows, bounds = rows[order], bounds[order]
        floors = np.min([*(part.floors for part in parts), *bounds.T[width : width + 1]], axis=0)
        return Candidates(rows[:, :width].copy(), floors, bounds=bounds[:, :width].copy())


@dataclass(frozen=True)
class IndexSpec:
    """Which index to build, and where."""

    name: str
    device: str = "cpu"
    size: int = 0
    """The expert setting that shapes an approximate index: bits, links or lists. 0 chooses it."""
    approximate: bool = False
    """Whether its model approximates unless told otherwise."""


class Index[Queries: PointSet](ABC):
    """Proposes candidates among a fixed set of vectors. Safe to call from many threads.

    Each is made from `(points, spec, saved)`, where `saved` is what `state` returned, or None.
    """

    max_batch = 2048
    """The most queries to pass in one call."""
    max_candidates = 1 << 21
    """The most candidates to ask for in one call, over all of its queries."""
    values_per_second = 5e8
    """How fast it goes through stored values for one query of a batch, at worst."""
    own_threads = False
    """Whether one call already keeps all cores, or a whole device, busy."""
    prunes = False
    """Whether it fills only the room that it needs, so that a wide list costs nothing."""
    fallback: "Index[Queries] | None" = None
    """Of an approximate index: another, to try before exact search on the queries it gives up."""
    pruned_well = False
    """Whether its latest batch took a small part of the time that no pruning would."""
    takes_radii = False
    """Whether `candidates_within` prunes by them. Its width may then pass the count of rows."""

    @property
    def overlapped(self) -> int:
        """With `own_threads`: blocks of this many queries are still worth running side by side,
        so that one is refined while a device searches the next. 0 if none are.
        """
        return 0

    @abstractmethod
    def candidates(self, queries: Queries, k: int, width: int, allowed: Array) -> Candidates:
        """At most `width` rows a query, where k < width < the count of allowed rows.

        `allowed` is a boolean for each row, or empty when all are.
        """

    def candidates_within(
        self, queries: Queries, k: int, width: int, allowed: Array, radii: Array
    ) -> Candidates:
        """The same, where a floor past each query's radius will do in place of k rows."""
        return self.candidates(queries, k, width, allowed)

    def width(self, k: int, share: float) -> int:
        """How many candidates to ask for first, when this share of the rows is allowed."""
        return k + 4 + k // 4

    def filtered(self, allowed: Array, passing: int, queries: int) -> Self | None:
        """An index of only the `passing` allowed rows, where this many queries would repay it."""
        return None

    def order(self) -> Array | None:
        """All its rows, with those that lie together side by side, if it knows which do."""
        return None

    def settle(self) -> bool:
        """Moves what it can to where it is searched. Returns whether all of it is there now."""
        return True

    def state(self) -> IndexState | None:
        """Arrays worth keeping on disk, because they are slow to compute."""
        return None


class ApproximateIndex(ABC):
    """An index that can trade recall for speed."""

    needs_held_out = False
    """Whether it must be built without the rows that tune its recall, as masking them won't do."""

    @abstractmethod
    def sweeps(self, k: int) -> list[list[SearchParams]]:
        """Sequences of parameters, each from the cheapest on, along which recall rises."""

    @abstractmethod
    def at(self, params: SearchParams, k: int) -> Index[Points]:
        """This index at fixed parameters. Its floors prove nothing: a query that does not clear
        its floor is one that it gives up on.
        """

    @abstractmethod
    def state(self) -> IndexState: ...

    def expert_params(self, k: int, settings: Settings) -> SearchParams | None:
        """Those that expert settings fix, if they do."""
        return None

    def add_held_out(self, points: Points) -> None:  # noqa: B027
        """Takes in the rows that it was built without."""


class RegionalIndex(ApproximateIndex):
    """One whose effort can differ from region to region. It takes a masked row for absent."""

    @abstractmethod
    def members(self) -> tuple[Array, Array]:
        """The rows in order of region, each from its centre outwards, and each region's count."""

    @abstractmethod
    def adapted(self, params: SearchParams, regions: Array) -> Index[Points]:
        """As `at`, with a table that `kernels.regions` describes."""

    def at(self, params: SearchParams, k: int) -> Index[Points]:
        return self.adapted(params, regions.uniform(0))


class PruningIndex(Index[Points]):
    """An index that bounds each distance, and returns only the candidates that it must."""

    prunes = takes_radii = True

    @staticmethod
    def width(k: int, share: float = 1.0) -> int:
        return 16 * k + 240  # room costs nothing until it is used
