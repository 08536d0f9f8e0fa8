"""The server's peak memory in each call, as rows, k, classes, outputs and words grow in turn.

A call that is still at work after `--patience` seconds is cancelled, and the time until the server
is idle is shown. Linux only.
"""

import argparse
import contextlib
import importlib.util
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse

import knnd
from benchmarks import harness
from knnd.values import take

LIMIT, ALLOWANCE = 500, 350  # MB
RANDOM = np.random.default_rng(0)


def points(count, dimensions):
    """Around 100 centres, so that searches are quick."""
    values = RANDOM.random((count, dimensions), np.float32)
    values += 3 * RANDOM.random((100, dimensions), np.float32)[np.arange(count) % 100]
    return values


def labelled(features, count, classes=10, **options):
    return {"X": features, "labels": np.arange(count) % classes, **options}


def dense(count, dimensions, classes=10, **options):
    return labelled(points(count, dimensions), count, classes, **options)


def outputs(count, width):
    return {"X": points(count, 4), "targets": RANDOM.random((count, width))}


def texts(count, length, words):
    drawn = RANDOM.integers(words, size=(count, length)).tolist()
    return labelled(np.array([" ".join(f"w{n}" for n in row) for row in drawn], object), count)


def table(count, columns, categories):
    names = np.array([f"c{n}" for n in range(categories)], object)
    own = RANDOM.integers(categories, size=(columns, 100))[:, np.arange(count) % 100]
    named = {f"kind{at}": names[codes] for at, codes in enumerate(own)}
    return labelled(named | {"size": RANDOM.random(count)}, count)


def sparse(count, entries):
    matrix = scipy.sparse.random_array((count, 10**6), density=entries / 1e6, rng=RANDOM)
    return labelled(matrix.tocsr(), count)


def strings(count):
    names = np.array([f"{n:040}" for n in range(count)], object)
    return dense(count, 4, ids=names, tags={"name": names, "day": np.arange(count) % 365})


def indexed(index, count, dimensions, **options):
    return lambda: dense(count, dimensions, index=index, **options)


SEARCHING = "fit", "predict", "upsert", "compact", "restart"
LONG = (
    "sets or intervals",
    "novelty",
    "density",
    "evaluate",
    "evaluate rows",
    "baselines",
    "suspects",
    "condense",
    "tune",
)
FINISHED = "small: 6,000 x 32"  # none of its calls is cancelled
MODELS = {  # what to fit, and which calls to try, if not all
    "rows: 2M x 4": (lambda: dense(2_000_000, 4), None),
    "rows: 300,000 x 256": (lambda: dense(300_000, 256), None),
    "columns: 1,000 x 65,536": (lambda: dense(1000, 65_536), None),
    "classes: 200,000": (lambda: dense(200_000, 8, classes=200_000), None),
    "outputs: 10,000 x 1,000": (lambda: outputs(10_000, 1000), None),
    "outputs: 300 x 65,536": (lambda: outputs(300, 65_536), None),
    "words: 800,000": (lambda: texts(100_000, 20, 900_000), None),
    "categories: 300,000 x 8 x 46": (lambda: table(300_000, 8, 46), None),
    "sparse: 5M entries": (lambda: sparse(100_000, 50), SEARCHING),
    "string ids and tags: 600,000": (lambda: strings(600_000), (*SEARCHING, "get", "delete")),
    "duplicates: 1M x 32": (
        lambda: labelled(np.tile(points(2000, 32), (500, 1)), 10**6),
        SEARCHING,
    ),
    "small: 6,000 x 32": (lambda: dense(6000, 32, classes=150), ("fit", "tune", "baselines")),
    "too many rows": (lambda: dense(600_000, 256), ("fit",)),
    "too many words": (lambda: texts(200_000, 20, 10**9), ("fit",)),
    "manhattan": (indexed("scan", 300_000, 256, metric="manhattan"), SEARCHING),
    "kdtree": (indexed("kdtree", 2_000_000, 4), SEARCHING),
    "faiss-flat": (indexed("faiss-flat", 200_000, 256), SEARCHING),
    "faiss-lsh": (indexed("faiss-lsh", 100_000, 256, candidates=100), SEARCHING),
    "faiss-ivf": (indexed("faiss-ivf", 200_000, 256, nprobe=8), SEARCHING),
    "faiss-hnsw": (indexed("faiss-hnsw", 40_000, 256), SEARCHING),
    "torch": (indexed("torch", 200_000, 256, device="cpu"), SEARCHING),
}


def calls(client, given, backups):
    """Each call by name. The library sends up to 256 rows as one message, and streams more."""
    field = "labels" if "labels" in given else "targets"
    count, model = len(given[field]), lambda: client.model("m")
    ids = given.get("ids", np.arange(count))

    def rows(most):
        return take(given["X"], slice(most))

    def known(most):
        return {"X": rows(most), field: given[field][:most]}

    def stream(ask, most, **options):
        return lambda: getattr(model(), ask)(rows(most), **options)

    def copying(work):
        work()
        client.drop("other")

    classifying, listed = field == "labels", 100_000 if field == "labels" else 200
    return {
        "fit": lambda: client.fit("m", **given),
        "predict": stream("predict", 1000),
        "predict, k=100,000": stream("predict", 4, k=100_000),
        "neighbors, unary": stream("neighbors", 256 if classifying else 8, k=256),
        "neighbors, large k": stream("neighbors", 4 if classifying else 2, k=listed),
        "within": stream("within", 4 if classifying else 2, radius=1e9, limit=listed),
        **({"probabilities, unary": stream("predict_proba", 256)} if classifying else {}),
        **({"probabilities": stream("predict_proba", 300)} if classifying else {}),
        "sets or intervals": stream(
            "predict_set" if classifying else "predict_interval", 300, coverage=0.5
        ),
        "novelty": stream("novelty", 300, k=2000),
        "density": stream("density", 100),
        "evaluate": lambda: model().evaluate(max_k=1000),
        "evaluate rows": lambda: model().evaluate(**known(100_000)),
        "baselines": lambda: model().evaluate(max_k=1, baselines=True),
        "calibrate": lambda: (model().calibrate(**known(100_000)), model().calibrate(None)),
        "suspects": lambda: model().suspects(k=1000),
        "condense": lambda: copying(lambda: model().condense("other")),
        "copy": lambda: copying(lambda: model().copy("other")),
        "get": lambda: model().get(),
        "backup": lambda: client.backup(Path(backups, "copy")),
        "upsert": lambda: model().upsert(**known(count // 20), ids=ids[: count // 20]),
        "delete": lambda: model().delete(ids[1::2]),
        "compact": lambda: model().compact(),
        "restart": stream("predict", 300),
        "tune": lambda: (client.drop("m"), client.fit("m", **given, tune=True)),
    }


def busy_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def seconds_until_idle(process):
    start = time.perf_counter()
    while True:
        waited, before = time.perf_counter() - start, busy_seconds(process)
        time.sleep(0.2)
        if busy_seconds(process) - before < 0.03:
            return waited


def outcome(call, process):
    try:
        seconds = harness.timed(call).seconds
    except knnd.DeadlineExceeded:
        return f"cancelled; idle in {seconds_until_idle(process):.1f} s"
    except (knnd.Full, knnd.Overloaded, knnd.InvalidInput) as refusal:
        return "refused" if "memory" in str(refusal) or "limited" in str(refusal) else "not offered"
    return f"answered in {seconds:.1f} s"


def run(name, patience, report):
    """Yields each call's peak."""
    make, chosen = MODELS[name]
    given = make()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def start():
            stack.close()
            serving = harness.server("--max-memory", f"{LIMIT}MB", directory=Path(scratch, "data"))
            _, process, address = stack.enter_context(serving)
            clients = (knnd.connect(address, timeout=t, retries=0) for t in (300, patience))
            return process, *(calls(stack.enter_context(c), given, scratch) for c in clients)

        process, patient, hasty = start()
        for call in [each for each in patient if each in (chosen or patient)]:
            if call == "restart":
                process, patient, hasty = start()
            else:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
            began = time.perf_counter()
            result = outcome(
                (hasty if call in LONG and name != FINISHED else patient)[call], process
            )
            if result == "refused":
                result += f" in {time.perf_counter() - began:.1f} s"
            report.row(name, call, result, peak := harness.memory(process) / 1e6)
            yield peak
            if call == "fit" and not result.startswith("answered"):
                return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="parts of their names; default: all")
    parser.add_argument("--patience", type=float, default=1.5)
    arguments = parser.parse_args()
    names = [n for n in MODELS if any(part in n for part in arguments.models or [""])]
    names = [n for n in names if n != "torch" or importlib.util.find_spec("torch")]
    report = harness.Table(f"Under --max-memory {LIMIT}MB", "model", "call", "outcome", "peak MB")
    peaks = {name: max(run(name, arguments.patience, report)) for name in names}
    peaks.pop("torch", None)  # the library alone can take more than the allowance
    peak = max(peaks.values(), default=0)
    print(f"\nBesides torch, the highest peak was {peak:,.0f} MB, of {LIMIT + ALLOWANCE} allowed.")
    sys.exit(peak > LIMIT + ALLOWANCE)


if __name__ == "__main__":
    main()
