"""Groups, order, precision, and calibration that follows a filter."""

import json
import urllib.request

import numpy as np
import pytest

import knnd
from knnd_server.insight import conformal_cache
from processes import Http


def shops(count, first, seed, each=30):
    """Each shop's rows look alike, and share an offset that nothing else predicts."""
    random = np.random.default_rng(seed)
    shop = random.integers(count, size=each * count)
    places, offsets = random.normal(size=(count, 2)), 3 * random.normal(size=count)
    points = places[shop] + 0.001 * random.normal(size=(len(shop), 2))
    table = {
        "a": points[:, 0],
        "b": points[:, 1],
        "shop": np.char.add("s", (shop + first).astype(str)),
    }
    return table, points[:, 0] + offsets[shop] + 0.1 * random.normal(size=len(shop))


def coverage(model, points, truth, **options):
    if model.classes is not None:
        sets = model.predict_set(points, **options)
        return np.mean([label in own for label, own in zip(truth, sets, strict=True)])
    low, high = model.predict_interval(points, **options)
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("named", [True, False])
def test_groups_make_every_figure_hold_for_new_groups(either, named):
    (table, truth), (asked, expected) = shops(400, 0, 0, 8), shops(1000, 500, 1, 2)
    plain = {name: table[name] for name in "ab"}
    leaky = either.fit("leaky", plain, targets=truth)
    assert leaky.evaluate().rmse < 1.5 and coverage(leaky, asked, expected) < 0.8
    given = (table, "shop") if named else (plain, table["shop"])
    model = either.fit("m", given[0], targets=truth, groups=given[1], tune=True)
    true, report, info = (
        model.evaluate(asked, targets=expected).rmse,
        model.evaluate(),
        model.info(),
    )
    assert [column.name for column in info.columns] == ["a", "b"] and info.k >= 50
    assert report.method == "unseen groups" and report.rmse == pytest.approx(true, rel=0.2)
    assert info.tuning.after == pytest.approx(true, rel=0.35)
    assert 0.8 < coverage(model, asked, expected) < 0.98
    assert model.copy("copy").evaluate().rmse == report.rmse
    one = {"where": {info.groups: "s3"}}
    assert np.isfinite(model.predict_interval(plain, 0.5, **one)).all()


def test_a_row_is_judged_on_no_row_of_its_own_group_even_after_upserts(client):
    table, truth = shops(6, 0, 0)
    model = client.fit(
        "m",
        {n: c[:90] for n, c in table.items()},
        targets=truth[:90],
        groups="shop",
        k=1,
        scale="none",
    )
    model.upsert({n: c[90:] for n, c in table.items()}, targets=truth[90:])
    points = np.column_stack([table["a"], table["b"]])
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    distances[table["shop"][:, None] == table["shop"]] = np.inf
    expected = np.sqrt(np.mean((truth[distances.argmin(axis=1)] - truth) ** 2))
    assert model.evaluate().rmse == pytest.approx(expected)


def test_order_judges_rows_on_earlier_rows_alone(client):
    day = np.random.default_rng(0).permutation(1000)
    table = {"date": np.datetime_as_string(np.datetime64("2020-01-01") + day), "x": day % 7 * 1.0}
    assert client.fit("plain", table, targets=day, k=2, ignore=["x"]).evaluate().rmse < 0.1
    model = client.fit("m", table, targets=day, order="date", k=1, ignore=["x"])
    report = model.evaluate()
    # The latest fifth, in ten periods of 20 days, each from the last day before it.
    assert (report.method, report.rows) == ("earlier rows", 201)
    assert report.mae == pytest.approx(10.5, abs=0.2) and model.info().columns[0].kind == "date"


def test_groups_and_order_together(client):
    table, truth = shops(40, 0, 0)
    day = np.random.default_rng(0).random(len(truth))
    model = client.fit("m", table, targets=truth, groups="shop", order=day, tune=True)
    report = model.evaluate()
    assert report.method == "unseen groups, earlier rows" and report.rmse > 2 and report.rows < 250


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "nope"}, "groups names 'nope'"),
        ({"order": "shop"}, "order needs numbers or dates"),
        ({"groups": [1, 2]}, "90 points but 2"),
    ],
)
def test_bad_groups_or_order_are_refused(client, options, message):
    table, truth = shops(3, 0, 0)
    with pytest.raises(knnd.InvalidInput, match=message):
        client.fit("m", table, targets=truth, **options)


def overlapping(count, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    return random.normal(size=(count, 2)) + 2.5 * np.eye(3)[labels, :2], np.array([*"abc"])[labels]


@pytest.mark.parametrize("precision", [0.9, 0.97])
def test_precision_holds_on_the_rows_that_are_answered(either, precision):
    (points, labels), (asked, truth) = overlapping(5000, 0), overlapping(6000, 1)
    model = either.fit("m", points, labels=labels, k=15)
    found, plain = model.predict(asked, precision=precision), model.predict(asked)
    assert (plain == truth).mean() < 0.87 and np.array_equal(found.data, plain)
    assert precision - 0.008 < (found == truth).mean() < precision + 0.025
    assert [model.predict(asked[[n]], precision=precision).mask[0] for n in range(20)] == [
        *found.mask[:20]
    ]
    report = model.evaluate(asked, labels=truth)
    assert (report.answered[-1], report.answered_precision[-1]) == (1, report.accuracy)
    on_curve = np.interp(1 - found.mask.mean(), report.answered, report.answered_precision)
    assert on_curve == pytest.approx((found == truth).mean(), abs=0.01)


def test_few_rows_prove_no_high_precision_and_regression_has_none(client):
    points = np.r_[0:20, 100:120][:, None]
    model = client.fit("m", points, labels=points[:, 0] > 50)
    assert model.predict(points, precision=0.97).mask.all()
    assert not model.predict([[5]], precision=0.8).mask.any()
    with pytest.raises(knnd.InvalidInput, match="below 1"):
        model.predict(points, precision=97)
    with pytest.raises(knnd.InvalidInput, match="one label for each row"):
        client.fit("r", points, targets=points[:, 0]).predict(points, precision=0.9)


def test_unsure_rows_are_null_over_http(server, remote):
    points, labels = overlapping(2000, 0)
    remote.fit("m", points, labels=labels)
    body = json.dumps({"rows": [[5, 0], [1.25, 1.25]], "precision": 0.95}).encode()
    url = f"http://{server.http_address}/v1/models/m/predict"
    with urllib.request.urlopen(
        urllib.request.Request(url, body, {"Content-Type": "application/json"})
    ) as reply:
        assert json.load(reply) == {"predictions": ["a", None]}


@pytest.fixture
def measured(monkeypatch):
    seen, real = [], conformal_cache._measure
    monkeypatch.setattr(conformal_cache, "_measure", lambda *a: seen.append(a[1]) or real(*a))
    return seen


def test_each_tenants_calibration_is_kept_and_follows_its_own_rows(client, measured):
    random, (points, _) = np.random.default_rng(0), overlapping(60_000, 0)
    tenants = np.arange(60_000) // 800
    model = client.fit(
        "m", points, labels=np.digitize(points[:, 0], [0, 1, 2]), tags={"t": tenants}
    )
    for tenant in [*range(40)] * 2:
        model.predict_set(points[:1], where={"t": tenant})
    assert len(measured) == 40

    def noisy(rows):
        clean = np.digitize(rows[:, 0], [0, 1, 2])
        return np.where(random.random(len(rows)) < 0.6, random.integers(4, size=len(rows)), clean)

    model.upsert(points[:800], labels=noisy(points[:800]), ids=np.arange(800))
    assert 0.86 < coverage(model, points[-3000:], noisy(points[-3000:]), where={"t": 0}) < 0.94
    model.predict_set(points[:1], where={"t": 1})
    assert len(measured) == 41


def test_calibration_rows_follow_the_filter_survive_a_copy_and_are_erased(tmp_path):
    random = np.random.default_rng(0)

    def rows(count, noise):
        points = random.uniform(-1, 1, (count, 1))
        return points, points[:, 0] + noise * random.normal(size=count)

    tenants = np.repeat(["calm", "wild-tenant"], 1000)
    with knnd.embedded(tmp_path) as client:
        points, truth = rows(2000, 0.1)
        model = client.fit("m", points, targets=truth, tags={"t": tenants}, tune=True)
        points, truth = rows(2000, np.repeat([0.1, 1], 1000))
        model.calibrate(points, targets=truth, tags={"t": tenants})
        copy = model.copy("copy", index="scan")
        assert copy.info().tuning == model.info().tuning and copy.info().calibration_rows == 2000
        assert model.copy("other", k=1).info().tuning is None
        client.drop("other")
    with knnd.embedded(tmp_path) as client:
        for model in map(client.model, ("m", "copy")):
            assert 0.86 < coverage(model, *rows(3000, 0.1), where={"t": "calm"}) < 0.94
            assert 0.86 < coverage(model, *rows(3000, 1), where={"t": "wild-tenant"}) < 0.94
            model.delete(np.arange(1000, 2000))
            model.compact()
            assert model.info().calibration_rows == 1000
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"wild-tenant" in p.read_bytes()]


def test_no_interval_is_negative_where_no_target_is(client):
    random = np.random.default_rng(0)
    points, prices = random.random((500, 1)), random.exponential(size=500)
    model = client.fit("m", points, targets=np.column_stack([prices, prices - 1e-3 - prices.min()]))
    low, _ = model.predict_interval(points)
    assert low[:, 0].min() == 0 and low[:, 1].min() < -0.1
    model.upsert([[0.5]], targets=[[-1, 0]])
    assert model.predict_interval(points)[0][:, 0].min() < -0.1


def test_one_group_or_one_time_is_called_leave_one_out(client):
    points = np.random.default_rng(0).normal(size=(60, 2))
    model = client.fit("m", points, targets=points[:, 0], groups=[1] * 60, order=[5] * 60)
    assert model.evaluate().method == "leave-one-out"


def test_calibration_rows_outlive_deleted_rows_of_their_date(client):
    points, days = np.random.default_rng(0).normal(size=(200, 2)), np.arange(100)
    model = client.fit("m", points[:100], targets=points[:100, 0], order=days)
    model.calibrate(points[100:], targets=points[100:, 0], tags={"order": days})
    model.delete(np.arange(50))
    model.compact()
    assert model.info().calibration_rows == 100


def test_sets_and_intervals_over_http(server, remote):
    points = np.random.default_rng(0).normal(size=(200, 2))
    signs = remote.fit("signs", points, labels=np.where(points[:, 0] > 0, "up", "down"))
    sizes, rows = remote.fit("sizes", points, targets=points[:, 0]), [[0.0, 0.1], [2.0, 0.0]]
    with Http(server.http_address) as http:
        ask = lambda name: http.post(f"{name}/predict", {"rows": rows, "coverage": 0.98})[1]  # noqa: E731
        assert ask("signs")["sets"] == signs.predict_set(rows, 0.98)
        assert np.array_equal(
            [ask("sizes")[n] for n in ("low", "high")], sizes.predict_interval(rows, 0.98)
        )
