"""One table gives one model and one answer, whichever file or frame it comes in."""

import datetime
import json
import uuid
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import awkward
import knnd
from processes import Http


def random_table(seed, count):
    """Python values, with None for a gap. Numbers have few digits, so every writer keeps them."""
    random, start = np.random.default_rng(seed), datetime.datetime(2020, 1, 1)
    columns = {
        "amount": (random.normal(size=count) * 1000).round(2).tolist(),
        "count": random.integers(-5, 30, count).tolist(),
        "town": random.choice(["Orléans", "São Paulo", "a, b", 'the "Loop"'], count).tolist(),
        "open": (random.random(count) < 0.5).tolist(),
        "day": [
            start + datetime.timedelta(hours=int(n)) for n in random.integers(9**5, size=count)
        ],
        "shape": random.normal(size=(count, 3)).round(3).tolist(),
        "note": [" ".join(f"w{n}" for n in random.integers(40, size=5)) for _ in range(count)],
    }
    names = random.permutation(list(columns))[: len(columns) - seed % 3]
    return {
        str(name): [None if random.random() < 0.06 else cell for cell in columns[name]]
        for name in names
    }


def records(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def write_workbook(table, path):
    book = openpyxl.Workbook()
    for row in [list(table), *zip(*table.values(), strict=True)]:
        book.active.append([str(cell) if isinstance(cell, list) else cell for cell in row])
    book.save(path)


WRITERS = {
    "a.csv": lambda table, path: pd.DataFrame(table).to_csv(path, index=False),
    "european.csv": lambda table, path: pd.DataFrame(table).to_csv(
        path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", na_rep="", index=False
    ),
    "a.tsv": lambda table, path: pd.DataFrame(table).to_csv(
        path, sep="\t", date_format="%d %b %Y %I:%M %p", index=False
    ),
    "a.parquet": lambda table, path: pq.write_table(pa.table(table), path),
    "a.xlsx": write_workbook,
    "a.json": lambda table, path: path.write_text(json.dumps(records(table), default=str)),
    "a.jsonl": lambda table, path: path.write_text(
        "".join(json.dumps(row, default=str) + "\n" for row in records(table))
    ),
}
FRAMES = {
    "dict": dict,
    "records": records,
    "pandas": pd.DataFrame,
    "pandas with gaps typed": lambda table: pd.DataFrame(table).convert_dtypes(),
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
    "read_csv": lambda _: pd.read_csv("a.csv"),
    "read_csv, European": lambda _: pd.read_csv("european.csv", sep=";"),
    "read_excel": lambda _: pd.read_excel("a.xlsx", engine="openpyxl", dtype=object),
}


@pytest.mark.parametrize("seed", range(2 * awkward.EFFORT))
def test_every_pairing_of_sources_gives_the_same_neighbours(run, serve, tmp_path, seed):
    table, server = random_table(seed, 60), serve(tmp_path / "data", http_port=0)
    for name, write in WRITERS.items():
        write(table, Path(name))
    frames = [make(table) for make in FRAMES.values()]
    with knnd.connect(server.address) as client, Http(server.http_address) as http:
        expected = client.fit("m", table, k=3).neighbors(table)
        for source in (*WRITERS, *frames):
            if isinstance(source, str):
                run("fit", "m", source, "-k", 3, "--replace")
            else:
                client.fit("m", source, k=3, replace=True)
            found = [client.model("m").neighbors(frame) for frame in frames]
            found = [(each.ids, each.distances) for each in found]
            rows = run("neighbors", "m", *WRITERS).rows
            cells = np.array([list(row.values()) for row in rows], float).reshape(-1, 60, 3, 2)
            found += [(each[..., 0], each[..., 1]) for each in cells]
            reply = http.post(
                "m/neighbors", json.dumps({"rows": records(table)}, default=str).encode()
            )[1]
            assert len(found) == len(FRAMES) + len(WRITERS)
            for ids, distances in [*found, (reply["ids"], reply["distances"])]:
                np.testing.assert_array_equal(ids, expected.ids)
                np.testing.assert_allclose(distances, expected.distances, atol=1e-9)


def test_a_counter_with_no_header_is_left_out_and_the_command_says_so(run):
    noise = np.random.default_rng(0).normal(size=(200, 3))
    np.savetxt(
        "a.csv", np.column_stack([np.arange(1, 201), noise, np.arange(200) // 100]), "%g", ","
    )
    assert "column 'column1' is left out" in run("fit", "m", "a.csv", "--classify", "last").err
    assert json.loads(run("evaluate", "m", "--json").out)["accuracy"] < 0.65


@pytest.mark.parametrize("spelling", [("True", "False"), ("TRUE", "FALSE"), ("1", "0")])
def test_parquets_declared_types_hold_for_a_csv(run, spelling):
    table = {"flag": [True, False], "zip": pd.Categorical([10001, 10002]), "y": ["a", "b"]}
    pd.DataFrame(table).to_parquet("a.parquet")
    assert run("fit", "m", "a.parquet", "--classify", "y").out.count(" category ") == 2
    Path("a.csv").write_text("flag,zip\n{},10001\n{},10002\n".format(*spelling))
    assert [row["distance_1"] for row in run("neighbors", "m", "a.csv").rows] == ["0", "0"]


@pytest.mark.parametrize("where", ["day>=2025-01-01", "day>01/06/2025", "active=true", "active=1"])
def test_tags_from_a_file_are_typed(run, where):
    Path("a.csv").write_text("key,x,day,active\na,1.5,25/12/2023,False\nb,2.5,13/06/2025,True\n")
    run("fit", "m", "a.csv", "--ids", "key", "--tags", "day,active")
    Path("b.csv").write_text("key,x,day,active\nc,3.5,02/06/2025,TRUE\n")
    run("upsert", "m", "b.csv")
    assert [row["id"] for row in run("get", "m", "--where", where).rows] == ["b", "c"]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
@pytest.mark.parametrize("beside", [{}, {"x": [0.5, 1.5]}])
def test_predict_takes_the_vectors_that_fit_took_and_that_get_wrote(run, name, beside):
    WRITERS[name](
        {"key": ["p", "q"], "e": [[0.1, 0.2], [3.0, 4.5]], "y": ["a", "b"]} | beside, Path(name)
    )
    assert " vector " in run("fit", "m", name, "--classify", "y", "--ids", "key", "-k", 1).out
    run("get", "m", "-o", f"got-{name}")
    for source in (name, f"got-{name}"):
        assert run("predict", "m", source).out == "prediction\na\nb\n"


def test_a_uuid_column_can_be_kept_and_be_the_ids(run):
    keys = [uuid.UUID(int=2**127 + n) for n in range(2)]
    pq.write_table(pa.table({"key": keys, "x": [0.5, 9.5]}), "a.parquet")
    run("fit", "m", "a.parquet", "--ids", "key", "-k", 1)
    rows = run("neighbors", "m", "a.parquet", "--keep", "key").rows
    assert [(row["key"], row["neighbor_1"]) for row in rows] == [(str(key),) * 2 for key in keys]
    run("neighbors", "m", "a.parquet", "--keep", "key", "-o", "b.parquet")
    assert pq.read_table("b.parquet")["key"].to_pylist() == keys


def test_a_workbooks_errors_are_refused_and_its_hidden_sheets_passed_over(run):
    book = openpyxl.Workbook()
    for row in [["x", "y"], *([n + 0.5, "a"] for n in range(20))]:
        book.active.append(row)
    (hidden := book.create_sheet("lookups")).append(["unused"])
    hidden.sheet_state = "hidden"
    book.save("a.xlsx")
    assert "Fitted" in run("fit", "m", "a.xlsx", "--classify", "y").out
    book.active["A5"] = "#DIV/0!"
    book.save("a.xlsx")
    with pytest.raises(knnd.InvalidInput, match=r"row 5: column 'x' .*#DIV/0!"):
        run("fit", "n", "a.xlsx", "--classify", "y")
    with pytest.raises(knnd.InvalidInput, match=r"row 5: column 'x' .*#DIV/0!"):
        run("predict", "m", "a.xlsx")


def test_spaces_part_rows_that_start_with_a_word(run, stored):
    Path("a.txt").write_text("kind size mass\nsetosa 5.1  3\nvirginica 6.5 4\nsetosa 4.5 2\n")
    run("fit", "m", "a.txt", "--classify", "kind")
    assert stored()[0] == repr({"size": [5.1, 6.5, 4.5], "mass": [3.0, 4.0, 2.0]})


@pytest.mark.parametrize("text", ['"Great" is too weak a word', '"never closed, this quote'])
@pytest.mark.parametrize("before", [0, 500])
def test_a_quote_in_a_tsv_is_text(run, stored, text, before):
    texts = [f"plain text number {n}" for n in range(before)] + [text, "a dull film", "so so"]
    Path("a.tsv").write_text("text\ty\n" + "".join(f"{t}\t{n % 2}\n" for n, t in enumerate(texts)))
    run("fit", "m", "a.tsv", "--classify", "y")
    assert stored()[0] == repr({"text": texts})


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx", "a.parquet"])
def test_a_header_and_no_rows(run, name):
    WRITERS[name]({"x": [], "y": []}, Path(name))
    with pytest.raises(knnd.InvalidInput, match=f"{name}: there are no rows"):
        run("fit", "m", name, "--classify", "y")


def test_arff(run, stored):
    Path("a.arff").write_text(
        "% a comment\n@relation r\n@attribute size numeric\n@attribute 'zip code' {10001,10002}\n"
        "@attribute class {yes,no}\n@data\n1.5,10001,yes\n?,?,no\n"
    )
    run("fit", "m", "a.arff", "--classify", "class", "-k", 1)
    assert stored() == (repr({"size": [1.5, np.nan], "zip code": ["10001", None]}), ["yes", "no"])
    assert run("predict", "m", "a.arff").out == "prediction\nyes\nno\n"
    Path("b.arff").write_text("size,class\n1,yes\n")
    with pytest.raises(knnd.InvalidInput, match="as ARFF"):
        run("predict", "m", "b.arff")


@pytest.mark.parametrize("name", ["a.libsvm", "a1a", "a.txt"])
def test_libsvm(run, name):
    Path(name).write_text("+1 1:0.5 7:2\n-1 3:1\n")
    run("fit", "m", name, "--classify", "label", "-k", 1)
    Path("narrow.svm").write_text("0 3:1\n")
    Path("wide.svm").write_text("0 7:2 40:1\n")
    assert run("predict", "m", name, "narrow.svm", "wide.svm").out == "prediction\n1\n-1\n-1\n1\n"
