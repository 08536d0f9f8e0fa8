"""Work stops when its caller leaves or presses Ctrl-C, and leaves nothing half made."""

import contextlib
import itertools
import math
import signal
import subprocess

import numpy as np
import pytest

from knnd_server.cancellation import Cancellation, Cancelled
from knnd_server.search import threads
from knnd_server.search.threads import Pool

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2400, 24)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
TEXTS = [f"word{n % 50} other{n % 7}" for n in range(2400)]


class Leaving(Cancellation):
    """A caller who is gone once the work has checked this many times."""

    def __init__(self, patience=math.inf):
        self._patience, self._count, self.checks = patience, itertools.count(1), 0

    @property
    def cancelled(self):
        self.checks = next(self._count)
        return self.checks > self._patience


def fit(points, **options):
    return lambda client, _: client.fit("new", points, labels=Y[: len(points)], **options)


WORK = {
    **{name: fit(X, index=name) for name in ("scan", "faiss-flat", "faiss-lsh", "faiss-hnsw")},
    "faiss-ivf": fit(np.tile(X, 3), index="faiss-ivf", nprobe=2),
    "recall": fit(X, recall=0.9),
    "text": fit(TEXTS),
    "tune": fit(X[:200], tune=True),
    "suspects": lambda _, model: model.suspects(k=50),
    "evaluate": lambda _, model: model.evaluate(),
    "condense": lambda _, model: model.condense("new"),
    "copy": lambda _, model: model.copy("new"),
    "compact": lambda _, model: model.compact(),
    "sets": lambda _, model: model.predict_set(X[:1]),
    "density": lambda _, model: model.density(X[:99]),
}


@pytest.mark.parametrize("name", WORK)
def test_work_stops_part_way_and_leaves_nothing_behind(client, name):
    def attempt(caller):
        model = client.fit("m", X, labels=Y, replace=True)
        model.delete([0])
        expected = model.neighbors(X[:40]).ids
        with contextlib.suppress(Cancelled), caller.watching():
            WORK[name](client, model)
            return True
        assert [info.name for info in client.models()] == ["m"]
        assert client._transport.memory.reserved == 0
        assert np.array_equal(model.neighbors(X[:40]).ids, expected)
        assert model.predict_set(X[1:2]) == [[Y[1]]] or name != "sets"
        return False

    staying = Leaving()
    assert attempt(staying)
    for info in client.models():
        client.drop(info.name)
    assert staying.checks >= 4
    for patience in (staying.checks // 4, staying.checks // 2):
        leaving = Leaving(patience)
        assert not attempt(leaving)
        assert leaving.checks <= patience + threads.POOL.size


def test_a_cancelled_search_does_not_give_up_the_index_without_duplicates(client):
    model = client.fit("m", np.tile(X[:60], (60, 1)))
    searcher = client._transport.catalog.get("m").version.parts[0].segment.searcher
    with pytest.raises(Cancelled), Leaving(1).watching():
        searcher._duplicates.deduplicated(5)
    assert len(searcher._duplicates.deduplicated(5).rows) == 60 * 8
    assert model.neighbors(X[:1], k=2).ids.tolist() == [[0, 60]]


def test_cancelling_baselines_ends_their_process(client, monkeypatch):
    caller, started, popen = Cancellation(), [], subprocess.Popen

    def start(*arguments, **options):
        started.append(popen(*arguments, **options))
        caller.cancel()
        return started[0]

    model = client.fit("m", X[:100], labels=Y[:100])
    monkeypatch.setattr(subprocess, "Popen", start)
    with pytest.raises(Cancelled), caller.watching():
        model.evaluate(baselines=True)
    assert started[0].returncode == -signal.SIGKILL


def test_every_thread_of_the_pool_stops():
    caller, done = Cancellation(), []

    def work(block):
        done.append(block)
        caller.cancel()

    with pytest.raises(Cancelled), caller.watching():
        Pool(4).map_blocks(work, 1000, most=1)
    assert len(done) <= 4


@pytest.mark.parametrize("row_seconds", [1e-6, 1e-3, 0.1])
def test_blocks_are_as_large_as_the_clock_allows(monkeypatch, row_seconds):
    blocks = []
    monkeypatch.setattr(
        threads.time, "perf_counter", lambda: row_seconds * (blocks[-1].stop if blocks else 0)
    )
    Pool(1).run_paced(blocks.append, 5000, most=4000, row_seconds=0.2)
    assert [each.start for each in blocks] == [0, *(each.stop for each in blocks[:-1])]
    assert blocks[-1].stop == 5000
    largest = max(each.stop - each.start for each in blocks)
    assert 0.6 <= largest / min(0.5 / row_seconds, 4000) <= 1


def test_blocks_grow_where_even_the_smallest_is_slow(monkeypatch):
    blocks = []
    monkeypatch.setattr(threads.time, "perf_counter", lambda: 3.0 * len(blocks))
    Pool(1).run_paced(blocks.append, 5000, most=4000, row_seconds=1.0)
    assert blocks[-1].stop == 5000 and len(blocks) < 15


@pytest.mark.parametrize("rows", [1, 300_000])
def test_ctrl_c_in_an_embedded_call_is_a_keyboard_interrupt(client, rows):
    model, queries = client.fit("m", X), np.resize(X, (rows, 24))
    model.neighbors(queries[:2])
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for turn in range(12):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.01 + turn / 500)
                for _ in range(1_000_000 // rows):
                    model.neighbors(queries)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert model.neighbors(X[:1], k=1).ids.item() == 0
