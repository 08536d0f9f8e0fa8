"""Vector and text columns, alone and beside others."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

import knnd
import oracle
from processes import Http

VECTORS = np.random.default_rng(0).normal(size=(340, 24)).astype(np.float32) * 50
PRINTED = [str(row) for row in VECTORS.tolist()]
ALONE = {
    "Series of arrays": lambda: pd.Series(list(VECTORS)),
    "Series of strings": lambda: pd.Series(PRINTED),
    "Polars list Series": lambda: pl.Series(VECTORS.tolist()),
    "Polars arrays": lambda: pl.DataFrame({"e": VECTORS}),
    "Polars lists": lambda: pl.DataFrame({"e": VECTORS.tolist()}),
    "pandas lists": lambda: pd.DataFrame({"e": VECTORS.tolist()}),
    "Arrow": lambda: pa.table({"e": VECTORS.tolist()}),
    "records": lambda: [{"e": row} for row in VECTORS.tolist()],
    "strings beside ids": lambda: {"id": np.arange(340), "e": PRINTED},
}


def mixed(count, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "size": random.normal(1000, 200, count),
            "colour": random.choice(["red", "green", "blue"], count),
            "e": list(random.normal(3, 7, (count, 6))),
            "note": [" ".join(f"w{n}" for n in random.zipf(1.3, 6) % 90) for _ in range(count)],
        }
    )


@pytest.mark.parametrize("form", ALONE)
def test_a_lone_vector_column_is_the_array(either, form):
    model, true = either.fit("m", ALONE[form]()), oracle.distances(VECTORS, VECTORS, "euclidean")
    for asked in (
        VECTORS,
        *(ALONE[name]() for name in (form, "Polars arrays", "Series of strings")),
    ):
        found = model.neighbors(asked)
        oracle.assert_neighbors(found.ids, found.distances, true, 5)


@pytest.mark.parametrize("with_text", [False, True])
@pytest.mark.parametrize(("metric", "power"), [("euclidean", 2), ("manhattan", 1)])
def test_blocks_equal_the_oracle_through_writes_and_a_restart(tmp_path, metric, power, with_text):
    both = mixed(760, 0).drop(columns=[] if with_text else ["note"])
    both.loc[600:, "colour"] = both["colour"][600:].replace("blue", "pink")
    vectors = np.stack(both["e"])
    blocks = [
        (both[["size"]] - both["size"][:600].mean()) / both["size"][:600].std(ddof=0),
        pd.get_dummies(both["colour"]),
        vectors / np.linalg.norm(vectors[:600].std(axis=0), power),
    ]
    if with_text:
        words = TfidfVectorizer(sublinear_tf=True, norm=None).fit(both["note"][:600])
        blocks.append(normalize(words.transform(both["note"]), f"l{power}").toarray())
    coded = np.hstack(blocks).astype(np.float64)
    true, allowed = oracle.distances(coded[:700], coded[700:], metric), np.arange(700) % 2 == 1
    allowed[:100] = False

    def check(model):
        found = model.neighbors(both[700:], where={"odd": True})
        oracle.assert_neighbors(found.ids, found.distances, true, 5, allowed, noise=1e-13)

    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", both[:600], metric=metric, tags={"odd": np.arange(600) % 2 == 1})
        model.upsert(both[600:700], tags={"odd": np.arange(100) % 2 == 1})
        model.delete(range(100))
        check(model)
        check(model.copy("copy"))
    with knnd.embedded(tmp_path) as client:
        check(model := client.model("m"))
        model.compact()
        check(model)
        np.testing.assert_array_equal(model.get([650]).points["e"], vectors[[650]])


def test_a_missing_vector_takes_the_mean_and_a_short_one_is_refused(either):
    model = either.fit("m", {"e": [[0, 0], None, [2, 4]], "x": [0.5] * 3}, scale="none")
    for asked in ([None], [[1, 2]], ["[1. 2.]"]):
        assert model.neighbors({"e": asked, "x": [0.5]}).distances[0] == pytest.approx(
            [0, 5**0.5, 5**0.5]
        )
    with pytest.raises(knnd.InvalidInput, match="lists of 2 numbers"):
        model.neighbors({"e": [[1, 2, 3]], "x": [0.5]})
    with pytest.raises(knnd.InvalidInput, match="all of one length, but row 1"):
        either.fit("n", {"e": [[0, 0], [1, 2, 3]], "x": [0.5] * 2})
    with pytest.raises(knnd.InvalidInput, match="NaN at row 0, column 'e'"):
        model.neighbors({"e": [[1, np.nan]], "x": [0.5]})


def test_blocks_over_http(server, remote):
    table = mixed(80, 0)
    remote.fit("m", table)
    with Http(server.http_address) as http:
        (row,) = http.post("m/get", {"ids": [7]})[1]["rows"]
        assert row["e"] == table["e"][7].tolist()
        assert http.post("m/neighbors", {"rows": [row], "k": 1})[1] == {
            "ids": [[7]],
            "distances": [[0]],
        }


def topics(count, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(8, size=count)
    words = [
        [*(20 * n + random.integers(20, size=3)), *random.integers(160, size=3)] for n in labels
    ]
    texts = [" ".join(f"w{n}" for n in own) for own in words]
    return {"text": texts, "noise": random.normal(size=count), "topic": labels}


def test_text_counts_beside_noise_and_tuning_weighs_it(client):
    stored, asked = topics(900, 0), topics(300, 1)
    plain = client.fit("m", stored, labels="topic").evaluate(asked).accuracy
    tuned = client.fit("n", stored, labels="topic", tune=True)
    weights = {column.name: column.weight for column in tuned.info().columns}
    assert tuned.evaluate(asked).accuracy > plain > 0.6
    assert weights["noise"] < weights["text"] / 4


@pytest.mark.parametrize("cell", ["see above", 3.0])
def test_a_stray_cell_leaves_a_text_model_as_it_was(client, cell):
    texts = topics(100, 0)["text"]
    with pytest.warns(knnd.DataWarning, match="empty but for one cell"):
        model = client.fit("m", {"text": texts, "Unnamed: 2": [None] * 99 + [cell]})
    assert (model.neighbors(texts).ids == client.fit("n", texts).neighbors(texts).ids).all()


def test_a_row_with_no_text_is_not_everyones_neighbour(client):
    table = {"text": ["red fox", None, "blue owl and a wren"], "x": [0.5] * 3}
    model = client.fit("m", table, free_text="text")
    assert model.neighbors({"text": ["wren", None], "x": [0.5] * 2}, k=1).ids.tolist() == [[2], [1]]


def test_a_deleted_rows_words_are_erased(tmp_path):
    table = mixed(80, 0)
    table.loc[3, ["note", "colour"]] = "card 4111111111111111", "ultraviolet"
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", table)
        before = model.neighbors(table[4:], k=1)
        model.delete([3])
        model.compact()
        assert (model.neighbors(table[4:], k=1).ids == before.ids).all()
    held = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"4111111111111111" not in held and b"ultraviolet" not in held and b"green" in held


def test_an_index_that_cannot_serve_words_says_so(client):
    with pytest.warns(knnd.DataWarning, match="'note' is left out"):
        assert client.fit("m", mixed(80, 0), index="kdtree").info().index == "kdtree"
