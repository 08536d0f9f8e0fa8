"""Kept columns, weights, updates, explanations and moving models, from the command line."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import knnd

HOMES = """ref,area,town,agent,notes,trust,price
a,50,Ely,x,"small, \x1b[31mred",1,100
b,60,Ely,y,,3,200
c,200,Bath,x,=large,1,900
"""


@pytest.fixture
def homes(run, tmp_path):
    (tmp_path / "homes.csv").write_text(HOMES)
    (tmp_path / "new.csv").write_text("area,town\n52,Ely\n")
    roles = "--regress price --ids ref --tags agent --keep notes --sample-weight trust -k 2"
    run("fit", "m", "homes.csv", *roles.split())


def test_kept_columns_and_weights(run, homes, tmp_path):
    assert run("predict", "m", "new.csv").rows == [{"prediction": "175"}]
    (row,) = run("neighbors", "m", "new.csv", "--include", "notes,agent").rows
    assert (row["notes_1"], row["notes_2"], row["agent_2"]) == ("small, \x1b[31mred", "", "y")
    run("get", "m", "-o", "all.jsonl")
    before = run("get", "m").rows
    run("delete", "m", "--where", "agent=x")
    assert [row["id"] for row in run("get", "m").rows] == ["b"]
    run("upsert", "m", "all.jsonl")
    assert run("get", "m").rows == before and before[1]["trust"] == "3"


def test_update(run, homes, tmp_path, monkeypatch):
    (tmp_path / "fix.csv").write_text("ref,notes\nb,new roof\n")
    assert run("update", "m", "fix.csv").out == "Updated 1 points.\n"
    run("update", "m", "--id", "b", "--target", 250, "--weight", 2, "--set", "agent=z")
    (row,) = run("get", "m", "b").rows
    assert [row[n] for n in ("notes", "price", "trust", "agent")] == ["new roof", "250", "2", "z"]
    with pytest.raises(knnd.InvalidInput, match="tag or a kept column"):
        run("update", "m", "--id", "b", "--set", "area=1")
    monkeypatch.setenv("KNND_WHERE", "agent=x")  # it must not widen a delete
    with pytest.raises(knnd.InvalidInput, match="needs ids"):
        run("delete", "m")


def test_explain(run, homes, tmp_path):
    lines = run("predict", "m", "new.csv", "--explain").out.splitlines()
    assert lines[0] == "line 2: 175" and "\x1b" not in "".join(lines)
    assert lines[3].split()[0] == "a" and "25%" in lines[3] and lines[3].endswith("area 100%")
    run("predict", "m", "new.csv", "--explain", "--keep", "town", "-o", "why.parquet")
    table = pq.read_table(tmp_path / "why.parquet").to_pydict()
    assert (table["id"], table["weight"]) == (["a", "b"], pytest.approx([0.25, 0.75]))
    assert table["input_town"] == ["Ely", "Ely"] and table["area_share"] == [1, 1]


def test_copy_export_and_load(run, homes):
    run("export", "m", "m.knnd")
    assert run("load", "m.knnd", "--data-dir", "other").out == "Loaded m, with 3 points.\n"
    assert run("get", "m", "--data-dir", "other").rows == run("get", "m").rows
    run("load", "m.knnd", "--name", "prod", "-k", 1)
    assert run("predict", "prod", "new.csv").rows == [{"prediction": "100"}]
    with pytest.raises(knnd.AlreadyExists):
        run("copy", "m", "prod")
    run("copy", "m", "prod", "--replace")
    assert run("predict", "prod", "new.csv").rows == [{"prediction": "175"}]


@pytest.mark.parametrize("name", ["cells.csv", "lists.csv", "lists.jsonl", "lists.parquet"])
def test_several_labels(run, tmp_path, name):
    sets = [["a, b", "c"], ["c"], []] * 4
    frame = pd.DataFrame(
        {"x": [0.5, 2.5, 7.5] * 4, "noise": np.arange(12) ** 2 / 1e4, "topics": sets}
    )
    frame.assign(topics=["|".join(each) for each in sets]).to_csv("cells.csv", index=False)
    frame.to_csv("lists.csv", index=False)
    frame.to_json("lists.jsonl", orient="records", lines=True)
    frame.to_parquet("lists.parquet")
    flags = ["--label-separator", "|"] * (name == "cells.csv")
    run("fit", "m", name, "--classify", "topics", "--ignore", "noise", "-k", 1, *flags)
    assert [json.loads(row["prediction"]) for row in run("predict", "m", name).rows] == sets
    assert re.search("micro F1 +100.00%", run("evaluate", "m", name).out)
    assert "[a, b, c]" in run("predict", "m", name, "--explain").out
    run("update", "m", "--id", 2, "--label", '["d", "e"]')
    run("get", "m", "-o", "all.csv")
    run("upsert", "m", "all.csv")
    run("get", "m", "-o", "all.parquet")
    assert pq.read_table("all.parquet")["topics"].to_pylist().count(["d", "e"]) == 2


def test_calibrate_passes_over_kept_columns_and_weights(run, homes):
    run("calibrate", "m", "homes.csv")
    assert json.loads(run("info", "m", "--json").out)["calibration_rows"] == 3


def test_a_semicolon_in_every_row_is_no_separator_where_the_header_has_none(run, tmp_path):
    (tmp_path / "a.csv").write_text("x,topics\n" + "".join(f"{n}.5,a;b\n" for n in range(20)))
    run("fit", "m", "a.csv", "--classify", "topics", "--label-separator", ";")
    assert json.loads(run("predict", "m", "a.csv").rows[0]["prediction"]) == ["a", "b"]


def test_vectors_that_were_saved_cut_short_are_refused(run):
    vectors = np.random.default_rng(0).normal(size=(30, 1536))
    pd.DataFrame({"v": list(vectors), "y": [0, 1] * 15}).to_csv("a.csv", index=False)
    with pytest.raises(knnd.InvalidInput, match="cut short"):
        run("fit", "m", "a.csv", "--classify", "y")
