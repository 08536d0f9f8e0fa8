import math

import numpy as np
import pytest
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer

import knnd
import oracle
from knnd_server.features.text import words_of

SPAM = ["money, money, money", "free money for free gambling fun", "gambling for fun"]
HAM = ["machine learning for fun, fun, fun", "free machine learning"]


def test_spam_by_word_counts(either):
    model = either.fit(
        "m", SPAM + HAM, labels=["spam"] * 3 + ["ham"] * 2, text="counts", metric="euclidean"
    )
    query = ["machine learning for free"]
    found = model.neighbors(query)
    assert found.distances[0, found.ids[0].argsort()].tolist() == [
        math.sqrt(n) for n in (13, 6, 5, 10, 1)
    ]
    assert [model.predict(query, k=k).item() for k in (1, 3)] == ["ham", "spam"]


@pytest.mark.parametrize("text", ["tfidf", "binary"])
def test_cosine_on_words_equals_scikit_learns_vectors(client, text):
    random = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in random.zipf(1.4, 8) % 400) for _ in range(860)]
    options = {"sublinear_tf": True} if text == "tfidf" else {"binary": True, "use_idf": False}
    vectors = TfidfVectorizer(**options).fit(texts[:800]).transform(texts).toarray()
    found = client.fit("m", texts[:800], text=text).neighbors(texts[790:])
    oracle.assert_neighbors(
        found.ids,
        found.distances,
        oracle.distances(vectors[:800], vectors[790:], "cosine"),
        5,
        noise=1e-14,
    )
    assert (found.distances[:10, 0] == 0).all()


@pytest.mark.parametrize("filler", [0, 400])
def test_unknown_words_then_known_ones(tmp_path, filler):
    with knnd.embedded(tmp_path) as client:
        model = client.fit(
            "m", {"Message": HAM + [""] + SPAM[:1] * filler}, labels=[0, 1, 2] + [3] * filler, k=2
        )
        found = model.neighbors(["zebra", "", None, "MACHINE"])
        assert found.ids[:3].tolist() == [[0, 1]] * 3 and (found.distances[:3] == 1).all()
        assert found.distances[3, 0] < 1
        model.upsert(["a zebra"], labels=[9])
    with knnd.embedded(tmp_path) as client:
        assert client.model("m").predict({"message": ["Zebra!"]}, k=1).tolist() == [9]


def test_words_in_other_scripts():
    assert words_of("Straße, CAFE\u0301! नमस्ते 東京") == ["strasse", "café", "नमस्ते", "東", "京"]


def test_a_table_of_ids_and_text_is_read_as_text(client):
    table = {"id": list(range(60)), "review": [f"review number {n}" for n in range(60)]}
    assert client.fit("m", table).info().form == "text"


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev", "hamming"])
def test_sparse_matrices(either, metric):
    random = np.random.default_rng(0)
    dense = np.where(random.random((740, 60)) < 0.1, random.integers(-3, 4, (740, 60)), 0)
    dense[:, 0] |= ~dense.any(axis=1)
    model = either.fit("m", scipy.sparse.coo_array(dense[:600]), metric=metric)
    model.upsert(scipy.sparse.csc_matrix(dense[600:700]))
    model.delete(range(50))
    true, allowed = oracle.distances(dense[:700], dense[700:], metric), np.arange(700) >= 50
    for queries in (scipy.sparse.csr_array(dense[700:]), dense[700:]):
        found = model.neighbors(queries)
        oracle.assert_neighbors(found.ids, found.distances, true, 5, allowed, noise=1e-15)


def test_a_very_wide_sparse_matrix_survives_a_restart(tmp_path):
    matrix = scipy.sparse.csr_array(([1.0, 2.0], [5, 2**40], [0, 1, 2]), shape=(2, 2**41))
    with knnd.embedded(tmp_path) as client:
        client.fit("m", matrix)
    with knnd.embedded(tmp_path) as client:
        assert client.model("m").neighbors(matrix).distances.tolist() == [[0, math.sqrt(5)]] * 2
