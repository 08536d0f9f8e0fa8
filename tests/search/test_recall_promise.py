"""A recall target holds for queries unlike the tuning ones, and in every region."""

import logging

import numpy as np
import pytest

import awkward
import graphs
from knnd_server.models import recall_monitor
from knnd_server.search.indexes.ivf import index as ivf

TARGET, K, COLUMNS = 0.95, 10, 64
REGIONS, ASKED = 20, 100


def around(random, centres, count, spread=0.35):
    """Points, and the centre of each."""
    owners = random.integers(len(centres), size=count)
    noise = random.standard_normal((count, centres.shape[1]), np.float32)
    return (centres[owners] + spread * noise).astype(np.float32), owners


def recalls(model, points, queries, **options):
    """Each query's, against float64 brute force over the points that it can find."""
    points, asked = points.astype(np.float64), queries.astype(np.float64)
    centre = np.median(asked, axis=0)
    points, asked = points - centre, asked - centre
    lengths = (points**2).sum(axis=1)
    blocks = (
        lengths - 2 * block @ points.T for block in np.split(asked, range(100, len(asked), 100))
    )
    nearest = points[np.vstack([each.argpartition(K + 4)[:, : K + 5] for each in blocks])]
    kth = np.sort(np.linalg.norm(nearest - asked[:, None], axis=2), axis=1)[:, K - 1 : K]
    return (model.neighbors(queries, **options).distances <= kth * (1 + 1e-6)).mean(axis=1)


def fit(client, points, index="scan", **options):
    # The scan by name, since `auto` would search some of these exactly and so prove nothing.
    return client.fit("m", points, k=K, recall=TARGET, index=index, replace=True, **options)


def test_a_small_region_of_another_scale(client):
    random = np.random.default_rng(1)
    centres = random.normal(size=(100, COLUMNS))
    first, _ = around(random, centres, 5000)
    later = 3 * around(random, random.normal(size=(30, COLUMNS)), 100_000, 1)[0] + 2
    model = fit(client, first)
    model.upsert(later)
    model.compact()
    queries, _ = around(random, centres, 300)
    assert recalls(model, np.vstack([first, later]), queries).mean() > TARGET - 0.02
    assert (model.neighbors(first).distances[:, 0] == 0).mean() > 0.99


def test_whole_clusters_filtered_out_and_queries_from_elsewhere(client):
    random = np.random.default_rng(2)
    centres = random.normal(size=(200, COLUMNS))
    points, owners = around(random, centres, 100_000)
    model, where = fit(client, points, tags={"c": owners}), {"c": {"<": 150}}
    assert recalls(model, points, around(random, centres, 300)[0]).mean() < 0.995
    for sources in (centres[:150], centres[150:]):
        queries, _ = around(random, sources, 300)
        assert recalls(model, points[owners < 150], queries, where=where).mean() > TARGET - 0.02
    elsewhere, _ = around(random, random.normal(size=(200, COLUMNS)), 300)
    assert recalls(model, points, elsewhere).mean() > TARGET - 0.02


@pytest.mark.parametrize("index", ["scan", "faiss-ivf", "faiss-hnsw"])
def test_queries_whose_neighbours_are_deleted(client, index):
    random = np.random.default_rng(3)
    points, queries = random.normal(size=(8000, 24)), random.normal(size=(20, 24))
    model = fit(client, points, index)
    gone = np.unique(model.neighbors(queries, k=60, recall=1.0).ids)
    model.delete(gone)
    left = np.delete(points, gone, axis=0)
    assert recalls(model, left, queries).mean() > TARGET - 0.02
    model.compact()
    for _ in range(100):
        model.neighbors(queries)
    assert recalls(model, left, queries).mean() > TARGET - 0.02


def unlike_regions(random, apart):
    """Twenty regions' points and queries. The smallest have under 1% of the points."""
    columns, regions = int(random.choice([32, 64, 100])), []
    for count in np.geomspace(150, 4000, REGIONS).astype(int)[random.permutation(REGIONS)]:
        scale, shift = 10 ** random.uniform(-apart / 2, apart / 6), random.normal(0, apart, columns)
        shape = np.arange(1, columns + 1) ** -random.uniform(0, 0.7)
        centres = random.normal(size=(random.integers(1, 30), columns))
        both = around(random, centres, count + ASKED, random.uniform(0.3, 1))[0]
        if random.random() < 0.3:  # its queries have drifted
            both[count:] += random.normal(0, random.uniform(0.2, 1), columns).astype(np.float32)
        regions.append((scale * random.permutation(shape) * both + shift).astype(np.float32))
    return [each[:-ASKED] for each in regions], np.vstack([each[-ASKED:] for each in regions])


@pytest.mark.parametrize(("apart", "walked"), [(0.5, False), (1, True), (1.5, False), (3, False)])
@pytest.mark.parametrize("turn", range(awkward.EFFORT))
def test_shifts_scales_filters_growth_and_deletes(client, turn, apart, walked, monkeypatch):
    if walked:
        graphs.always(monkeypatch)
    random = np.random.default_rng([turn, int(10 * apart)])
    stored, queries = unlike_regions(random, apart)
    points = np.vstack(stored)
    owners = np.repeat(np.arange(REGIONS), list(map(len, stored)))
    tags = {"region": owners, "lot": random.integers(10, size=len(points))}
    first = int((owners < REGIONS // 2).sum())
    index = "auto" if walked else "scan"
    model = fit(client, points[:first], index, tags={n: t[:first] for n, t in tags.items()})
    model.upsert(points[first:], tags={n: t[first:] for n, t in tags.items()})
    alive = np.ones(len(points), bool)

    def check(passing=True, **options):
        each = recalls(model, points[alive & passing], queries, **options)
        by_region = np.sort(each.reshape(REGIONS, -1).mean(axis=1))
        assert by_region[: REGIONS // 10].mean() > TARGET - 0.02
        return each.mean()

    check()
    model.compact()
    assert check() < 1 or apart > 1  # regions that lie far apart may all be searched exactly
    check(tags["lot"] < 8, where={"lot": {"<": 8}})
    check(owners > 0, where={"region": {">": 0}})
    alive[model.neighbors(queries[::10], k=15, recall=1.0).ids] = False
    model.delete(np.flatnonzero(~alive))
    check()


@pytest.mark.parametrize("batch", [1, 500])
@pytest.mark.parametrize("index", ["faiss-ivf", "faiss-lsh", "faiss-hnsw"])
def test_effort_rises_while_live_recall_falls_short_and_eases_later(
    client, index, batch, caplog, monkeypatch
):
    caplog.set_level(logging.INFO)
    random = np.random.default_rng(4)
    both = random.normal(size=(6500, 48)) / np.arange(1, 49) ** 0.4
    points, usual = both[:6000], both[6000:]
    model = client.fit("m", points, k=K, recall=0.9, index=index)
    # As near to their neighbours as the usual ones are, so that only their recall gives them away.
    drifted = random.normal(size=(500, 48)) * 0.42 * (np.arange(48) > 24)
    for first in range(0, 2000, batch):
        model.neighbors(drifted[first % 500 :][:batch])
    assert "fall short of recall 0.9" in caplog.text
    assert recalls(model, points, drifted).mean() > 0.9 - 0.02
    control = client._transport.catalog.get("m").recall._controls[0.9]
    monkeypatch.setattr(recall_monitor, "_MOST_PATIENCE", 1000)
    control.patience = 1000
    for _ in range(60):
        model.neighbors(usual)
    assert "less hard again" in caplog.text


def test_threads_that_share_one_query_give_the_exact_answer(client, monkeypatch):
    monkeypatch.setattr(ivf, "_LARGE_BYTES", 0)
    monkeypatch.setattr(ivf, "_WORTH_A_THREAD", 1e-12)
    monkeypatch.setattr(type(ivf.POOL), "threads_here", lambda _: 3)
    random = np.random.default_rng(5)
    points = np.vstack(
        [around(random, random.normal(size=(40, 48)), 30_000)[0], np.zeros((700, 48))]
    )
    queries = np.vstack([points[:60] + 0.2, points[-1:], 1e20 * points[:1]])
    model = client.fit("m", points, tags={"t": np.arange(len(points)) % 5})
    for k, where in [(1, None), (10, {"t": [1, 2, 3, 4]}), (300, None)]:
        together = model.neighbors(queries, k, where=where)
        for row, query in enumerate(queries):
            alone = model.neighbors(query[None], k, where=where)
            assert np.array_equal(alone.ids[0], together.ids[row])
