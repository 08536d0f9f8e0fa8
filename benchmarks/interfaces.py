"""Each operation through each interface, beside the quickest way to do it without knnd."""

import asyncio
import contextlib
import functools
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import faiss
import numpy as np
import sklearn.neighbors
from sklearn.model_selection import GridSearchCV

import knnd
from benchmarks import harness
from benchmarks.exact_peers import Peer, exact_peers, makers
from benchmarks.harness import Table, command, race, timed, times
from knnd.sklearn import KNeighborsClassifier

K, WRITTEN, DENSE, JOB = 10, 1000, 100, 100_000
GRID = {"n_neighbors": [1, 5, 10, 30, 100], "weights": ["uniform", "distance"]}
SCRIPT = """
import faiss, numpy as np
index, labels = faiss.read_index("flat"), np.load("y.npy")
votes = labels[index.search(np.load("job.npy"), 10)[1]]
np.savetxt("out.csv", [np.bincount(row).argmax() for row in votes], "%d")
"""


def operations(data, tags, client, finish=lambda result: result):
    """For a blocking client or, with `finish`, an async one."""

    def fit(name, **options):
        return finish(
            client.fit(name, data.train, labels=data.labels, tags=tags, replace=True, **options)
        )

    model, written = fit("m", k=K), fit("written", k=K)
    calls = {
        "predict": lambda: model.predict(data.test),
        "neighbours": lambda: model.neighbors(data.test),
        "filter": lambda: model.predict(data.test, where={"part": 1}),
        "density": lambda: model.density(data.test[:DENSE], bandwidth=0.5, log=True),
        "upsert": lambda: written.upsert(data.test[:WRITTEN], labels=data.test_labels[:WRITTEN]),
    }
    fits = {"fit": lambda: fit("other"), "tune": lambda: fit("other", tune=True)}
    return fits | {name: lambda call=call: finish(call()) for name, call in calls.items()}


def wrapper(data):
    fitted = KNeighborsClassifier(K).fit(data.train, data.labels)
    saved = pickle.dumps(fitted)
    return {
        "fit": lambda: KNeighborsClassifier(K).fit(data.train, data.labels),
        "restart": lambda: pickle.loads(saved).predict(data.test[:1]),
        "predict": lambda: fitted.predict(data.test),
        "neighbours": lambda: fitted.kneighbors(data.test),
        "tune": lambda: GridSearchCV(fitted, GRID, cv=2).fit(data.train, data.labels),
    }


def commands(data, tags, scratch):
    np.savez(scratch / "train.npz", x=data.train, y=data.labels, **tags)
    np.savez(scratch / "more.npz", x=data.test[:WRITTEN], y=data.test_labels[:WRITTEN])
    np.save(scratch / "test.npy", data.test)
    np.save(scratch / "job.npy", np.resize(data.test, (JOB, data.test.shape[1])))
    np.save(scratch / "one.npy", data.test[:1])

    def line(text):
        arguments = command(*text.split(), "--data-dir", "data")
        return functools.partial(
            subprocess.run, arguments, cwd=scratch, check=True, capture_output=True
        )

    fit = "train.npz --classify y --tags part --replace"
    for name in ("m", "written"):
        line(f"fit {name} {fit} -k {K}")()
    return {
        "fit": line(f"fit other {fit}"),
        "tune": line(f"fit other {fit} --tune"),
        "restart": line("predict m one.npy"),
        "predict": line("predict m test.npy"),
        "neighbours": line("neighbors m test.npy -o out.csv"),
        "filter": line("predict m test.npy --where part=1"),
        "upsert": line("upsert written more.npz"),
        "batch job": line("predict m job.npy -o out.csv"),
    }


def reopened(data, directory):
    with knnd.embedded(directory) as client:
        client.model("m").predict(data.test[:1])


def restarted(data, directory):
    with harness.server(directory=directory) as (client, _, _):
        client.model("m").predict(data.test[:1])


def peers(data, tags, scratch):
    """Each operation's peer, and its name. None of them makes anything durable."""
    every = exact_peers(data.train, data.labels, K)
    every = {n: peer for n, peer in every.items() if isinstance(peer, Peer)}  # in this process
    seconds, _ = race({n: functools.partial(p.predict, data.test) for n, p in every.items()}, 2)
    name = min(seconds, key=seconds.get)
    fastest, make = every[name], makers(data.train.shape[1])[name].make
    passing = tags["part"] == 1

    def filtered():
        make(data.train[passing], data.labels[passing], K).predict(data.test)

    flat = faiss.IndexFlatL2(data.train.shape[1])
    flat.add(data.train)
    faiss.write_index(flat, path := str(scratch / "flat"))
    np.save(scratch / "y.npy", np.unique(data.labels, return_inverse=True)[1])
    density = sklearn.neighbors.KernelDensity(bandwidth=0.5, leaf_size=len(data.train))
    density.fit(data.train)
    tuner = GridSearchCV(sklearn.neighbors.KNeighborsClassifier(), GRID, cv=2)
    script = functools.partial(
        subprocess.run, [sys.executable, "-c", SCRIPT], cwd=scratch, check=True
    )
    return {
        "fit": (name, lambda: make(data.train, data.labels, K)),
        "restart": ("FAISS flat", lambda: faiss.read_index(path).search(data.test[:1], K)),
        "predict": (name, lambda: fastest.predict(data.test)),
        "neighbours": (name, lambda: fastest.neighbors(data.test)),
        "filter": (f"{name}, fitted on those rows", filtered),
        "upsert": ("FAISS flat", lambda: flat.add(data.test[:WRITTEN])),
        "tune": ("GridSearchCV", lambda: tuner.fit(data.train, data.labels)),
        "density": ("KernelDensity", lambda: density.score_samples(data.test[:DENSE])),
        "batch job": ("a FAISS script", script),
    }


def compare(data):
    tags = {"part": np.arange(len(data.train)) % 4}
    with contextlib.ExitStack() as stack, asyncio.Runner() as runner:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        remote, _, address = stack.enter_context(harness.server())
        awaited = knnd.aio.connect(address)
        interfaces = {
            "remote": operations(data, tags, remote),
            "embedded": operations(data, tags, stack.enter_context(knnd.embedded(scratch / "own"))),
            "async": operations(data, tags, awaited, runner.run),
            "scikit-learn wrapper": wrapper(data),
            "command line": commands(data, tags, scratch),
        }
        interfaces["embedded"]["restart"] = functools.partial(reopened, data, scratch / "data")
        interfaces["remote"]["restart"] = functools.partial(restarted, data, scratch / "data")
        title = f"{data.name}: milliseconds, and lead over the peer"
        table = Table(title, "operation", "peer", "its time", *interfaces)
        for operation, (name, peer) in peers(data, tags, scratch).items():
            calls = {title: own[operation] for title, own in interfaces.items() if operation in own}
            if operation == "tune":  # the peer is too slow to repeat
                seconds = race(calls, 2)[0] | {"peer": timed(peer)[0]}
            else:
                seconds, _ = race(calls | {"peer": peer}, 4)
            cells = (
                f"{1000 * seconds[n]:,.0f} ({times(seconds['peer'] / seconds[n])})"
                if n in seconds
                else ""
                for n in interfaces
            )
            table.row(operation, name, 1000 * seconds["peer"], *cells)
        runner.run(awaited.close())


if __name__ == "__main__":
    for each in harness.datasets(harness.parser(__doc__, "clinc150").parse_args()):
        compare(each)
