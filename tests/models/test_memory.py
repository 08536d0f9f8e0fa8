"""The memory account: what it counts, what it gives back, and more models than fit at once."""

import gc
import os
import resource
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import knnd
from knnd.values import objects
from knnd_server.features.lexicon import Lexicon
from knnd_server.models import compaction, lookup
from knnd_server.models.segment import Segment
from processes import eventually, holding, serving

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.normal(size=(10_000, 50))  # 4 MB


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_dropped_or_replaced_model_is_freed_at_once(tmp_path, serve, no_collector):
    writer, replica = serve(tmp_path), serve(tmp_path, read_only=True)
    with knnd.connect(writer.address) as client, knnd.connect(replica.address) as reader:
        for end in (lambda: client.fit("m", [[1]], replace=True), lambda: client.drop("m")):
            model = client.fit("m", POINTS[:999], labels=np.arange(999) % 3, replace=True)
            model.upsert(POINTS[:1], labels=[1])
            with pytest.raises(knnd.InvalidInput):
                model.upsert([[1]], labels=[1])
            eventually(lambda model=model: reader.model("m").revision == model.info().revision)
            for each in (model, reader.model("m")):
                each.predict_set(POINTS[:2], coverage=0.5)
            catalogs = writer.service.catalog, replica.service.catalog
            segments = [weakref.ref(c.get("m").version.parts[0].segment) for c in catalogs]
            end()
            eventually(lambda segments=segments: not any(each() for each in segments))
    eventually(lambda: writer.service.memory.used == replica.service.memory.used == 0)


def test_idle_models_make_way_and_come_back_whole(serve):
    server = serve(max_memory=2_000_000)

    def tenant(number):
        own = POINTS[number * 300 :][:300]
        model = client.fit(f"t{number}", own, k=1)
        for turn in range(4):
            assert model.upsert(own[turn : turn + 1] + 9).tolist() == [300 + turn]
            assert model.neighbors(own[: turn + 1] + 9).ids.ravel().tolist() == [
                300 + n for n in range(turn + 1)
            ]
            assert server.service.memory.held <= 2_000_000

    with knnd.connect(server.address) as client, ThreadPoolExecutor(3) as threads:
        list(threads.map(tenant, range(30)))
        assert len(server.service.catalog.loaded()) < 15
        assert [info.count for info in client.models()] == [304] * 30
        assert all(client.model(f"t{n}").get([303]).points.min() > 0 for n in range(30))


def test_many_models_need_few_descriptors(tmp_path):
    with serving(tmp_path) as server, knnd.connect(server.address) as client:
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (128, 128))
        for number in range(90):
            assert client.fit(f"m{number}", [[0]]).upsert([[1]]).tolist() == [1]
        assert len(os.listdir(f"/proc/{server.pid}/fd")) < 64
        assert client.model("m0").upsert([[2]]).tolist() == [2]


def test_a_model_past_the_limit_can_still_be_read_shrunk_and_dropped(tmp_path, serve):
    with knnd.embedded(tmp_path) as client:
        client.fit("m", POINTS, tags={"t": ["gone"] * 9000 + ["kept"] * 1000})
        client.fit("other", POINTS)
    server = serve(tmp_path, max_memory=3_000_000)
    with knnd.connect(server.address) as client:
        assert client.model("other").get([5]).ids.tolist() == [5]
        model = client.model("m")
        assert [each.name for each in server.service.catalog.loaded()] == ["m"]
        with pytest.raises(knnd.Full):
            model.upsert(POINTS[:1])
        assert model.delete(range(9000)) == 9000
        model.compact()
        assert holding(tmp_path, "gone") == []
        assert model.upsert(POINTS[:1]).tolist() == [10_000]
        assert model.neighbors(POINTS[9500:9501], k=1, where={"t": "kept"}).ids.item() == 9500
        client.drop("other")


def test_a_stalled_upload_holds_memory_only_for_what_has_arrived(serve):
    service, sent, done = (
        serve(max_memory=100_000_000).service,
        threading.Event(),
        threading.Event(),
    )

    def requests():
        yield knnd.messages.CreateModelRequest("m", knnd.Rows(POINTS[:10]), 100_000)
        sent.set()
        done.wait(30)

    with ThreadPoolExecutor(1) as thread:
        upload = thread.submit(service.call, knnd.messages.CREATE_MODEL, requests())
        assert sent.wait(30) and 0 < service.memory.used < 100_000
        done.set()
    assert isinstance(upload.exception(), knnd.InvalidInput) and service.memory.used == 0


def test_strings_vocabularies_and_calibration_rows_are_counted(client):
    memory, count = client._transport.memory, 5000
    long = [f"{n:0100}" for n in range(count)]

    def growth(work):
        before = memory.held
        work()
        return memory.held - before

    line = np.zeros((count, 1))
    plain = growth(lambda: client.fit("plain", line))
    assert growth(lambda: client.fit("ids", line, ids=long)) > plain + 140 * count
    assert growth(lambda: client.fit("tags", line, tags={"t": long})) > plain + 140 * count
    assert growth(lambda: client.fit("text", long)) > plain + 2 * 140 * count
    assert growth(lambda: client.model("plain").calibrate(line)) >= line.nbytes


def test_a_few_added_rows_do_not_rewrite_a_large_model(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_QUIET", 0.0)
    monkeypatch.setattr(compaction, "_DUTY", 0)
    with knnd.embedded(tmp_path) as client:
        model, catalog = client.fit("m", POINTS), client._transport._service.catalog
        files = set(tmp_path.rglob("*.arrow"))
        for count in (1, 300, 1):
            model.upsert(POINTS[:count])
        eventually(lambda: not catalog.compactor._watched)
        assert files < set(tmp_path.rglob("*.arrow")) and len(catalog.get("m").version.parts) == 2


def test_a_replica_follows_one_model_while_others_build_their_indexes(tmp_path, serve, monkeypatch):
    build, building, release = Segment.build_index, set(), threading.Event()

    def slowly(segment, *given, **options):
        if len(segment) > 5000 and segment.awaits_index:
            building.add(threading.current_thread())
            release.wait(60)
        build(segment, *given, **options)

    writer, replica = serve(tmp_path), serve(tmp_path, read_only=True)
    with knnd.connect(writer.address) as client, knnd.connect(replica.address) as reader:
        models = [client.fit(name, POINTS[:10]) for name in "abc"]
        followers = [reader.model(name) for name in "abc"]
        monkeypatch.setattr(Segment, "build_index", slowly)
        try:
            for model in models[:2]:
                model.upsert(POINTS)
            eventually(lambda: len(building) == 4)  # both, on the writer and on the replica
            models[2].upsert(POINTS[:1])
            eventually(lambda: followers[2].info().count == 11, seconds=20)
        finally:
            release.set()


def test_lookups_over_strings_are_built_before_a_segment_is_swapped_in(client, monkeypatch):
    names = [f"n{n}" for n in range(60_000)]
    model = client.fit("m", np.zeros((60_000, 1)), ids=names, tags={"t": names})
    model.delete(["n0"])
    model.compact()
    monkeypatch.setattr(lookup.Lookup, "__init__", None)
    assert model.get(["n7"]).ids.tolist() == model.get(where={"t": "n7"}).ids.tolist() == ["n7"]


def test_a_lookup_tells_strings_with_equal_hashes_apart(monkeypatch):
    monkeypatch.setattr(lookup, "hash", len, raising=False)
    found = lookup.Lookup(objects(["a", "bb", "c", "a", "dd"])).find(
        objects(["c", "a", "bb", "x", "xyz"])
    )
    assert found.tolist() == [2, 3, 1, -1, -1]


def test_a_lexicon_agrees_with_a_list_and_one_new_term_copies_few():
    lexicon, listed = Lexicon(), []
    for turn in range(300):
        words = RANDOM.integers(3000, size=RANDOM.choice([1, 1, 1, 200])).astype(str).tolist()
        before, lexicon = lexicon, lexicon.grown(words)
        listed += [word for word in dict.fromkeys(words) if word not in listed]
        assert before.listed() == listed[: before.size]
        if turn % 50 == 49:
            kept = np.array([at for at, word in enumerate(listed) if word and at % 7 != turn % 7])
            lexicon = lexicon.keeping(kept)
            listed = [word if at in kept else None for at, word in enumerate(listed)]
        assert lexicon.listed() == listed == Lexicon.of(listed).listed()
        assert lexicon.numbers(words).tolist() == [
            listed.index(w) if w in listed else -1 for w in words
        ]
    large = Lexicon.of(range(100_000))
    assert large.grown([-1])._older is large._older
