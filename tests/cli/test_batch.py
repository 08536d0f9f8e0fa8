import csv
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import knnd
from knnd_cli.batch import job
from knnd_cli.files import delimited
from processes import command, eventually, free_port, serving

LABELS = ["=1+1", 'say "hi", twice', "-5", "@home"]


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def rows(run, monkeypatch):
    """A model on 4 points of a line, and a file of 600 queries that is read in many batches."""
    with Path("fit.csv").open("w") as file:
        csv.writer(file).writerows([("x", "y"), *zip([0.5, 1.5, 2.5, 3.5], LABELS, strict=True)])
    run("fit", "m", "fit.csv", "--classify", "y", "-k", 1)
    Path("in.csv").write_text("key,X\n" + "".join(f"{n:04d},{n % 4}.4\n" for n in range(600)))
    monkeypatch.setattr(delimited, "BATCH_BYTES", 500)
    return [{"key": f"{n:04d}", "prediction": LABELS[n % 4]} for n in range(600)]


def test_every_output_format_keeps_order_and_text(run, rows):
    for name in ("out.jsonl", "out.parquet", "out.csv"):
        run("predict", "m", "in.csv", "i*.csv", "-o", name, "--keep", "key")
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == rows * 2
    assert pq.read_table("out.parquet").to_pylist() == rows * 2
    assert [row["prediction"] for row in read("out.csv")] == [
        "'=1+1",
        LABELS[1],
        "-5",
        "'@home",
    ] * 300
    assert sorted(os.listdir()) == [
        "data",
        "fit.csv",
        "in.csv",
        "out.csv",
        "out.jsonl",
        "out.parquet",
    ]


def test_extra_columns(run):
    Path("fit.csv").write_text(
        "x,y,z\n" + "".join(f"{n}.5,{'ab'[n >= 100]},{n % 7}.5\n" for n in range(200))
    )
    run("fit", "c", "fit.csv", "--classify", "y", "--ignore", "z", "--scale", "none", "-k", 2)
    run("fit", "r", "fit.csv", "--regress", "z", "--ignore", "y")
    flags = "--proba", "--neighbors", "--coverage", 0.9, "--novelty", "--unknown", 0.05
    near, far = run("predict", "c", "-", *flags, stdin=b"x\n3.25\n900\n").rows
    assert near | {"novelty": ""} == {
        "prediction": "a",
        "probability_a": "1",
        "probability_b": "0",
        "set": '["a"]',
        "novelty": "",
        "neighbor_1": "3",
        "distance_1": "0.25",
        "neighbor_2": "2",
        "distance_2": "0.75",
    }
    assert far["prediction"] == "unknown" and float(far["novelty"]) < 0.01
    (row,) = run("predict", "r", "-", "--coverage", 0.8, stdin=b"x\n50\n").rows
    assert float(row["low"]) < float(row["prediction"]) < float(row["high"])
    assert (
        run("neighbors", "c", "-", "-k", 1, stdin=b"x\n150.5\n").out
        == "neighbor_1,distance_1,label_1\n150,0,b\n"
    )


def test_a_bad_row_stops_the_job_or_goes_to_rejects(run, rows):
    lines = Path("in.csv").read_text().splitlines()
    lines[100], lines[300], lines[301], lines[500] = "0099,oops", "0299", "0300,1e305", "0499,1,2"
    Path("in.csv").write_text("\n".join(lines))
    with pytest.raises(
        knnd.InvalidInput, match=r"in\.csv: line 101: column 'X' must hold numbers, not 'oops'"
    ):
        run("predict", "m", "in.csv", "-o", "out.jsonl")
    assert not Path("out.jsonl").exists()
    done = run(
        "predict",
        "m",
        "in.csv",
        "-o",
        "out.jsonl",
        "--keep",
        "key",
        "--rejects",
        "bad.csv",
        "--restart",
    )
    assert sorted(row["place"] for row in read("bad.csv")) == [
        "line 101",
        "line 301",
        "line 302",
        "line 501",
    ]
    kept = [row for at, row in enumerate(rows) if at not in (99, 299, 300, 499)]
    assert (
        list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == kept
        and "Rejected 4" in done.err
    )


@pytest.mark.parametrize("change", [None, "the input", "the model", "an option"])
def test_an_interrupted_job_resumes_unless_something_has_changed(run, rows, monkeypatch, change):
    save = job.Workspace.save
    saved = []
    arguments = ["predict", "m", "in.csv", "-o", "out.parquet", "--keep", "key"]

    def interrupted(work, piece):
        if len(saved) == 4:
            saved.append("stopped")
            raise KeyboardInterrupt
        saved.append(piece.name)
        save(work, piece)

    monkeypatch.setattr(job.Workspace, "save", interrupted)
    run(*arguments)
    assert not Path("out.parquet").exists()
    if change == "the input":
        Path("in.csv").write_text(Path("in.csv").read_text() + "\n")
    elif change == "the model":
        run("upsert", "m", "fit.csv")
    elif change:
        arguments += ["--weights", "distance"]
    if change:
        with pytest.raises(knnd.InvalidInput, match=f"{change} has changed; pass --restart"):
            run(*arguments)
    run(*arguments, *["--restart"] * bool(change))
    assert pq.read_table("out.parquet").to_pylist() == rows
    assert (len(set(saved)) == len(saved)) == (change is None)


def test_an_input_is_never_overwritten(run, rows):
    with pytest.raises(knnd.InvalidInput, match="overwritten"):
        run("predict", "m", "in.csv", "-o", "./in.csv")


def test_a_job_outlasts_its_own_death_and_the_servers(run, tmp_path):
    points, port = np.random.default_rng(0).normal(size=(700_000, 2)), free_port()
    np.save("in.npy", points)
    with knnd.embedded(tmp_path / "data") as client:
        expected = client.fit("m", points[:2000], labels=np.arange(2000), k=1).predict(points)
    arguments = command("predict", "m", "in.npy", "-o", "out.csv", "--server", f"127.0.0.1:{port}")

    def parts():
        return len(list(tmp_path.glob("out.csv.partial/*.part")))

    with serving(tmp_path / "data", port=port):
        with subprocess.Popen(arguments) as first:
            done = eventually(parts)
            first.kill()
        second = subprocess.Popen(arguments)
        eventually(lambda: parts() > done + 1)
    with second, serving(tmp_path / "data", port=port):
        assert second.wait(120) == 0
    assert np.array_equal(np.loadtxt("out.csv", int, skiprows=1), expected)
