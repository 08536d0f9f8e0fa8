import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import knnd
from processes import eventually, serving

POINTS = np.arange(600.0)[:, None]


def test_a_replica_follows_the_writer_without_dropping_calls(tmp_path, serve):
    addresses = [serve(tmp_path).address, serve(tmp_path, read_only=True).address]
    with knnd.connect(addresses[0]) as writer, knnd.connect(addresses[1], retries=0) as replica:
        written = writer.fit("m", POINTS, labels=["old"] * 600, k=1)
        model = replica.model("m")
        for write in (lambda: model.upsert([[1]], labels=["x"]), lambda: replica.drop("m")):
            with pytest.raises(knnd.Denied, match="read-only"):
                write()
        with knnd.connect(
            addresses[::-1]
        ) as either:  # a write finds the writer among the addresses
            either.model("m").upsert([[-5]], labels=["a new one"])
        written.delete([0])
        written.compact()
        eventually(
            lambda: (
                model.predict([[-5], [0]]).tolist() == ["a new one", "old"]
                and model.revision == written.info().revision
            )
        )
        writer.fit("m", POINTS, labels=["replaced"] * 600, replace=True)
        eventually(lambda: model.predict([[0]]).item() == "replaced")
        writer.drop("m")
        eventually(lambda: replica.models() == [])


def test_killing_one_of_two_replicas_fails_no_call(tmp_path):
    with knnd.embedded(tmp_path) as writer:
        writer.fit("m", POINTS, k=1)
    with (
        serving(tmp_path, "--read-only") as first,
        serving(tmp_path, "--read-only") as second,
        knnd.connect(f"{first.address},{second.address}") as client,
        ThreadPoolExecutor(4) as threads,
    ):
        model, done, calls = client.model("m"), threading.Event(), []

        def ask(rows):
            while not done.is_set() and len(calls) < 50_000:
                assert model.neighbors(POINTS[:rows]).ids.ravel().tolist() == list(range(rows))
                calls.append(rows)

        callers = [threads.submit(ask, rows) for rows in (1, 1, 5, 600)]
        try:
            eventually(lambda: len(calls) > 200)
            first.kill()
            before = len(calls)
            eventually(lambda: len(calls) > before + 200)
        finally:
            done.set()
        assert [caller.exception() for caller in callers] == [None] * 4


def test_calls_are_balanced(serve):
    addresses = [serve().address for _ in range(2)]
    for label, address in enumerate(addresses):
        with knnd.connect(address) as client:
            client.fit("m", [[0]], labels=[label])
    with knnd.connect(addresses) as client:
        model = client.model("m")
        assert sum(model.predict([[0]]).item() for _ in range(10)) == 5
