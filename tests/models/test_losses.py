"""Nothing that was acknowledged is lost in silence."""

import contextlib
import errno
import multiprocessing
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import knnd
from knnd import messages
from knnd._files.backup import write_backup
from knnd_server.cancellation import Cancellation
from knnd_server.insight import tuning
from knnd_server.models.compaction import Compactor
from processes import command, eventually, serving

POINTS = np.arange(40.0).reshape(20, 2)
forks = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def in_a_child(work):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def run():
        try:
            results.put(work())
        except knnd.Error as error:
            results.put(error)

    (child := context.Process(target=run, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0
    return results.get()


@forks
def test_a_forked_child_reads_but_cannot_write_its_parents_directory(tmp_path):
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", POINTS, k=1)
        model.upsert([[-1, -1]])
        assert in_a_child(lambda: model.neighbors([[-1, -1]]).ids.item()) == 20
        for write in (lambda: model.upsert([[7, 7]]), model.compact, lambda: client.drop("m")):
            assert "fork" in str(in_a_child(write))
        in_a_child(client.close)
        assert "holds" in str(in_a_child(lambda: knnd.embedded(tmp_path, wait=0)))
        assert model.upsert([[9, 9]]).tolist() == [21]
    with knnd.embedded(tmp_path) as client:
        assert client.model("m").get().ids.tolist() == list(range(22))


def test_with_no_descriptors_left_a_backup_or_listing_is_never_empty(tmp_path):
    with serving(tmp_path / "data") as server, knnd.connect(server.address, retries=0) as client:
        client.fit("m", POINTS)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (128, 128))
        host, port = server.address.split(":")
        with contextlib.ExitStack() as idle:
            for _ in range(130):
                idle.enter_context(socket.create_connection((host, int(port))))
            eventually(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) == 128)
            for call in (client.models, lambda: client.backup(tmp_path / "copy")):
                with pytest.raises(knnd.Unavailable, match="Too many open files"):
                    call()
            assert not (tmp_path / "copy").exists()
        eventually(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) < 64)
        assert [info.name for info in client.models()] == ["m"]


@pytest.fixture
def crashed(tmp_path, monkeypatch):
    """A model's folder after kill -9, with twenty commits that are only in its log."""
    with monkeypatch.context() as patch, knnd.embedded(tmp_path / "live") as client:
        patch.setattr(Compactor, "watch", lambda *_: None)
        model = client.fit("m", POINTS)
        for number in range(20):
            model.upsert([[number, -1]])
        shutil.copytree(tmp_path / "live", tmp_path / "data")
    return next(tmp_path.glob("data/models/m-*/"))


def flip_in_the_wal(folder):
    data = bytearray((folder / "log.sqlite-wal").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "log.sqlite-wal").write_bytes(data)


def remove_the_log(folder):
    for path in folder.glob("log.sqlite*"):
        path.unlink()


def scramble_the_log(folder):
    remove_the_log(folder)
    (folder / "log.sqlite").write_bytes(b"not a database" * 400)


@pytest.mark.parametrize("harm", [flip_in_the_wal, remove_the_log, scramble_the_log])
def test_a_log_that_ends_early_is_reported_until_the_loss_is_accepted(crashed, harm):
    harm(crashed)
    files, directory = {p: p.read_bytes() for p in crashed.iterdir()}, crashed.parents[1]
    with knnd.embedded(directory) as client:
        assert "log.sqlite" in client.models()[0].damage
        with pytest.raises(knnd.Damaged, match="knnd recover m"):
            client.model("m")
    assert {path: path.read_bytes() for path in files} == files
    with knnd.embedded(directory) as client:
        lost, model = client.recover("m"), client.model("m")
        assert lost > 0 and model.get().ids.tolist() == list(range(40 - lost))
        assert model.upsert([[0, 0]]).tolist() == [40] and client.recover("m") == 0
    said = subprocess.check_output(command("recover", "m", "--data-dir", directory), text=True)
    assert f"{41 - lost} points" in said


@pytest.mark.parametrize("note", [b"", b"\xff" * 36, None])
def test_a_torn_or_missing_note_is_no_damage(crashed, note):
    path = crashed / "acknowledged"
    path.unlink() if note is None else path.write_bytes(note)
    with knnd.embedded(crashed.parents[1]) as client:
        assert client.model("m").info().count == 40


def test_a_backup_copies_the_sound_models_and_names_the_damaged_one(tmp_path, serve):
    with knnd.connect(serve(tmp_path / "data").address) as client:
        for name in "abc":
            client.fit(name, POINTS)
        next(tmp_path.glob("data/models/b-*/*.arrow")).write_bytes(b"ARROW1")
        with pytest.raises(knnd.Damaged, match="lacks 'b'"):
            client.backup(tmp_path / "copy")
    with knnd.embedded(tmp_path / "copy") as client:
        assert [(info.name, info.count) for info in client.models()] == [("a", 20), ("c", 20)]


@pytest.mark.parametrize("written", [False, True])
def test_on_a_full_disk_queries_and_backups_go_on_and_writes_return_with_room(tmp_path, written):
    directory = tmp_path / "data"
    with serving(directory) as server, knnd.connect(server.address) as client:
        model = client.fit("m", POINTS, k=1)
        assert model.neighbors(POINTS[3:4]).ids.item() == 3
        if written:
            model.upsert([[-1, -1]])
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    full = (
        f"import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (99, {most})); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    for restart in range(2):
        with (
            serving(
                directory, launcher=[sys.executable, "-c", full], stderr=subprocess.DEVNULL
            ) as server,
            knnd.connect(server.address) as client,
        ):
            model = client.model("m")
            with pytest.raises(knnd.Full):
                model.upsert([[5, 5]])
            assert model.neighbors(POINTS[3:4]).ids.item() == 3
            client.backup(tmp_path / f"copy-{restart}")
            if restart:
                resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (most, most))
                assert model.upsert([[5, 5]]).tolist() == [20 + written]
    with knnd.embedded(tmp_path / "copy-1") as client:
        assert client.model("m").info().count == 20 + written


def test_a_file_that_cannot_be_opened_for_a_moment_is_not_damage(crashed, monkeypatch):
    opened, (segment,) = Path.open, crashed.glob("*.arrow")

    def refusing(path, *given, **options):
        if path == segment:
            raise OSError(errno.EACCES, "Permission denied")
        return opened(path, *given, **options)

    with knnd.embedded(crashed.parents[1]) as client:
        with monkeypatch.context() as patch, pytest.raises(knnd.Unavailable, match="denied"):
            patch.setattr(Path, "open", refusing)
            client.model("m")
        segment.rename(away := segment.with_suffix(".away"))
        with pytest.raises(knnd.Damaged, match="missing"):
            client.model("m")
        away.rename(segment)  # and real damage lasts only until the file is restored
        assert client.model("m").info().count == 40 and not client.models()[0].damage


def test_an_overwrite_keeps_the_tags_that_it_does_not_name(either):
    tags = {"tenant": ["a", "b", "c"], "year": [1, 2, 2**60]}
    model = either.fit("m", POINTS[:3], labels=[0, 0, 0], ids=["p", "q", "r"], tags=tags)
    model.upsert(POINTS[:2], labels=[1, 1], ids=["new", "r"])
    model.upsert(POINTS[:2], labels=[2, 2], ids=["q", "p"], tags={"tenant": [None, "z"]})
    for _ in range(2):
        stored = model.get(["p", "q", "r", "new"])
        assert stored.labels.tolist() == [2, 2, 1, 1]
        assert stored.tags["tenant"].tolist() == ["z", None, "c", None]
        assert stored.tags["year"].tolist() == [1, 2, 2**60, None]
        assert model.neighbors(POINTS[:1], where={"tenant": "c"}).ids.tolist() == [["r"]]
        model.compact()


def test_a_fit_whose_caller_has_left_replaces_nothing(tmp_path, monkeypatch):
    caller = Cancellation()
    monkeypatch.setattr(tuning, "tune", lambda version: caller.cancel() or version)
    with knnd.embedded(tmp_path) as client:
        revision = client.fit("m", POINTS).revision
        with caller.watching(), pytest.raises(knnd.DeadlineExceeded):
            client.fit("m", POINTS[:5], tune=True, replace=True)
        assert client.model("m").revision == revision
        assert len(list(tmp_path.glob("models/*/"))) == 1


def test_the_next_backup_removes_a_killed_ones_draft_and_spares_a_live_ones(tmp_path):
    script = (
        "import os, sys; from knnd._files.backup import write_backup; "
        "write_backup(map(os._exit, [9]), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed"])
    (dead,) = tmp_path.iterdir()
    begun, done = threading.Event(), threading.Event()

    def slowly():
        begun.set()
        done.wait(30)
        yield messages.BackupResponse("file", b"data")

    (live := threading.Thread(target=write_backup, args=(slowly(), tmp_path / "slow"))).start()
    begun.wait(30)
    write_backup([], tmp_path / "next")
    done.set()
    live.join()
    assert not dead.exists() and sorted(p.name for p in tmp_path.iterdir()) == ["next", "slow"]
