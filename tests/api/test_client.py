"""The same calls, embedded and over gRPC."""

import asyncio
import socket
import threading
import time

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import awkward
import knnd
import oracle
from knnd._transport import channel

RANDOM = np.random.default_rng(0)
POINTS, QUERIES = awkward.lattice(RANDOM, 900, 6), awkward.lattice(RANDOM, 300, 6) + 0.25
NUMBERS = RANDOM.integers(4, size=900)


@pytest.mark.parametrize("weights", ["uniform", "distance", "adaptive"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_predictions_follow_the_oracle(either, metric, weights):
    true, options = oracle.distances(POINTS, QUERIES, metric), {"k": 6, "weights": weights}
    labels = np.array(["d", "b", "c", "a"])[NUMBERS]
    model = either.fit("classes", POINTS, labels=labels, metric=metric, **options)
    assert model.predict(QUERIES).tolist() == oracle.classify(true, labels, **options)
    shares = [[votes[c] for c in "abcd"] for votes in oracle.votes(true, labels, **options)]
    np.testing.assert_allclose(model.predict_proba(QUERIES), shares, 1e-12)
    assert model.classes.tolist() == list("abcd")
    for targets in (
        RANDOM.normal(size=900),
        RANDOM.normal(size=(900, 1)),
        RANDOM.normal(size=(900, 3)),
    ):
        model = either.fit(
            "numbers", POINTS, targets=targets, metric=metric, replace=True, **options
        )
        np.testing.assert_allclose(
            model.predict(QUERIES), oracle.regress(true, targets, **options), 1e-9
        )
        found = model.neighbors(QUERIES)
        assert np.array_equal(found.targets, targets[found.ids]) and found.labels is None


@pytest.mark.parametrize(
    "labels",
    [
        np.array([True, False]),
        np.array([200, 7], np.uint8),
        np.array([2**53 + 1, 2**53]),
        np.array([2**64 - 1, 0], np.uint64),
        np.array([1.5, -2], np.float32),
        np.array(["007", "é\n,"]),
        np.array(["nul\0", ""], object),
    ],
)
def test_labels_come_back_as_they_went_in(either, labels):
    model = either.fit("m", [[0], [1]], labels=labels, k=1)
    predicted = model.predict([[0], [1]])
    assert predicted.dtype == labels.dtype and predicted.tolist() == labels.tolist()
    assert model.classes.tolist() == sorted(labels.tolist())
    sides = np.arange(70_000) % 2  # enough rows for several messages
    predicted = model.predict(sides[:, None])
    assert predicted.dtype == labels.dtype and predicted.tolist() == labels[sides].tolist()
    found = model.neighbors(sides[:, None], k=2)
    assert found.labels.tolist() == labels[np.column_stack([sides, 1 - sides])].tolist()


@pytest.mark.parametrize(
    "form",
    [
        *(
            lambda x, t=t: x.astype(t)
            for t in ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", ">f8", "g", "O"]
        ),
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        pd.DataFrame,
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
    ],
)
def test_every_form_of_array(either, form):
    found = either.fit("m", form(POINTS)).neighbors(form(POINTS[:50]), k=4)
    oracle.assert_neighbors(found.ids, found.distances, oracle.distances(POINTS, POINTS[:50]), 4)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_named_columns_are_matched_by_name(either, table):
    model = either.fit("m", table({"a": [0, 10], "b": [10, 0]}), labels=pd.Series(["x", "y"]), k=1)
    assert model.predict(table({"b": [10], "extra": [1], "a": [0]})).tolist() == ["x"]
    assert model.info().scale == "standard"
    with pytest.raises(knnd.InvalidInput, match="missing column 'a'"):
        model.predict(table({"b": [10]}))
    with pytest.raises(knnd.InvalidInput, match="named columns"):
        model.predict([[0, 10]])


def test_the_life_of_a_model(either):
    model = either.fit("m", POINTS, labels=NUMBERS, k=3, index="kdtree")
    info = either.model("m").info()
    assert (info.count, info.dimensions, info.k, info.index, info.device) == (
        900,
        6,
        3,
        "kdtree",
        "cpu",
    )
    with pytest.raises(knnd.AlreadyExists):
        either.fit("m", POINTS)
    either.fit("M", POINTS[:5])
    assert [(each.name, each.count) for each in either.models()] == [("M", 5), ("m", 900)]
    with pytest.raises(knnd.InvalidInput, match="search model gives no prediction"):
        either.model("M").predict(QUERIES)
    either.fit("m", POINTS, labels=NUMBERS + 10, replace=True)
    assert model.predict(QUERIES).min() == 10 and model.classes.tolist() == [10, 11, 12, 13]
    either.drop("m")
    for call in (model.info, lambda: model.predict(QUERIES), lambda: either.drop("m")):
        with pytest.raises(knnd.NotFound, match="'m'"):
            call()


def test_the_model_and_the_caller_share_no_memory(client):
    points, targets = POINTS.copy(), NUMBERS.astype(float)
    model = client.fit("m", points, targets=targets)
    expected = model.predict(QUERIES)
    points[:], targets[:] = 0, 0
    model.get([0]).points[:] = 99
    assert np.array_equal(model.predict(QUERIES), expected)


def test_chunking_changes_nothing(remote, monkeypatch):
    ids = [f"point {n}" for n in range(900)]
    whole = remote.fit("whole", POINTS, labels=NUMBERS, ids=ids).neighbors(QUERIES)
    monkeypatch.setattr(channel, "_CHUNK_BYTES", 1000)
    parts = remote.fit("parts", POINTS, labels=NUMBERS, ids=ids).neighbors(QUERIES)
    for field in ("ids", "distances", "labels"):
        assert np.array_equal(getattr(whole, field), getattr(parts, field))


def test_the_async_twin(server, remote):
    async def work():
        async with knnd.aio.connect(server.address) as client:
            model = await client.fit("m", POINTS, labels=NUMBERS)
            rows = await asyncio.gather(*(model.predict(query[None]) for query in QUERIES[:20]))
            with pytest.raises(knnd.NotFound):
                await client.model("absent")
            with pytest.raises(knnd.InvalidInput, match="6 columns"):
                await model.predict(np.ones((1000, 2)))
            return np.concatenate(rows), await model.predict(QUERIES), await model.info()

    rows, batch, info = asyncio.run(work())
    assert batch.tolist() == remote.model("m").predict(QUERIES).tolist()
    assert rows.tolist() == batch[:20].tolist() and info.count == 900


def test_no_server_and_a_silent_one():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with knnd.connect(address, timeout=0.3) as client, pytest.raises(knnd.DeadlineExceeded):
            client.models()
    with knnd.connect(address, retries=1) as client, pytest.raises(knnd.Unavailable, match=address):
        client.models()


def test_a_proxy_variable_does_not_capture_the_connection(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        with knnd.connect(server.address, timeout=5) as client:
            assert client.models() == []


def test_the_client_waits_for_a_server_that_is_starting(serve):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    starter = threading.Thread(target=lambda: (time.sleep(0.2), serve(port=port)))
    starter.start()
    with knnd.connect(f"127.0.0.1:{port}", retries=8) as client:
        assert client.models() == []
    starter.join()


def test_a_closed_client_says_so(client):
    model = client.fit("m", POINTS)
    client.close()
    with pytest.raises(knnd.Unavailable, match="closed"):
        model.info()
