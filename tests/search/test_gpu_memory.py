"""The GPU index where memory is short, on the card or on the host."""

import gc

import numpy as np
import pytest
import torch

import contract
import knnd
from cards import REAL, calls, card, data, on, unchecked  # noqa: F401
from contract import points_of
from knnd_server.memory import MemoryAccount
from knnd_server.search.engine import search
from knnd_server.search.indexes.gpu import brute_force, residency
from knnd_server.workspace import Workspace, keeping

SMALL = {"chunk_bytes": 1 << 17, "work_bytes": 1 << 19}


def shrinking(size):
    """Room for this many bytes' worth of chunks."""
    left = iter(range(size, -(1 << 40), -(1 << 17)))
    return lambda: next(left)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("layout", ["chunks", "streamed", "partly resident", "three cards"])
def test_any_layout_gives_the_same_answer(layout, kernels, calls, unchecked):
    rooms = {
        "chunks": [None],
        "streamed": [0],
        "partly resident": [shrinking(340_000)],
        "three cards": [None, 0, None],
    }[layout]
    points, queries = data()
    allowed = np.random.default_rng(1).random(len(points)) < 0.7
    build = on(*(card(room, kernels, **SMALL) for room in rooms))
    contract.check_points(build, "euclidean", points, queries[: 60 if REAL else 2], 5, allowed)
    assert max(calls["fused" if kernels else "plain"]) < len(points) / 2


def test_running_out_of_memory_shrinks_the_tile_and_then_streams(monkeypatch):
    real, tried = brute_force.search, []

    def short_of_memory(chunk, batch):
        tried.append(batch.work_bytes)
        if batch.work_bytes > 1 << 18 or len(chunk) > 1024:
            raise torch.OutOfMemoryError
        return real(chunk, batch)

    monkeypatch.setattr(brute_force, "search", short_of_memory)
    contract.check_points(on(card(work_bytes=1 << 26)), "manhattan", *data(), 5)
    assert tried[0] == 1 << 26 and tried[-1] == 1 << 18


def test_a_card_with_no_memory_at_all_refuses_the_query(monkeypatch):
    def never(chunk, batch):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(brute_force, "search", never)
    with pytest.raises(knnd.Overloaded, match="no free memory"):
        contract.check_points(on(card(kernels=False)), "euclidean", *data(), 5)


@pytest.mark.parametrize("counted", [Workspace, keeping])
def test_points_on_the_host_are_counted_and_return_when_there_is_room(counted, monkeypatch):
    monkeypatch.setattr(residency, "_RETRY_SECONDS", 0)
    points, queries = (points_of(rows, "euclidean") for rows in data())
    account, room = MemoryAccount(1 << 30), [0]
    with counted(account):
        index = on(card(lambda: room[0], kernels=False))(points)
    before = search(points, index, queries, 5, None)
    assert points.nbytes == 288_000 and account.held == 1 << 19 and not index.settle()
    room[0] = 1 << 30
    after = search(points, index, queries, 5, None)
    assert account.held == 0 and np.array_equal(before.rows, after.rows)


def test_points_that_fit_neither_card_nor_host_are_refused():
    account = MemoryAccount(1 << 21)
    with Workspace(account), pytest.raises(knnd.Full, match="max-memory"):
        on(card(0, kernels=False))(points_of(data(count=30_000)[0], "euclidean"))
    gc.collect()
    assert account.used == 0


@pytest.mark.skipif(not REAL, reason="needs a GPU")
def test_a_dropped_index_gives_the_cards_memory_back():
    own = card()
    points = points_of(np.ones((1 << 20, 64), np.float32), "manhattan")
    own.release()
    before, index = torch.cuda.memory_reserved(), on(own)(points)
    assert torch.cuda.memory_reserved() >= before + points.nbytes
    del index
    assert torch.cuda.memory_reserved() <= before + (1 << 25)
