"""Kept columns, weights, updates, deletes by filter and explanations, through the library."""

import asyncio
import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import knnd
import oracle
from knnd import messages
from knnd.values import Rows, objects
from processes import Http

RANDOM = np.random.default_rng(0)
POINTS, QUERIES = RANDOM.normal(size=(600, 4)), RANDOM.normal(size=(20, 4))
LABELS = RANDOM.choice(list("abc"), 600)


def homes(count=300):
    random = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "ref": [f"h{n}" for n in range(count)],
            "area": random.normal(100, 30, count).round(1),
            "rooms": random.integers(1, 6, count),
            "town": random.choice(["Ely", "Bath", "York"], count),
            "agent": random.choice(["x", "y"], count),
            "notes": [f'é "{n}"\n' * (n % 5) or None for n in range(count)],
            "trust": random.integers(1, 4, count),
            "price": random.normal(300, 50, count),
        }
    )


def fit_homes(client, **options):
    roles = {"ids": "ref", "tags": ["agent"], "keep": ["notes"], "sample_weight": "trust"}
    return client.fit("homes", homes(), targets="price", **roles, **options)


def test_include_returns_kept_columns_tags_and_features(either):
    model, table = fit_homes(either), homes().set_index("ref")
    assert [c.name for c in model.info().columns] == ["area", "rooms", "town", "agent"]
    more = homes(320)[300:]
    model.upsert(more)
    table = pd.concat([table, more.set_index("ref")])
    names = ["notes", "agent", "area", "town"]
    for count in (1, 320):  # one message, and a stream
        found = model.neighbors(homes(320)[-count:], k=3, include=names)
        for name in names:
            wanted = table.loc[found.ids.ravel(), name].astype(object)
            assert found.columns[name].shape == (count, 3)
            assert (
                found.columns[name].ravel().tolist() == wanted.where(wanted.notna(), None).tolist()
            )
    (near,) = model.within(more[:1], 1.0, include="notes")
    assert near.columns["notes"].shape == near.ids.shape and near.ids[0] == "h300"
    none = model.neighbors(more[:2], where={"agent": "z"}, include=True)
    assert {c.shape for c in none.columns.values()} == {(2, 0)}
    with pytest.raises(knnd.InvalidInput, match=r"no column 'body' to include.*'notes'"):
        model.neighbors(more, include=["body"])
    with pytest.raises(knnd.InvalidInput, match="ask for neighbors"):
        model.predict(more, include=["notes"])


def test_kept_columns_come_back_in_their_own_types(either):
    kept = {
        "text": ["007", None, ""],
        "whole": [2**62, None, -1],
        "real": [0.1, np.nan, np.inf],
        "flag": [True, False, True],
        "day": [datetime.date(2025, 1, 31), None, datetime.date(1900, 1, 1)],
        "vector": [[1.0, 2.5], [3.0, 4.0], [5.0, 6.0]],
    }
    model = either.fit("m", [[0], [1], [3]], keep=kept)
    wanted = kept | {"day": np.array(kept["day"], "M8[us]").tolist()}
    found = model.neighbors([[0]], include=True).columns
    for columns in (model.get().kept, {name: found[name][0] for name in kept}):
        assert repr({name: c.tolist() for name, c in columns.items()}) == repr(wanted)
    assert found["points"].tolist() == [[[0], [1], [3]]]
    model.upsert([[9]], keep={"day": ["2026-02-01"], "new": [1]})
    assert model.get([3]).kept["day"] == np.datetime64("2026-02-01")
    assert model.get([0, 3]).kept["new"].tolist() == [None, 1]
    with pytest.raises(knnd.InvalidInput, match="kept column 'text' holds text values, not float"):
        model.upsert([[9]], keep={"text": [0.5]})


def test_an_update_changes_only_what_it_names(either):
    model = fit_homes(either)
    before = model.get(["h1", "h2"]).to_pandas()
    assert model.update(["h1", "h2"], targets=[1, 2]) == 2
    assert model.update("h1", tags={"agent": None, "sold": True}, keep={"photo": "a.png"}) == 1
    assert model.update(["h2"], sample_weight=7, keep={"notes": [None]}) == 1
    after = model.get(["h1", "h2"])
    assert after.targets.tolist() == [1, 2]
    assert after.sample_weight.tolist() == [before.sample_weight[0], 7]
    assert after.tags["agent"].tolist() == [None, before.agent[1]]
    assert after.kept["notes"].tolist() == [before.notes[0], None]
    assert after.kept["photo"].tolist() == ["a.png", None]
    assert after.points["area"].tolist() == before.area.tolist() and model.info().count == 300
    assert model.neighbors(homes()[5:6], where={"sold": True}).ids.tolist() == [["h1"]]

    # An overwrite likewise keeps what it does not name.
    model.upsert(homes()[2:3].drop(columns=["trust", "notes"]), keep={"photo": ["b.png"]})
    model.upsert(homes()[1:2].drop(columns=["trust", "notes"]))
    again = model.get(["h1", "h2"])
    assert again.kept["photo"].tolist() == ["a.png", "b.png"] and again.sample_weight[1] == 7


@pytest.mark.parametrize(
    ("ids", "changes", "error", "message"),
    [
        (["h1", "nope"], {"targets": 1}, knnd.NotFound, "no point with the id 'nope'"),
        (["h1", "h1"], {"targets": [1, 2]}, knnd.InvalidInput, "twice"),
        (["h1"], {}, knnd.InvalidInput, "something to change"),
        (["h1"], {"labels": "a"}, knnd.InvalidInput, "takes no labels"),
        (["h1"], {"targets": [1, 2]}, knnd.InvalidInput, "1 points but 2 targets"),
        (["h1"], {"targets": 1, "sample_weight": -1}, knnd.InvalidInput, "weight of row 0 is -1"),
        (["h1"], {"sample_weight": np.nan}, knnd.InvalidInput, "weight of row 0 is nan"),
        (["h1"], {"targets": 1, "keep": {"notes": 5}}, knnd.InvalidInput, "holds text"),
    ],
)
def test_a_refused_update_changes_nothing(client, ids, changes, error, message):
    model = fit_homes(client)
    revision = model.revision
    with pytest.raises(error, match=message):
        model.update(ids, **changes)
    assert model.info().revision == revision


def test_concurrent_updates_of_one_point_all_count(tmp_path):
    with knnd.embedded(tmp_path) as client, ThreadPoolExecutor(8) as threads:
        model = client.fit("m", POINTS, labels=LABELS)
        list(
            threads.map(lambda n: model.update(0, tags={f"t{n}": n}, keep={f"k{n}": n}), range(32))
        )
    with knnd.embedded(tmp_path) as client:
        row = client.model("m").get([0])
    assert [(row.tags[f"t{n}"][0], row.kept[f"k{n}"][0]) for n in range(32)] == [
        (n, n) for n in range(32)
    ]


def test_delete_by_filter(either):
    model = either.fit("m", POINTS, tags={"n": np.arange(600), "odd": np.arange(600) % 2 == 1})
    assert model.delete(where={"n": {"<": 10}, "odd": True}) == 5
    assert model.delete([1, 2, 11, 13], where={"odd": True}) == 2
    assert model.delete(where={"n": []}) == 0
    for empty in ({}, {"n": {}}, {"n": {}, "odd": True}, None):
        with pytest.raises(knnd.InvalidInput, match="empty"):
            model.delete(where=empty)
    with pytest.raises(knnd.InvalidInput, match="no tag 'm'"):
        model.delete(where={"m": 1})
    assert sorted(set(range(600)) - set(model.get().ids)) == [1, 3, 5, 7, 9, 11, 13]


def test_a_retried_update_or_delete_is_applied_once(tmp_path):
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", POINTS, tags={"t": np.arange(600) % 3})

        def send(rpc, request):
            return next(client._transport.call(rpc, [request]))

        def update(text):
            rows = Rows(ids=np.array([1]), kept={"k": objects([text])})
            return send(messages.UPDATE_POINTS, messages.UpdatePointsRequest("m", rows, 1, "u"))

        def delete(value):
            where = (messages.Condition("t", "in", np.array([value])),)
            return send(
                messages.DELETE_POINTS, messages.DeletePointsRequest("m", None, 0, "d", where)
            )

        assert (update("first").updated, delete(0).deleted) == (1, 200)
        model.update(1, tags={"t": 0}, keep={"k": "second"})
        assert (update("first").updated, delete(0).deleted) == (1, 200)
        assert model.get([1]).kept["k"] == ["second"]
        for reuse in (lambda: update("other"), lambda: delete(1)):
            with pytest.raises(knnd.InvalidInput, match="different request"):
                reuse()


@pytest.mark.parametrize("weights", ["uniform", "distance", "adaptive"])
def test_a_whole_weight_votes_as_that_many_copies(client, weights):
    copies, targets = RANDOM.integers(1, 5, 600), RANDOM.normal(size=600)
    given = {"k": 7, "weights": weights}
    voter = client.fit("c", POINTS[:500], labels=LABELS[:500], sample_weight=copies[:500], **given)
    voter.upsert(POINTS[500:], labels=LABELS[500:])
    copies[500:] = 1
    mean = client.fit("r", POINTS, targets=targets, sample_weight=copies, **given)
    true = oracle.distances(POINTS, QUERIES)
    results = voter.predict(QUERIES), voter.predict_proba(QUERIES), mean.predict(QUERIES)
    for row, best, label, shares, value in zip(
        true, oracle.nearest(true, 7), *results, strict=True
    ):
        spread = best.repeat(copies[best])
        among = row[spread][None], len(spread), weights
        (wanted,) = oracle.votes(among[0], LABELS[spread], *among[1:])
        assert shares == pytest.approx([wanted[c] for c in "abc"])
        assert [label] == oracle.classify(among[0], LABELS[spread], *among[1:])
        assert value == pytest.approx(oracle.regress(among[0], targets[spread], *among[1:])[0])


def test_weights_of_zero(client):
    model = client.fit("m", [[0], [1], [3]], targets=[9, 1, 5], sample_weight=[0, 1, 1])
    assert model.predict([[0]], weights="distance") == pytest.approx([2])
    assert model.predict([[0]], k=1) == [9]


def test_weights_reach_evaluation_tuning_and_calibration(client):
    truth, noisy = POINTS[:, 0] > 0, RANDOM.random(600) < 0.4
    given = {"labels": truth ^ noisy, "k": 15}
    tests = RANDOM.normal(size=(400, 4))
    plain = client.fit("plain", POINTS, **given)
    model = client.fit("m", POINTS, sample_weight=np.where(noisy, 1e-3, 1), **given)
    before, after = (
        each.evaluate(tests, labels=tests[:, 0] > 0).accuracy for each in (plain, model)
    )
    assert after == (model.predict(tests) == (tests[:, 0] > 0)).mean() > before + 0.08
    sizes = []
    for each in (plain, model):
        each.calibrate(tests, labels=tests[:, 0] > 0)
        sizes.append(sum(map(len, each.predict_set(tests, 0.9))))
    assert sizes[1] < sizes[0]
    # With only the wrong labels voting, a tuned model is nearly always wrong about the others.
    wrong = client.fit(
        "w", POINTS, labels=truth ^ noisy, sample_weight=noisy * 1.0, tune=True, k=30
    )
    assert wrong.info().tuning.after == pytest.approx(0.4, abs=0.1)


@pytest.mark.parametrize(
    "metric", ["euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming"]
)
def test_an_explanation_reproduces_the_prediction_and_the_distance(client, metric):
    power = {"euclidean": 2, "manhattan": 1, "minkowski": 3}.get(metric)
    model = fit_homes(client, metric=metric, weights="distance", p=3 if power == 3 else None)
    queries = homes(310)[300:]
    why = model.explain(queries, k=40)
    assert np.array_equal(why.predictions, model.predict(queries, k=40))
    assert why.weights.sum(axis=1) == pytest.approx(1)
    assert (why.weights * why.targets).sum(axis=1) == pytest.approx(why.predictions)
    assert sum(why.shares.values()) == pytest.approx((why.distances > 0) * 1.0)
    assert set(why.columns) == {"area", "rooms", "town", "agent", "notes"}
    other_town = why.columns["town"] != queries.town.to_numpy()[:, None]
    if power:
        gaps = np.abs(why.columns["area"] - queries.area.to_numpy()[:, None]) / homes().area.std(
            ddof=0
        )
        assert why.shares["area"] * why.distances**power == pytest.approx(gaps**power)
        assert why.shares["town"] * why.distances**power == pytest.approx(2.0 * other_town)
    if metric == "hamming":
        assert why.shares["town"] * why.distances == pytest.approx(1.0 * other_town)


def test_explanations_of_every_form(either):
    model = either.fit("m", POINTS, labels=LABELS, class_weights="balanced")
    why = model.explain(QUERIES)
    squares = (why.columns["points"] - QUERIES[:, None]) ** 2
    assert why.shares["points"] == pytest.approx(squares / squares.sum(axis=2, keepdims=True))
    votes = np.stack([(why.weights * (why.labels == c)).sum(axis=1) for c in "abc"], axis=1)
    assert votes == pytest.approx(model.predict_proba(QUERIES))
    assert model.explain(QUERIES[:0]).to_pandas().empty

    texts = ["red fox", "red hen", "blue hen"]
    why = either.fit("t", texts, labels=[1, 2, 2], k=2).explain(["red fox"])
    assert why.columns["points"].tolist() == [texts[:2]] and why.shares["points"].tolist() == [
        [0, 1]
    ]
    mixed = {"text": texts, "size": [1.0, 2.0, 4.0], "kind": ["a", "a", "b"]}
    model = either.fit("x", mixed, free_text=["text"], categorical=["kind"])
    why = model.explain({"text": ["red fox"], "size": [2.0], "kind": ["a"]})
    assert why.weights is None and why.predictions is None
    causes = {i: [n for n in mixed if why.shares[n][0, at]] for at, i in enumerate(why.ids[0])}
    assert causes == {0: ["size"], 1: ["text"], 2: list(mixed)}
    sparse = either.fit("s", scipy.sparse.csr_array(POINTS), labels=LABELS)
    assert sparse.explain(QUERIES).shares["points"] == pytest.approx(1)
    places = either.fit("p", [[10, 20], [11, 21]], metric="haversine")
    assert places.explain([[10, 21]]).shares["points"].tolist() == [[[0, 1], [1, 0]]]


def test_results_as_frames_and_in_a_notebook(client):
    model = fit_homes(client)
    model.update("h0", keep={"notes": "<script>"})
    found = model.neighbors(homes()[:50], k=2, include=["notes"])
    frame = found.to_pandas()
    assert list(frame) == ["row", "rank", "id", "distance", "target", "notes"]
    assert frame.iloc[3].tolist()[:4] == [1, 1, found.ids[1, 1], found.distances[1, 1]]
    assert "&lt;script&gt;" in found._repr_html_() and "100 lines" in found._repr_html_()
    assert {"prediction", "weight", "area_share"} < set(model.explain(homes()[:2]).to_pandas())
    voter = client.fit("m", POINTS, labels=LABELS)
    results = [
        *(each.evaluate() for each in (model, voter)),
        model.info(),
        model.get(),
        model.within(homes()[:1], 2)[0],
        voter.explain(QUERIES),
        voter.get(),
        voter.suspects(),
        voter.query(QUERIES, ["prediction", "probabilities", "set"]),
    ]
    for result in results:
        assert len(repr(result)) < 300 and len(result.to_pandas()) > 0
        assert result._repr_html_().count("<tr>") == 1 + min(len(result.to_pandas()), 20)


def test_the_async_client_keeps_merged_calls_apart(server, remote):
    remote.fit("m", POINTS, labels=LABELS, keep={"n": np.arange(600)}, tags={"t": LABELS})

    async def main():
        async with knnd.aio.connect(server.address) as client:
            model = await client.model("m")
            assert await model.update([0, 1], labels="z") == 2
            assert await model.delete(where={"t": "a"}) == (LABELS == "a").sum()
            return await asyncio.gather(*(model.explain(query[None]) for query in QUERIES))

    for why in asyncio.run(main()):
        assert why.columns["n"].tolist() == why.ids.tolist() and why.weights.shape == (1, 5)


def test_over_http(server, remote):
    fit_homes(remote)
    row = {"area": 500.0, "rooms": 9, "town": "Ely", "agent": "x"}
    with Http(server.http_address) as http:
        more = {"ref": "new", "price": 7, "notes": "hello", "trust": 4}
        assert http.post("homes/upsert", {"rows": [row | more]}) == (200, {"ids": ["new"]})
        change = {"ids": ["new"], "targets": [8], "keep": [{"photo": "a.png"}]}
        assert http.post("homes/update", change) == (200, {"updated": 1})
        assert http.post("homes/update", change | {"ids": ["old"]})[0] == 404
        _, found = http.post(
            "homes/neighbors", {"rows": [row], "k": 1, "include": ["notes", "area"]}
        )
        assert found["columns"] == {"notes": [["hello"]], "area": [[500.0]]}
        _, why = http.post("homes/explain", {"rows": [row], "k": 2})
        assert np.dot(why["weights"][0], why["targets"][0]) == pytest.approx(why["predictions"][0])
        assert why["columns"]["photo"] == [["a.png", None]] and why["shares"]["area"][0][1] > 0.5
        _, got = http.post("homes/get", {"ids": ["new"]})
        assert (got["keep"]["notes"], got["sample_weight"], got["targets"]) == (["hello"], [4], [8])
        for body in ({}, {"where": {}}, {"where": {"agent": {}}}):
            assert http.post("homes/delete", body)[0] == 400
        count = int((homes().agent == "x").sum()) + 1
        assert http.post("homes/delete", {"where": {"agent": "x"}}) == (200, {"deleted": count})


def test_a_tag_or_kept_column_in_another_letter_case_is_the_same_one(either):
    beside = {"tags": {"tenant": ["a", "a"]}, "keep": {"note": ["x", "y"]}}
    model = either.fit("m", [[0], [1]], labels=[0, 1], **beside)
    model.update(0, tags={"Tenant": "b"}, keep={"NOTE": "z"})
    model.upsert([[2]], labels=[2], tags={"TENANT": ["b"]})
    found = model.get(where={"Tenant": "b"})
    assert found.ids.tolist() == [0, 2] and list(found.tags) == ["tenant"]
    assert {name: own.tolist() for name, own in found.kept.items()} == {"note": ["z", None]}
