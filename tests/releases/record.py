"""Writes a data directory with the installed release of knnd, and the answers that it gives.

    python tests/releases/record.py tests/releases/VERSION

Run it once for each storage format. `test_releases.py` holds every later release to the result.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import scipy.sparse

import knnd

WORDS = ["card", "late", "refund", "Orléans", "pin", "fee", "東京", "lost", "top", "up", "rate"]


def noise(rows, columns):
    """In [0, 1), by integer arithmetic, so that no library's release can change it."""
    cells = (np.asarray(rows, np.int64)[:, None] * 1009 + np.arange(columns) * 7919 + 13) % 65521
    return cells * cells % 65521 * cells % 65521 / 65521


def texts(rows, words=6):
    picks = (noise(rows, words) * len(WORDS)).astype(int)
    later = [" later" if 900 <= row < 1000 else "" for row in rows]  # a word that no fit has seen
    return [" ".join(WORDS[at] for at in own) + end for own, end in zip(picks, later, strict=True)]


def table(rows):
    values = noise(rows, 4)
    return {
        "id": [int(row) for row in rows],
        "area": [
            None if row % 11 == 0 else 200 * v for row, v in zip(rows, values[:, 0], strict=True)
        ],
        "town": [None if row % 13 == 0 else f"town {row // 100}{row % 3}" for row in rows],
        "built": [
            f"{13 + int(15 * v)}/0{1 + int(9 * v)}/{1950 + int(70 * v)}" for v in values[:, 1]
        ],
        "garden": values[:, 2] > 0.5,
    }


def sparse(rows):
    values = noise(rows, 30)
    return scipy.sparse.csr_array(np.where(values > 0.7, values, 0) + np.eye(1, 30))


def places(rows):
    values = noise(rows, 2)
    return {"lon": 360 * values[:, 0] - 180, "lat": 170 * values[:, 1] - 85}


def words_as_labels(rows):
    return {
        "labels": [
            WORDS[int(3 * v) + row // 900]
            for row, v in zip(rows, noise(rows, 1)[:, 0], strict=True)
        ]
    }


def tagged(rows):
    tags = {
        "tenant": [None if row % 7 == 0 else "abc"[row % 3] for row in rows],
        "year": 2020 + rows % 6,
        "score": noise(rows, 1)[:, 0],
        "open": rows % 2 == 0,
        "day": np.datetime64("2026-01-01") + rows,
    }
    return words_as_labels(rows) | {"ids": [f"row-{row}" for row in rows], "tags": tags}


def one_target(rows):
    return {"targets": noise(rows, 3) @ [300, 40, -20] - 150}


def floats(columns, dtype=np.float32):
    return lambda rows: noise(rows, columns).astype(dtype)


# For each model: its row count, its points, what is stored beside them, and its fit options.
MODELS = {
    "tagged": (300, floats(24), tagged, {"k": 3, "weights": "distance"}),
    "bytes": (
        80,
        lambda rows: (255 * noise(rows, 16)).astype(np.uint8),
        lambda rows: {"labels": rows % 4, "ids": rows * 2**40},
        {"metric": "manhattan", "class_weights": "balanced"},
    ),
    "outputs": (
        80,
        floats(3, np.float64),
        lambda rows: {"targets": noise(rows, 2) - 0.5},
        {"metric": "minkowski", "p": 3, "scale": "robust", "weights": "adaptive"},
    ),
    "search": (80, floats(8), lambda rows: {}, {"metric": "cosine", "index": "faiss-flat"}),
    "tuned-table": (200, table, one_target, {"tune": True}),
    "tuned-array": (120, floats(6), words_as_labels, {"tune": True}),
    "hamming": (80, table, words_as_labels, {"metric": "hamming", "ignore": ["built"]}),
    "places": (80, places, lambda rows: {"labels": rows % 2 == 0}, {"metric": "haversine"}),
    "sparse": (80, sparse, lambda rows: {"labels": rows % 3 / 2}, {"metric": "cosine"}),
    "text": (80, texts, words_as_labels, {}),
    "text-column": (80, lambda rows: {"body": texts(rows)}, one_target, {"text": "counts"}),
    "approximate": (
        2100,
        lambda rows: (255 * noise(rows, 24)).astype(np.uint8),
        lambda rows: {},
        {"recall": 0.9},
    ),
    "graph": (300, floats(4), lambda rows: {}, {"index": "faiss-hnsw", "hnsw_m": 8}),
    "sharded": (120, floats(8), tagged, {"shards": 2}),
}
CALIBRATED = ("tagged", "tuned-table", "text")
FILTERS = (
    {"tenant": "a"},
    {"year": {">=": 2023}, "open": True},
    {"score": {"<": 0.5}, "day": {">": np.datetime64("2026-02-01")}},
)


def plain(value):
    """As JSON holds it, with each array's kind."""
    if isinstance(value, np.ndarray):
        kind = "U" if value.dtype == object else value.dtype.kind
        return {kind: plain((value.astype(str) if kind == "M" else value).tolist())}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return plain({name: each for name, each in vars(value).items() if each is not None})
    return None if value != value else value


def answers(client, name):
    model, queries = client.model(name), MODELS[name][1](np.arange(5000, 5006))
    info, rows = model.info(), model.get()
    found = {
        "info": {
            field: getattr(info, field)
            for field in ("task", "count", "dimensions", "classes", "tags", "revision", "tuning")
        },
        "settings": info.settings,
        "columns": [(column.name, column.kind, column.weight) for column in info.columns],
        "ids": rows.ids[:: max(len(rows) // 400, 1)],
        "rows": rows[:: len(rows) // 8],
        "neighbors": model.neighbors(queries, recall=1.0),
        "filtered": [model.neighbors(queries, where=where).ids for where in FILTERS if info.tags],
    }
    if info.task != "search":
        found["predictions"] = model.predict(queries)
    if name in CALIBRATED:
        ask = model.predict_interval if info.task == "regression" else model.predict_set
        found |= {"conformal": ask(queries, coverage=0.5), "novelty": model.novelty(queries)}
    return plain(found)


def write(client, name, rows, delete):
    model, (_, points, beside, _) = client.model(name), MODELS[name]
    model.upsert(points(rows), **beside(rows))
    model.delete(model.get().ids[delete])


def fit_all(directory):
    import distributed

    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    serve = [sys.executable, "-m", "knnd_cli", "serve", "--port", "0", "--data-dir", directory]
    serve += "--dask", cluster.scheduler_address
    with cluster, subprocess.Popen(serve, stdout=subprocess.PIPE) as server, ExitStack() as stack:
        stack.callback(server.terminate)
        server.stdout.readline()
        with knnd.embedded(directory) as client:
            for name, (count, points, beside, options) in MODELS.items():
                rows, unseen = np.arange(count), np.arange(700, 760)
                model = client.fit(name, points(rows), **beside(rows), **options)
                if name in CALIBRATED:
                    truth = {n: v for n, v in beside(unseen).items() if n in ("labels", "targets")}
                    model.calibrate(points(unseen), **truth)
            client.fit("empty", [[1.0]]).delete([0])
            for name, (count, *_) in MODELS.items():
                write(client, name, np.arange(count - 3, count + 5), slice(1, 40, 9))


def write_and_crash(directory):
    """Leaves commits that are only in the logs, one of them large enough for a file of its own."""
    client = knnd.embedded(directory)
    client._transport._service.catalog.compactor.stop()
    for name in ("tagged", "bytes", "tuned-table", "sparse", "text", "sharded"):
        write(client, name, np.arange(900, 904), slice(2, 30, 7))
    rows = np.arange(4000) % 40 + 1000
    client.model("text").upsert(texts(rows, words=40), **words_as_labels(rows))
    os._exit(0)


def main(folder):
    data = folder / "data"
    fit_all(data)
    subprocess.run([sys.executable, __file__, "--crash", data], check=True)
    (data / "knnd.lock").unlink()
    with (
        tempfile.TemporaryDirectory() as scratch,
        knnd.embedded(shutil.copytree(data, Path(scratch, "copy"))) as client,
    ):
        lines = [f"{json.dumps(name)}: {json.dumps(answers(client, name))}" for name in MODELS]
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    (write_and_crash if "--crash" in sys.argv else main)(Path(sys.argv[-1]).resolve())
