"""The engine in its process: CPU quotas, libraries' threads, forks and the cache of kernels."""

import os
import subprocess
import sys

import faiss
import numba
import numpy as np
import pytest

from knnd_server import cores
from knnd_server.search import POOL, kernel
from knnd_server.search.indexes.faiss import building

X = np.random.default_rng(0).normal(size=(5000, 70)).astype(np.float32)
V1 = {"cpu.cfs_quota_us": "150000\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files", "expected"),
    [
        ("0::/", "/", "cgroup2 cgroup2 rw", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", "/", "cgroup2 cgroup2 rw", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", "/", "cgroup2 cgroup2 rw", {"cpu.max": "9000000 100000\n"}, 64),
        ("0::/a/b", "/", "cgroup2 x rw", {"a/cpu.max": "10 100", "a/b/cpu.max": "max 100"}, 1),
        ("3:cpuset:/\n2:cpu,cpuacct:/pod/x", "/pod/x", "cgroup cgroup rw,cpu,cpuacct", V1, 2),
        ("2:cpu:/", "/", "cgroup cgroup rw,cpu", V1 | {"cpu.cfs_quota_us": "-1\n"}, 64),
        ("2:cpuset:/", "/", "cgroup cgroup rw,cpuset", V1, 64),
    ],
)
def test_a_cpu_quota_is_honoured(tmp_path, monkeypatch, membership, root, kind, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    mounts = f"1 0 8:1 / / rw - ext4 /dev/a rw\n36 27 0:32 {root} {tmp_path} rw shared:9 - {kind}\n"
    for name, text in (files | {"cgroup": membership, "mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores(tmp_path) == expected
    assert cores.usable_cores(tmp_path / "absent") == 64


def test_faiss_and_torch_use_as_many_threads_as_the_pool(client, monkeypatch):
    torch = pytest.importorskip("torch")
    usual, own, seen, addmm = POOL.size, torch.get_num_threads(), set(), torch.addmm
    monkeypatch.setattr(
        torch, "addmm", lambda *a, **k: seen.add(torch.get_num_threads()) or addmm(*a, **k)
    )
    faiss_own, asked, ask = faiss.omp_get_max_threads(), [], faiss.omp_set_num_threads
    monkeypatch.setattr(faiss, "omp_set_num_threads", lambda n: asked.append(n) or ask(n))
    models = [client.fit(n, X, index=n, device="cpu") for n in ("faiss-flat", "torch")]
    POOL.resize(own + 1)
    try:
        for model in models:
            model.neighbors(X[:50])
    finally:
        POOL.resize(usual)
    assert seen == {own + 1} and own + 1 in asked
    assert (torch.get_num_threads(), faiss.omp_get_max_threads()) == (own, faiss_own)


FORKING = """
import os, signal, sys, numpy as np, knnd
from knnd_server.search import POOL

def search():
    with knnd.embedded() as client:
        for index in sys.argv[1:]:
            model = client.fit(index, points, index=index, device="cpu")
            assert (model.neighbors(points[:300], k=1).ids.ravel() == range(300)).mean() > 0.9

points = np.random.default_rng(0).normal(size=(2100, 24)).astype(np.float32)
POOL.resize(2)
search()
if (child := os.fork()) == 0:
    signal.alarm(60)
    search()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_forked_child_can_use_the_libraries_that_its_parent_has():
    pytest.importorskip("torch")
    indexes = "faiss-flat", "faiss-lsh", "torch"
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKING, *indexes], check=True)


def test_training_in_steps_gives_the_index_that_faiss_would():
    whole, stepped = (faiss.index_factory(70, "IVF20,PQ35x4fs") for _ in range(2))
    whole.train(X)
    building.train_ivf(stepped, X)
    assert np.array_equal(building.serialised(stepped), faiss.serialize_index(whole))


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes one kernel anew, as each process does, with its cache in a folder of its own."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def make():
        def twice(value):
            return 2 * value

        return kernel(twice)

    return make


def compiled(made):
    return sum(made.stats.cache_misses.values())


def test_a_cache_that_cannot_be_written_fails_no_call(fresh, tmp_path):
    made = fresh()
    (folder,) = tmp_path.iterdir()
    folder.rmdir()
    folder.write_text("in the way")
    assert made(2) == fresh()(2) == 4


def test_a_damaged_cache_is_mended(fresh, tmp_path):
    fresh()(2)
    (file,) = tmp_path.rglob("*.nbc")
    data = file.read_bytes()
    at = data.index(b"\x7fELF" if sys.platform == "linux" else b"twice") + 100
    for damaged in (b"", data[:-9], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
        file.write_bytes(damaged)
        assert (made := fresh())(2) == 4 and compiled(made) == 1
        assert (made := fresh())(2) == 4 and compiled(made) == 0


def test_signatures_that_are_saved_at_once_are_never_confused(fresh, tmp_path, monkeypatch):
    first, second, replace = fresh(), fresh(), os.replace

    def racing(*paths):
        monkeypatch.setattr(os, "replace", replace)
        second(0.25)
        replace(*paths)

    monkeypatch.setattr(os, "replace", racing)
    first(2)
    made = fresh()
    assert (made(2), made(0.25), compiled(made)) == (4, 0.5, 0)
