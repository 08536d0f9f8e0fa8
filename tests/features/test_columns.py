"""What a column is taken for, and that its values are read alike however they are written."""

import datetime
import io
import urllib.request
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import knnd
from knnd_server.features.dates import DAY_FIRST, ISO, MONTH_FIRST, date_form, read_date
from processes import Http, free_port

RANDOM = np.random.default_rng(0)
NOISE = {f"x{at}": RANDOM.normal(size=200) for at in range(3)}
SORTED_LABELS = np.arange(200) // 100


def kinds(model):
    return {column.name: column.kind for column in model.info().columns}


@pytest.mark.parametrize("name", ["Serial No.", "column1", "weight"])
@pytest.mark.parametrize(
    "counter",
    [
        np.arange(1, 201),
        np.arange(200.0),
        np.arange(5001, 5201),
        np.arange(200, 0, -1),
        np.sort(RANDOM.choice(260, 200, replace=False)),
    ],
)
def test_a_row_counter_is_left_out_under_any_name(client, name, counter):
    with pytest.warns(knnd.DataWarning, match="left out .a row counter") as caught:
        model = client.fit("m", {name: counter} | NOISE, labels=SORTED_LABELS)
    assert caught[0].filename == __file__
    assert 0.35 < model.evaluate().accuracy < 0.65
    assert kinds(client.fit("n", {name: counter} | NOISE, numeric=name))[name] == "number"


def test_what_only_looks_like_a_counter_stays(client):
    assert kinds(client.fit("m", {"x": np.arange(100)})) == {"x": "number"}
    assert kinds(client.fit("n", {"year": np.arange(1820, 2020)} | NOISE))["year"] == "number"


PRICES = RANDOM.gamma(2, 100, 200).round(2)
TOWNS = RANDOM.choice(["Ely", "Bath", "York"], 200)


@pytest.mark.parametrize(
    ("column", "answer"),
    [
        (PRICES, {"targets": PRICES}),
        (PRICES.astype(np.float32), {"targets": PRICES}),
        (
            [f"${price}" for price in PRICES],
            {"targets": np.column_stack([NOISE["x0"] ** 2, PRICES])},
        ),
        (pd.Categorical(TOWNS), {"labels": TOWNS}),
        (SORTED_LABELS, {"labels": SORTED_LABELS.astype(str)}),
    ],
)
def test_a_copy_of_the_answer_is_left_out(either, column, answer):
    with pytest.warns(knnd.DataWarning, match="'leak' is left out .it equals the answer"):
        model = either.fit("m", NOISE | {"leak": column}, **answer)
    assert model.neighbors(NOISE, k=1).distances.max() == 0


@pytest.mark.parametrize(
    ("column", "answer"),
    [
        (np.log(PRICES), {"targets": PRICES}),
        (PRICES, {"labels": PRICES > 200}),
        ([town[0] for town in TOWNS], {"labels": TOWNS}),
    ],
)
def test_a_column_that_gives_the_answer_away_is_named(client, column, answer):
    with pytest.warns(knnd.DataWarning, match="'leak' alone predicts") as caught:
        model = client.fit("m", NOISE | {"leak": column}, **answer)
    assert len(caught) == 1 and kinds(model)["leak"] != "ignored"


def test_an_honest_table_gets_no_warning(client):
    table = NOISE | {"town": TOWNS, "rare": np.arange(200) % 97 == 0}
    with warnings.catch_warnings(action="error"):
        client.fit("m", table, targets=NOISE["x0"] + NOISE["x1"] / 2)
        client.fit("n", table, labels=NOISE["x0"] + NOISE["x1"] / 2 > 0)
        client.fit("o", table | {"id": np.arange(200)}, labels=SORTED_LABELS, ignore="id")


SPELLINGS = [[True, False], ["True", "False"], ["TRUE", " FALSE"], [1, 0], ["1", "0"], [1.0, 0.0]]


@pytest.mark.parametrize("stored", SPELLINGS, ids=str)
def test_booleans_in_any_spelling(client, stored):
    model = client.fit("m", {"flag": stored, "x": [0.5, 0.5]})
    for asked in SPELLINGS:
        found = model.neighbors({"flag": asked, "x": [0.5, 0.5]}, k=1)
        assert (found.ids.tolist(), found.distances.max()) == ([[0], [1]], 0)


@pytest.mark.parametrize(
    "cells",
    [
        ["1500.5", "?", "3", "-4"],
        [1500.5, "?", 3, -4],
        ["$1,500.50", "n/a", "$3", "($4)"],
        ["1.500,5", "", "3,0", "\u22124"],
    ],
)
def test_numbers_that_a_reader_left_as_strings(either, cells):
    with pytest.warns(knnd.DataWarning, match="read as numbers"):
        model = either.fit("m", pd.DataFrame({"power": cells, "x": 0.5}))
    np.testing.assert_array_equal(model.get().points["power"], [1500.5, np.nan, 3, -4])


def test_numbers_with_one_gap_are_not_taken_for_ids(client):
    text = "power,x\n" + "".join(f"{'?' if n == 7 else n * n},0.5\n" for n in range(80))
    assert kinds(client.fit("m", pd.read_csv(io.StringIO(text))))["power"] == "number"
    with pytest.raises(knnd.InvalidInput, match="row 7: column 'power' holds numbers, but also"):
        client.fit("n", pd.read_csv(io.StringIO(text.replace("?", "4x9"))))


def test_a_doubtful_comma_is_refused_until_it_is_named(client):
    table = {"price": ["1,250", "2,500"], "x": [0.5, 0.5]}
    with pytest.raises(knnd.InvalidInput, match="decimal comma"):
        client.fit("m", table)
    assert client.fit("m", table, decimal=".").get().points["price"].tolist() == [1250, 2500]


CODES = [10001, 10002, 99999]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"zip": pd.Categorical(CODES), "x": 0.5}),
        {"zip": pd.Categorical(CODES), "x": [0.5] * 3},
        pa.table({"zip": pa.array(CODES).dictionary_encode(), "x": [0.5] * 3}),
        pl.DataFrame({"zip": pl.Series(list(map(str, CODES)), dtype=pl.Categorical), "x": 0.5}),
        {"zip": list(map(str, CODES)), "x": [0.5] * 3},
    ],
)
def test_a_declared_type_is_respected(either, table):
    found = either.fit("m", table).neighbors({"zip": [10001], "x": [0.5]})
    assert found.distances[0] == pytest.approx([0, 2**0.5, 2**0.5])
    assert kinds(either.fit("n", table, numeric="zip"))["zip"] == "number"


@pytest.mark.parametrize(
    ("form", "found"),
    [
        ("%d %b %Y %H:%M", ISO),
        ("%B %d, %Y %I:%M %p", ISO),
        ("%a, %d %b %Y %H:%M:%S GMT", ISO),
        ("%a %b %d %H:%M:%S %Y", ISO),
        ("%d-%b-%y %H:%M", ISO),
        ("%Y/%m/%d %H:%M", ISO),
        ("%Y-%m-%dT%H:%M:%S.%fZ", ISO),
        ("%d/%m/%Y %H:%M", DAY_FIRST),
        ("%d.%m.%y %H:%M:%S", DAY_FIRST),
        ("%m/%d/%Y %I:%M:%S %p", MONTH_FIRST),
        ("%m-%d-%y %H:%M:%S.%f +0000", MONTH_FIRST),
    ],
)
def test_dates_in_any_form(form, found):
    minutes = np.random.default_rng(0).integers(20_000_000, size=60).tolist()
    moments = [datetime.datetime(1990, 1, 1) + datetime.timedelta(minutes=n) for n in minutes]
    words = [moment.strftime(form) for moment in moments]
    assert date_form(words, "") == found
    assert [read_date(word, found) for word in words] == moments


@pytest.mark.parametrize(
    "word", ["1.2.3", "March", "May 5", "10:30", "Mar 2010", "Marble 12", "A-1"]
)
def test_what_is_no_date(word):
    assert date_form([word], "") is None


def test_a_date_column_takes_any_date_that_is_not_in_doubt(either):
    model = either.fit("m", {"day": ["06 Mar 2010", "16 Mar 2010"]}, scale="none")
    asked = ["2010-03-07", "March 7th, 2010", "07.03.2010", "7 Mar 2010 05:30 +05:30"]
    assert model.neighbors({"day": asked}).distances.tolist() == [[1, 9]] * 4
    with pytest.raises(knnd.InvalidInput, match="day or its month first"):
        model.neighbors({"day": ["07/03/2010"]})
    with pytest.raises(knnd.InvalidInput, match="row 1 has '03/14/2010'"):
        either.fit("n", {"day": ["13/03/2010", "03/14/2010"]})


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust"])
@pytest.mark.parametrize("pair", [[0.3, 0.1 + 0.2], np.float32([0.3, 0.30000004])], ids=str)
def test_rounding_noise_is_not_scaled_up(client, scale, pair):
    model = client.fit("m", {"c": pair, "x": [0, 10]}, scale=scale)
    assert model.neighbors({"c": [0.30000001], "x": [0]}).ids[0, 0] == 0
    model = client.fit("n", np.column_stack([pair, [0, 10]]), scale=scale)
    assert model.neighbors([[0.3000002, 0]]).ids[0, 0] == 0


def test_other_spellings_of_a_category(tmp_path):
    stored = {"name": ["Orléans", "VS1", "us", "US", "007"], "x": [0.5] * 5}
    asked = {"name": ["Orle\u0301ans", " vs1", "us", "US", "7", "Us"], "x": [0.5] * 6}
    with knnd.embedded(tmp_path) as client:
        client.fit("m", stored).upsert({"name": ["vs1"], "x": [0.5]})
    with knnd.embedded(tmp_path) as client:
        model = client.model("m")
        found = model.neighbors(asked, k=2)
        assert found.ids[:5, 0].tolist() == [0, 1, 2, 3, 4]
        assert (found.distances == 0).sum(axis=1).tolist() == [1, 2, 1, 1, 1, 0]


@pytest.mark.parametrize("stored", ["NA", "", None])
def test_a_missing_category_as_each_reader_leaves_it(client, stored):
    model = client.fit("m", {"sex": ["f", stored], "x": [0.5, 0.5]})
    found = model.neighbors({"sex": ["NA", "", None], "x": [0.5] * 3}, k=1)
    assert (found.ids.tolist(), found.distances.max()) == ([[1]] * 3, 0)


def test_unseen_categories_are_counted(serve):
    server = serve(metrics_port=(port := free_port()))
    with knnd.connect(server.address) as client:
        model = client.fit("m", {"town": ["Ely", "Bath"], "x": [1.5, 2.5]})
        model.neighbors({"town": ["York", "ely", None, "Hull"], "x": [1.0] * 4})
        assert [column.unseen for column in model.info().columns] == [2, 0]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        assert b'knnd_unseen_categories_total{column="town",model="m"} 2.0' in reply.read()


TAGS = {
    "day": ["25/12/2023", "13/06/2025"],
    "active": ["False", "TRUE"],
    "price": ["9.5", "$10.25"],
    "version": ["1.1", "1.10"],
    "tenant": ["7", "12"],
}


@pytest.mark.parametrize(
    "where",
    [
        {"day": {">=": "2025-01-01"}},
        {"day": {">": "01/06/2025"}},
        {"day": {">=": "2025"}},
        {"day": datetime.date(2025, 6, 13)},
        {"active": "true"},
        {"active": True},
        {"active": 1},
        {"price": {">": 10}},
        {"price": {">": "10"}},
        {"version": "1.10"},
        {"tenant": 12},
    ],
    ids=str,
)
def test_tags_are_typed_like_columns(either, where):
    model = either.fit("m", [[0], [1]], tags=TAGS)
    assert model.neighbors([[0]], where=where).ids.tolist() == [[1]]
    assert model.get(where=where).ids.tolist() == [1]


def test_a_tag_keeps_its_form_after_a_restart(tmp_path):
    with knnd.embedded(tmp_path) as client:
        client.fit("m", [[0], [1]], tags=TAGS)
    with knnd.embedded(tmp_path) as client:
        model = client.model("m")
        model.upsert([[2]], tags={"day": ["01/02/2026"], "active": ["no"], "price": ["?"]})
        assert model.get(where={"day": "2026-02-01", "active": False}).ids.tolist() == [2]
        with pytest.raises(knnd.InvalidInput, match="tag 'day' must hold dates"):
            model.get(where={"day": "soon"})
        kept = client.fit("n", [[0], [1]], tags=TAGS, categorical="day")
        assert kept.get().tags["day"].tolist() == TAGS["day"]


def test_answers_ids_and_tags_can_be_named(server, remote):
    frame = pd.DataFrame({"id": ["a", "b"], "x": [0.5, 9.5], "tenant": ["t", "u"], "kind": [3, 4]})
    model = remote.fit("m", frame, labels="Kind", ids="id", tags=["tenant"], k=1)
    assert kinds(model) == {"x": "number", "tenant": "category"}
    more = frame.assign(id=["c", "d"], tenant="v", kind=[5, 6])
    assert remote.model("m").upsert(more).tolist() == ["c", "d"]
    assert model.predict(frame, where={"tenant": "v"}).tolist() == [5, 6]
    assert model.evaluate(frame).accuracy == 1
    with Http(server.http_address) as http:
        row = {"id": "e", "x": 1, "tenant": "w", "kind": 7}
        assert http.post("m/upsert", {"rows": [row]}) == (200, {"ids": ["e"]})
    assert model.predict(frame[:1], where={"tenant": "w"}).tolist() == [7]
    with pytest.raises(knnd.InvalidInput, match="labels names 'class', but the columns are"):
        remote.fit("n", frame, labels="class")
    with pytest.raises(knnd.InvalidInput, match="no named columns"):
        remote.fit("n", [[1]], labels="class")


def test_named_targets_are_read_as_numbers(either):
    table = {"x": [0.5, 9.5], "price": ["$1,200.50", "$3"], "days": [1, 2]}
    model = either.fit("m", table, targets=["price", "days"], k=1)
    assert model.predict({"x": [0]}).tolist() == [[1200.5, 1]]
