"""A plain encoding, in a space that tuning has learned: weighted or whitened, and guided.

A point is its guide's scores, and then the plain point. Category codes stay last.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from knnd.messages import ColumnInfo
from knnd.values import Array, Features, Rows, Sparse, Table, count_rows, take
from knnd_server.features.base import Encoding
from knnd_server.features.checks import check_finite, checked_points
from knnd_server.features.guides.guide import Guide
from knnd_server.features.guides.inputs import Seen, numbers_of
from knnd_server.features.guides.linear import Linear
from knnd_server.features.lexicon import Lexicon
from knnd_server.features.tables import TableEncoding
from knnd_server.search import Points, PointSet, SparsePoints
from knnd_server.search.metrics import Metric
from knnd_server.search.sparse_points import owners
from knnd_server.workspace import claim, scratch, spans

MOST_SCALARS = 256  # columns; a wider array is a vector
_LEAST_ROOT = 0.1  # of a probability; sparse points leave out any lower one
_named_metric = lru_cache(1024)(Metric.named)


def seen_under(plain: Encoding, selected: Any, first_row: int) -> Seen:
    points = plain.encode(selected, first_row)
    if isinstance(plain, TableEncoding) and plain.has_blocks:
        columns = [column for column in plain.scalars(selected) if column is not None]
        return Seen(points, np.column_stack([np.empty((len(points), 0)), *columns]))
    if isinstance(points, Points) and (points.dimensions <= MOST_SCALARS or plain.lexicons):
        return Seen(points, points.values)
    return Seen(points, np.empty((len(points), 0)))


@dataclass(frozen=True, eq=False)
class LearnedEncoding(Encoding):
    base: Encoding
    metric: str
    weights: list[float]
    """For each of the base's columns. None at all where they stay as they are."""
    whitening: Linear | None = None
    guide: Guide | None = None
    strength: float = 0.0
    """What the guide's coordinates are multiplied by."""
    narrow: bool = False
    """Whether its points are float32, as the vectors that it was fitted on were."""
    centre: list[float] = field(default_factory=list)
    """Where there is one, only the direction from it counts, once whitened."""

    @property
    def plain(self) -> Encoding:
        return self.base

    @property
    def guide_name(self) -> str:
        return self.guide.name if self.guide else ""

    @property
    def _added(self) -> int:
        return self.guide.outputs if self.guide else 0

    @cached_property
    def _coordinate_weights(self) -> Array:
        """For each number of a plain point, and then each category."""
        if isinstance(self.base, TableEncoding) and self.weights:
            return np.repeat(self.weights, [max(plan.size, 1) for plan in self.base.used])
        return np.array(self.weights)

    def _metric(self, plain: Metric) -> Metric:
        count = len(weights := plain.category_weights)
        weights = tuple(self.weights[-count:]) if count and self.weights else weights
        return _named_metric(self.metric, plain.power, weights, plain.one_hot)

    def encode(self, selected: Any, first_row: int) -> PointSet:
        return self._encode(selected, first_row, False, None)

    def encode_stored(self, rows: Rows) -> PointSet:
        return self._encode(rows.points, 0, True, rows.tags)

    def _encode(self, selected: Any, first_row: int, stored: bool, tags: Table | None) -> PointSet:
        def piece(span: slice) -> PointSet:
            whole = span.stop - span.start == count
            seen = seen_under(
                self.base, selected if whole else take(selected, span), first_row + span.start
            )
            scores = np.empty((len(seen.points), 0))
            if self.guide:
                own = tags if whole or not tags else take(tags, span)
                folds = self.guide.folds.of(seen.points, own) if stored else None
                scores = self.guide.coordinates(seen, folds)
            if isinstance(seen.points, SparsePoints):
                return self._sparse(seen.points, scores)
            assert isinstance(seen.points, Points)
            return self._dense(seen.points, scores, first_row + span.start)

        count, parts = count_rows(selected), []
        for span in spans(count, self._row_bytes) if count > 1 else [slice(0, count)]:
            with scratch():
                parts.append(piece(span))
            claim(parts[-1].nbytes * (1 if span.stop - span.start == count else 2))
        return parts[0].join(parts)

    @cached_property
    def _row_bytes(self) -> int:
        """While it is encoded. Sparse rows claim their own."""
        width = self.guide.inputs.point_moments.shape[1] if self.guide else self.base.dimensions
        return 40 * (width + self._added) + 400 * len(self.base.lexicons) + 64

    @cached_property
    def _centre(self) -> Array:
        return np.array(self.centre or 0, np.float32)

    def _whitened(self, numbers: Array, whitening: Linear) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            found = whitening.scores(numbers.astype(np.float32) - self._centre, 0, numbers.shape[1])
            if self.centre:
                lengths = np.sqrt(np.einsum("ij,ij->i", found, found, dtype=np.float64))
                found /= np.where(lengths > 0, lengths, 1).astype(np.float32)[:, None]
        return found

    def _dense(self, points: Points, scores: Array, first_row: int) -> Points:
        numbers, added = numbers_of(points), self._added
        width = numbers.shape[1]
        if self.whitening:
            numbers = self._whitened(numbers, self.whitening)
        out = np.empty((len(points), added + points.dimensions), "f4" if self.narrow else "f8")
        np.multiply(scores, self.strength, out=out[:, :added])
        with np.errstate(over="ignore"):
            weights = self._coordinate_weights[:width] if self.weights else 1.0
            np.multiply(numbers, weights, out=out[:, added : added + width])
        out[:, added + width :] = points.values[:, width:]
        check_finite(out, "the tuned points", first_row)
        return checked_points(out, self._metric(points.metric), first_row)

    def _sparse(self, points: SparsePoints, scores: Array) -> SparsePoints:
        matrix, added = points.values, self._added
        if self.guide and self.guide.classifies:
            scores = np.where(scores < _LEAST_ROOT, 0, scores)
        rows, columns = scores.nonzero()
        before = matrix.offsets[rows]
        joined = Sparse(
            matrix.offsets + rows.searchsorted(np.arange(len(matrix) + 1)),
            np.insert(matrix.columns + added, before, columns),
            np.insert(matrix.values, before, scores[rows, columns] * self.strength),
            matrix.width + added,
        )
        return SparsePoints.of(joined, self._metric(points.metric))

    def _as_plain(self, points: Any) -> PointSet:
        """Without the guide's coordinates. Only their terms are as the base would give them."""
        if isinstance(points, Points):
            return Points(points.values[:, self._added :], points.metric, points.lengths)
        matrix = points.values
        kept = matrix.columns >= self._added
        offsets = np.concatenate(
            [[0], np.cumsum(np.bincount(owners(matrix)[kept], None, len(matrix)))]
        )
        columns, width = matrix.columns[kept] - self._added, matrix.width - self._added
        return SparsePoints(Sparse(offsets, columns, matrix.values[kept], width), points.metric)

    def owners(self, coordinates: Array) -> tuple[list[str], Array]:
        names, owners = self.base.owners(np.maximum(coordinates - self._added, 0))
        if not self.guide:
            return names, owners
        name = "(guide)" if "guide" in names else "guide"
        return [*names, name], np.where(coordinates < self._added, len(names), owners)

    def describe(self) -> tuple[ColumnInfo, ...]:
        if not (self.weights and isinstance(self.base, TableEncoding)):
            return self.base.describe()
        return self.base.weighted(self.metric, np.array(self.weights)).describe()

    @property
    def nbytes(self) -> int:
        learned = (self.guide.nbytes if self.guide else 0) + 40 * len(self.weights + self.centre)
        return self.base.nbytes + learned + (5 * self.whitening.nbytes if self.whitening else 0)

    def to_record(self) -> dict[str, Any]:
        """All but the base."""
        parts = {"guide": self.guide, "whitening": self.whitening}
        own = {"metric": self.metric, "weights": self.weights, "strength": self.strength}
        own |= {"narrow": self.narrow, "centre": self.centre}
        return own | {name: part and part.to_record() for name, part in parts.items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Its base is an encoding already."""
        kinds: dict[str, Any] = {"guide": Guide, "whitening": Linear}
        parts = {
            name: record[name] and kind.from_record(record[name]) for name, kind in kinds.items()
        }
        return cls(**record | parts)

    # The rest is the base's.

    def _over(self, base: Encoding) -> Self:
        return self if base is self.base else replace(self, base=base)

    @property
    def dimensions(self) -> int:
        return self.base.dimensions

    def select(self, features: Features, first_row: int) -> Features:
        return self.base.select(features, first_row)

    def embedded(self, features: Features) -> Features:
        return self.base.embedded(features)

    def load_embedder(self) -> None:
        self.base.load_embedder()

    def shown(self, selected: Features) -> Features:
        return self.base.shown(selected)

    def grown(self, selected: Any) -> Self:
        return self._over(self.base.grown(selected))

    def keeping(self, terms: list[Array]) -> Self:
        return self._over(self.base.keeping(terms))

    @property
    def lexicons(self) -> list[Lexicon]:
        return self.base.lexicons

    def terms_in(self, points: Any) -> list[Array]:
        return self.base.terms_in(self._as_plain(points))

    def count_known(self, points: Any) -> Array:
        return self.base.count_known(self._as_plain(points))

    def count_unseen(self, points: Any) -> dict[str, int]:
        return self.base.count_unseen(self._as_plain(points)) if self.lexicons else {}
