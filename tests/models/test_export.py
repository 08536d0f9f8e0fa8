"""A model as one file: it comes back the same, and a bad file changes nothing."""

import asyncio
import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import knnd
from knnd._transport import wire
from knnd.v1 import data_pb2
from knnd.values import Rows
from knnd_server.service import exporting
from knnd_server.storage.frames import framed, unframed

RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.normal(size=(400, 3))
WORDS = RANDOM.choice(["red", "green", "blue", "grey"], (400, 3))
TEXTS = [" ".join(row) for row in WORDS]
FORMS = {
    "array": NUMBERS.astype(np.float32),
    "sparse": scipy.sparse.csr_array(NUMBERS.round()),
    "text": np.array(TEXTS),
    "table": np.rec.fromarrays(
        [NUMBERS[:, 0], WORDS[:, 0], np.datetime64("2020-01-01") + RANDOM.integers(900, size=400)],
        names="size,colour,day",
    ),
}
TARGETS = NUMBERS.sum(axis=1)


def fitted(client, form="table", **options):
    points = FORMS[form]
    beside = {"tags": {"t": np.arange(200) % 3}, "keep": {"note": TEXTS[:200]}}
    model = client.fit("m", points[:200], targets=TARGETS[:200], **beside, **options)
    model.upsert(points[200:300], targets=TARGETS[200:300], sample_weight=np.arange(100))
    model.delete([0, 299])
    model.calibrate(points[300:], targets=TARGETS[300:])
    return model


def answers(model, form="table"):
    queries = FORMS[form][:30]
    why = model.explain(queries, where={"t": [0, 1]}).to_pandas().to_csv()
    intervals = np.array(model.predict_interval(queries)).tolist()
    return why, intervals, model.get().to_pandas().to_csv(), model.info().settings


@pytest.mark.parametrize("form", FORMS)
def test_a_model_comes_back_the_same(either, tmp_path, form, monkeypatch):
    monkeypatch.setattr(exporting, "_FRAME_BYTES", 5000)
    model = fitted(either, form, tune=form == "table")
    model.export(tmp_path / "m.knnd")
    model.compact()
    assert answers(either.load(tmp_path / "m.knnd", "again"), form) == answers(model, form)
    with knnd.embedded(tmp_path / "other") as other:
        other.load(tmp_path / "m.knnd")
    with knnd.embedded(tmp_path / "other") as other:
        loaded = other.model("m")
        assert answers(loaded, form) == answers(model, form)
        assert loaded.info().tuning == model.info().tuning
        assert loaded.upsert(FORMS[form][:1], targets=[0]) == [300]  # 299 is not handed out again
        with pytest.raises(knnd.AlreadyExists):
            other.load(tmp_path / "m.knnd")
        assert other.load(tmp_path / "m.knnd", replace=True, k=2).info().k == 2


def test_the_async_client_moves_a_large_model(server, remote, tmp_path):
    points = RANDOM.normal(size=(20_000, 32))
    remote.fit("m", points, keep={"n": [f"{n:>100}" for n in range(20_000)]})

    async def main():
        async with knnd.aio.connect(server.address) as client:
            await (await client.model("m")).export(tmp_path / "m.knnd")
            return await (await client.load(tmp_path / "m.knnd", "again")).get()

    rows = asyncio.run(main())
    assert np.array_equal(rows.points, points) and rows.kept["n"][-1].strip() == "19999"


def test_deleted_rows_are_not_exported(client, tmp_path):
    model = client.fit(
        "m", ["a secret", "plain"], labels=["secret", "x"], keep={"k": ["secret", ""]}
    )
    model.calibrate(["a secret", "plain"], labels=["secret", "x"])
    model.delete([0])
    model.export(tmp_path / "m.knnd")
    assert b"secret" not in (data := (tmp_path / "m.knnd").read_bytes()) and b"plain" in data


@pytest.mark.parametrize("how", ["copy", "load"])
def test_promotion_under_traffic(remote, tmp_path, how):
    live, new = (remote.fit(name, NUMBERS, labels=[name] * 400) for name in ("prod", "new"))
    new.export(tmp_path / "new.knnd")
    done = threading.Event()

    def ask():
        seen = []
        while not done.is_set():
            seen.append(live.predict(NUMBERS[:1]).item())
        return [*seen, live.predict(NUMBERS[:1]).item()]

    with ThreadPoolExecutor(2) as threads:
        asking = [threads.submit(ask) for _ in range(2)]
        try:
            if how == "copy":
                new.copy("prod", replace=True)
            else:
                remote.load(tmp_path / "new.knnd", "prod", replace=True)
        finally:
            done.set()
    for seen in (each.result() for each in asking):
        assert seen == sorted(seen, reverse=True) and seen[-1] == "new"


@pytest.fixture
def refused(serve, tmp_path):
    """Loads some bytes over a model, on a small server. Returns the error, or None."""
    with knnd.connect(serve(tmp_path / "data", max_memory=200 << 20).address, retries=0) as client:
        fitted(client).export(tmp_path / "good.knnd")

        def load(data):
            before = client.model("m").revision, set(tmp_path.glob("data/models/[!.]*"))
            (tmp_path / "bad.knnd").write_bytes(data)
            try:
                client.load(tmp_path / "bad.knnd", "m", replace=True)
            except (knnd.Damaged, knnd.InvalidInput, knnd.Full, knnd.Denied) as error:
                after = client.model("m").revision, set(tmp_path.glob("data/models/[!.]*"))
                assert after[0] == before[0] and after[1] <= before[1]
                return error
            assert len(client.models()) == 1
            return None

        load.good, load.client = (tmp_path / "good.knnd").read_bytes(), client
        load.frames = list(unframed([load.good], lambda _: None))
        yield load


def test_a_damaged_file_is_refused(refused):
    good = refused.good
    for at in [*range(30), *RANDOM.integers(len(good), size=20), len(good) - 1]:
        assert type(refused(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])) is knnd.Damaged
        assert type(refused(good[:at])) is knnd.Damaged
    assert "past its end" in str(refused(good + b"\0"))
    assert "not a model" in str(refused(b"a,b\n1,2\n"))


def places(record, path=()):
    yield path
    if isinstance(record, dict | list):
        for key in record if isinstance(record, dict) else range(min(len(record), 3)):
            yield from places(record[key], (*path, key))


def test_a_file_with_right_checksums_and_wrong_contents(refused, tmp_path):
    header, *rest = refused.frames
    record = json.loads(header)

    def changed(path, value):
        own = inner = copy.deepcopy(record)
        for key in path[:-1]:
            inner = inner[key]
        inner[path[-1]] = value
        return b"".join(framed([json.dumps(own).encode(), *rest]))

    assert "upgrade knnd" in str(refused(changed(["format"], 2)))
    smuggled = {"kind": "text", "name": "colour", "embedder": "/some/folder", "width": 2}
    assert "its embedder" in str(refused(changed(["schema", "encoding", "plans", 1], smuggled)))
    assert type(refused(changed(["schema", "settings", "embed"], "/some/folder"))) is knnd.Denied
    (tmp_path / "named.knnd").write_bytes(changed(["name"], "../../outside"))
    with pytest.raises(knnd.InvalidInput, match="model name"):
        refused.client.load(tmp_path / "named.knnd")
    # Any value in any place is refused, or gives a model that answers without an internal error.
    values = [None, -1, 10**12, "../x", [], {"a": 1}, float("nan")]
    for at, path in enumerate(list(places(record))[1:]):
        if refused(changed(path, values[at % len(values)])) is None:
            try:
                refused.client.model("m").explain(FORMS["table"][:2])
            except knnd.Error as error:
                assert type(error) is not knnd.Error, path

    def with_rows(rows):
        wire.write(rows, message := data_pb2.Rows())
        return b"".join(framed([header, message.SerializeToString()]))

    assert refused(with_rows(Rows(np.empty((2**31 - 1, 0)))))
    assert refused(with_rows(Rows(NUMBERS[:298], targets=TARGETS[:298], ids=np.arange(298))))
    assert refused(b"".join(framed([header])))
    assert "--max-memory" in str(refused(b"".join(framed([b"[" * 2_000_000]))))
