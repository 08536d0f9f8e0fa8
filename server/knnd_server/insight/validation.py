"""Validation sets for evaluation and tuning: leave-one-out or held-out rows, with neighbours."""

from dataclasses import dataclass

import numpy as np

from knnd.errors import EmptyModel
from knnd.values import Array, Rows
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Version
from knnd_server.predict.votes import Neighborhoods
from knnd_server.search import SearchResult, copies_to_hide

_MOST_COPIES = 3  # equal points that are left out together


@dataclass(frozen=True)
class Validation:
    version: Version
    found: SearchResult
    truth: Array | None
    """Class numbers, with -1 for a label that the model lacks; or targets."""
    duplicates: int = 0

    @property
    def near(self) -> Neighborhoods:
        return self.version.neighborhoods(self.found)

    def losses(self, ks: list[int], weightings: list[str]) -> Array:
        """[weighting, k, 2], as `Neighborhoods.losses` gives them."""
        assert self.truth is not None
        near = self.near
        by_k = [near.nearest(k) for k in ks]
        return np.array([[each.losses(self.truth, name) for each in by_k] for name in weightings])


def sample_of(rows: Array, most: int, seed: int = 0) -> Array:
    return (
        rows
        if len(rows) <= most
        else np.sort(np.random.default_rng(seed).choice(rows, most, replace=False))
    )


def leave_one_out(
    version: Version,
    rows: Array,
    k: int,
    predicates: tuple[Predicate, ...] = (),
    recall: float | None = 1.0,
) -> Validation:
    """Each of some live rows, with its k nearest others."""
    queries = version.points(rows).as_queries()
    found = version.search(queries, k + _MOST_COPIES + 1, predicates, recall)
    left_out = copies_to_hide(found.distances, _MOST_COPIES) | (found.rows == rows[:, None])
    k = min(k, int((~left_out).sum(axis=1).min(initial=k)))
    if k == 0 or len(rows) == 0:
        raise EmptyModel("leaving one point out needs at least two")
    kept = np.arange(len(rows))[:, None], left_out.argsort(axis=1, kind="stable")[:, :k]
    duplicates = int(((found.distances == 0).sum(axis=1) > 1).sum())
    truth = version.answers(rows) if version.schema.task.field else None
    return Validation(version, found[kept], truth, duplicates)


def held_out(
    version: Version,
    rows: Rows,
    k: int,
    predicates: tuple[Predicate, ...] = (),
    recall: float | None = 1.0,
) -> Validation:
    """Checked rows that are not stored, with their k nearest."""
    found = version.search(
        version.schema.encoding.encode(rows.points, 0).as_queries(), k, predicates, recall
    )
    if found.rows.size == 0:
        raise EmptyModel("there are no points to compare")
    truth = rows.targets
    if rows.labels is not None:
        truth = np.append(version.classes.ranks, -1)[version.schema.vocabulary.number(rows.labels)]
    return Validation(version, found, truth, int((found.distances[:, 0] == 0).sum()))
