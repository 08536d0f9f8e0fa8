"""What each release stored still opens, whole. `record.py` wrote the directories here."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import knnd
from releases import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/answers.json"))


def assert_holds(found, recorded, place):
    """All that was recorded is still there. A later release may say more."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert_holds(found[name], value, f"{place}.{name}")
    elif isinstance(recorded, list):
        for at, pair in enumerate(zip(found, recorded, strict=True)):
            assert_holds(*pair, f"{place}[{at}]")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=1e-12, abs=0), place
    else:
        assert (type(found), found) == (type(recorded), recorded), place


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_directory_opens_compacts_and_opens_again(release, tmp_path):
    directory = shutil.copytree(release / "data", tmp_path / "data")
    recorded = json.loads((release / "answers.json").read_text())

    def check(client):
        counts = {name: own["info"]["count"] for name, own in recorded.items()}
        assert {info.name: info.count for info in client.models()} == counts | {"empty": 0}
        for name, own in recorded.items():
            assert_holds(record.answers(client, name), own, name)

    with knnd.embedded(directory) as client:
        check(client)
        for info in client.models():
            client.model(info.name).compact()
        check(client)
    with knnd.embedded(directory) as client:
        check(client)
        assert client.model("empty").upsert([[2.0]]).tolist() == [1]
        for name in recorded:
            record.write(client, name, np.arange(3000, 3004), slice(1))
            assert client.model(name).info().count == recorded[name]["info"]["count"] + 3


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_models_survive_export_and_load(release, tmp_path, client):
    with knnd.embedded(shutil.copytree(release / "data", tmp_path / "data")) as old:
        for info in old.models():
            old.model(info.name).export(tmp_path / "file")
            assert client.load(tmp_path / "file").info().count == info.count
    for name, own in json.loads((release / "answers.json").read_text()).items():
        del own["info"], own["settings"]["shards"]  # it is a new fit, held whole
        assert_holds(record.answers(client, name), own, name)


KILLED_AT_A_RENAME = """
import itertools, os, signal, sys
import knnd

manifests = itertools.count(1)

def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".json") and next(manifests) == 4:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
with knnd.embedded(sys.argv[1]) as client:
    for info in client.models():
        client.model(info.name).compact()
"""


def test_a_kill_midway_through_the_move_from_format_1_loses_nothing(tmp_path):
    directory = shutil.copytree(RELEASES[0] / "data", tmp_path / "data")
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, directory])
    assert killed.returncode == -signal.SIGKILL
    manifests = (directory / "models").glob("[!.]*.json")
    assert {json.loads(path.read_text())["format"] for path in manifests} == {1, 2}
    with knnd.embedded(directory) as client:
        for name, own in json.loads((RELEASES[0] / "answers.json").read_text()).items():
            assert_holds(record.answers(client, name), own, name)


def test_the_first_release_has_writes_that_are_only_in_its_logs():
    assert sum(log.stat().st_size > 0 for log in RELEASES[0].rglob("log.sqlite-wal")) == 6
