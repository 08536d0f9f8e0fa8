"""The graph that `auto` gives a large model, for one row or a few."""

import numpy as np
import pytest

import awkward
import graphs
import knnd
import oracle
from knnd.settings import Settings
from knnd_server.search import Points, footprint, recall_tuning, small_batches
from knnd_server.search.indexes.graph import index as graph
from knnd_server.search.metrics import Metric

BOTH = np.random.default_rng(0).normal(size=(6400, 40)).astype(np.float32) / np.arange(1, 41) ** 0.6
POINTS, QUERIES = BOTH[:6000].astype(np.float32), BOTH[6000:].astype(np.float32)


@pytest.fixture
def walks(monkeypatch):
    """The count of queries in each walk."""
    graphs.always(monkeypatch)
    counts, walk = [], graph.walk

    def counted(*given):
        counts.append(len((found := walk(*given))[0]))
        return found

    monkeypatch.setattr(graph, "walk", counted)
    return counts


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_walks_meet_the_target_with_true_distances(client, walks, metric):
    model = client.fit("m", POINTS, metric=metric, recall=0.9, k=10)
    true = oracle.distances(POINTS, QUERIES, metric)
    for k, target in [(1, 0.9), (10, 0.9), (7, 0.98), (100, 0.9)]:
        found = model.neighbors(QUERIES, k, recall=target)
        np.testing.assert_allclose(found.distances, np.take_along_axis(true, found.ids, 1), 1e-12)
        assert (np.diff(np.sort(found.ids)) > 0).all()
        assert oracle.recall(found.distances, true) >= target - 0.02
        walks.clear()
        assert np.array_equal(model.neighbors(QUERIES[:1], k, recall=target).ids, found.ids[:1])
        assert walks == [1]
    walks.clear()
    exact = model.neighbors(QUERIES, recall=1.0)
    oracle.assert_neighbors(exact.ids, exact.distances, true, 10, noise=1e-15)
    assert not walks


def test_a_walk_that_runs_out_of_room_hands_over_to_the_scan(client, walks, monkeypatch):
    model, true = client.fit("m", POINTS, recall=0.9, k=10), oracle.distances(POINTS, QUERIES)
    monkeypatch.setattr(graph, "_MOST_MEASURED", 80)
    found = model.neighbors(QUERIES)
    scanned = model.neighbors(np.tile(QUERIES, (11, 1)))  # too many for the graph
    assert np.array_equal(found.ids, scanned.ids[: len(QUERIES)])
    assert 0.88 < oracle.recall(found.distances, true) < 1


def test_a_restart_reuses_the_graph_and_a_copy_makes_its_own(tmp_path, walks, monkeypatch):
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", POINTS, recall=0.9)
        before, copy = model.neighbors(QUERIES), model.copy("scanned", index="scan")
        walks.clear()
        assert len(copy.neighbors(QUERIES).ids) == len(QUERIES) and not walks
    monkeypatch.setattr(recall_tuning.RecallTuner, "_search", None)
    monkeypatch.setattr(small_batches, "build_graph", None)
    with knnd.embedded(tmp_path) as client:
        assert np.array_equal(client.model("m").neighbors(QUERIES).ids, before.ids)
    assert sum(walks) == len(QUERIES)


@pytest.mark.parametrize("shape", ["duplicates", "outliers", "far_clusters", "tiny_or_huge"])
def test_rows_are_full_and_true_on_awkward_data(client, walks, shape):
    both = awkward.SHAPES[shape](np.random.default_rng(0), 2240, 27)
    both[-1] *= 1e20
    found = client.fit("m", both[:2200], recall=0.9).neighbors(both[2200:])
    true = oracle.distances(both[:2200], both[2200:])
    np.testing.assert_allclose(found.distances, np.take_along_axis(true, found.ids, 1), 1e-12)
    assert oracle.recall(found.distances, true) > 0.85


def test_the_memory_account_counts_a_graph_only_where_one_can_be_made():
    def added(columns, count, dtype=np.float32, **settings):
        like = Points.of(np.zeros((1, columns), dtype), Metric.named("euclidean", 2))
        sizes = (
            footprint.index_footprint(Settings(index=name, device="cpu", **settings), like, count)
            for name in ("scan", "auto")
        )
        scan, auto = (each.held for each in sizes)
        assert auto == scan or auto < count * like.nbytes
        return (auto - scan) / count

    assert added(128, 500_000, recall=0.95) == 16 + 128 + 4 * 32
    assert added(128, 500_000) == added(128, 50_000, recall=0.95) == 0
    assert added(128, 500_000, np.uint8, recall=0.95) == added(48, 900_000, recall=0.95) == 0


def test_the_graph_serves_as_many_queries_as_it_is_the_quicker_for():
    def most(scan, graph):
        points = (
            recall_tuning.OperatingPoint(
                (), 10, recall_tuning.Measurement(1, 1, all_), one, None, ()
            )
            for one, all_ in (scan, graph)
        )
        return small_batches._most_queries(*points, 1000)

    assert most(scan=(8, 1), graph=(2, 4)) == pytest.approx(1000**0.5)
    assert most(scan=(8, 5), graph=(2, 4)) == 1000 and most(scan=(2, 5), graph=(3, 4)) == 0
