"""On a real Dask cluster of separate processes, bound to loopback."""

import csv
import os
import signal
import subprocess
from pathlib import Path

import distributed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis.stateful import run_state_machine_as_test

import awkward
import knnd
import machine
import oracle
from knnd._transport import channel
from processes import command, eventually, holding

RANDOM = np.random.default_rng(0)
POINTS = awkward.lattice(RANDOM, 5000, 8).astype(np.float32)
QUERIES = awkward.lattice(RANDOM, 100, 8)
GIVEN = {"labels": RANDOM.choice(list("abc"), 5000), "tags": {"t": np.arange(5000) % 3}}
pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def cluster():
    options = {
        "processes": True,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": None,
    }
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, silence_logs=50, **options
    ) as local:
        yield local


@pytest.fixture
def front(cluster, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "_CHUNK_BYTES", 50_000)  # so that a fit arrives in pieces
    server = serve(tmp_path / "front", dask=cluster.scheduler_address)
    with knnd.connect(server.address) as client:
        client.server = server
        yield client


def answers(model, queries=QUERIES):
    found = [model.neighbors(queries, k=7, where=where) for where in (None, {"t": 1})]
    return [(f.ids.tolist(), f.distances.tolist()) for f in found], model.predict(queries).tolist()


def parts(front, name="m"):
    return [part.segment for part in front.server.service.catalog.get(name).version.parts]


def test_any_run_of_calls_agrees_with_a_dictionary(cluster):
    run_state_machine_as_test(
        lambda: machine.Machine(cluster.scheduler_address), settings=machine.running(3)
    )


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_shards_give_exactly_the_unsharded_answers(front, client, shards):
    whole, spread = client.fit("m", POINTS, **GIVEN), front.fit("m", POINTS, shards=shards, **GIVEN)
    assert [(part.remote, len(part), part.points.size) for part in parts(front)] == [
        (True, 5000 // shards, 0)
    ] * shards
    assert answers(spread) == answers(whole)
    for model in (whole, spread):
        model.upsert(
            QUERIES[:60], labels=["new"] * 60, ids=np.arange(4980, 5040), tags={"t": [1] * 60}
        )
        model.delete(range(0, 5000, 7))
    assert answers(spread) == answers(whole)
    spread.compact()
    assert (
        answers(spread) == answers(whole)
        and [part.remote for part in parts(front)] == [True] * shards
    )
    assert np.array_equal(spread.get([5039, 1]).points, whole.get([5039, 1]).points)
    assert spread.evaluate(max_k=3).accuracy == whole.evaluate(max_k=3).accuracy


def test_a_sharded_table_and_a_recall_target(front, client):
    table = {"x": RANDOM.normal(size=5000) * np.arange(5000), "kind": GIVEN["labels"]}
    asked = {name: column[:50] for name, column in table.items()}
    assert answers(front.fit("t", table, shards=2, **GIVEN), asked) == answers(
        client.fit("t", table, **GIVEN), asked
    )
    points = RANDOM.normal(size=(5300, 32))
    found = front.fit("m", points[:5000], shards=2, index="scan", recall=0.8).neighbors(
        points[5000:]
    )
    assert (
        0.79 <= oracle.recall(found.distances, oracle.distances(points[:5000], points[5000:])) < 1
    )


def test_a_refused_sharded_fit_leaves_nothing(front, client, tmp_path):
    with pytest.raises(knnd.InvalidInput, match="given twice"):
        front.fit("m", POINTS, ids=np.arange(5000) % 4999, shards=2)
    assert list((tmp_path / "front" / "models").iterdir()) == []
    with pytest.raises(knnd.InvalidInput, match="--dask"):
        client.fit("m", POINTS, shards=2)


def test_a_sharded_model_restarts_with_or_without_a_cluster(front, cluster, serve, tmp_path):
    model = front.fit("m", POINTS, shards=2, **GIVEN)
    model.delete([3])
    expected = answers(model)
    front.backup(tmp_path / "copy")
    with knnd.embedded(tmp_path / "copy") as alone:
        assert answers(alone.model("m")) == expected
    with knnd.connect(serve(tmp_path / "copy", dask=cluster.scheduler_address).address) as again:
        assert answers(again.model("m")) == expected


def test_erasure_reaches_a_sharded_models_words(front, tmp_path):
    texts = [f"word{n % 50} word{n % 7}" for n in range(600)]
    model = front.fit("m", ["4111111111111111 word1", *texts], shards=2)
    model.delete([0])
    expected = model.neighbors(texts[:9]).distances
    model.compact()
    assert holding(tmp_path, "4111111111111111") == []
    assert np.array_equal(model.neighbors(texts[:9]).distances, expected)


def test_a_replica_maps_no_file_and_outlasts_the_removal_of_its_shards(
    front, cluster, serve, tmp_path
):
    model = front.fit("m", POINTS, shards=2, **GIVEN)
    replica = serve(tmp_path / "front", read_only=True, dask=cluster.scheduler_address)
    with knnd.connect(replica.address) as reader:
        follower = reader.model("m")
        assert answers(follower) == answers(model)
        assert ".arrow" not in Path("/proc/self/maps").read_text()
        model.delete([0])
        model.compact()
        assert np.array_equal(follower.get([4999]).points, POINTS[-1:])
        eventually(lambda: answers(follower) == answers(model))


def test_a_killed_worker_gives_no_wrong_answer_and_service_returns(front, cluster):
    model = front.fit("m", POINTS, shards=2, **GIVEN)
    expected = answers(model)

    def served():
        try:
            assert answers(model) == expected
        except knnd.Unavailable:
            return False
        return True

    with distributed.Client(cluster, set_as_default=False) as dask:
        holders = [
            worker
            for worker, keys in dask.has_what().items()
            if any("load_shard" in key for key in keys)
        ]
        assert len(holders) == 2
        os.kill(dask.run(os.getpid)[holders[0]], signal.SIGKILL)
        eventually(served)
        cluster.scale(0)
        eventually(lambda: not dask.nthreads())
        with (
            knnd.connect(front.server.address, retries=0) as hasty,
            pytest.raises(knnd.Unavailable, match="shard"),
        ):
            hasty.model("m").predict(QUERIES)
        cluster.scale(2)
        eventually(served)


def test_a_batch_job_spreads_over_the_workers(front, cluster, tmp_path):
    expected = front.fit("m", POINTS, **GIVEN).predict(POINTS[:900]).tolist()
    pq.write_table(
        pa.table({f"c{n}": POINTS[:600, n] for n in range(8)}),
        tmp_path / "a.parquet",
        row_group_size=250,
    )
    np.save(tmp_path / "b.npy", POINTS[600:900])
    flags = "--server", front.server.address, "--dask", cluster.scheduler_address
    subprocess.run(
        command("predict", "m", "a.parquet", "b.npy", "-o", "out.csv", *flags),
        cwd=tmp_path,
        check=True,
    )
    assert [
        row["prediction"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    ] == expected


SOME, SUMS = POINTS[:1500], POINTS[:1500, :2].sum(axis=1)
CALLS = {
    "own neighbours": ({}, lambda m: m.neighbors(k=3).ids.tolist()),
    "radius": ({}, lambda m: [each.ids.tolist() for each in m.within(QUERIES, 2, limit=None)]),
    "several labels": (
        {"labels": [["a", "b"][: int(n) % 3] for n in SUMS]},
        lambda m: (m.predict(QUERIES), m.evaluate().micro_f1),
    ),
    "precision": ({"labels": SUMS > 2}, lambda m: m.predict(QUERIES, precision=0.9).tolist()),
    "groups": (
        {"targets": SUMS, "groups": np.arange(1500) % 7},
        lambda m: (m.evaluate().rmse, np.array(m.predict_interval(QUERIES)).tolist()),
    ),
    "mistakes": ({"labels": SUMS > 2}, lambda m: m.evaluate().mistakes.ids.tolist()),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls_give_the_unsharded_answers(front, client, name):
    given, call = CALLS[name]
    assert call(front.fit("m", SOME, shards=2, **given)) == call(client.fit("m", SOME, **given))
