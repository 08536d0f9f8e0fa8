"""Long work goes in pieces of bounded memory, and reserves whatever else it needs."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.ensemble import RandomForestClassifier

import knnd
from knnd.client import Client
from knnd.settings import Settings
from knnd_server import workspace
from knnd_server.insight import learners, split
from knnd_server.models.catalog import Catalog
from knnd_server.search import Points, Searcher, index_footprint
from knnd_server.search.metrics import Metric
from knnd_server.service.service import Service

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(20_000, 4))
Y = (X[:, 0] + RANDOM.normal(size=len(X)) > 0) + (X[:, 1] > 1).astype(int)
TEXTS = [" ".join(f"w{n}" for n in row) for row in RANDOM.integers(300, size=(300, 9))]


@pytest.fixture
def limited():
    """Makes an embedded client under a memory limit in MB, and gives its account too."""
    clients = []

    def make(limit):
        clients.append(Client(service := Service(Catalog(None, None, int(limit * 1e6)))))
        return clients[-1], service.memory

    yield make
    for each in clients:
        each.close()


def peak_of(work):
    """In MB. The first run loads kernels and modules."""
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def everything(client):
    """Results of each kind of work that goes in pieces."""
    twice, targets = np.vstack([X[:200], X[:20]]), X[:220, :3] ** 2
    classifier = client.fit("c", twice, labels=Y[:220], class_weights="balanced", replace=True)
    regressor = client.fit("r", twice, targets=targets, replace=True)
    tiny = client.fit("tiny", twice[[*range(9), 0]], labels=Y[:10], replace=True)
    table = {"n": X[:300, 0], "c": Y[:300].astype(str)}
    sparse = scipy.sparse.random_array((300, 50), density=0.3, rng=0).tocsr()
    found = [
        classifier.evaluate(),
        classifier.evaluate(X[300:400], labels=Y[300:400] + 1),
        regressor.evaluate(),
        tiny.evaluate(),
        classifier.suspects(),
        classifier.condense("small", replace=True).condensation,
        client.fit("tuned", twice, labels=Y[:220], tune=True, replace=True).info().tuning,
        *(client.fit("m", f, replace=True).neighbors(f) for f in (TEXTS, table, sparse)),
    ]
    return [
        *map(dataclasses.asdict, found),
        {"sets": str(classifier.predict_set(X[300:400])), "density": classifier.density(X[:9])},
        {"interval": regressor.predict_interval(X[300:400]), "novelty": regressor.novelty(X[:9])},
    ]


def test_the_size_of_a_piece_changes_no_result(client, monkeypatch):
    whole = everything(client)
    monkeypatch.setattr(workspace, "PIECE_BYTES", 4000)
    for expected, found in zip(whole, everything(client), strict=True):
        for name, value in expected.items():
            if np.asarray(value).dtype.kind == "f":
                np.testing.assert_allclose(found[name], value, 1e-12, err_msg=name)
            else:
                np.testing.assert_equal(found[name], value, err_msg=name)


def test_evaluating_many_rows_holds_one_piece_of_their_neighbours(client):
    model = client.fit("m", X, labels=Y)
    assert peak_of(lambda: model.evaluate(X[:12_000] + 0.01, labels=Y[:12_000])) < 50


def test_calibrating_many_outputs_holds_only_their_scores_and_counts_them(limited):
    client, memory = limited(60)
    model = client.fit("m", X[:600], targets=RANDOM.normal(size=(600, 1000)))
    before, ks = memory.held, iter([5, 6])
    assert peak_of(lambda: model.predict_interval(X[:1], k=next(ks))) < 50
    assert memory.held - before >= 2 * 600 * 1000 * 8
    client.drop("m")
    assert memory.used == 0


def test_one_hot_columns_are_never_all_expanded(client):
    codes = RANDOM.integers(46, size=(8, 100))[:, np.arange(60_000) % 100].astype(str)
    table = {f"c{at}": column.astype(object) for at, column in enumerate(codes)}
    table["n"] = RANDOM.random(60_000)
    assert peak_of(lambda: client.fit("m", table, replace=True)) < 60_000 * 8 * 48 * 8 / 1e6


@pytest.mark.parametrize(
    "given",
    [
        lambda: {"X": [" ".join(f"w{row}x{n}" for n in range(500)) for row in range(1000)]},
        lambda: {"X": ["a " * 2_000_000]},
        lambda: {"X": np.zeros((12_000, 1000), np.uint8), "scale": "standard"},
        lambda: {"X": np.zeros((9000, 1000), np.uint8), "index": "kdtree"},
        lambda: {"X": X[:3000], "index": "faiss-lsh", "nbits": 16_384},
    ],
    ids=["vocabulary", "one long text", "scaling", "kdtree", "rotation"],
)
def test_a_small_upload_that_would_grow_past_the_limit_is_refused(limited, given):
    client, memory = limited(30)
    with pytest.raises(knnd.Error, match="--max-memory"):
        client.fit("m", **given())
    assert memory.used == 0


def test_a_full_server_answers_ordinary_calls_and_refuses_a_huge_row(limited):
    client, memory = limited(100)
    twice = np.tile(X[:50], (100, 1))
    model = client.fit("m", twice, targets=np.ones((5000, 800)))
    plain = client.fit("plain", X, labels=Y, tags={"t": Y})
    memory.limit = memory.used
    assert model.neighbors(twice[:1], k=2).ids.tolist() == [[0, 50]]
    assert (
        len(plain.predict(X)) == len(X) and len(plain.predict_set(X[:200], where={"t": 1})) == 200
    )
    assert plain.neighbors(X[:256], k=256).ids.shape == (256, 256)
    assert len(plain.get()) == len(X) and plain.delete(range(10)) == 10
    for refused in (lambda: model.neighbors(X[:1], k=5000), lambda: model.predict_interval(X[:1])):
        with pytest.raises(knnd.Error, match="--max-memory"):
            refused()
    assert memory.reserved == 0


def test_a_refusal_that_is_kept_holds_none_of_the_calls_memory(limited):
    client, _ = limited(30)
    points = np.zeros((9000, 1000), np.uint8)
    tracemalloc.start()
    with pytest.raises(knnd.Error, match="--max-memory") as kept:
        client.fit("m", points, index="kdtree")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept.value and held < points.nbytes / 2


def test_a_model_is_not_unloaded_to_make_room_for_its_own_query(serve):
    server = serve()
    with knnd.connect(server.address) as client:
        model = client.fit("m", np.tile(X[:500], (40, 1)))
        server.service.memory.limit = server.service.memory.used
        assert model.neighbors(X[:1], k=2).ids.tolist() == [[0, 500]]
        assert server.service.catalog.peek("m")


def test_an_index_without_duplicates_is_counted(limited):
    client, memory = limited(100)
    model = client.fit("m", np.tile(X[:500], (40, 1)))
    before = memory.held
    model.neighbors(X[:1])
    assert memory.held - before > 8 * X[:500].nbytes
    client.drop("m")
    assert memory.used == 0


def test_a_51_mb_model_fits_and_loads_under_200_mb(tmp_path, serve):
    points = RANDOM.random((100_000, 128), np.float32)
    for restarted in (False, True):
        server = serve(tmp_path, max_memory=200_000_000)
        with knnd.connect(server.address) as client:
            model = client.model("m") if restarted else client.fit("m", points)
            assert model.neighbors(points[7:8], k=1).ids.item() == 7
        assert points.nbytes < server.service.memory.held < 1.5 * points.nbytes
        server.stop()


@pytest.mark.parametrize(
    ("dimensions", "metric", "index"),
    [(4, "euclidean", "scan"), (64, "euclidean", "scan"), (200, "manhattan", "scan")],
)
def test_an_index_takes_what_was_estimated(dimensions, metric, index):
    values = RANDOM.random((50_000, dimensions), np.float32)
    points, settings = Points.of(values, Metric.named(metric)), Settings(metric=metric, index=index)
    Searcher(points[:3000], settings)
    tracemalloc.start()
    searcher = Searcher(points, settings)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert searcher and held <= index_footprint(settings, points, len(points)).held <= 1.6 * held


def test_a_forest_grown_a_few_trees_at_a_time_is_the_same_forest(monkeypatch):
    monkeypatch.setattr(split, "_FOREST_BYTES", 1 << 20)
    rows = split.Split(X[:200], Y[:200], X[200:700], Y[200:700], 3, 1)
    whole = RandomForestClassifier(random_state=0).fit(rows.train, rows.answers)
    assert 1 < rows.trees_at_once < 50
    found = learners._Forest(rows).fit(rows.train, rows.answers).predict(rows.test)
    assert np.array_equal(found, whole.predict(rows.test))
