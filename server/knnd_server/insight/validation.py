"""Rows with known answers and their neighbours: stored rows left out in turn, or held-out ones."""

from dataclasses import dataclass

import numpy as np

from knnd.errors import EmptyModel
from knnd.values import Array, Rows
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Version
from knnd_server.predict.votes import Neighborhoods
from knnd_server.search import SearchResult

_TWINS = 3
"""Up to this many equal points are left out together: they are copies, which a new row would not
find. A larger group is how discrete data is, and a new row would find it too.
"""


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
    found = version.search(version.points(rows).as_queries(), k + _TWINS + 1, predicates, recall)
    equal = found.distances == 0
    groups = equal.sum(axis=1, keepdims=True)
    # Where the group is all that there is, leaving it out would leave nothing.
    together = (groups <= _TWINS) & (groups < equal.shape[1])
    left_out = (equal & together) | (found.rows == rows[:, None])
    k = min(k, int((~left_out).sum(axis=1).min(initial=k)))
    if k == 0 or len(rows) == 0:
        raise EmptyModel("leaving one point out needs at least two")
    kept = np.arange(len(rows))[:, None], left_out.argsort(axis=1, kind="stable")[:, :k]
    truth = version.answers(rows) if version.schema.task.field else None
    return Validation(version, found[kept], truth, int((groups > 1).sum()))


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
