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
from knnd_server.search import PointSet, SearchResult
from knnd_server.workspace import claim, require, scratch

_JUDGES = 7  # neighbours; fewer are too easily outvoted by other wrong labels
_ROW_BYTES = 80  # of the lists of rows, votes and distances that these passes keep
_HELD_OUT = 2000


def _check_labelled(version: Version) -> None:
    if version.schema.task is not CLASSIFICATION:
        raise InvalidInput(
            f"this needs labels, one for each row, and this is a {version.schema.task.name} model"
        )


def _outvoted(version: Version, k: int) -> tuple[Array, Array, Array]:
    """The rows whose neighbours vote for another class, that class, and their own class's share."""
    live = version.live_rows()

    def judge(piece: validation.Piece) -> list[Array]:
        assert piece.truth is not None
        voted, shares = piece.near.predict("uniform"), piece.near.share_of(piece.truth, "uniform")
        return [each[voted != piece.truth] for each in (live[piece.span], voted, shares)]

    found = validation.leave_one_out(version, live, k).map(judge)
    rows, voted, shares = map(np.concatenate, zip(*found, strict=True))
    return rows, voted, shares


def suspects(version: Version, k: int | None) -> Suspects:
    _check_labelled(version)
    claim(_ROW_BYTES * version.counters.count)
    rows, voted, shares = _outvoted(version, k or _JUDGES)
    order = shares.argsort(kind="stable")
    rows, names = rows[order], version.classes.values
    ids = version.gather(rows, "rows.ids")
    return Suspects(ids, names[version.answers(rows)], names[voted[order]], shares[order])


def _queries(version: Version, rows: Array) -> list[PointSet]:
    """In a few batches, each of which is claimed."""
    batches = []
    for run in validation.row_spans(version, rows):
        batches.append(version.points(run).as_queries())
        claim(batches[-1].nbytes)
    return batches


@scratch()
def _hart(version: Version, rows: Array, kept: Array) -> Array:
    """Adds to `kept` until each of the rows has a kept point of its own class as its nearest."""
    random, classes = np.random.default_rng(0), version.answers(rows)
    batches = _queries(version, rows)
    nearest, guessed, added = np.full(len(rows), np.inf), np.full(len(rows), -1), kept
    while len(added) and len(rows):
        with scratch():
            new = version.subset(added)
            found = SearchResult.stack([new.search(queries, 1) for queries in batches])
        closer = found.distances[:, 0] < nearest
        nearest[closer] = found.distances[closer, 0]
        guessed[closer] = version.answers(added[found.rows[closer, 0]])
        # At distance 0 a twin of another class is kept, and nothing could do better.
        wrong = rows[(guessed != classes) & (nearest > 0) & ~np.isin(rows, kept)]
        # Hart adds one at a time. A few at once, chosen at random, keeps almost as few.
        added = np.sort(random.permutation(wrong)[: len(kept) // 16 + 1])
        kept = np.sort(np.concatenate([kept, added]))
    return kept


def _condensed(version: Version, kept: Array | None = None) -> Array:
    live = version.live_rows()
    clean = validation.without(live, _outvoted(version, _JUDGES)[0])
    # Every class keeps a point, even one so small that all of it was outvoted.
    ranked = np.concatenate([clean, live])
    firsts = ranked[np.unique(version.answers(ranked), return_index=True)[1]]
    start = firsts if kept is None else np.concatenate([kept, validation.without(firsts, kept)])
    return _hart(version, clean, np.sort(start))


@scratch()
def _trial(version: Version, unseen: Array) -> tuple[Array, int, str, float, float]:
    """Condenses all but some rows. Gives what it kept, the k and weighting that suit that, and the
    accuracy on those rows before and after.
    """
    seen, settings = validation.without(version.live_rows(), unseen), version.schema.settings
    rest = version.subset(seen)
    require(sum(part.segment.points.nbytes for part in rest.parts))  # Hart's queries, later on
    kept = _condensed(rest)
    small = rest.subset(kept)
    # The dropped rows choose k, so that the unseen ones stay unseen.
    dropped = validation.without(rest.live_rows(), kept)
    judges = validation.sample_of(dropped if len(dropped) else kept, 5000)
    claim((len(judges) + len(unseen)) * version.row_bytes)
    choosing, tested = validation.held_out(small, rest.read(judges), 15), version.read(unseen)
    _, k, weighting = best_settings(choosing, list(range(1, 16)), list(WEIGHTINGS))
    before = 1 - validation.error_on(rest, tested, settings.k, settings.weights)
    return seen[kept], k, weighting, before, 1 - validation.error_on(small, tested, k, weighting)


@scratch()
def condense(version: Version) -> tuple[Array, dict[str, object], Condensation]:
    """The rows to keep, the settings that suit them, and what is lost on unseen rows."""
    live = version.live_rows()
    if len(live) < 10:
        raise InvalidInput("condensing needs at least 10 rows")
    _check_labelled(version)
    claim(_ROW_BYTES * len(live))
    unseen = validation.sample_of(live, min(len(live) // 5, _HELD_OUT))
    kept, k, weighting, before, after = _trial(version, unseen)
    rows = _condensed(version, kept)
    return (
        rows,
        {"k": k, "weights": weighting},
        Condensation(len(live), len(rows), before, after, len(unseen)),
    )
