import numpy as np
import pytest

import awkward
import knnd
import oracle
from knnd_server.models import recall_monitor
from knnd_server.search import recall_tuning
from knnd_server.search.indexes.faiss import ann
from processes import eventually

APPROXIMATE = ["scan", "faiss-lsh", "faiss-hnsw", "faiss-ivf"]
BOTH = np.random.default_rng(0).normal(size=(6600, 48)).astype(np.float32) / np.arange(1, 49) ** 0.4
POINTS, QUERIES = BOTH[:6000], BOTH[6000:]
TRUE = {metric: oracle.distances(POINTS, QUERIES, metric) for metric in ("euclidean", "cosine")}


def test_hiding_the_held_out_rows_does_not_flatter_a_small_model(client):
    model = client.fit("m", POINTS, index="scan", metric="cosine", recall=0.9, k=100)
    assert oracle.recall(model.neighbors(QUERIES).distances, TRUE["cosine"]) > 0.895


@pytest.mark.parametrize("metric", TRUE)
@pytest.mark.parametrize("index", APPROXIMATE)
def test_recall_targets_are_met_with_true_distances(client, index, metric):
    model = client.fit("m", POINTS, index=index, metric=metric, recall=0.9, k=10)
    true = TRUE[metric]
    assert model.info().index == index and 0.9 <= model.info().measured_recall < 1
    for k, target in [(1, 0.9), (10, 0.7), (10, 0.95), (7, 0.99), (100, 0.9)]:
        found = model.neighbors(QUERIES, k, recall=target)
        np.testing.assert_allclose(found.distances, np.take_along_axis(true, found.ids, 1), 1e-12)
        assert found.ids.shape == (600, k) and (np.diff(np.sort(found.ids)) > 0).all()
        assert (
            oracle.recall(found.distances, true)
            >= target - 0.01 - (target * (1 - target) / found.ids.size) ** 0.5
        )
    assert oracle.recall(model.neighbors(QUERIES, recall=0.7).distances, true) < 0.999
    exact = model.neighbors(QUERIES, recall=1.0)
    oracle.assert_neighbors(exact.ids, exact.distances, true, 10, noise=1e-15)


@pytest.mark.parametrize("index", ["scan", "faiss-hnsw"])
def test_copies_of_the_stored_points_do_not_flatter_recall_tuning(client, index):
    model = client.fit("m", np.repeat(POINTS[:3000], 2, axis=0), index=index, recall=0.95, k=1)
    assert oracle.recall(model.neighbors(QUERIES).distances, TRUE["euclidean"][:, :3000]) >= 0.935


@pytest.mark.parametrize("index", APPROXIMATE)
def test_a_tiny_distant_group_still_gets_k_real_neighbours(client, index):
    points = np.random.default_rng(0).normal(size=(5002, 8)) * 0.01
    points[:2] += 1000
    found = client.fit("m", points, index=index, recall=0.9, k=3).neighbors(points[:1] + 0.001)
    assert set(found.ids[0, :2]) == {0, 1} and found.ids[0, 2] >= 2
    np.testing.assert_allclose(
        found.distances[0], oracle.distances(points[found.ids[0]], points[:1] + 0.001)[0]
    )


def test_an_index_that_only_approximates_defaults_to_95_percent(client):
    assert client.fit("m", POINTS[:10], index="faiss-ivf").info().recall == 0.95


def test_auto_searches_exactly_where_that_is_as_quick(client, monkeypatch):
    search = recall_tuning.RecallTuner._search
    monkeypatch.setattr(
        recall_tuning.RecallTuner, "_search", lambda *given: (search(*given)[0], 1.0)
    )
    found = client.fit("m", POINTS, recall=0.5).neighbors(QUERIES)
    assert oracle.recall(found.distances, TRUE["euclidean"]) == 1


def test_expert_settings_replace_recall_tuning(client):
    model = client.fit("m", POINTS, index="faiss-ivf", nlist=64, nprobe=1)
    assert oracle.recall(model.neighbors(QUERIES).distances, TRUE["euclidean"]) < 0.6
    assert oracle.recall(model.neighbors(QUERIES, recall=0.95).distances, TRUE["euclidean"]) > 0.935
    with pytest.raises(knnd.InvalidInput, match="nprobe is a setting of the faiss-ivf"):
        client.fit("other", POINTS, nprobe=3)


def test_an_index_that_cannot_serve_a_metric_names_those_that_can(client):
    with pytest.raises(
        knnd.InvalidInput, match="use auto, scan, kdtree, faiss-flat, torch, faiss-hnsw"
    ):
        client.fit("m", POINTS, index="faiss-lsh", metric="manhattan")


def test_the_measured_recall_is_that_of_live_queries(client):
    model = client.fit("m", POINTS, index="faiss-ivf", recall=0.9, k=10, nprobe=4)
    drifted = np.random.default_rng(1).normal(size=(64, 48)) * (np.arange(48) > 30)
    actual = oracle.recall(model.neighbors(drifted).distances, oracle.distances(POINTS, drifted))
    eventually(lambda: model.neighbors(drifted) and model.info().recall_samples >= 96)
    assert actual < 0.85 and model.info().measured_recall == pytest.approx(actual, abs=0.06)


@pytest.mark.parametrize("index", APPROXIMATE)
def test_a_restart_reuses_the_index_and_its_curve(tmp_path, index, monkeypatch):
    monkeypatch.setattr(recall_monitor._Control, "falls_short", lambda *_: False)
    with knnd.embedded(tmp_path) as client:
        before = client.fit("m", POINTS, index=index, recall=0.9).neighbors(QUERIES)
    monkeypatch.setattr(recall_tuning.RecallTuner, "_search", None)
    for kind in (ann.LshIndex, ann.HnswIndex, ann.IvfIndex):
        monkeypatch.setattr(kind, "_build", None)
    with knnd.embedded(tmp_path) as client:
        assert np.array_equal(client.model("m").neighbors(QUERIES).ids, before.ids)


@pytest.mark.parametrize("shape", ["duplicates", "outliers", "far_clusters", "tiny_or_huge"])
@pytest.mark.parametrize("index", APPROXIMATE)
def test_rows_are_full_and_true_on_awkward_data(client, index, shape):
    both = awkward.SHAPES[shape](np.random.default_rng(0), 2240, 9)
    both[-1] *= 1e20
    found = client.fit("m", both[:2200], index=index, recall=0.9).neighbors(both[2200:])
    true = oracle.distances(both[:2200], both[2200:])
    np.testing.assert_allclose(found.distances, np.take_along_axis(true, found.ids, 1), 1e-12)
    assert oracle.recall(found.distances, true) > 0.8
