"""Radius search and a model's own graph, against the oracle, through each index and interface."""

import asyncio

import numpy as np
import pytest
import scipy.sparse

import awkward
import knnd
import oracle
from knnd_server.search import radius as radius_search
from knnd_server.service import queries, query_plan
from processes import Http

RANDOM = np.random.default_rng(0)


def assert_within(found, true, radius, limit=None, ids=None):
    """`true` is infinite for the rows that are not allowed."""
    ids = np.arange(true.shape[1]) if ids is None else ids
    assert len(found) == len(true)
    for near, row in zip(found, true, strict=True):
        least, most = ((row <= radius * slack).sum() for slack in (1 - 1e-12, 1 + 1e-12))
        count, cap = len(near.ids), limit or len(row)
        assert min(least, cap) <= count <= min(most, cap)
        assert near.truncated in (least > cap, most > cap)
        rows = ids.searchsorted(near.ids)
        oracle.assert_neighbors(rows[None], near.distances[None], row[None], count)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("name", awkward.SHAPES)
def test_awkward_points_within_any_radius(client, monkeypatch, name, metric):
    monkeypatch.setattr(radius_search, "_FIRST_WIDTH", 64)  # so that lists run out of room
    for seed in range(awkward.EFFORT):
        points, asked, _, allowed = awkward.example(name, seed + len(metric), 1500)
        points, asked = points.astype(np.float64), asked[:40]
        allowed = np.ones(len(points), bool) if allowed is None else allowed
        model = client.fit("m", points, metric=metric, tags={"in": allowed}, replace=True)
        true = oracle.distances(points, asked, metric)
        for share, limit in ((0, None), (0.01, 1000), (0.3, None), (0.3, 5), (0.9, 40), (1, None)):
            radius = np.quantile(true[0], share, method="nearest") * (1 + 1e-9)
            found = model.within(asked, radius, limit, where={"in": True})
            assert_within(found, np.where(allowed, true, np.inf), radius, limit)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (3, {}),
        (3, {"index": "kdtree"}),
        (40, {}),
        (40, {"metric": "cosine"}),
        (40, {"metric": "hamming"}),
        (6, {"metric": "chebyshev"}),
    ],
)
def test_lists_are_whole_after_writes(either, columns, options):
    points = RANDOM.integers(1, 6, (3400, columns)).astype(float)
    model = either.fit("m", points[:3000], **options)
    model.upsert(points[3000:])
    model.delete(np.arange(0, 3400, 7))
    ids = np.flatnonzero(np.arange(3400) % 7)
    true = oracle.distances(points[ids], points[:40], options.get("metric", "euclidean"))
    radius = np.median(true) * (1 + 1e-9)
    found = model.within(points[:40], radius, None)
    assert max(len(near.ids) for near in found) > 1000
    if options.get("metric") == "cosine":  # whose equal distances are rounded apart
        assert [sorted(near.ids) for near in found] == [list(ids[row <= radius]) for row in true]
    else:
        assert_within(found, true, radius, ids=ids)
        assert_within(model.within(points[:40], radius, 700), true, radius, 700, ids)


def test_lists_that_are_longer_than_the_first_come_in_several_replies(remote, monkeypatch):
    monkeypatch.setattr(query_plan, "PIECE_BYTES", 1 << 20)
    monkeypatch.setattr(queries, "PIECE_BYTES", 1 << 10)
    monkeypatch.setattr("knnd_server.workspace.PIECE_BYTES", 1 << 16)
    points = RANDOM.normal(size=(1000, 2))
    asked = np.vstack([points[:50] + 100, points[:50]])
    model = remote.fit("m", points, labels=np.arange(1000) % 2)
    assert_within(model.within(asked, 2, None), oracle.distances(points, asked), 2)
    assert model.classes.tolist() == [0, 1]


def test_lists_past_the_memory_limit_are_refused_and_the_model_still_answers(serve):
    with knnd.connect(serve(max_memory=20_000_000).address, timeout=2) as client:
        model = client.fit("m", RANDOM.normal(size=(40_000, 2)))
        with pytest.raises(knnd.Full):
            model.within(np.zeros((32, 2)), 100, None)
        assert len(model.within(np.zeros((1, 2)), 100, None)[0].ids) == 40_000


def assert_graph(graph, points, ids, k):
    true = oracle.distances(points, points)
    np.fill_diagonal(true, np.inf)
    assert np.array_equal(graph.point_ids, ids)
    oracle.assert_neighbors(ids.searchsorted(graph.ids), graph.distances, true, k)


@pytest.mark.parametrize("columns", [2, 40])
def test_a_graph_leaves_each_point_out_of_its_own_neighbours(either, monkeypatch, columns):
    monkeypatch.setattr("knnd_server.workspace.PIECE_BYTES", 1 << 18)  # so that it has pieces
    points, ids = RANDOM.integers(0, 9, (900, columns)).astype(float), np.arange(900) * 2
    model = either.fit("m", points[:800], ids=ids[:800], tags={"third": ids[:800] % 3})
    assert_graph(model.neighbors(), points[:800], ids[:800], 5)
    model.upsert(points[800:], ids=ids[800:], tags={"third": ids[800:] % 3})
    model.delete(ids[:10])
    assert_graph(model.neighbors(k=20), points[10:], ids[10:], 20)
    own = (ids % 3 == 1) & (ids >= 20)
    graph = model.neighbors(k=1000, where={"third": 1}, include="third")
    assert_graph(graph, points[own], ids[own], own.sum() - 1)
    assert (graph.columns["third"] == 1).all()
    assert model.neighbors(where={"third": 7}).ids.shape == (0, 0)


def test_graphs_of_one_point_and_of_sparse_points(client):
    assert client.fit("one", [[1.0]]).neighbors().distances.shape == (1, 0)
    points = RANDOM.poisson(0.3, (300, 30)).astype(float)
    graph = client.fit("sparse", scipy.sparse.csr_array(points)).neighbors(k=3)
    assert_graph(graph, points, np.arange(300), 3)


def test_a_graph_through_the_async_client_and_http(server, remote):
    remote.fit("m", [[0], [1], [5]], ids=["a", "b", "c"], labels=["x", "y", "z"], k=1)

    async def ask():
        async with knnd.aio.connect(server.address) as client:
            return await (await client.model("m")).neighbors()

    table = asyncio.run(ask()).to_pandas()
    assert table[["point_id", "id", "distance"]].values.tolist() == [
        ["a", "b", 1],
        ["b", "a", 1],
        ["c", "b", 4],
    ]
    with Http(server.http_address) as http:
        assert http.post("m/neighbors", {}) == (
            200,
            {
                "ids": [["b"], ["a"], ["b"]],
                "distances": [[1], [1], [4]],
                "labels": [["y"], ["x"], ["y"]],
                "point_ids": ["a", "b", "c"],
            },
        )
        assert http.post("m/predict", {})[0] == 400
