"""Fails the 1st, 2nd, ... nth file operation of each call that uses the disk."""

import errno
import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import knnd
from faults import Faults
from knnd import messages as m
from knnd.values import Rows, objects
from knnd_server.models import persistence
from knnd_server.models.compaction import Compactor

TEXTS = [f"text number {n}" for n in range(12)]


def rows(count):
    return Rows(objects([f"new word{n}" for n in range(count)]), labels=np.arange(count))


def sending(rpc, request):
    """With a fixed request id, as a client's retries have."""
    return lambda client: list(client._transport.call(rpc, [request]))


def upserting(name, count):
    return sending(m.UPSERT_POINTS, m.UpsertPointsRequest(name, rows(count), count, "once"))


CALLS = {
    "fit": sending(m.CREATE_MODEL, m.CreateModelRequest("new", rows(3), 3, "once")),
    "replace": sending(m.CREATE_MODEL, m.CreateModelRequest("m", rows(3), 3, "once", {}, True)),
    "upsert": upserting("m", 2),
    "first upsert": upserting("unwritten", 2),
    "bulk upsert": upserting("m", 60),
    "calibrate": sending(m.CALIBRATE, m.CalibrateRequest("m", rows(20), 20)),
    "compact": sending(m.COMPACT_MODEL, m.ModelRequest("m")),
    "drop": lambda client: any(i.name == "m" for i in client.models()) and client.drop("m"),
}


@pytest.fixture(autouse=True)
def in_the_foreground(monkeypatch):
    monkeypatch.setattr(Compactor, "watch", lambda *_: None)
    monkeypatch.setattr(persistence, "_BULK_BYTES", 5000)


@pytest.fixture
def template():
    """As after a crash: with deleted rows, and writes that are only in the log."""
    # In memory, since there are thousands of runs.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        yield crashed(Path(scratch))


def crashed(tmp_path):
    with knnd.embedded(tmp_path / "live") as client:
        client.fit("unwritten", TEXTS, labels=range(12))
        model = client.fit("m", TEXTS, labels=range(12))
        model.upsert(["logged"], labels=[1])
        model.delete([3])
        return shutil.copytree(tmp_path / "live", tmp_path / "template")


def state(client):
    found = {}
    for info in client.models():
        stored = client.model(info.name).get()
        found[info.name] = stored.ids.tolist(), stored.points.tolist(), stored.labels.tolist()
    return found


def state_of(directory):
    """What a restart would find, were the process killed now."""
    copy = shutil.copytree(directory, directory.with_name("crashed"))
    with knnd.embedded(copy) as client:
        found = state(client)
    shutil.rmtree(copy)
    return found


def each_fault(template, code):
    directory = template.with_name("data")
    for nth in itertools.count(1):
        shutil.rmtree(directory, ignore_errors=True)
        # A full disk lasts. The other two come and go.
        faults = Faults(shutil.copytree(template, directory), code, nth, code == errno.ENOSPC)
        with faults.installed():
            yield directory, faults
        if not faults.reached:
            assert nth > 5
            return


def attempt(faults, work):
    """The error, which must be one that names its cause and does not cry damage."""
    try:
        with faults.failing():
            work()
    except (knnd.Full, knnd.Unavailable) as error:
        assert faults.reached
        return error
    return None


def check_it_works(client, directory):
    for info in client.models():
        client.model(info.name).upsert(["afterwards"], labels=[0])
    assert state_of(directory) == state(client)


ERRORS = errno.ENOSPC, errno.EMFILE, errno.EIO
CODES = pytest.mark.parametrize("code", ERRORS, ids=errno.errorcode.get)


@pytest.mark.parametrize(
    ("call", "code"),
    [(call, code) for call in ("replace", "upsert", "compact") for code in ERRORS]
    + [("fit", errno.EIO), ("first upsert", errno.ENOSPC), ("bulk upsert", errno.EMFILE)]
    + [("calibrate", errno.EIO), ("drop", errno.ENOSPC)],
    ids=errno.errorcode.get,
)
def test_a_change_is_whole_or_fails_clearly_and_can_be_tried_again(template, call, code):
    before = state_of(template)
    with knnd.embedded(shutil.copytree(template, template.with_name("clean"))) as client:
        CALLS[call](client)
        after = state(client)
    for directory, faults in each_fault(template, code):
        with knnd.embedded(directory) as client:
            error = attempt(faults, lambda client=client: CALLS[call](client))
            allowed = [after] if error is None else [before, after]
            assert state(client) in allowed and state_of(directory) in allowed, faults.nth
            if isinstance(error, knnd.Full):
                assert state(client) == before, faults.nth
            CALLS[call](client)
            assert state(client) == after, faults.nth
            check_it_works(client, directory)


@CODES
def test_a_start_serves_everything_or_fails_clearly(template, code):
    before = state_of(template)
    for directory, faults in each_fault(template, code):
        opened = []

        def start(directory=directory, opened=opened):
            opened.append(knnd.embedded(directory, wait=0))
            assert state(opened[0]) == before

        attempt(faults, start)
        with opened[0] if opened else knnd.embedded(directory, wait=0) as client:
            assert state(client) == before, faults.nth
            check_it_works(client, directory)


@CODES
@pytest.mark.parametrize("loaded", [False, True])
def test_a_backup_is_whole_or_says_what_it_lacks(template, code, loaded):
    before, copy = state_of(template), template.with_name("copy")
    for directory, faults in each_fault(template, code):
        with knnd.embedded(directory) as client:
            assert not loaded or state(client) == before
            error = attempt(faults, lambda client=client: client.backup(copy))
            found = state_of(copy) if copy.exists() else {}
            assert found.items() <= before.items() and (error or found == before), faults.nth
            for name in before.keys() - found.keys() if copy.exists() else ():
                assert (
                    repr(name) in str(error) and repr(name) in (copy / "INCOMPLETE.txt").read_text()
                )
            shutil.rmtree(copy, ignore_errors=True)
            check_it_works(client, directory)
