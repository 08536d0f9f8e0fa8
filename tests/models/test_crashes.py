"""kill -9 and full disks. KNND_TEST_CRASHES sets the number of rounds."""

import os
import resource
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import knnd
from processes import serving

SCRIPT = Path(__file__).with_name("crashing_writer.py")
WRITER = runpy.run_path(SCRIPT)


def test_no_acknowledged_write_is_lost_and_none_is_half_applied(tmp_path):
    random, stored, number = np.random.default_rng(0), {}, 0
    for _ in range(int(os.environ.get("KNND_TEST_CRASHES", "5"))):
        with subprocess.Popen(
            [sys.executable, SCRIPT, tmp_path, str(number)], stdout=subprocess.PIPE
        ) as writer:
            acknowledged = [writer.stdout.readline()]
            time.sleep(random.uniform(0, 0.8))
            writer.kill()
            acknowledged += writer.stdout.readlines()
        assert writer.returncode == -signal.SIGKILL
        for number in map(int, acknowledged):
            stored = WRITER["after"](stored, number)
        with knnd.embedded(tmp_path) as client:
            rows = client.model("m").get()
            files = [path for path in tmp_path.rglob("*") if path.is_file()]
        found, number = dict(zip(rows.ids.tolist(), rows.labels.tolist(), strict=True)), number + 1
        if found != stored:  # then the step in flight got through, whole
            stored, number = WRITER["after"](stored, number), number + 1
        assert list(found.items()) == list(stored.items())
        assert np.array_equal(rows.points, WRITER["points"](rows.ids, rows.labels[:, None]))
        assert len(list(tmp_path.glob("models/*/"))) == 1 and len(files) < 40


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's file sizes")
def test_a_full_disk_refuses_the_write_and_keeps_serving(tmp_path):
    points = np.random.default_rng(0).normal(size=(20_000, 16))
    with serving(tmp_path) as server, knnd.connect(server.address) as client:
        model = client.fit("m", points[:100], k=1)
        model.upsert(points[100:101])
        _, most = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(
            server.pid, resource.RLIMIT_FSIZE, (1000, most)
        )  # writes fail as on a full disk
        for write in (
            lambda: model.upsert(points[:500]),
            lambda: model.upsert(points),
            lambda: client.fit("m", points[:200], replace=True),
        ):
            with pytest.raises(knnd.Full, match="disk is full"):
                write()
        assert model.neighbors(points[100:101]).ids.item() == 100 and model.info().count == 101
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (most, most))
        assert model.upsert(points[:1]).tolist() == [101]
    with knnd.embedded(tmp_path) as client:
        assert client.model("m").get().ids.tolist() == list(range(102))
