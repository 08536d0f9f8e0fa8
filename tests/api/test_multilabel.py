"""Several labels for a row, against scikit-learn's scores and a vote written out by hand."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import knnd
import oracle
from processes import Http, holding

RANDOM = np.random.default_rng(0)
POINTS, WEIGHTS = RANDOM.normal(size=(700, 4)), RANDOM.integers(1, 4, 700)
SETS = [
    [n for n, x in zip("abcd", row, strict=True) if x > 0.4]
    for row in POINTS + RANDOM.normal(0, 0.4, (700, 4))
]
FEW = [["a", "b"], ["c"], []]


def voted(true, sets, weights, k, weighting):
    for row, best in zip(true, oracle.nearest(true, k), strict=True):
        votes = np.multiply(oracle.weights_of(row[best], weighting), weights[best])
        yield [
            sum(v for v, at in zip(votes, best, strict=True) if c in sets[at]) / votes.sum()
            for c in "abcd"
        ]


@pytest.mark.parametrize("weighting", ["uniform", "distance"])
def test_shares_predictions_and_scores(either, weighting):
    given = {"k": 6, "weights": weighting}
    model = either.fit("m", POINTS[:400], labels=SETS[:400], sample_weight=WEIGHTS[:400], **given)
    model.upsert(POINTS[400:500], labels=SETS[400:500], sample_weight=WEIGHTS[400:500])
    queries, truth = POINTS[500:], [*SETS[500:-1], ["a", "new"]]
    shares = np.array(
        list(voted(oracle.distances(POINTS[:500], queries), SETS, WEIGHTS, 6, weighting))
    )
    assert model.info().task == "multilabel" and model.classes.tolist() == list("abcd")
    assert model.predict_proba(queries) == pytest.approx(shares)
    predicted = [
        [c for c, share in zip("abcd", row, strict=True) if share > 0.5 - 1e-12] for row in shares
    ]
    assert model.predict(queries) == predicted == model.explain(queries).predictions.tolist()
    found = model.neighbors(queries[:3])
    assert found.labels.tolist() == [[SETS[at] for at in row] for row in found.ids]
    assert model.get().labels.tolist() == SETS[:500]

    result, coder = model.evaluate(queries, labels=truth), MultiLabelBinarizer().fit(truth)
    pair = coder.transform(truth), coder.transform(predicted)
    assert result.micro_f1 == pytest.approx(f1_score(*pair, average="micro"))
    assert result.macro_f1 == pytest.approx(f1_score(*pair, average="macro"))
    assert result.accuracy == pytest.approx(accuracy_score(*pair))
    own = result.errors[result.weightings.index(weighting), result.ks.tolist().index(6)]
    assert own == pytest.approx(1 - result.micro_f1) and result.unseen_labels.tolist() == ["new"]
    assert model.evaluate().micro_f1 == pytest.approx(result.micro_f1, abs=0.1)


@pytest.mark.parametrize("sets", [FEW, [[2, 10], [3], []], [[2, 10], [3, 4], [0, 3]]])
@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_every_kind_of_input(client, frame, sets):
    table = frame({"x": [0.0, 1.5, 4.0], "topics": sets})
    named = client.fit("named", table, labels="topics", k=1)
    named.upsert(table)
    apart = client.fit("apart", [[0], [1.5], [4]], labels=table["topics"], k=1)
    assert named.predict(table) == sets == apart.predict([[0], [1.5], [4]])


@pytest.mark.parametrize(
    ("labels", "options", "wanted"),
    [
        ([{"b", "a"}, ("c", "c"), None], {}, FEW),
        (["b | a", "c", ""], {"label_separator": "|"}, FEW),
        (["['a', 'b']", '["c"]', "[]"], {"multilabel": True}, FEW),
        (["10,2", "3", None], {"label_separator": ","}, [[2, 10], [3], []]),
        ([["a"], ["b"], ["c"]], {"multilabel": True}, [["a"], ["b"], ["c"]]),
        ([["a"], ["b"], ["c"]], {}, ["a", "b", "c"]),
        ([[], [], []], {}, [[], [], []]),
    ],
)
def test_ways_to_write_them(client, labels, options, wanted):
    model = client.fit("m", np.eye(3), labels=labels, k=1, **options)
    assert list(model.predict(np.eye(3))) == wanted


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labels": [[0, 1, 1], [1, 0, 0], [0, 0, 0]]}, "matrix of 0 and 1"),
        ({"labels": [["a"], [1, 2], []]}, "mix strings and numbers"),
        ({"labels": [["a"], [0.5, 2], []]}, "row 1 must be a list"),
        ({"labels": ["a", "[b", "c"], "multilabel": True}, "row 1 must be a list"),
        ({"labels": FEW, "class_weights": "balanced"}, "one label for each row"),
        ({"targets": [1, 2, 3], "multilabel": True}, "need labels"),
    ],
)
def test_refusals(client, given, message):
    with pytest.raises(knnd.InvalidInput, match=message):
        client.fit("m", np.eye(3), **given)


def test_what_needs_one_label_says_so(client):
    model = client.fit("m", POINTS, labels=SETS)
    for call in (
        lambda: model.predict_set(POINTS),
        model.suspects,
        lambda: model.condense("small"),
        lambda: model.evaluate(baselines=True),
    ):
        with pytest.raises(knnd.InvalidInput, match=r"multilabel|one label"):
            call()
    with pytest.raises(knnd.InvalidInput, match="labels"):
        client.fit("one", np.eye(3), labels=list("abc")).upsert(np.eye(3), labels=FEW)
    assert model.novelty([[9, 9, 9, 9]]) < 0.01


def test_through_writes_tuning_erasure_a_restart_and_an_export(tmp_path):
    table = dict(zip("wxyz", POINTS.T, strict=True)) | {"noise": RANDOM.normal(size=700)}
    with knnd.embedded(tmp_path / "data") as client:
        model = client.fit("m", table, labels=SETS, tune=True)
        tuning = model.info().tuning
        assert tuning.measure == "micro F1" and tuning.after > 0.65
        model.update(0, labels=["secret", "a"])
        model.update([1, 2], labels=[["e"], []])
        model.calibrate({n: c[:2] + 1 for n, c in table.items()}, labels=[["secret", "d"], ["a"]])
        assert model.info().classes.tolist() == [*"abcde", "secret"]
        model.delete(0)
        model.compact()
        assert not holding(tmp_path, "secret")
        model.update(3, labels="f")
        model.export(tmp_path / "m.knnd")
        wanted = model.predict(table)
    with knnd.embedded(tmp_path / "data") as client:
        for again in (
            client.model("m"),
            client.load(tmp_path / "m.knnd", "l"),
            client.model("m").copy("c"),
        ):
            assert again.predict(table) == wanted and again.classes.tolist() == list("abcdef")
            assert again.get([1, 2, 3]).labels.tolist() == [["e"], [], ["f"]]


def test_over_http(server, remote):
    remote.fit("m", {"x": [0.0, 1.5, 4.0], "topics": FEW}, labels="topics", k=1)
    with Http(server.http_address) as http:
        assert http.post("m/upsert", {"rows": [{"x": 9, "topics": ["z", "y"]}]})[0] == 200
        assert http.post("m/update", {"ids": [1], "labels": [["d", "c"]]})[0] == 200
        body, wanted = {"rows": [{"x": x} for x in (1.5, 4, 9)]}, [["c", "d"], [], ["y", "z"]]
        assert http.post("m/predict", body) == (200, {"predictions": wanted})
        assert http.post("m/neighbors", body)[1]["labels"] == [[each] for each in wanted]
        assert http.post("m/explain", body)[1]["predictions"] == wanted
        assert http.post("m/get", {"ids": [1, 2, 3]})[1]["labels"] == wanted


@pytest.mark.parametrize("labels", [[["x", "y"]], {"x", "y"}])
def test_an_update_gives_one_list_to_all(client, labels):
    model = client.fit("m", [[0], [1], [2]], labels=[["a", "b"], [], ["c"]], k=1)
    model.update([0, 1], labels=labels)
    assert model.predict([[0], [1], [2]]) == [["x", "y"], ["x", "y"], ["c"]]
