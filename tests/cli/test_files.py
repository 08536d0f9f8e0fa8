"""A file as people really save it gives what the clean one gives, or a message that names the
cause.
"""

import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import knnd
from knnd_cli.files import delimited

CLEAN = (
    "size,country,price,code\n1.5,NA,1200.25,007\n2,FR,,12\n-3.25,NA,30,007\n4,,0.5,12\n5,FR,7,12\n"
)
ROWS = [line.split(",") for line in CLEAN.splitlines()]
POINTS = {
    "size": [1.5, 2.0, -3.25, 4.0, 5.0],
    "country": ["NA", "FR", "NA", None, "FR"],
    "price": [1200.25, np.nan, 30.0, 0.5, 7.0],
}
EXPECTED = repr(POINTS), ["007", "12", "007", "12", "12"]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "grouped digits": EUROPEAN.replace("1200", "1.200"),
    "quoted": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in ROWS),
    "quoted decimal commas": "".join(
        ",".join(f'"{c.replace(".", ",")}"' for c in row) + "\n" for row in ROWS
    ),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": CLEAN.replace("\n", "\n\n", 2) + ",,,\n  \n",
    "blank columns": CLEAN.replace("\n", ",,\n"),
    "NA among numbers": CLEAN.replace("FR,,", "FR,NA,"),
    "question mark": CLEAN.replace("FR,,", "FR,?,"),
    "title": "Sales, by size\n\n" + CLEAN,
    "padded title": "Sales,,,\nMarch,,,\n" + CLEAN,
    "currency": CLEAN.replace("1200.25", '"$1,200.25"').replace("-3.25", "\u22123.25"),
    "pandas index": "".join(
        f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_csv(run, stored, form):
    Path("a.csv").write_bytes(FORMS[form].encode())
    run("fit", "m", "a.csv", "--classify", "Code", "-k", 1)
    assert stored() == EXPECTED
    assert [row["prediction"] for row in run("predict", "m", "a.csv").rows] == EXPECTED[1]


def workbook(path):
    book = openpyxl.Workbook()
    for row in [["A title"], [], ROWS[0], *zip(*POINTS.values(), EXPECTED[1], strict=True)]:
        book.active.append([None if cell != cell else cell for cell in row])
    book.save(path)


def json_lines(path):
    rows = [
        dict(zip(ROWS[0], row, strict=True))
        for row in zip(*POINTS.values(), EXPECTED[1], strict=True)
    ]
    path.write_text(
        "".join(json.dumps({n: v for n, v in row.items() if v == v}) + "\n" for row in rows)
    )


WRITERS = {
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN.encode())),
    "a.tsv.xz": lambda path: path.write_bytes(lzma.compress(FORMS["tabs"].encode())),
    "a[1]*.csv": lambda path: path.write_text(CLEAN),
    "a.parquet": lambda path: pq.write_table(pa.table(POINTS | {"code": EXPECTED[1]}), path),
    "a.jsonl": json_lines,
    "a.xlsx": workbook,
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(run, stored, name):
    WRITERS[name](Path(name))
    run("fit", "m", name, "--classify", "last", "-k", 1)
    assert stored() == EXPECTED
    assert [row["prediction"] for row in run("predict", "m", name).rows] == EXPECTED[1]


def test_standard_input_with_no_header(run, stored):
    body = CLEAN.partition("\n")[2].encode()
    run("fit", "m", "-", "--classify", 4, "--categorical", 2, stdin=body)
    assert stored() == (
        repr({f"column{at}": c for at, c in enumerate(POINTS.values(), 1)}),
        EXPECTED[1],
    )
    assert len(run("predict", "m", "-", stdin=b"1,XX,3\n").rows) == 1


def test_arrays(run, stored):
    points = np.arange(12, dtype=np.float32).reshape(6, 2)
    np.savez("a.npz", train=points, y=[0, 0, 0, 1, 1, 1], test=points[::5], other=np.zeros((6, 3)))
    with pytest.raises(knnd.InvalidInput, match="--features"):
        run("fit", "m", "a.npz", "--classify", "y")
    run("fit", "m", "a.npz", "--classify", "y", "--features", "train", "-k", 1)
    assert stored() == (repr(points.tolist()), [0, 0, 0, 1, 1, 1])
    with pytest.raises(knnd.InvalidInput, match=r"shape \(2, 2\), but 'y' has \(6,\)"):
        run("evaluate", "m", "a.npz", "--features", "test", "--classify", "y")
    np.save("b.npy", points[::5])
    Path("c.csv").write_text("0,1\n10,11\n")
    Path("d.txt").write_text("  0   1\n 10  11\n")
    pq.write_table(pa.table({"vector": points[::5].tolist()}), "e.parquet")
    for source in (["a.npz", "--features", "test"], ["b.npy"], ["c.csv"], ["d.txt"], ["e.parquet"]):
        assert run("predict", "m", *source).out == "prediction\n0\n1\n"
    np.save("f.npy", np.array([{"a": 1}]), allow_pickle=True)
    with pytest.raises(knnd.InvalidInput, match="pickled"):
        run("predict", "m", "f.npy")


MANY = "x,y\n" + "".join(f"{n}.5,a\n" for n in range(30))


@pytest.mark.parametrize(
    ("data", "cause", "flags"),
    [
        (b"x;y\n1,250;a\n2,500;b\n", "--decimal", ["--decimal", ","]),
        ("x,y\n1,caf\u00e9\n2,b\n".encode("cp1252"), "--encoding", ["--encoding", "cp1252"]),
        ("x,y\n1,a\n2,b\n".encode("utf-16"), "--encoding", ["--encoding", "utf-16"]),
        (b"2019,2020,kind\n" + b"1,2,a\n" * 9, "--header", ["--header"]),
        (b"Some title\n1,2,a\n3,4,a\n5,6,a\n", "--skip-rows", ["--skip-rows", "1"]),
        (
            (MANY + "\n3.x,a\n").encode(),
            r"line 33: column 'x' holds numbers, but also '3.x'",
            ["--categorical", "x"],
        ),
        ((MANY + "1,a,extra\n2,a\n").encode(), "line 32: it has 3 values, not 2", None),
        ((MANY + "7\n").encode(), "line 32: it has 1 values", None),
        ((MANY + "7,\n").encode(), "line 32: column 'y' has no value", None),
        ((MANY + "inf,a\n").encode(), "infinity at line 32", None),
        ((MANY + '1,"a\n2,b\n3,c\n').encode(), "line 32 has a quote", None),
        (MANY.replace(".5", " mm").encode(), "with a unit, such as '0 mm'", ["--categorical", "x"]),
        ((MANY + "450,Total\n").encode(), "line 32: column 'y' says 'Total'", None),
        (b"x,x,y\n1,2,a\n", "two columns are named 'x'", None),
        (b"", "no rows", None),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(run, data, cause, flags):
    Path("a.csv").write_bytes(data)
    knnd.embedded("data").close()
    with pytest.raises(knnd.InvalidInput, match=cause):
        run("fit", "m", "a.csv", "--classify", "last")
    assert run("models", "--json").out.strip() == "[]"
    if flags:
        assert "Fitted" in run("fit", "m", "a.csv", "--classify", "last", *flags).out


def test_values_with_line_breaks_survive_any_cut_into_batches(run, stored, monkeypatch):
    texts = [
        f'line one, {n}\n"quoted"\nline three' if n % 3 else f'a 5" nail {n}' for n in range(200)
    ]
    cells = ['"' + text.replace('"', '""') + '"' if "\n" in text else text for text in texts]
    Path("a.csv").write_text("text,n\n" + "".join(f"{cell},{n}\n" for n, cell in enumerate(cells)))
    monkeypatch.setattr(delimited, "BATCH_BYTES", 100)
    run("fit", "m", "a.csv", "--classify", "n")
    assert stored() == (repr({"text": texts}), list(range(200)))
