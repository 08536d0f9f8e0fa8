"""What every exact index must do, whatever it is and wherever it runs."""

import numpy as np

import awkward
import oracle
from knnd_server.search.engine import EVERY_ROW, search
from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.indexes.box_tree.index import BoxTreeIndex
from knnd_server.search.indexes.ivf.index import IvfScanIndex
from knnd_server.search.indexes.l1_grid.index import L1GridIndex
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points, frozen


def points_of(values, metric):
    return Points.of(values, Metric.named(metric))


def quantised(points):
    return (L1GridIndex if points.metric.power == 1 else IvfScanIndex)(
        points, IndexSpec("scan"), None
    )


def boxed(points):
    return BoxTreeIndex(points, IndexSpec("scan"), None)


def check_bounds(index, queries, true, k, allowed):
    """The index's own claims hold. Widening would hide a claim that is only nearly true."""
    if queries.metric.kind.unit_length:
        true = np.sqrt(2 * true)
    passing = true.shape[1] if allowed is None else int(allowed.sum())
    if passing <= k + 1:  # the engine asks no index then
        return
    width = min(index.width(k, passing / true.shape[1]), passing - 1)
    found = index.candidates(queries, k, width, EVERY_ROW if allowed is None else frozen(allowed))
    slack = 1 + 1e-10
    for q, distances in enumerate(true):
        rows = found.rows[q]
        rows = rows[: np.argmax(np.append(rows, -1) < 0)]
        assert len(rows) <= width
        left_out = np.ones(len(distances), bool) if allowed is None else allowed.copy()
        left_out[rows] = False
        assert (
            distances[left_out] * slack + 1e-15 * (queries.metric.kind.unit_length)
            >= found.floors[q] * found.unit
        ).all(), "a floor is too high"
        if found.bounds.size:
            bounds = found.bounds[q, : len(rows)].astype(np.float64) * found.unit
            assert (
                bounds <= distances[rows] * slack + 1e-15 * (queries.metric.kind.unit_length)
            ).all(), "a lower bound is too high"
            assert (np.diff(bounds) >= 0).all()


def check_points(build, metric, points, queries, k, allowed=None):
    stored, batch = points_of(points, metric), points_of(queries, metric)
    index, true = build(stored), oracle.distances(points, queries, metric)
    check_bounds(index, batch, true, k, allowed)
    found = search(stored, index, batch, k, allowed)
    # Unit vectors are rounded, so a cosine distance d is known to about 1e-16 sqrt(d).
    noise = (
        4e-16 * float(np.sqrt(found.distances.max(initial=0))) + 1e-30 if metric == "cosine" else 0
    )
    oracle.assert_neighbors(found.rows, found.distances, true, k, allowed, noise)
    alone = search(stored, index, batch[:1], k, allowed)
    assert np.array_equal(alone.rows, found.rows[:1]), "the batch changed the answer"
    assert np.array_equal(alone.distances, found.distances[:1])
    if found.rows.size:
        ranks = np.arange(len(batch)) % found.rows.shape[1]
        within = found.distances[np.arange(len(batch)), ranks]
        within = within * np.resize([1, 1, 0.9, 1, 0, 1.5, 1], len(batch))
        near = search(stored, index, batch, k, allowed, within=within)
        needed = (found.distances <= within[:, None]) | np.isfinite(near.distances)
        assert np.array_equal(near.rows[needed], found.rows[needed]), "a limit changed the answer"
        assert np.array_equal(near.distances[needed], found.distances[needed])


def check_shape(build, metric, shape, examples, largest=3000):
    for seed in range(examples * awkward.EFFORT):
        try:
            check_points(build, metric, *awkward.example(shape, seed + 1000 * len(metric), largest))
        except AssertionError as failure:
            raise AssertionError(f"{shape}, {metric}, seed {seed}: {failure}") from failure
