"""Tuning with a guide: better votes of stored rows, with no leak of a row's own answer."""

import json
import threading

import lightgbm
import numpy as np
import pytest

import knnd
import oracle
from knnd_server.features import fitting
from knnd_server.features.guides.encoding import seen_under
from knnd_server.insight.guides import boosting
from knnd_server.insight.guides.problem import Problem

COLOURS = np.array(["red", "green", "blue", "teal", "plum"], object)


def table(count, seed=0, noise=8):
    """An answer that rests on a product, a category and a gap, among columns of noise."""
    random = np.random.default_rng(seed)
    columns = {f"x{at}": random.normal(size=count) for at in range(3 + noise)}
    colours, gaps = random.integers(5, size=count), random.random(count) < 0.15
    score = columns["x0"] * columns["x1"] + np.sin(3 * columns["x2"]) + colours % 2 + 2 * gaps
    columns |= {"colour": COLOURS[colours], "x3": np.where(gaps, np.nan, columns["x3"])}
    return columns, score + 0.3 * random.normal(size=count)


def some(columns, rows):
    return {name: column[rows] for name, column in columns.items()}


def vectors(count, classes=6, seed=0):
    """Classes differ in a few directions, and vary far more in the others."""
    fixed, random = np.random.default_rng(9), np.random.default_rng(seed)
    centres, turn = fixed.normal(size=(20, 12)), np.linalg.qr(fixed.normal(size=(300, 300)))[0]
    labels, rows = random.integers(classes, size=count), 1.5 * random.normal(size=(count, 300))
    rows[:, :12] = rows[:, :12] / 2 + centres[labels]
    return (rows @ turn).astype(np.float32), labels


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    words = (
        [*(f"w{n}" for n in random.integers(60, size=12)), f"sign{label}x{random.integers(8)}"]
        for label in labels
    )
    return [" ".join(each) for each in words], labels


def version_of(client, name="m"):
    return client._transport.catalog.get(name).version


def rmse(model, columns, truth):
    return np.sqrt(np.mean((model.predict(columns) - truth) ** 2))


@pytest.fixture(scope="module")
def guided():
    with knnd.embedded() as client:
        columns, truth = table(3000)
        yield client, client.fit("m", columns, targets=truth, tune=True)


@pytest.mark.parametrize("outputs", [1, 2, 3, -2], ids=["number", "two", "three", "two numbers"])
@pytest.mark.parametrize("count", [3, 300])
def test_trees_score_as_lightgbm_does(outputs, count):
    columns, score = table(1500, noise=1)
    codes = np.random.default_rng(0).integers(90, size=1500)
    inputs = np.column_stack([*(columns[f"x{at}"] for at in range(3)), codes]).astype(np.float32)
    score = score + codes % 3
    classes = np.digitize(score, np.quantile(score, np.arange(1, outputs) / outputs))
    answers = classes if outputs > 1 else np.column_stack([score, -score][: abs(outputs)])
    split = np.arange(1000), np.arange(1000, 1500)
    options = boosting._parameters(Problem(answers, abs(outputs), [split]), 100)
    targets = [answers] if outputs > 1 else answers.T
    boosters = [boosting._fitted(inputs, 3, own, split, options, 30) for own in targets]
    trees, asked = boosting.as_trees([boosters], 4, abs(outputs)), inputs[:count].copy()
    asked[::3, 3] = 255
    expected = np.column_stack(
        [lightgbm.Booster.predict(b, asked, raw_score=True) for b in boosters]
    )
    assert len(trees.set_columns)
    found = trees.scores(asked, 0, abs(outputs))[:, -expected.shape[1] :]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_guide_beats_column_weights_and_can_be_turned_off(guided, client):
    (columns, truth), (asked, expected) = table(3000), table(1500, seed=1)
    plain = client.fit("m", columns, targets=truth, tune=True, guide=False)
    info = guided[1].info()
    assert "trees" in info.guide and plain.info().guide == ""
    assert rmse(guided[1], asked, expected) < 0.85 * rmse(plain, asked, expected)
    assert info.tuning.after == pytest.approx(rmse(guided[1], asked, expected), rel=0.2)
    low, high = guided[1].predict_interval(asked)
    assert 0.88 < np.mean((low <= expected) & (expected <= high)) < 0.94


def test_the_prediction_is_an_exact_vote_of_stored_rows_in_any_batch(guided):
    (client, model), (asked, _) = guided, table(200, seed=1)
    asked["colour"][:5] = "unheard of"
    version, found = version_of(client), model.neighbors(asked, 7)
    encoding = version.schema.encoding
    queries, stored = encoding.encode(encoding.select(asked, 0), 0), version.parts[0].segment.points
    numbers = oracle.distances(stored.values[:, :-1], queries.values[:, :-1], encoding.metric)
    differ = queries.values[:, -1:] != stored.values[:, -1]
    power, weight = stored.metric.power, stored.metric.category_weights[0]
    true = (numbers**power + 2 * differ * weight**power) ** (1 / power)
    np.testing.assert_allclose(found.distances, np.sort(true)[:, :7], rtol=1e-9)
    np.testing.assert_allclose(model.predict(asked, k=7, weights="uniform"), found.targets.mean(1))
    assert np.array_equal(model.neighbors(some(asked, [9]), 7).distances, found.distances[[9]])


@pytest.mark.parametrize("judged", [{}, {"groups": "shop"}, {"order": "day"}], ids=str)
def test_no_rows_answer_reaches_its_own_coordinates_or_its_copies(client, judged):
    columns, truth = table(1200, noise=1)
    columns |= {"shop": np.arange(1200) % 40 * 7 % 40, "day": np.arange(1200) * 37 % 400 * 1.0}
    columns = some(columns, np.r_[0:1200, [5] * 12])
    if "groups" in judged:
        columns["shop"][1200:] = np.arange(12)
    truth = np.r_[truth, [truth[5]] * 12]
    marked = np.r_[5, 1200:1212]
    truth[marked] = 12  # thirteen rows are enough for a leaf of their own
    client.fit("m", columns, targets=truth, tune=True, **judged)
    version = version_of(client)
    encoding = version.schema.encoding
    scores = version.parts[0].segment.points.values[:, 0] / encoding.strength
    rows = version.read(marked)
    by_all = encoding.guide.coordinates(seen_under(encoding.base, rows.points, 0), None)[:, 0]
    assert scores[marked].max() < 2 and ("groups" in judged or by_all.min() > 3)


@pytest.mark.parametrize("points", [table(1500)[0], vectors(1500)[0]], ids=["table", "vectors"])
def test_every_score_on_noise_is_at_chance(client, points):
    model = client.fit(
        "m", points, labels=np.random.default_rng(3).integers(2, size=1500), tune=True
    )
    assert model.info().guide == ""
    assert abs(model.info().tuning.after - 0.5) < 0.08 and model.evaluate().accuracy < 0.56
    assert model.predict(points, precision=0.8).mask.all()


def test_vectors_get_a_linear_guide_and_new_classes_count_at_once(client):
    (points, labels), (asked, truth) = vectors(1500), vectors(600, seed=1)
    new = vectors(60, classes=1, seed=2)[0] + 10
    scores = []
    for guide in (False, True):
        model = client.fit("m", points, labels=labels, tune=True, guide=guide, replace=True, k=10)
        model.upsert(new[:10], labels=[6] * 10)
        scores.append((model.predict(asked) == truth).mean())
    assert model.info().guide == "linear" and model.info().k == 10
    assert scores[1] > scores[0] + 0.1
    assert (model.predict(new[10:]) == 6).mean() > 0.7


def test_whitening_discounts_what_varies_within_a_class(client):
    random = np.random.default_rng(0)
    labels, turn = random.integers(2, size=2400), np.linalg.qr(random.normal(size=(24, 24)))[0]
    rows = random.normal(size=(2400, 24)) * np.r_[[30] * 3, [1] * 21] + 0.6 * labels[:, None]
    model = client.fit("m", (rows @ turn)[:2000], labels=labels[:2000], tune=True, guide=False)
    assert version_of(client).schema.encoding.whitening is not None
    assert model.info().tuning.after > model.info().tuning.before + 0.05


CASES = {
    "table": lambda n, seed: (table(n, seed)[0], table(n, seed)[1] > 1),
    "array": lambda n, seed: (
        np.column_stack([table(n, seed)[0][f"x{at}"] for at in (0, 1, 2, 4, 5, 6, 7, 8)]),
        table(n, seed)[0]["x0"] * table(n, seed)[0]["x1"] > 0.2 * table(n, seed)[0]["x2"],
    ),
    "vectors": lambda n, seed: vectors(n, seed=seed),
    "whitened": lambda n, seed: (
        np.float32(np.c_[vectors(n, seed=seed)[0][:, :40] * np.geomspace(1, 50, 40), np.zeros(n)]),
        vectors(n, seed=seed)[1],
    ),
    "texts": lambda n, seed: texts(n, seed),
}


@pytest.mark.parametrize("case", CASES)
def test_a_guided_model_is_the_same_after_writes_a_restart_and_a_copy(tmp_path, case):
    (points, labels), (more, added), (asked, _) = (
        CASES[case](n, s) for s, n in enumerate((1500, 300, 40))
    )
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", points, labels=labels, tags={"n": np.arange(1500) % 3}, tune=True)
        assert model.info().guide
        model.upsert(more, labels=added, ids=np.arange(1400, 1700))
        model.delete(np.arange(100))
        before = model.neighbors(asked, where={"n": 1}), model.predict_proba(asked)
        model.copy("copy").export(tmp_path / "file")
        client.load(tmp_path / "file", "loaded")
    with knnd.embedded(tmp_path) as client:
        for name in ("m", "copy", "loaded"):
            (model := client.model(name)).compact()
            found = model.neighbors(asked, where={"n": 1})
            assert np.array_equal(found.ids, before[0].ids) and model.info().tuning
            np.testing.assert_allclose(found.distances, before[0].distances, rtol=1e-12)
            np.testing.assert_allclose(model.predict_proba(asked), before[1], rtol=1e-9)


def test_an_explanation_gives_the_guides_share_of_each_distance(guided):
    why = guided[1].explain(table(5, seed=1)[0])
    assert {"guide", "x0", "colour"} < why.shares.keys() and why.shares["guide"].min() > 0
    np.testing.assert_allclose(sum(why.shares.values()), 1)


def test_erasure_reaches_a_guides_categories(tmp_path):
    columns, truth = table(1500)
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", columns, targets=truth, tune=True)
        model.calibrate(some(columns, slice(300)), targets=truth[:300])
        model.delete(np.flatnonzero(columns["colour"] == "green"))
        asked = some(columns, columns["colour"] == "red")
        before = model.neighbors(asked)
        model.compact()
        assert model.info().guide and np.array_equal(
            model.neighbors(asked).distances, before.distances
        )
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"green" in p.read_bytes()]


@pytest.mark.parametrize("field", ["columns", "outputs"])
def test_a_guide_that_points_outside_its_arrays_is_refused(guided, field):
    encoding = version_of(guided[0]).schema.encoding
    record = json.loads(json.dumps(fitting.to_record(encoding)))
    array = record["guide"]["trees"][field]
    array["data"] = "////" + array["data"][4:]
    with pytest.raises(knnd.Damaged, match="guide"):
        fitting.from_record(record)


def test_tuning_again_swaps_in_under_traffic_and_loses_no_write(serve, tmp_path):
    (columns, truth), (asked, expected) = table(2400), table(500, seed=1)
    server = serve(tmp_path)
    with knnd.connect(server.address) as client:
        model = client.fit("m", some(columns, slice(1500)), targets=truth[:1500], weights="uniform")
        before, written, done = rmse(model, asked, expected), [1500], threading.Event()

        def traffic():
            while not done.wait(0.01) and written[0] < 2400:
                row = some(columns, [written[0]]) | {"colour": [f"new{written[0] % 7}"]}
                model.upsert(row, targets=truth[written])
                model.delete([written[0] - 1500] * (written[0] % 5 == 0))
                model.predict(row)
                written[0] += 1

        (thread := threading.Thread(target=traffic)).start()
        try:
            info = model.tune()
        finally:
            done.set()
            thread.join()
        assert info.guide and info.weights == "uniform" and info.tuning.after < info.tuning.before
        assert rmse(model, asked, expected) < 0.7 * before and written[0] > 1505
        alive = [n for n in range(written[0]) if n % 5 or n >= written[0] - 1500]
        assert model.get().ids.tolist() == alive
        found = model.neighbors(asked)
    server.stop()
    with knnd.embedded(tmp_path) as client:
        assert np.array_equal(client.model("m").neighbors(asked).distances, found.distances)
        assert client.model("m").tune(guide=False, k=3).guide == ""
        with pytest.raises(knnd.InvalidInput, match="not metric"):
            client.model("m").tune(metric="cosine")


def test_a_constant_target_gets_no_guide(client):
    model = client.fit("m", table(300)[0], targets=np.full(300, 7.0), tune=True)
    assert model.info().guide == "" and model.predict(table(2, seed=1)[0]) == pytest.approx(7)


def test_tuning_again_is_compared_with_no_tuning(client):
    columns, truth = table(400, noise=1)
    model = client.fit("m", columns, targets=truth, tune=True, guide=False)
    first = model.info().tuning
    assert model.tune().tuning.before == pytest.approx(first.before, rel=0.03)
    assert first.after < 0.95 * first.before


def test_with_no_room_for_a_guide_tuning_goes_on_without(serve, caplog):
    random = np.random.default_rng(0)
    points = random.normal(size=(9000, 2))
    labels = (points * 4).round() @ [1, 100]
    with knnd.connect(serve(max_memory=60 << 20).address) as client:
        info = client.fit("m", points, labels=labels, tune=True).info()
    assert info.guide == "" and info.tuning.after > 0.7 and "no guide" in caplog.text
