"""Writes, filters and concurrency."""

import asyncio
import datetime
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import knnd
from knnd import messages
from knnd._transport.batcher import Batcher
from knnd.settings import APPROXIMATE_ONLY
from knnd_server.models import compaction
from knnd_server.storage import log
from processes import eventually, holding

LARGE = [2**53, 2**53 + 1]


@pytest.fixture(params=["scan", "kdtree", "faiss-flat", "torch", "scan at 0.9", *APPROXIMATE_ONLY])
def options(request):
    index, _, recall = request.param.partition(" at ")
    return {"index": index, "recall": float(recall) if recall else None}


def line(count):
    return np.arange(float(count))[:, None]


def test_large_integers_stay_distinct(client, options):
    values = np.array(LARGE + list(range(2500)))
    model = client.fit(
        "m", line(2502), labels=values, ids=values, tags={"t": values}, k=1, **options
    )
    assert model.predict([[0], [1]], recall=1.0).tolist() == LARGE
    for each in LARGE:
        assert model.neighbors([[9]], where={"t": each}).ids.tolist() == [[each]]
    assert model.neighbors([[9]], k=5, where={"t": {">": LARGE[0]}}).ids.tolist() == [LARGE[1:]]
    assert model.delete(LARGE[0]) == 1 and model.get(LARGE[1]).labels.tolist() == LARGE[1:]


def test_a_delete_does_not_shift_the_ids(client, options):
    model = client.fit("m", line(2500) * 10, ids=100 + np.arange(2500), k=1, **options)
    model.delete([100])
    assert model.neighbors([[10]]).ids.item() == 101 and model.neighbors([[0]]).ids.item() != 100


@pytest.mark.parametrize("count", [1000, 3000])
def test_a_filter_far_from_the_query(client, options, count):
    model = client.fit("m", line(count), tags={"last": np.arange(count) >= count - 10}, **options)
    assert model.neighbors([[0]], where={"last": True}).ids.tolist() == [
        list(range(count - 10, count - 5))
    ]


def test_a_stored_point_is_found_while_others_are_written(client, options):
    random = np.random.default_rng(0)
    points = random.normal(size=(2500, 8))
    model, done = client.fit("m", points, k=1, **options), threading.Event()

    def read():
        distances = []
        while not done.is_set():
            distances.append(model.neighbors(points[7:8]).distances.item())
        return distances

    with ThreadPoolExecutor(2) as threads:
        readers = [threads.submit(read) for _ in range(2)]
        for _ in range(12):
            model.upsert(random.normal(size=(60, 8)))
            model.upsert(points[7:8], ids=[7])
        model.compact()
        done.set()
    assert {distance for reader in readers for distance in reader.result()} == {0}


def test_ids_are_never_reused_and_an_overwrite_goes_last(either):
    model = either.fit("m", [[0], [0], [0]], labels=["a", "b", "c"], k=3)
    assert model.delete([2, 99]) == 1 and model.upsert([[0]], labels=["d"]).tolist() == [3]
    model.upsert([[0]], labels=["e"], ids=[0])
    assert model.neighbors([[0]]).labels.tolist() == [["b", "d", "e"]]
    assert model.predict_proba([[0]]).shape == (1, 3) and model.classes.tolist() == ["b", "d", "e"]
    with pytest.raises(knnd.NotFound, match="id 2"):
        model.get([0, 2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ids": None}, "must give ids"),
        ({"ids": [1, 2]}, "text values here"),
        ({"ids": ["c", "c"]}, "given twice"),
        ({"labels": None}, "needs labels"),
        ({"labels": ["x", "y"]}, "integer labels"),
        ({"labels": [0.5, 1]}, "do not fit"),
        ({"tags": {"t": ["x", "y"]}}, "must hold numbers"),
        ({"X": [[1], [np.nan]]}, "NaN at row 1"),
        ({"X": [[1, 2], [3, 4]]}, "1 columns, not 2"),
    ],
)
def test_a_refused_upsert_changes_nothing(either, change, cause):
    model = either.fit("m", [[0], [1]], labels=[0, 1], ids=["a", "b"], tags={"t": [1, 2]})
    before, call = model.revision, {"X": [[2], [3]], "labels": [5, 6], "ids": ["a", "c"]} | change
    with pytest.raises(knnd.InvalidInput, match=cause):
        model.upsert(call.pop("X"), **call)
    assert model.info().revision == before and model.classes.tolist() == [0, 1]


def test_filters(either):
    days = [datetime.date(2026, 1, day) for day in (1, 2, 3)]
    tags = {"who": ["a", None, "b"], "price": [1, 2, None], "day": [*days[:2], None]}
    model = either.fit("m", line(3), labels=[0, 1, 1], tags=tags, k=9)
    model.upsert([[3]], labels=[0], tags={"price": [2.5], "new": [True], "day": days[2:]})
    for _ in range(2):
        for where, ids in [
            ({"who": ["a", "b", "z"]}, [0, 2]),
            ({"who": {"<": "b"}}, [0]),
            ({"price": {">": 1, "<=": 2.5}}, [1, 3]),
            ({"price": 2.0}, [1]),
            ({"price": range(3), "who": "a"}, [0]),
            ({"day": {"gte": days[1]}}, [1, 3]),
            ({"new": True}, [3]),
            ({"who": []}, []),
        ]:
            assert model.neighbors([[0]], where=where).ids.tolist() == [ids]
            assert model.get(where=where).ids.tolist() == ids
        model.compact()
    with pytest.raises(knnd.EmptyModel, match="filter"):
        model.predict([[0]], where={"who": "z"})
    for where, cause in [
        ({"whom": 1}, "no tag 'whom'"),
        ({"price": "one"}, "must hold numbers"),
        ({"who": {">": 1}}, "not integer"),
        ({"who": {"~": "a"}}, "'~'"),
    ]:
        with pytest.raises(knnd.InvalidInput, match=cause):
            model.predict([[0]], where=where)


def test_a_retried_write_is_applied_once_even_after_a_restart(tmp_path):
    write = messages.UpsertPointsRequest("m", knnd.Rows(line(2)), 2, "same")
    fit = messages.CreateModelRequest("m", knnd.Rows(line(3)), 3, "fit")
    for _ in range(2):
        with knnd.embedded(tmp_path) as client:
            for _ in range(2):
                list(client._transport.call(messages.CREATE_MODEL, [fit]))
                (reply,) = client._transport.call(messages.UPSERT_POINTS, [write])
                assert reply.first_id == 3 and client.model("m").info().count == 5


def test_concurrent_writes_share_commits_and_fail_alone(tmp_path, monkeypatch):
    append, commits = log.Log.append, []
    monkeypatch.setattr(
        log.Log, "append", lambda *given: (commits.append(1), time.sleep(0.05), append(*given))
    )
    with knnd.embedded(tmp_path) as client, ThreadPoolExecutor(16) as threads:
        model = client.fit("m", line(1))
        writes = [threads.submit(model.upsert, [[n if n % 8 else np.inf]]) for n in range(48)]
        ids = [write.result().item() for write in writes if not write.exception()]
        assert sorted(ids) == list(range(1, 43)) and len(commits) < 21
        assert model.get(ids).points.ravel().tolist() == [n for n in range(48) if n % 8]


def test_waiting_requests_run_as_one_batch_and_a_lone_one_does_not_wait():
    batches, gate = [], threading.Event()
    combiner = Batcher(
        lambda key, items: (batches.append(items), gate.wait(), [-n for n in items])[-1]
    )
    with ThreadPoolExecutor(6) as threads:
        results = [threads.submit(combiner.submit, "key", 0)]
        eventually(lambda: batches)
        results += [threads.submit(combiner.submit, "key", n) for n in range(1, 6)]
        eventually(lambda: len(combiner._lanes._queues["key"].waiting) == 5)
        gate.set()
    assert [each.result() for each in results] == [0, -1, -2, -3, -4, -5] and list(
        map(len, batches)
    ) == [1, 5]


@pytest.mark.parametrize("merge", [True, False])
def test_concurrent_callers_each_get_their_own_answer_or_refusal(server, remote, merge):
    remote.fit("m", line(500), k=1)
    values = [n if n % 25 else np.nan for n in range(100)]

    def check(model, found, written):
        wanted = [n if n % 25 else None for n in range(100)]
        assert [None if isinstance(f, knnd.InvalidInput) else f.ids.item() for f in found] == wanted
        stored = [
            None if isinstance(w, knnd.InvalidInput) else model.get(w).points.item()
            for w in written
        ]
        assert stored == wanted

    async def awaited():
        async with knnd.aio.connect(server.address, merge=merge) as client:
            model = await client.model("m")
            calls = [call([[float(v)]]) for call in (model.neighbors, model.upsert) for v in values]
            return await asyncio.gather(*calls, return_exceptions=True)

    results = asyncio.run(awaited())
    with knnd.connect(server.address, merge=merge) as client, ThreadPoolExecutor(16) as threads:
        model = client.model("m")
        check(model, results[:100], results[100:])
        calls = [
            threads.submit(call, [[float(v)]])
            for call in (model.neighbors, model.upsert)
            for v in values
        ]
        results = [call.exception() or call.result() for call in calls]
        check(model, results[:100], results[100:])
        assert model.info().count == 500 + 2 * 96


def test_a_replace_is_atomic_under_traffic(remote):
    model, done = remote.fit("m", line(400), labels=[0] * 400), threading.Event()

    def read():
        seen = []
        while not done.is_set():
            seen.append(set(model.predict(line(70_000), k=1).tolist()))
        return seen

    with ThreadPoolExecutor(1) as thread:
        reader = thread.submit(read)
        for label in range(1, 15):
            remote.fit("m", line(400), labels=[label] * 400, replace=True)
        done.set()
    assert reader.result() and all(len(labels) == 1 for labels in reader.result())


def test_deleted_points_leave_the_disk_by_themselves(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_QUIET", 0.1)
    monkeypatch.setattr(compaction, "_CHECKPOINT_AGE", 0.1)

    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", line(600), tags={"note": ["fitted secret"] + ["plain"] * 599})
        model.upsert([[1]], tags={"note": ["logged secret"]})
        assert holding(tmp_path, "fitted secret") and holding(tmp_path, "logged secret")
        model.delete([0, 600])
        revision = model.info().revision
        eventually(lambda: not holding(tmp_path, " secret"))
        assert model.info().revision == revision and model.info().count == 599


def test_small_writes_are_merged_and_indexed_in_the_background(client):
    model = client.fit("m", line(5000))
    for first in range(0, 3000, 100):
        model.upsert(line(100) + first)
    live = client._transport.catalog.get("m")
    eventually(
        lambda: (
            len(live.version.parts) <= 3
            and not any(p.segment.awaits_index for p in live.version.parts)
        )
    )
    assert model.neighbors([[2999]], k=2).ids.tolist() == [[2999, 7999]]
