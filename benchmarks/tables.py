"""Tables, text and the other metrics, against scikit-learn's usual pipelines."""

import argparse
import contextlib
import functools
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import faiss
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import knnd
from benchmarks import harness, usual_pipeline
from benchmarks.harness import CORES, Table, command, race, timed, times
from benchmarks.table_sets import split_table
from knnd_cli.main import build


def in_new_process(*arguments):
    subprocess.run(arguments, check=True, capture_output=True)


def in_this_process(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        build()([*map(str, arguments)], standalone_mode=False)


def compare_on(folder, name, scratch, table):
    train, test, target = split_table(folder, name)
    files = (scratch / "train.csv", scratch / "test.csv")
    outputs = (scratch / "knnd.csv", scratch / "pipeline.csv")
    train.to_csv(files[0], index=False)
    test.to_csv(files[1], index=False)
    task, place = "--classify" if name == "adult" else "--regress", ("--data-dir", scratch / "data")
    lines = (
        ("fit", "m", files[0], task, target, "--replace", *place),
        ("predict", "m", files[1], "-o", outputs[0], *place),
    )
    seconds, _ = race(
        {
            "cold": lambda: [in_new_process(*command(*line)) for line in lines],
            "cold pipeline": lambda: in_new_process(
                sys.executable, usual_pipeline.__file__, *files, target, outputs[1]
            ),
            "warm": lambda: [in_this_process(*line) for line in lines],
            "warm pipeline": lambda: usual_pipeline.run(*files, target, outputs[1]),
        }
    )
    found = [pd.read_csv(path)["prediction"].to_numpy() for path in outputs]
    truth = test[target].to_numpy()
    errors = [
        f"{(each != truth).mean():.2%}"
        if name == "adult"
        else np.sqrt(((each - truth) ** 2).mean())
        for each in found
    ]
    leads = (
        f"{seconds[way]:.2f} s, {times(seconds[f'{way} pipeline'] / seconds[way])}"
        for way in ("cold", "warm")
    )
    table.row(name, *errors, *leads)


def file_to_file(folder, scratch):
    table = Table(
        "From file to file, with defaults",
        "set",
        "knnd's error",
        "the pipeline's",
        "in new processes",
        "with imports done",
    )
    for name in ("adult", "california-housing", "diamonds"):
        compare_on(folder, name, scratch, table)


def in_memory(folder, arrays, client):
    table = Table(
        "Predictions in memory, k=5",
        "work",
        "knnd's rows/s",
        "fastest peer",
        "its rows/s",
        "lead",
        "agreement",
    )

    def compare(title, model, queries, peers):
        calls = peers | {"knnd": functools.partial(model.predict, queries)}
        seconds, found = race(calls, 2)
        ours = seconds.pop("knnd")
        best = min(seconds, key=seconds.get)
        agreement = (found["knnd"] == found["scikit-learn"]).mean()
        table.row(
            title,
            len(queries) / ours,
            best,
            len(queries) / seconds[best],
            times(seconds[best] / ours),
            f"{agreement:.1%}",
        )
        return found["knnd"]

    train, test, target = split_table(folder, "banking77")
    texts = test["text"].tolist()
    peer = make_pipeline(
        TfidfVectorizer(sublinear_tf=True), KNeighborsClassifier(metric="cosine", n_jobs=CORES)
    ).fit(train["text"], train[target])
    model = client.fit("m", train["text"], labels=train[target], replace=True)
    accuracy = (model.predict(texts) == test[target]).mean()
    compare(
        f"banking77 text ({accuracy:.1%} accurate)",
        model,
        texts,
        {"scikit-learn": lambda: peer.predict(texts)},
    )

    cases = [("geonames", "haversine", 20_000), ("fashion-mnist", "manhattan", 400)]
    cases += [
        (name, metric, 500)
        for metric in ("manhattan", "cosine", "chebyshev", "minkowski", "hamming")
        for name in ("shuttle", "letter", "optdigits")
    ]
    for name, metric, count in cases:
        data, power = harness.load(arrays, name), {"p": 3} if metric == "minkowski" else {}
        queries, seen = data.test[:count], np.radians if metric == "haversine" else np.asarray
        fitted = KNeighborsClassifier(metric=metric, n_jobs=CORES, **power).fit(
            seen(data.train), data.labels
        )
        peers = {"scikit-learn": functools.partial(fitted.predict, seen(queries))}
        if name == "fashion-mnist":
            index = faiss.IndexFlat(data.train.shape[1], faiss.METRIC_L1)
            index.add(data.train)
            peers["FAISS flat"] = functools.partial(index.search, queries, 5)
        compare(
            f"{name}, {metric}",
            client.fit("m", data.train, labels=data.labels, metric=metric, replace=True, **power),
            queries,
            peers,
        )


def large_job(folder, scratch, rows):
    train, test, target = split_table(folder, "diamonds")
    many = test.drop(columns=target).sample(rows, replace=True, random_state=0)
    many.to_csv(scratch / "many.csv", index=False)
    with knnd.embedded(scratch / "data") as client:
        model = client.fit("m", train.drop(columns=target), targets=train[target], replace=True)
        from_memory, expected = timed(lambda: model.predict(many))
    # Peak memory is read by a small process, since a child starts with its parent's on record.
    watcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(-1).ru_maxrss)"
    )
    job = command(
        "predict",
        "m",
        scratch / "many.csv",
        "-o",
        scratch / "out.csv",
        "--data-dir",
        scratch / "data",
    )
    from_file, peak = timed(lambda: subprocess.check_output([sys.executable, "-c", watcher, *job]))
    assert np.allclose(pd.read_csv(scratch / "out.csv")["prediction"], expected, rtol=1e-12)
    table = Table(
        f"A job of {rows:,} rows of diamonds", "from CSV, rows/s", "from memory", "share", "peak MB"
    )
    table.row(
        rows / from_file,
        rows / from_memory,
        f"{from_memory / from_file:.0%}",
        int(peak) * 1024 / 1e6,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="holds the CSV files")
    parser.add_argument("arrays", type=Path, help="holds the .npz files")
    parser.add_argument("--only", choices=["files", "memory", "job"])
    parser.add_argument("--rows", type=int, default=5_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, knnd.embedded() as client:
        if arguments.only in (None, "files"):
            file_to_file(arguments.tables, Path(scratch))
        if arguments.only in (None, "memory"):
            in_memory(arguments.tables, arguments.arrays, client)
        if arguments.only in (None, "job"):
            large_job(arguments.tables, Path(scratch), arguments.rows)


if __name__ == "__main__":
    main()
