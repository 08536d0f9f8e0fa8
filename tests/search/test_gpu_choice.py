"""Which GPUs are used, and for what. Stand-ins take the place of cards of every kind."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import knnd
from contract import points_of
from knnd.settings import Settings
from knnd_server.search import gpu_routing, indexes
from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.indexes.gpu import devices, residency
from knnd_server.search.indexes.gpu import index as gpu_index
from knnd_server.search.indexes.gpu.card import Card, Gpu

POINTS = points_of(np.zeros((1000, 64)), "euclidean")


@pytest.fixture(autouse=True)
def forget():
    real = devices.gpus
    real.cache_clear()
    yield
    real.cache_clear()


def test_cuda_without_a_gpu_is_refused(client, monkeypatch):
    monkeypatch.setattr(devices, "has_driver", lambda: False)
    with pytest.raises(knnd.InvalidInput, match="no NVIDIA GPU"):
        client.fit("m", [[1.0]], device="cuda")
    assert indexes.choose_index(Settings(device="cuda"), POINTS) == IndexSpec("scan", "cpu")


def test_a_gpu_without_torch_says_how_to_install_it(client, monkeypatch, caplog):
    monkeypatch.setattr(devices, "has_driver", lambda: True)
    monkeypatch.setattr(devices, "has_torch", lambda: False)
    with pytest.raises(knnd.InvalidInput, match="pip install"):
        client.fit("m", [[1.0]], device="cuda")
    assert "pip install" in caplog.text


def test_a_card_that_torch_counts_but_cannot_use_is_left_out(monkeypatch, caplog):
    def ones(count, device):
        if device == "cuda:0":
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging...")
        return torch.zeros(count)

    monkeypatch.setattr(devices, "has_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", ones)
    assert devices.numbers("cuda") == [1] and "no kernel image" in caplog.text
    assert indexes.choose_index(Settings(device="cuda:1"), POINTS) == IndexSpec("torch", "cuda:1")
    assert indexes.choose_index(Settings(device="cuda:0"), POINTS) == IndexSpec("scan", "cpu")
    with pytest.raises(knnd.InvalidInput, match=r"GPU 0 fails .* is available$"):
        indexes.check_index(Settings(device="cuda:0"), POINTS)
    with pytest.raises(knnd.InvalidInput, match="0 to 1"):
        indexes.check_index(Settings(device="cuda:2"), POINTS)


class TestACard:
    @pytest.fixture
    def streams(self, monkeypatch):
        made = []

        def stream(*_):
            made.append(SimpleNamespace(wait_stream=lambda other: None))
            return made[-1]

        self.facts = SimpleNamespace(name="T", multi_processor_count=40, total_memory=1000, major=8)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda number: self.facts)
        monkeypatch.setattr(torch.cuda, "Stream", stream)
        return made

    @pytest.mark.parametrize(("major", "kernels"), [(7, False), (8, True)])
    def test_an_old_one_gets_plain_pytorch(self, streams, major, kernels):
        self.facts.major = major
        assert Gpu(0).runs_kernels is kernels

    def test_torchs_cache_counts_as_room(self, streams, monkeypatch):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda where: (100, 1000))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda where: 900)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda where: 300)
        assert Gpu(0).room() == 700 - 1000 // 5

    def test_all_copies_share_one_stream(self, streams, monkeypatch):
        used, gpu = [], Gpu(0)
        gpu.where = torch.device("cpu")
        monkeypatch.setattr(torch.cuda, "current_stream", lambda where: streams[0])
        monkeypatch.setattr(
            torch.cuda, "stream", lambda s: used.append(s) or contextlib.nullcontext()
        )
        for value in range(3):
            with gpu.arriving(torch.tensor([value])) as copy:
                assert copy.item() == value
        assert len(streams) == 1 and used == streams * 3


class TestAuto:
    """Each device is said to cost so many seconds for a call, and for a row."""

    @pytest.fixture(autouse=True)
    def machine(self, monkeypatch):
        self.room, self.on_gpu = 1 << 40, []
        self.cpu, self.gpu = (1e-4, 1e-4), (1e-3, 1e-6)
        real, own = gpu_index.TorchIndex.candidates, Card()
        own.room = lambda: self.room

        def candidates(index, queries, *rest):
            self.on_gpu.append(len(queries))
            return real(index, queries, *rest)

        def timed(work, queries):
            before = len(self.on_gpu)
            work(queries[:2])
            call, row = self.gpu if len(self.on_gpu) > before else self.cpu
            return [call + row * size for size in gpu_routing._BATCHES]

        monkeypatch.setattr(gpu_index.TorchIndex, "candidates", candidates)
        monkeypatch.setattr(gpu_index, "cards_named", lambda name: [own])
        monkeypatch.setattr(gpu_routing, "_timed", timed)
        monkeypatch.setattr(gpu_routing, "_LEAST_VALUES", 50_000)
        monkeypatch.setattr(residency, "_RETRY_SECONDS", 0)
        monkeypatch.setattr(devices, "has_driver", lambda: True)
        monkeypatch.setattr(devices, "gpus", lambda: ([""], ""))

    ROWS = np.random.default_rng(0).normal(size=(3000, 24))

    def sent(self, model, count, **options):
        """Whether a batch of this many rows goes to the GPU. Either way, it finds itself."""
        model.neighbors(self.ROWS[:1])
        self.on_gpu.clear()
        assert model.neighbors(self.ROWS[:count], 1, **options).ids.ravel().tolist() == [
            *range(count)
        ]
        return bool(self.on_gpu)

    @pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
    def test_each_size_of_batch_goes_where_it_is_quicker(self, client, metric):
        model = client.fit("m", self.ROWS, metric=metric, tags={"n": np.arange(3000)})
        assert not self.sent(model, 1) and self.sent(model, 200)
        assert self.sent(model, 200, where={"n": {"<": 2000}})
        assert model.info().device == "cuda"

    def test_a_slower_gpu_is_not_used(self, client):
        self.gpu = 1e-3, 1e-3
        model = client.fit("m", self.ROWS)
        assert not self.sent(model, 200) and model.info().device == "cpu"

    @pytest.mark.parametrize("options", [{"device": "cpu"}, {"index": "scan"}, {}])
    def test_it_is_not_tried_where_it_is_unwanted_or_cannot_win(self, client, options):
        self.cpu = self.cpu if options else (1e-5, 1e-7)
        client.fit("m", self.ROWS, **options)
        assert not self.on_gpu

    def test_a_model_that_found_no_room_is_timed_again_when_there_is(self, client):
        self.room, quick, self.gpu = 0, self.gpu, (1.0, 1.0)
        model = client.fit("m", self.ROWS)
        assert not self.sent(model, 200)
        self.room, self.gpu = 1 << 40, quick
        assert self.sent(model, 200)

    def test_a_failing_gpu_does_not_fail_the_fit(self, client, monkeypatch, caplog):
        def fail(*_):
            raise RuntimeError("CUDA error: unknown")

        monkeypatch.setattr(Card, "host_tensor", fail)
        assert not self.sent(client.fit("m", self.ROWS), 200) and "stays on the CPU" in caplog.text


def test_timing_stops_at_a_batch_that_takes_long(monkeypatch):
    now, sizes = [0.0], set()

    def work(batch):
        sizes.add(len(batch))
        now[0] += 0.001 * len(batch)

    monkeypatch.setattr(gpu_routing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert gpu_routing._timed(work, POINTS) == pytest.approx([0.001, 0.008, 0.064, 0.512, 4.096])
    assert sizes == {1, 8, 64}
