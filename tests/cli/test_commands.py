import json
import shlex
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from sklearn.datasets import load_iris

import knnd
from knnd_cli.load.results import Result, choose
from processes import command, serving

HOSTILE = "<script>alert(1)</script> $\\bad{$"


@pytest.fixture
def iris(run):
    frame = load_iris(as_frame=True).frame
    frame["target"] = np.array(["setosa", "versicolor", HOSTILE])[frame["target"]]
    frame.to_csv("iris.csv", index=False)
    return run("fit", "iris", "iris.csv", "--classify", "target", "--tune")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = [], "", []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value[:5] for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_life_of_a_model(run):
    Path("a.csv").write_text(
        "key,x,tenant,year,y\nk1,0,a,2024,007\nk2,1,b,2025,12\nk3,2,a,2026,12\n"
    )
    fitted = run(
        "fit", "m", "a.csv", "--classify", "y", "--ids", "key", "--tags", "tenant,year", "-k", 1
    )
    assert "standard scale" in fitted.out and "m " in run("models").out
    for where, label in ([], "007"), (["--where", "tenant=a", "--where", "year>=2025"], "12"):
        assert run("predict", "m", "-", *where, stdin=b"x\n0\n").rows == [{"prediction": label}]
    run("upsert", "m", "-", "--ids", "key", stdin=b"key,x,y\nk1,5,99\n")
    assert "1 of 2" in run("delete", "m", "k2", "k9").out
    run("compact", "m")
    assert run("get", "m").out == "id,x,tenant,year,y\nk3,2,a,2026,12\nk1,5,a,2024,99\n"
    run("backup", "copy")
    run("drop", "m")
    assert json.loads(run("info", "m", "--json", "--data-dir", "copy").out)["classes"] == [
        "12",
        "99",
    ]


def test_upsert_finds_the_tags_and_asks_for_the_ids(run):
    Path("a.csv").write_text("key,x,tenant,year\n1,0,a,2024\n2,1,b,2025\n")
    run("fit", "m", "a.csv", "--ids", "key", "--tags", "tenant,year")
    more = b"key,x,Tenant,shop\n3,5,007,s\n"
    with pytest.raises(knnd.InvalidInput, match="--ids"):
        run("upsert", "m", "-", stdin=more.replace(b"key", b"ref"))
    run("upsert", "m", "-", "--tags", "shop", stdin=more)
    assert run("get", "m", 3).out == "id,x,tenant,year,shop\n3,5,007,,s\n"


def test_flags_read_variables(run, iris, monkeypatch):
    monkeypatch.setenv("KNND_K", "3")
    assert len(run("neighbors", "iris", "iris.csv").rows[0]) == 9


def test_evaluate_and_its_page(run, iris):
    assert "never saw" in iris.out
    assert "random forest" in run("evaluate", "iris", "--baselines", "--report", "out.html").out
    page = Page("out.html")
    assert page.sources == ["data:"] * 6 and "script" not in page.tags and HOSTILE in page.text
    given = json.loads(run("evaluate", "iris", "iris.csv", "--json").out)
    assert given["rows"] == 150 and given["accuracy"] > 0.9


@pytest.mark.parametrize(
    "flags",
    [
        ["-k", 1, "--columns", "3,4"],
        *(["--kind", kind] for kind in ("density", "k", "confusion", "precision", "weights")),
    ],
)
def test_pictures(run, iris, flags):
    run("plot", "iris", "-o", "a.png", *flags)
    assert (matplotlib.image.imread("a.png")[..., :3] < 0.98).any(axis=2).mean() > 0.02


def test_a_regressions_page_has_residuals_and_coverage(run, iris):
    run("fit", "size", "iris.csv", "--regress", "1")
    assert "90% intervals" in run("evaluate", "size", "--report", "out.html").out
    assert 'alt="Predicted against actual"' in Path("out.html").read_text()
    assert "Example mistakes" in run("evaluate", "iris").out
    assert "Example mistakes" in run("evaluate", "iris", "iris.csv").out


def test_suspects_condense_and_calibrate(run, iris):
    assert 0 < len(run("suspects", "iris").rows) < 15
    assert "of 150 rows" in run("condense", "iris", "small").out
    before = json.loads(run("info", "iris", "--json").out)["revision"]
    run("calibrate", "iris", "iris.csv")
    assert json.loads(run("info", "iris", "--json").out)["revision"] != before


def test_loadtest(run):
    points = np.random.default_rng(0).normal(size=(4300, 24))
    np.savez("a.npz", x=points[:4000], y=points[:4000, 0] > 0)
    np.savez("b.npz", x=points[4000:], y=points[4000:, 0] > 0)
    run("fit", "m", "a.npz", "--classify", "y", "--index", "scan")
    flags = "loadtest", "m", "b.npz", "--seconds", 0.3, "--json"
    closed = json.loads(
        run(
            *flags,
            "--recall",
            0.7,
            "--index",
            "faiss-lsh",
            "--concurrency",
            2,
            "--report",
            "out.html",
        ).out
    )["results"]
    assert [(r["index"], r["target"]) for r in closed] == [
        ("scan", 1),
        ("scan", 0.7),
        ("faiss-lsh", 0.7),
    ]
    assert closed[0]["recall"] == closed[0]["agreement"] == 1 and closed[0]["accuracy"] > 0.7
    for result in closed[1:]:
        assert 0.68 < result["recall"] < 1 and result["agreement"] < 1
    assert all(
        r["errors"] == 0 < r["p50_ms"] <= r["p95_ms"] <= r["p99_ms"] and r["rows_per_second"]
        for r in closed
    )
    assert Page("out.html").sources == ["data:"] * 3
    assert [model["name"] for model in json.loads(run("models", "--json").out)] == ["m"]
    (flooded,) = json.loads(run(*flags, "--recall", 1, "--rate", 100_000).out)["results"]
    assert flooded["generator_bound"] and flooded["errors"] > 0
    said = json.loads(run(*flags, "--recall", 1, "--protocol", "http").out)
    assert said["results"][0]["errors"] == 0 < said["results"][0]["rows_per_second"]
    assert said["choice"]["reason"].startswith("Choose scan, exact.")


def test_the_load_test_chooses_the_quickest_setting_with_good_answers():
    def line(target, rate, accuracy, errors=0):
        timing = rate, 1, 1000 / rate, 9
        return Result("scan", target, "4 callers", *timing, errors, {}, False, target, 1, accuracy)

    lines = [line(1, 100, 0.9), line(0.99, 105, 0.9), line(0.5, 900, 0.8), line(0.8, 500, 0.9, 1)]
    for by_latency in (False, True):
        assert choose(lines, by_latency).recall == 1
        assert choose([*lines, line(0.9, 200, 0.897)], by_latency).recall == 0.9


def test_commands_go_through_a_running_server(run, tmp_path):
    Path("a.csv").write_text("x,y\n1,a\n2,b\n")
    with serving(tmp_path / "data") as server:
        run("fit", "m", "a.csv", "--classify", "y", "-k", 1)
        assert run("predict", "m", "a.csv", "--server", server.address).out == "prediction\na\nb\n"
        assert run("health", server.address).out == "serving\n"
    with pytest.raises(knnd.Unavailable):
        run("health", server.address)


def test_a_refusal_is_one_line_and_a_failing_status(tmp_path):
    done = subprocess.run(
        command("info", "absent", "--data-dir", tmp_path), capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr == f"knnd: there is no model named 'absent' in {tmp_path}\n"


@pytest.mark.parametrize(
    "arguments", [("recover", "m"), ("get", "m"), ("backup", "b"), ("models",)]
)
def test_only_a_fit_makes_a_data_directory(run, tmp_path, arguments):
    with pytest.raises(knnd.NotFound, match=f"no data directory {tmp_path}/data"):
        run(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_the_hint_to_recover_can_be_run_and_one_model_restored(run, tmp_path):
    for name in ("m", "m-2"):
        run("fit", name, "-", stdin=b"x\n0\n1\n")
    run("backup", "copy")
    (folder,) = (path for path in tmp_path.glob("data/models/m-????????.*") if path.is_dir())
    (folder / "log.sqlite").write_bytes(b"damage" * 1000)
    with pytest.raises(knnd.Damaged) as damage:
        run("get", "m")
    hint = shlex.split(str(damage.value).split("`")[1])
    assert hint == ["knnd", "recover", "m", "--data-dir", str(tmp_path / "data")]
    assert "2 points" in run(*hint[1:]).out
    run("drop", "m")
    subprocess.run("cp -a copy/models/m-????????.* data/models/", shell=True, check=True)
    assert len(run("get", "m").rows) == len(run("get", "m-2").rows) == 2


def test_demo(run):
    accuracy = next(line for line in run("demo").out.splitlines() if "Accuracy" in line)
    assert float(accuracy.split()[-1].rstrip("%")) > 97


def test_neighbors_with_no_files_lists_the_stored_points_own(run, tmp_path):
    (tmp_path / "line.csv").write_text("name,x,side\na,0,l\nb,1,l\nc,5,r\n")
    run("fit", "m", "line.csv", "--classify", "side", "--ids", "name", "--scale", "none")
    rows = run("neighbors", "m", "-k", 1).rows
    assert [(r["id"], r["neighbor_1"], float(r["distance_1"]), r["label_1"]) for r in rows] == [
        ("a", "b", 1, "l"),
        ("b", "a", 1, "l"),
        ("c", "b", 4, "l"),
    ]
    with pytest.raises(knnd.InvalidInput, match="need files"):
        run("neighbors", "m", "--keep", "x")
