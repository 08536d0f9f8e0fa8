"""Cards for the GPU tests. With no GPU, the CPU and Triton's interpreter stand in."""

import os

import numpy as np
import pytest
import torch

import awkward
from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.indexes.gpu.card import Card, Gpu
from knnd_server.search.indexes.gpu.index import TorchIndex

REAL = torch.cuda.is_available()
if not REAL:
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")
from knnd_server.search.indexes.gpu import brute_force, fused, launches  # noqa: E402


def card(room=None, kernels=True, **sizes):
    """`room` is a number of bytes, or what gives one."""
    made = Gpu(0) if REAL else Card()
    made.runs_kernels = kernels
    if room is not None:
        made.room = room if callable(room) else lambda: room
    vars(made).update(sizes)
    return made


def on(*cards):
    return lambda points: TorchIndex(points, IndexSpec("torch"), None, cards)


def data(dimensions=24, count=3000):
    both = awkward.clustered(np.random.default_rng(0), count + 60, dimensions).astype(np.float32)
    return both[:count], both[count:]


@pytest.fixture
def calls(monkeypatch):
    """How many rows each search of a chunk covered, by path, and how wide its codes were."""
    seen = {"fused": [], "plain": [], "columns": []}
    for name, module in (("fused", fused), ("plain", brute_force)):

        def counted(chunk, *rest, name=name, search=module.search):
            pending = search(chunk, *rest)
            seen[name].append(len(chunk))
            if name == "fused":
                seen["columns"].append(chunk.codes.shape[1])
            return pending

        monkeypatch.setattr(module, "search", counted)
    return seen


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the timing and the self-check."""
    monkeypatch.setattr(
        launches, "best_launch", lambda card, columns: launches.candidates(columns)[-1]
    )
