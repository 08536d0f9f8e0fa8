"""Wilson's editing, to find doubtful labels, and Hart's condensing, to drop needless points."""

import numpy as np

from knnd.errors import InvalidInput
from knnd.messages import Condensation, Suspects
from knnd.values import Array
from knnd_server.insight import validation
from knnd_server.insight.tuning import best_settings
from knnd_server.models.tasks import CLASSIFICATION
from knnd_server.models.version import Version
from knnd_server.predict.weights import WEIGHTINGS

_JUDGES = 7  # neighbours; fewer are too easily outvoted by other wrong labels
_AT_ONCE = 1 << 16
_HELD_OUT = 2000


def _outvoted(version: Version, k: int) -> tuple[Array, Array, Array]:
    """The rows whose neighbours vote for another class, that class, and their own class's share."""
    if version.schema.task is not CLASSIFICATION:
        raise InvalidInput(f"this needs labels, and a {version.schema.task.name} model has none")
    live, found = version.live_rows(), []
    for rows in np.array_split(live, len(live) * k // (_JUDGES * _AT_ONCE) + 1):
        trial = validation.leave_one_out(version, rows, k)
        assert trial.truth is not None
        voted, shares = trial.near.predict("uniform"), trial.near.share_of(trial.truth, "uniform")
        found.append([each[voted != trial.truth] for each in (rows, voted, shares)])
    rows, voted, shares = map(np.concatenate, zip(*found, strict=True))
    return rows, voted, shares


def suspects(version: Version, k: int | None) -> Suspects:
    rows, voted, shares = _outvoted(version, k or _JUDGES)
    order = shares.argsort(kind="stable")
    rows, names = rows[order], version.classes.values
    ids = version.gather(rows, "rows.ids")
    return Suspects(ids, names[version.answers(rows)], names[voted[order]], shares[order])


def _hart(version: Version, rows: Array, kept: Array) -> Array:
    """Adds to `kept` until each of the rows has a kept point of its own class as its nearest."""
    random, classes = np.random.default_rng(0), version.answers(rows)
    queries = version.points(rows).as_queries()
    nearest, guessed, added = np.full(len(rows), np.inf), np.full(len(rows), -1), kept
    while len(added):
        found = version.subset(added).search(queries, 1)
        closer = found.distances[:, 0] < nearest
        nearest[closer] = found.distances[closer, 0]
        guessed[closer] = version.answers(added[found.rows[closer, 0]])
        # At distance 0 a twin of another class is kept, and nothing could do better.
        wrong = rows[(guessed != classes) & (nearest > 0) & ~np.isin(rows, kept)]
        # Hart adds one at a time. A few at once, chosen at random, keeps almost as few.
        added = np.sort(random.permutation(wrong)[: len(kept) // 16 + 1])
        kept = np.union1d(kept, added)
    return kept


def _condensed(version: Version, kept: Array | None = None) -> Array:
    live = version.live_rows()
    clean = np.setdiff1d(live, _outvoted(version, _JUDGES)[0])
    # Every class keeps a point, even one so small that all of it was outvoted.
    ranked = np.concatenate([clean, live])
    firsts = ranked[np.unique(version.answers(ranked), return_index=True)[1]]
    return _hart(version, clean, np.union1d(firsts, firsts if kept is None else kept))


def condense(version: Version) -> tuple[Array, dict[str, object], Condensation]:
    """The rows to keep, the settings that suit them, and what is lost on unseen rows."""
    live, settings = version.live_rows(), version.schema.settings
    if len(live) < 10:
        raise InvalidInput("condensing needs at least 10 rows")
    unseen = validation.sample_of(live, min(len(live) // 5, _HELD_OUT))
    seen = np.setdiff1d(live, unseen)
    rest, tested = version.subset(seen), version.read(unseen)
    kept = _condensed(rest)
    small = rest.subset(kept)
    # The dropped rows choose k, so that the unseen ones stay unseen.
    dropped = np.setdiff1d(rest.live_rows(), kept)
    choosing = validation.held_out(
        small, rest.read(validation.sample_of(dropped if len(dropped) else kept, 5000)), 15
    )
    _, k, weighting = best_settings(choosing, list(range(1, 16)), list(WEIGHTINGS), smooth=False)
    before, after = (
        1 - float(validation.held_out(model, tested, n).losses([n], [name])[0, 0, 0])
        for model, n, name in ((rest, settings.k, settings.weights), (small, k, weighting))
    )
    rows = _condensed(version, seen[kept])
    return (
        rows,
        {"k": k, "weights": weighting},
        Condensation(len(live), len(rows), before, after, len(unseen)),
    )
