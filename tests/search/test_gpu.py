"""The GPU path.

With no GPU, its kernel runs in Triton's interpreter and the rest on the CPU device.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import awkward
import contract
import knnd
from contract import points_of
from knnd.settings import Settings
from knnd_server.search import indexes
from knnd_server.search.engine import EVERY_ROW
from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.indexes.gpu import brute_force, devices, self_check
from knnd_server.search.indexes.gpu.index import Device, TorchIndex

REAL = torch.cuda.is_available()
WHERE = torch.device("cuda", 0) if REAL else torch.device("cpu")
if not REAL:
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")
from knnd_server.search.indexes.gpu import fused  # noqa: E402


def on(*layout):
    return lambda points: TorchIndex(points, IndexSpec("torch"), None, list(layout))


FUSED = Device(WHERE, 1 << 40, 1 << 28, fused=True)


def data(dimensions=24, count=3000):
    both = awkward.clustered(np.random.default_rng(0), count + 60, dimensions).astype(np.float32)
    return both[:count], both[count:]


@pytest.fixture
def calls(monkeypatch):
    """How many rows each search of a chunk covered, by path."""
    seen = {"fused": [], "plain": []}
    for name, module in (("fused", fused), ("plain", brute_force)):

        def counted(chunk, batch, name=name, search=module.search):
            found = search(chunk, batch)
            seen[name].append(len(chunk))
            return found

        monkeypatch.setattr(module, "search", counted)
    return seen


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "kernel_works", lambda device, dimensions: True)


@pytest.mark.parametrize("shape", awkward.SHAPES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_kernel_meets_the_contract(metric, shape, calls, unchecked, caplog):
    contract.check_shape(on(FUSED), metric, shape, 2, largest=1500)
    points = awkward.SHAPES[shape](np.random.default_rng(0), 900, 20)
    contract.check_points(on(FUSED), metric, points[:-9], points[-9:], 4)
    assert calls["fused"] and not caplog.records


def test_the_kernel_settles_ordinary_queries_at_once(calls, unchecked):
    points, queries = (points_of(rows, "euclidean") for rows in data(count=6000))
    found = on(FUSED)(points).candidates(queries, 10, 320, EVERY_ROW)
    assert (found.floors > found.bounds[:, 9] * 1.001).all() and not calls["plain"]


def test_the_bound_needs_half_precisions_error(monkeypatch, unchecked):
    both = np.random.default_rng(0).normal(size=(2040, 8))
    both += np.random.default_rng(1).choice([-40, 40], (2040, 1))
    contract.check_points(on(FUSED), "euclidean", both[:2000], both[2000:], 10)
    monkeypatch.setattr(fused, "half_error", lambda dimensions: (1e-6, 0.0))
    with pytest.raises(AssertionError):
        contract.check_points(on(FUSED), "euclidean", both[:2000], both[2000:], 10)


@pytest.mark.parametrize("use_kernel", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        [(1 << 40, 1 << 17)],
        [(0, 1 << 18)],
        [(400_000, 1 << 17)],
        [(1 << 40, 1 << 26), (0, 1 << 18)] * 2,
    ],
    ids=["tiled", "streamed", "partly resident", "four devices"],
)
def test_any_layout_gives_the_same_answer(sizes, use_kernel, calls, unchecked):
    points, queries = data()
    allowed = np.random.default_rng(1).random(len(points)) < 0.7
    build = on(*(Device(WHERE, *size, use_kernel) for size in sizes))
    contract.check_points(build, "euclidean", points, queries[:12], 5, allowed)
    assert max(calls["fused" if use_kernel else "plain"]) < len(points) / 2


def test_running_out_of_memory_shrinks_the_tile_and_then_streams(monkeypatch):
    real, tried = brute_force.search, []

    def short_of_memory(chunk, batch):
        tried.append(batch.work_bytes)
        if batch.work_bytes > 1 << 18 or len(chunk) > 1024:
            raise torch.OutOfMemoryError
        return real(chunk, batch)

    monkeypatch.setattr(brute_force, "search", short_of_memory)
    contract.check_points(on(Device(WHERE, 1 << 40, 1 << 26, False)), "manhattan", *data(), 5)
    assert tried[0] == 1 << 26 and tried[-1] == 1 << 18


def test_a_device_with_no_memory_at_all_refuses_the_query(monkeypatch):
    def never(chunk, batch):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(brute_force, "search", never)
    with pytest.raises(knnd.Overloaded, match="no free memory"):
        contract.check_points(on(Device(WHERE, 1 << 40, 1 << 26, False)), "euclidean", *data(), 5)


def test_a_narrowed_float32_product_stays_exact(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "matmul", SimpleNamespace(fp32_precision="bf16"))
    real = torch.addmm
    monkeypatch.setattr(
        torch,
        "addmm",
        lambda c, a, b, **kw: real(c, a.bfloat16().float(), b.bfloat16().float(), **kw),
    )
    cpu = Device(torch.device("cpu"), 1 << 40, 1 << 26, False)
    contract.check_points(on(cpu), "euclidean", *data(), 5)


class TestFirstUse:
    @pytest.fixture(autouse=True)
    def forget(self):
        self_check.kernel_works.cache_clear()
        yield
        self_check.kernel_works.cache_clear()

    def test_a_sound_kernel_is_used(self, calls, caplog):
        contract.check_points(on(FUSED), "euclidean", *data(), 5)
        assert 3072 in calls["fused"] and not caplog.records

    @pytest.mark.parametrize("fault", ["does not compile", "loses bits", "finds nothing"])
    def test_a_faulty_kernel_is_logged_and_passed_over(self, fault, monkeypatch, calls, caplog):
        halved = fused.halved

        def faulty(values, scale):
            if fault == "does not compile":
                raise RuntimeError("ptxas failed")
            codes = halved(values, scale)
            return (codes / 4096).round() * 4096 if fault == "loses bits" else codes * torch.nan

        monkeypatch.setattr(fused, "halved", faulty)
        contract.check_points(on(FUSED), "euclidean", *data(), 5)
        assert "plain PyTorch" in caplog.text
        assert 3072 in calls["plain"] and 3072 not in calls["fused"]


def test_it_compiles_to_tensor_core_instructions_that_fit_in_shared_memory():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernel.py")
    built = json.loads(subprocess.check_output([sys.executable, script], env=variables))
    assert {each["capability"] for each in built} == {80, 90}
    for each in built:
        assert each["tensor_cores"], each
        assert each["shared"] <= 99 * 1024, each  # the least of any GPU from sm_80 on


class TestChoosingADevice:
    @pytest.fixture(autouse=True)
    def forget(self):
        real = devices.gpus
        real.cache_clear()
        yield
        real.cache_clear()

    def test_cuda_without_a_gpu_is_refused(self, client, monkeypatch):
        monkeypatch.setattr(devices, "_driver_sees_gpu", lambda: False)
        with pytest.raises(knnd.InvalidInput, match="no NVIDIA GPU"):
            client.fit("m", [[1.0]], device="cuda")

    def test_a_gpu_without_torch_says_how_to_install_it(self, client, monkeypatch, caplog):
        monkeypatch.setattr(devices, "_driver_sees_gpu", lambda: True)
        monkeypatch.setattr(devices, "has_torch", lambda: False)
        with pytest.raises(knnd.InvalidInput, match="pip install"):
            client.fit("m", [[1.0]], device="cuda")
        assert "pip install" in caplog.text

    def test_auto_takes_a_gpu_for_large_models_only(self, monkeypatch):
        monkeypatch.setattr(devices, "gpus", lambda: (2, ""))
        large = points_of(np.zeros((1 << 18, 64), np.uint8), "euclidean")
        assert indexes.choose_index(Settings(), large) == IndexSpec("torch", "cuda")
        assert indexes.choose_index(Settings(), large[:1000]) == IndexSpec("scan", "cpu")
        assert indexes.choose_index(Settings(device="cpu"), large) == IndexSpec("scan", "cpu")
        assert indexes.choose_index(Settings(device="cuda:1"), large[:1000]) == IndexSpec(
            "torch", "cuda:1"
        )
        with pytest.raises(knnd.InvalidInput, match="0 to 1"):
            indexes.check_index(Settings(device="cuda:2"), large)

    def test_a_gpu_model_is_still_served_where_there_is_none(self, monkeypatch):
        monkeypatch.setattr(devices, "gpus", lambda: (0, "none"))
        points = points_of(np.zeros((1000, 64)), "euclidean")
        assert indexes.choose_index(Settings(device="cuda"), points) == IndexSpec("scan", "cpu")
