"""Validation sets for evaluation and tuning: leave-one-out or held-out rows, with neighbours."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnd.errors import EmptyModel
from knnd.values import Array, Rows
from knnd_server.cancellation import check_cancelled
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Version
from knnd_server.predict.votes import Neighborhoods
from knnd_server.search import SearchResult, copies_to_hide
from knnd_server.workspace import beyond_a_piece, scratch, spans

MOST_COPIES = 3  # equal points that are left out together


@dataclass(frozen=True)
class Piece:
    """A run of a validation's rows."""

    version: Version
    span: slice
    rows: Array
    """Their places in the version, or among the given rows."""
    found: SearchResult
    truth: Array | None
    """Class numbers, with -1 for a label that the model lacks; or targets."""
    duplicates: int

    @cached_property
    def near(self) -> Neighborhoods:
        return self.version.neighborhoods(self.found)


@dataclass(frozen=True)
class Validation:
    """Its rows are searched a piece at a time, since all their neighbours might not fit."""

    count: int
    row_bytes: int
    _piece: Callable[[slice], Piece]

    def map[Result](self, work: Callable[[Piece], Result]) -> list[Result]:
        """Results for consecutive pieces. Each call searches anew."""
        results = []
        for span in spans(self.count, self.row_bytes):
            with scratch(beyond_a_piece(self.row_bytes)):
                results.append(work(self._piece(span)))
        return results

    def losses(self, ks: list[int], weightings: list[str]) -> "Losses":
        self.map((losses := Losses(lambda _: ks, weightings)).add)
        return losses


class Losses:
    """Gathers `Neighborhoods.loss_sums` over pieces, for each weighting and k.

    `ks_for` is given the count of neighbours that each row has.
    """

    def __init__(self, ks_for: Callable[[int], list[int]], weightings: list[str]) -> None:
        self._ks_for, self._weightings = ks_for, weightings
        self.ks: list[int] = []

    def add(self, piece: Piece) -> None:
        assert piece.truth is not None
        if not self.ks:
            width = piece.found.rows.shape[1]
            self.ks = sorted({min(k, width) for k in self._ks_for(width)})
            self._sums = np.zeros((len(self._weightings), len(self.ks), 3))
            self.classes = piece.near.classes
        for at, k in enumerate(self.ks):
            check_cancelled()
            near = piece.near.nearest(k)
            self._sums[:, at] += [near.loss_sums(piece.truth, name) for name in self._weightings]

    @property
    def errors(self) -> Array:
        """The error rate or the RMSE: [weighting, k]."""
        means = self._sums[:, :, 0] / self._sums[:, :, 2]
        return np.asarray(means if self.classes else np.sqrt(means))

    @property
    def smooth(self) -> Array:
        """The Brier score or the mean squared error, which are the ones to tune by."""
        return np.asarray(self._sums[:, :, 1] / self._sums[:, :, 2])


class Moments:
    """Each column's variance, gathered over pieces by Chan's update."""

    def __init__(self) -> None:
        self._count, self._mean, self._squares = 0, np.zeros(()), np.zeros(())

    def add(self, values: Array) -> None:
        step, share = values.mean(axis=0) - self._mean, len(values) / (self._count + len(values))
        between = (step * math.sqrt(self._count * share)) ** 2
        self._squares = self._squares + len(values) * values.var(axis=0) + between
        self._count, self._mean = self._count + len(values), self._mean + step * share

    @property
    def variances(self) -> Array:
        return np.asarray(self._squares / self._count)


def sample_of(rows: Array, most: int, seed: int = 0) -> Array:
    return (
        rows
        if len(rows) <= most
        else np.sort(np.random.default_rng(seed).choice(rows, most, replace=False))
    )


def without(rows: Array, others: Array) -> Array:
    """As `np.setdiff1d` for distinct rows, which would take seconds to find them distinct."""
    return np.setdiff1d(rows, others, assume_unique=True)


def row_spans(version: Version, rows: Array) -> Iterator[Array]:
    """Runs of rows whose points can be copied, and widened to float64, as one piece."""
    row_bytes = version.row_bytes + 24 * version.parts[0].segment.points.scratch
    return (rows[span] for span in spans(len(rows), row_bytes))


def _row_bytes(version: Version, k: int) -> int:
    """A query, its neighbours with their answers, and the sums over those."""
    neighbor = 40 + 24 * version.answer_size
    query = version.row_bytes + 4 * version.parts[0].segment.points.scratch
    return query + neighbor * min(k, version.counters.count)


def leave_one_out(
    version: Version,
    rows: Array,
    k: int,
    predicates: tuple[Predicate, ...] = (),
    recall: float | None = 1.0,
) -> Validation:
    """Each of some live rows, with its k nearest others."""
    wanted = k + MOST_COPIES + 1
    row_bytes = _row_bytes(version, wanted)

    def search(span: slice) -> tuple[SearchResult, Array]:
        found = version.search(version.points(rows[span]).as_queries(), wanted, predicates, recall)
        left_out = copies_to_hide(found.distances, MOST_COPIES) | (found.rows == rows[span, None])
        return found, left_out

    if sum(int(np.count_nonzero(part.mask(predicates))) for part in version.parts) < wanted:
        for span in spans(len(rows), row_bytes):  # every row gets as many as the one with fewest
            k = min(k, int((~search(span)[1]).sum(axis=1).min()))
    if k == 0 or len(rows) == 0:
        raise EmptyModel("leaving one point out needs at least two")

    def piece(span: slice) -> Piece:
        found, left_out = search(span)
        kept = np.arange(len(left_out))[:, None], left_out.argsort(axis=1, kind="stable")[:, :k]
        duplicates = int(((found.distances == 0).sum(axis=1) > 1).sum())
        truth = version.answers(rows[span]) if version.schema.task.field else None
        return Piece(version, span, rows[span], found[kept], truth, duplicates)

    return Validation(len(rows), row_bytes, piece)


def in_blocks(
    version: Version,
    blocks: list[tuple[Array, Callable[[], Version]]],
    k: int,
    recall: float | None,
) -> Validation:
    """Runs of live rows, each with its k nearest in a version that has only some of the others."""
    ends = np.cumsum([len(rows) for rows, _ in blocks]).tolist()

    def piece(span: slice) -> Piece:
        runs = [
            (rows[max(span.start - end + len(rows), 0) : max(span.stop - end + len(rows), 0)], on)
            for (rows, on), end in zip(blocks, ends, strict=True)
        ]
        found = SearchResult.stack(
            [on().search(version.points(r).as_queries(), k, (), recall) for r, on in runs if len(r)]
        )
        rows = np.concatenate([rows for rows, _ in runs])
        truth = version.answers(rows) if version.schema.task.field else None
        return Piece(version, span, rows, found, truth, 0)

    return Validation(ends[-1], _row_bytes(version, k), piece)


def held_out(
    version: Version,
    rows: Rows,
    k: int,
    predicates: tuple[Predicate, ...] = (),
    recall: float | None = 1.0,
    learned: bool = False,
) -> Validation:
    """Checked rows that are not stored, with their k nearest. A guide may have `learned` them."""
    if len(rows) == 0 or not any(part.mask(predicates).any() for part in version.parts):
        raise EmptyModel("there are no points to compare")
    schema, classes = version.schema, version.classes

    def piece(span: slice) -> Piece:
        own = rows[span]
        encoding = schema.encoding
        points = encoding.encode_stored(own) if learned else encoding.encode(own.points, span.start)
        found = version.search(points.as_queries(), k, predicates, recall)
        truth = (
            own.targets if own.labels is None else schema.vocabulary.positions(own.labels, classes)
        )
        places, copies = span.start + np.arange(len(own)), int((found.distances[:, 0] == 0).sum())
        return Piece(version, span, places, found, truth, copies)

    return Validation(len(rows), _row_bytes(version, k), piece)


def error_on(version: Version, rows: Rows, k: int, weighting: str) -> float:
    """The error rate or the RMSE, on rows that were taken out of the version."""
    return float(held_out(version, rows, k, learned=True).losses([k], [weighting]).errors[0, 0])
