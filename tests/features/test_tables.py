import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import awkward
import knnd
import oracle

METRICS = [
    ("euclidean", 2),
    ("manhattan", 2),
    ("cosine", 2),
    ("chebyshev", 2),
    ("minkowski", 3),
    ("minkowski", 1.5),
]


def mixed_table(count, seed, kinds):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "size": np.where(random.random(count) < 0.1, np.nan, random.normal(1000, 200, count)),
            "colour": random.choice(np.array(["red", "green", "NA", None]), count),
            "age": random.integers(90, size=count),
            "shop": [f"shop {n}" for n in random.integers(kinds, size=count)],
        }
    )


def kinds(model):
    return {column.name: column.kind for column in model.info().columns}


@pytest.mark.parametrize("index", ["auto", "kdtree", "faiss-flat", "torch"])
@pytest.mark.parametrize(("metric", "p"), METRICS)
def test_categories_are_as_far_apart_as_one_hot_codes(client, metric, p, index):
    stored, asked = mixed_table(900, 0, kinds=150), mixed_table(60, 1, kinds=200)
    options = {
        "metric": metric,
        "p": p if metric == "minkowski" else None,
        "index": index,
        "scale": "standard",
    }
    if index in ("faiss-flat", "torch") and metric in ("chebyshev", "minkowski"):
        with pytest.raises(knnd.InvalidInput, match="use auto, scan, kdtree"):
            client.fit("m", stored, **options)
        return
    found = client.fit("m", stored, **options).neighbors(asked, k=6)
    both = pd.concat([stored, asked])
    numbers = both[["size", "age"]].fillna(stored["size"].mean())
    numbers = (numbers - numbers[:900].mean()) / numbers[:900].std(ddof=0)
    coded = np.hstack([numbers, pd.get_dummies(both[["colour", "shop"]], dummy_na=True)])
    oracle.assert_neighbors(
        found.ids,
        found.distances,
        oracle.distances(coded[:900], coded[900:], metric, p),
        6,
        noise=1e-13,
    )


@pytest.mark.parametrize("index", ["scan", "kdtree"])
@pytest.mark.parametrize(
    ("metric", "p"),
    [("chebyshev", 2), ("minkowski", 3), ("minkowski", 1.3), ("minkowski", 60), ("hamming", 2)],
)
def test_the_other_metrics_equal_the_oracle(client, metric, p, index):
    for seed, shape in enumerate(list(awkward.SHAPES) * awkward.EFFORT):
        points, queries, k, _ = awkward.example(shape, seed, largest=600)
        options = {
            "p": p if metric == "minkowski" else None,
            "index": "auto" if metric == "hamming" else index,
        }
        found = client.fit("m", points, metric=metric, replace=True, **options).neighbors(
            queries[:9], k
        )
        true = oracle.distances(points, queries[:9], metric, p)
        np.testing.assert_allclose(found.distances, np.sort(true)[:, :k], 1e-12)
        np.testing.assert_allclose(found.distances, np.take_along_axis(true, found.ids, 1), 1e-12)


@pytest.mark.parametrize("index", ["auto", "scan", "faiss-flat", "torch"])
def test_haversine(client, index):
    places = np.random.default_rng(0).uniform([-90, -180], [90, 180], (2050, 2))
    places[-3:] = [[90, 0], [0, 179.99], [0, -180]]
    found = client.fit("m", places[:2000], metric="haversine", index=index).neighbors(places[2000:])
    oracle.assert_neighbors(
        found.ids,
        found.distances,
        oracle.distances(places[:2000], places[2000:], "haversine"),
        5,
        noise=1e-9,
    )


def test_haversine_finds_its_columns_by_name(either):
    model = either.fit(
        "m", {"city": ["Paris"], "Longitude": [2.3522], "lat": [48.8566]}, metric="haversine"
    )
    assert model.neighbors(
        {"lat": [51.5074], "longitude": [-0.1278]}
    ).distances.item() == pytest.approx(343.6, abs=0.1)
    with pytest.raises(knnd.InvalidInput, match="latitude of 120"):
        model.neighbors({"lat": [120], "Longitude": [0]})


def test_hamming_on_strings(either):
    stored = [("red", "small", "round"), ("blue", "large", "flat"), ("red", "large", "round")]
    found = either.fit("m", stored, metric="hamming").neighbors([("red", "large", "round")])
    assert (found.ids.tolist(), found.distances.tolist()) == ([[2, 0, 1]], [[0, 1, 2]])


def test_distances_among_earlier_points_never_change(tmp_path):
    stored = mixed_table(400, 0, kinds=5)

    def distances(model):
        return model.neighbors(stored[:50], where={"early": True}).distances.tolist()

    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", stored, tags={"early": [True] * 400})
        before = distances(model)
        model.upsert(mixed_table(300, 1, kinds=90).assign(size=1e9))
        assert distances(model) == before
        model.compact()
        assert distances(model) == before
    with knnd.embedded(tmp_path) as client:
        assert distances(client.model("m")) == before
        assert client.model("m").get([3]).points["shop"].tolist() == [stored["shop"][3]]


@pytest.mark.parametrize(
    ("scale", "unit"),
    [("none", 1), ("minmax", 100), ("robust", 2), ("standard", np.std([0, 1, 2, 3, 100]))],
)
def test_scales(client, scale, unit):
    for points, query in (
        ({"x": [0, 1, 2, 3, 100]}, {"x": [-1]}),
        ([[0], [1], [2], [3], [100]], [[-1]]),
    ):
        model = client.fit("m", points, scale=scale, replace=True)
        assert model.neighbors(query, k=1).distances.item() == pytest.approx(1 / unit)


def test_what_each_column_is_taken_for(either):
    rows = range(60)
    table = {
        "PassengerId": [1000 + 7 * n for n in rows],
        "code": [f"X{n}" for n in rows],
        "comment": [f"a remark about {n}" for n in rows],
        "zip": [10001 + n % 3 for n in rows],
        "when": [f"{n % 28 + 1}/03/2026" for n in rows],
        "blank": [None] * 60,
        "kind": ["a", "b"] * 30,
        "height": [150 + n * 0.5 for n in rows],
    }
    expected = dict.fromkeys(table, "ignored") | {
        "comment": "text",
        "zip": "number",
        "when": "date",
        "kind": "category",
        "height": "number",
    }
    assert kinds(either.fit("m", table)) == expected
    model = either.fit(
        "n", table, categorical=["zip", "CODE"], numeric="PassengerId", ignore=["height"]
    )
    assert kinds(model) == expected | {
        "zip": "category",
        "code": "category",
        "PassengerId": "number",
        "height": "ignored",
    }
    assert (
        model.neighbors(table | {"zip": [float(z) for z in table["zip"]]}, k=1).distances.max() == 0
    )


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_dates_and_gaps_in_every_kind_of_table(either, form):
    days = [datetime.datetime(2026, 1, 1), datetime.datetime(2026, 1, 11), None]
    model = either.fit(
        "m", form({"day": days, "n": [1, None, 1], "flag": [True, None, True]}), scale="none"
    )
    found = model.neighbors({"day": ["2026-01-02T12:00:00"], "n": [None], "flag": [True]})
    assert found.ids.tolist() == [[0, 2, 1]]
    assert found.distances[0] == pytest.approx([1.5, 3.5, np.hypot(8.5, 2**0.5)])


def test_ambiguous_dates_are_refused_until_their_form_is_named(client):
    table = {"day": ["01/02/2026", "03/02/2026"]}
    with pytest.raises(knnd.InvalidInput, match="date_format"):
        client.fit("m", table)
    model = client.fit("m", table, date_format="%d/%m/%Y", scale="none")
    assert model.neighbors(table).distances.max() == 2
    with pytest.raises(knnd.InvalidInput, match="row 0 has 'soon'"):
        model.neighbors({"day": ["soon"]})


def test_thousands_of_categories_stay_small(client):
    shops = [f"shop {n % 8000}" for n in range(24_000)]
    model = client.fit("m", {"shop": shops, "x": np.arange(24_000) % 7 * 0.5})
    assert client._transport.catalog.get("m").version.size < 8e6
    assert set(model.neighbors({"shop": ["shop 4321"], "x": [1.5]}, k=1).ids.ravel()) <= {
        4321,
        12_321,
        20_321,
    }
