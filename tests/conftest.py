import itertools
import os

import pytest

import knnd
from knnd.local import ServerOptions, runtime

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [n for n in os.environ if n.startswith("KNND_") and not n.startswith("KNND_TEST_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def client():
    with knnd.embedded() as opened:
        yield opened


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real server, shared by the tests that need nothing special of it."""
    running = runtime().start_server(
        ServerOptions(tmp_path_factory.mktemp("served"), port=0, http_port=0)
    )
    yield running
    running.stop()


@pytest.fixture
def remote(server):
    with knnd.connect(server.address) as opened:
        for info in opened.models():  # those of earlier tests
            opened.drop(info.name)
        yield opened
        for info in opened.models():
            opened.drop(info.name)


@pytest.fixture(params=["embedded", "remote"])
def either(request):
    return request.getfixturevalue("client" if request.param == "embedded" else "remote")


@pytest.fixture
def serve(tmp_path):
    """Starts servers with options of their own, and stops them after the test."""
    started = []

    def start(directory=None, **options):
        directory = directory or tmp_path / f"data-{next(_numbers)}"
        started.append(runtime().start_server(ServerOptions(directory, **{"port": 0} | options)))
        return started[-1]

    yield start
    for running in started:
        running.stop()
