"""What is on the disk: restarts, failures, damage, and who may hold a directory."""

import errno
import json
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest

import knnd
from knnd.local import ServerOptions, runtime
from knnd_server.search.indexes.ivf import index as ivf
from knnd_server.storage import batches, manifest

RANDOM = np.random.default_rng(0)
POINTS, QUERIES = RANDOM.normal(size=(1200, 40)), RANDOM.normal(size=(50, 40))
LABELS = np.array(["a", "b", "c"])[RANDOM.integers(3, size=1200)]


def listing(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def answers(client, name="m"):
    model = client.model(name)
    found = model.neighbors(QUERIES)
    return found.ids.tolist(), found.distances.tolist(), found.labels.tolist(), model.revision


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.fixture
def stored(tmp_path):
    with knnd.embedded(tmp_path) as client:
        client.fit("other", POINTS, labels=LABELS)
        client.fit("m", POINTS, labels=LABELS, k=7, metric="cosine")
        return answers(client)


def test_a_restart_changes_nothing_and_reuses_the_index(tmp_path, stored, monkeypatch):
    monkeypatch.setattr(ivf, "build_tiles", None)
    with knnd.embedded(tmp_path) as client:
        assert [(info.name, info.count, info.k) for info in client.models()] == [
            ("m", 1200, 7),
            ("other", 1200, 5),
        ]
        assert answers(client) == stored


@pytest.mark.parametrize("failing", ["write_batch", "replacing"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
@pytest.mark.parametrize("name", ["m", "new"])
def test_a_failed_fit_leaves_nothing_and_replaces_nothing(
    tmp_path, stored, monkeypatch, failing, code, name
):
    def fail(*_, **__):
        raise OSError(code, "failed")

    before = listing(tmp_path)
    with knnd.embedded(tmp_path) as client:
        with (
            monkeypatch.context() as patched,
            pytest.raises(knnd.Full if code == errno.ENOSPC else knnd.Unavailable),
        ):
            patched.setattr(batches if failing == "write_batch" else manifest, failing, fail)
            client.fit(name, POINTS + 1, replace=True)
        assert answers(client) == stored and listing(tmp_path) == before


def test_replacing_and_dropping_remove_the_files(tmp_path, stored):
    with knnd.embedded(tmp_path) as client:
        count = len(listing(tmp_path))
        client.fit("m", POINTS, replace=True)
        assert len(listing(tmp_path)) == count
        client.drop("m")
        client.drop("other")
    assert listing(tmp_path) == ["knnd.lock", "models"]


def test_files_that_are_not_knnds_are_left_alone(tmp_path):
    (tmp_path / "models" / "mine").mkdir(parents=True)
    (tmp_path / "models" / "config.json").write_text("{}")
    with knnd.embedded(tmp_path) as client:
        assert client.models() == []
    assert {"models/mine", "models/config.json"} <= set(listing(tmp_path))


@pytest.mark.parametrize(
    "harm", [flip_a_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
def test_a_damaged_segment_is_named_and_spares_other_models(tmp_path, stored, harm):
    (segment,) = (path for path in tmp_path.glob("models/m-*/*.arrow") if "index" not in path.name)
    harm(segment)
    with knnd.embedded(tmp_path) as client:
        with pytest.raises(knnd.Damaged, match=segment.name):
            client.model("m")
        assert [bool(info.damage) for info in client.models()] == [True, False]
        assert client.model("other").predict(QUERIES).shape == (50,)
        assert client.fit("m", POINTS, replace=True).info().count == 1200


def test_a_damaged_index_cache_is_rebuilt(tmp_path, stored):
    (cache,) = tmp_path.glob("models/m-*/*-index.*")
    intact = cache.read_bytes()
    flip_a_bit(cache)
    with knnd.embedded(tmp_path) as client:
        assert answers(client) == stored
    assert [path.read_bytes() for path in tmp_path.glob("models/m-*/*-index.*")] == [intact]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: json.dumps(json.loads(text) | {"format": 3}), "upgrade knnd"),
        (lambda text: text.replace('"k": 7', '"k": 8'), "checksum"),
        (lambda text: text[:50], "not a valid manifest"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused_and_its_files_kept(
    tmp_path, stored, edit, cause
):
    (path,) = tmp_path.glob("models/m-*.json")
    path.write_text(edit(path.read_text()))
    before = listing(tmp_path)
    with knnd.embedded(tmp_path) as client, pytest.raises(knnd.Damaged, match=cause):
        client.model("m")
    assert listing(tmp_path) == before


def test_a_second_server_is_refused(tmp_path, serve):
    port = int(serve(tmp_path).address.split(":")[1])
    with pytest.raises(knnd.Unavailable, match="another knnd process holds"):
        runtime().start_server(ServerOptions(tmp_path, port=0))
    with pytest.raises(knnd.Unavailable, match="in use"):
        runtime().start_server(ServerOptions(tmp_path / "second", port=port))


def test_embedded_goes_through_a_server_that_holds_the_directory(tmp_path, serve):
    directory = tmp_path / ("a long, odd name?#% " * 8)
    server = serve(directory, tokens=("x" * 16,))
    with knnd.embedded(directory) as local, knnd.connect(server.address, token="x" * 16) as remote:
        local.fit("m", POINTS)
        assert remote.model("m").info().count == 1200
    for private in (directory, directory / "knnd.sock"):
        assert stat.S_IMODE(private.stat().st_mode) & 0o077 == 0


def test_embedded_waits_its_turn_behind_another_process(tmp_path):
    script = (
        "import knnd, sys; c = knnd.embedded(sys.argv[1]); c.fit('m', [[1]]); print(flush=True); "
        "input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(knnd.Unavailable, match="another process holds"):
            knnd.embedded(tmp_path, wait=0.1)
        holder.stdin.write(b"\n")
        holder.stdin.flush()
        with knnd.embedded(tmp_path) as client, knnd.embedded(tmp_path) as twin:
            assert client.models()[0].name == twin.models()[0].name == "m"


def test_a_backup_serves_as_a_data_directory(tmp_path, serve):
    with knnd.connect(serve().address) as client:
        model = client.fit("m", POINTS, labels=LABELS)
        model.upsert(QUERIES, labels=["new"] * 50)
        model.delete(range(0, 1200, 3))
        expected = answers(client)
        client.backup(tmp_path / "copy")
        with pytest.raises(knnd.AlreadyExists):
            client.backup(tmp_path / "copy")
    with knnd.embedded(shutil.move(tmp_path / "copy", tmp_path / "moved")) as client:
        assert answers(client) == expected
