"""The GPU kernels, on a GPU if there is one, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import awkward
import contract
from cards import REAL, calls, card, data, on, unchecked  # noqa: F401
from contract import points_of
from knnd_server.search.engine import EVERY_ROW, frozen
from knnd_server.search.indexes.gpu import codes, fused, kernel, launches
from knnd_server.search.indexes.gpu.card import Card

FEW = 150 if REAL else 4  # queries; the interpreter runs one program at a time


def decaying(count, dimensions=160):
    both = awkward.decaying(np.random.default_rng(0), count + FEW, dimensions)
    return both[:count], both[count:]


@pytest.fixture
def head(monkeypatch):
    """Screens on a head wherever there can be one, though on so few points it does not pay."""
    monkeypatch.setattr(codes, "_COLUMNS_PER_BYTE", 0)
    monkeypatch.setattr(codes, "_MOST_LEFT", np.inf)


# Cosine differs only before the kernels, and the interpreter is slow.
COSINE_SHAPES = awkward.SHAPES if REAL or awkward.EFFORT > 1 else ("duplicates", "tiny_or_huge")


@pytest.mark.parametrize(
    ("metric", "shape"),
    [("euclidean", each) for each in awkward.SHAPES] + [("cosine", each) for each in COSINE_SHAPES],
)
def test_the_kernels_meet_the_contract(metric, shape, calls, unchecked, caplog):
    for seed in range(awkward.EFFORT):
        points, queries, k, allowed = awkward.example(shape, seed + len(metric), 2500)
        contract.check_points(on(card()), metric, points, queries[:FEW], k, allowed)
    points = awkward.SHAPES[shape](np.random.default_rng(0), 1500, 20)
    contract.check_points(on(card()), metric, points[FEW:], points[:FEW], 4)
    assert calls["fused"] and not caplog.records


@pytest.mark.parametrize("shape", ["decaying", "gaussian", "outliers", "far_clusters", "spiky"])
def test_a_head_and_its_tail_meet_the_contract(shape, calls, unchecked, head, caplog):
    random = np.random.default_rng(0)
    both = awkward.SHAPES[shape](random, 2700, 150)
    both[1] = both[-1]
    both[2] *= 1e4
    allowed = random.random(len(both) - FEW) < 0.8
    contract.check_points(on(card()), "euclidean", both[FEW:], both[:FEW], 5, allowed)
    assert set(calls["columns"]) == {64} and not caplog.records


def test_a_head_is_chosen_only_where_it_rules_out_nearly_everything():
    random = np.random.default_rng(0)
    flat = random.standard_normal((200_000, 192), np.float32)
    assert codes.choose_coder(points_of(flat[:20_000], "euclidean")).directions is None
    flat[:, 12:] *= 0.02
    assert codes.choose_coder(points_of(flat, "euclidean")).columns == 64


@pytest.mark.parametrize("outlier", [1, 1e6])
def test_ordinary_queries_are_settled_at_once(outlier, calls, unchecked):
    points, queries = data(count=6000)
    points[0] *= outlier
    index = on(card())(points_of(points, "euclidean"))
    found = index.candidates(points_of(queries[:FEW], "euclidean"), 10, 400, EVERY_ROW)
    assert (found.floors > found.bounds[:, 9] * 1.0001).all() and not calls["plain"]


def test_the_second_round_finds_what_a_head_ranks_late(calls, unchecked, head):
    both = np.random.default_rng(0).normal(size=(3000 + FEW, 150))
    both[:, 40:] *= 0.5
    index = on(card())(points_of(both[FEW:], "euclidean"))
    found = index.candidates(points_of(both[:FEW], "euclidean"), 10, 400, EVERY_ROW)
    true = contract.oracle.distances(both[FEW:], both[:FEW], "euclidean")
    assert np.array_equal(found.rows[:, :10], true.argsort()[:, :10])
    assert (found.floors > found.bounds[:, 9]).all() and not calls["plain"]


def test_each_program_loops_over_several_tiles(monkeypatch, unchecked):
    spans, real = [], kernel.screen.run
    monkeypatch.setattr(kernel.screen, "run", lambda *a, **k: spans.append(a[7]) or real(*a, **k))
    points, queries = data(count=1500)
    contract.check_points(on(card(multiprocessors=1)), "euclidean", points, queries[:FEW], 4)
    assert min(spans) >= 2
    spans.clear()
    launches.self_check.check(card(), 64, launches.candidates(64)[-1])
    assert spans[0] >= 6


@pytest.mark.parametrize(
    ("term", "centre", "spread"), [("DRIFT", 0.5, 1e-3), ("slack", 0, 1e-9)], ids=["DRIFT", "slack"]
)
def test_the_floor_holds_and_needs_each_of_its_terms(term, centre, spread, monkeypatch):
    rows = (centre + spread * np.random.default_rng(0).normal(size=(300, 2))).astype(np.float32)
    coder, true = codes.Coder(64, 256.0), contract.oracle.distances(rows, rows, "euclidean")
    coded = coder.encode(torch.from_numpy(rows))[0].double().numpy()
    arguments = contract.oracle.distances(coded, coded, "euclidean") ** 2, (rows**2).sum(1)[:, None]
    assert (coder.floors(*arguments) <= true).all()
    monkeypatch.setattr(codes if term == "DRIFT" else codes.Coder, term, 0.0)
    monkeypatch.setattr(codes.Coder, "error", 0.0)
    assert (coder.floors(*arguments) > true).any()


class _Waits(TorchDispatchMode):
    """The operations whose results the host must wait for."""

    seen = ()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operation.tags}:
            self.seen += (operation,)
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("room", [None, 0], ids=["resident", "streamed"])
def test_a_block_waits_for_the_card_once(room, unchecked, head):
    points, queries = (points_of(rows, "euclidean") for rows in decaying(3000))
    own, marks = card(room, work_bytes=1 << 21), []
    index, mark = on(own)(points), own.mark
    own.mark = lambda: marks.append(1) or mark()
    allowed = frozen(np.arange(3000) % 7 > 0)
    if REAL:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with _Waits() as waits:
            index.candidates(queries, 10, 400, allowed)
    finally:
        if REAL:
            torch.cuda.set_sync_debug_mode("default")
    assert len(marks) == 1 and not waits.seen


def test_a_narrowed_float32_product_stays_exact(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "matmul", SimpleNamespace(fp32_precision="bf16"))
    real = torch.addmm
    monkeypatch.setattr(
        torch,
        "addmm",
        lambda c, a, b, **kw: real(c, a.bfloat16().float(), b.bfloat16().float(), **kw),
    )
    contract.check_points(on(Card()), "euclidean", *data(), 5)


def test_torchs_default_type_and_autocast_change_nothing(calls, caplog):
    points, queries = data()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(card().where.type, torch.bfloat16):
            for metric in ("euclidean", "manhattan"):
                contract.check_points(on(card()), metric, points, queries[:FEW], 5)
    finally:
        torch.set_default_dtype(torch.float32)
    assert 3000 in calls["fused"] and not caplog.records


class TestFirstUse:
    def search(self, own=None):
        points, queries = data()
        contract.check_points(on(own or card()), "euclidean", points, queries[:FEW], 5)

    @pytest.mark.parametrize("fault", ["does not compile", "loses bits", "stops after one tile"])
    def test_a_faulty_kernel_is_logged_and_passed_over(self, fault, monkeypatch, calls, caplog):
        real = kernel.screen.run

        def faulty(queries, squares, *rest, **options):
            if fault == "does not compile":
                raise RuntimeError("ptxas failed")
            real(
                (queries / 2).round() * 2 if "bits" in fault else queries, squares, *rest, **options
            )
            if "tile" in fault:
                each, span = options["POINTS"] // fused.GROUP, rest[5]
                rest[2][:, torch.arange(rest[3]) // each % span > 0] = 0x7F00

        monkeypatch.setattr(kernel.screen, "run", faulty)
        self.search()
        assert "plain PyTorch" in caplog.text
        assert 3000 in calls["plain"] and 3000 not in calls["fused"]

    def test_a_passing_lack_of_memory_does_not_disable_the_kernels(
        self, monkeypatch, calls, caplog
    ):
        real, failures = launches.self_check.check, [torch.OutOfMemoryError()]

        def once(*arguments):
            if failures:
                raise failures.pop()
            real(*arguments)

        monkeypatch.setattr(launches.self_check, "check", once)
        self.search()
        assert not failures and 3000 in calls["fused"] and not caplog.records

    def test_the_quickest_launch_that_fits_is_chosen_once(self, monkeypatch):
        first, second = launches.candidates(64)[:2]
        timed, seconds = [], {first: 2.0, second: 1.0}

        def clock(card, columns, launch):
            timed.append(launch)
            if launch not in seconds:
                raise launches.OutOfResources(2, 1, "shared memory")
            return seconds[launch]

        monkeypatch.setattr(launches, "_seconds", clock)
        monkeypatch.setattr(launches.self_check, "check", lambda *_: None)
        own = card()
        assert launches.best_launch(own, 64) == launches.best_launch(own, 64) == second
        assert timed == launches.candidates(64)
        del seconds[second]
        assert launches.best_launch(card(), 64) == first


def test_the_kernels_compile_to_tensor_core_instructions_with_no_spills():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernel.py")
    built = json.loads(subprocess.check_output([sys.executable, script], env=variables))
    products = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
    assert {each["capability"] for each in built["screen"]} == set(products)
    for each in built["screen"]:
        assert each["products"] == [products[each["capability"]]] and not each["spilled"], each
        if each["capability"] == 89:  # the least of any GPU from sm_80 on
            assert each["shared"] <= 99 * 1024, each
        if (each["capability"], each["columns"]) == (90, 128):
            assert each["registers"] <= 128, each
    assert [each["spilled"] for each in built["others"]] == [0] * 4
