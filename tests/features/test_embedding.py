"""Text by meaning, through a real sentence-transformers model."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import knnd
import oracle
from knnd_server.features import embedders
from processes import Http

pytestmark = pytest.mark.xdist_group("embedding")  # so that one process loads the model
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["my card was stolen", "what is the exchange rate", "the app will not start"]
ASKED = ["a thief took my wallet", "dollars to euros?", "software crashes on launch"]
LABELS = ["theft", "currency", "bug"]


@pytest.fixture
def batches(monkeypatch):
    """The texts of each batch that the model runs from here on."""
    model, ran = embedders.embedder(MINILM), []
    run = model._run
    monkeypatch.setattr(model, "_run", lambda texts: ran.append(texts) or run(texts))
    return ran


def test_distances_are_those_of_the_models_own_vectors(client):
    model = client.fit("m", TEXTS, labels=LABELS, embed=MINILM, k=1)
    assert model.predict(ASKED).tolist() == LABELS
    from sentence_transformers import SentenceTransformer

    vectors = SentenceTransformer(MINILM).encode(TEXTS + ASKED)
    true = oracle.distances(vectors[:3], vectors[3:], "cosine")
    np.testing.assert_allclose(model.neighbors(ASKED, k=3).distances, np.sort(true), atol=1e-5)
    assert model.get().points.tolist() == TEXTS and model.info().form == "text"
    assert model.neighbors([]).ids.size == 0


def test_each_text_is_embedded_once_and_a_restart_embeds_nothing(tmp_path, batches):
    table = {"body": TEXTS * 9, "amount": [0.5] * 27, "kind": LABELS * 9}
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", table, labels="kind", embed=MINILM, tune=True)
        model.upsert({"body": ["I forgot my PIN"], "amount": [0.5], "kind": ["pin"]})
        model.calibrate({"body": ASKED, "amount": [0.5] * 3, "kind": LABELS})
    with knnd.embedded(tmp_path) as client:
        model = client.model("m")
        model.compact()
        model.evaluate()
        copy = model.copy("copy", k=1)
        assert list(copy.get().points) == ["body", "amount"]
        assert sorted(t for texts in batches for t in texts) == sorted(
            [*TEXTS, *ASKED, "I forgot my PIN"]
        )
        assert copy.predict({"body": ["cannot recall the PIN"], "amount": [0.5]}).tolist() == [
            "pin"
        ]


def test_a_server_loads_only_what_it_is_told_to(serve, tmp_path, monkeypatch):
    server = serve(tmp_path / "data", allow_embedders=(MINILM,), http_port=0)
    with knnd.connect(server.address) as client, Http(server.http_address) as http:
        client.fit("m", {"body": TEXTS}, labels=LABELS, embed=MINILM, k=1)
        for rows in (ASKED, [{"body": text} for text in ASKED]):
            assert http.post("m/predict", {"rows": rows}) == (200, {"predictions": LABELS})
        retried = {"rows": [{"body": "a new card"}], "labels": ["card"], "request_id": "once"}
        assert http.post("m/upsert", retried) == (200, {"ids": [3]})
        run = (model := embedders.embedder(MINILM))._run
        with monkeypatch.context() as patch:  # as another batch would leave its last digits
            patch.setattr(model, "_run", lambda texts: run(texts) + 1e-7)
            assert http.post("m/upsert", retried) == (200, {"ids": [3]})
        with pytest.raises(knnd.Denied, match="--allow-embedder"):
            client.fit("n", TEXTS, embed=str(tmp_path))
    server.stop()
    with knnd.connect(serve(tmp_path / "data").address) as client:
        model = client.model("m")
        assert len(model.get()) == 4
        for call in (model.upsert, model.evaluate, lambda X, labels: model.predict(X)):
            with pytest.raises(knnd.Denied, match="--allow-embedder"):
                call(ASKED, labels=LABELS)


def test_another_revision_is_refused(tmp_path, monkeypatch):
    embedders.embedder(MINILM)._model.save(str(folder := tmp_path / "embedder"))
    monkeypatch.setattr(embedders, "_loaded", {})
    with knnd.embedded(tmp_path / "data") as client:
        model = client.fit("m", {"body": TEXTS}, embed=str(folder))
        assert "revision" in model.info().columns[0].note
        with (folder / "config.json").open("a") as config:
            config.write("\n")
        embedders._loaded.clear()
        with pytest.raises(knnd.InvalidInput, match="was fitted with revision"):
            model.neighbors(ASKED)


def test_code_that_comes_with_a_model_is_not_run(tmp_path, client):
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Own", "AutoModel": "own.Own"}}'
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(knnd.InvalidInput, match="could not be downloaded or loaded"):
        client.fit("m", TEXTS, embed=str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_what_is_missing_is_named(client, monkeypatch):
    with pytest.raises(knnd.InvalidInput, match="embed needs text"):
        client.fit("m", [[1.0]], embed=MINILM)
    with pytest.raises(knnd.InvalidInput, match="free_text"):
        client.fit("m", {"x": [0.5, 1.5]}, embed=MINILM)
    find = importlib.util.find_spec
    monkeypatch.setattr(embedders, "_loaded", {})
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "sentence_transformers" else find(n)
    )
    with pytest.raises(knnd.InvalidInput, match=r"\[text\]"):
        client.fit("m", TEXTS, embed=MINILM)


def test_concurrent_queries_share_a_batch(client, batches):
    model = client.fit("m", TEXTS, labels=LABELS, embed=MINILM, k=1)
    batches.clear()
    start = threading.Barrier(12)

    def ask(number):
        start.wait()
        return model.neighbors([ASKED[number % 3]], k=1 + number).labels[0, 0]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == LABELS * 4
    assert len(batches) < 12
