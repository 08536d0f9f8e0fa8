"""A default server answers only its owner, who can always reach it."""

import os
import socket
import subprocess
import sys
import tempfile

import pytest

import knnd
from knnd.local import SOCKET_NAME
from knnd_server.api import peers

TOKEN = "writer-0123456789"
STRANGER = 54321
# The call is made once as root, since the other user may be unable to read the modules it loads.
AS_ANOTHER_USER = f"""
import http.client, os, sys, knnd
def attempt():
    connection = http.client.HTTPConnection(sys.argv[3])
    connection.request("GET", "/v1/models", headers={{"Authorization": "Bearer " + sys.argv[2]}})
    status = connection.getresponse().status
    with knnd.connect(sys.argv[1], token=sys.argv[2] or None) as client:
        try:
            return f"{{status}},{{client.models()}}"
        except knnd.Error as error:
            return f"{{status}},{{type(error).__name__}}"
owner = attempt()
os.setuid({STRANGER})
print(owner, attempt())
"""


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
IPV6 = pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="needs IPv6"))


def outcomes(server, token=""):
    command = [sys.executable, "-c", AS_ANOTHER_USER, server.address, token, server.http_address]
    return subprocess.check_output(command, text=True, timeout=60).split()


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", IPV6])
def test_another_user_is_refused(serve, host):
    assert outcomes(serve(http_port=0, host=host)) == ["200,[]", "401,Unauthenticated"]


@needs_root
def test_a_token_or_insecure_lets_another_user_in(serve):
    assert outcomes(serve(http_port=0, tokens=(TOKEN,)), TOKEN) == ["200,[]", "200,[]"]
    assert outcomes(serve(http_port=0, insecure=True)) == ["200,[]", "200,[]"]


@pytest.mark.parametrize("host", ["127.0.0.1", IPV6])
@pytest.mark.parametrize("netlink", [True, False])
def test_only_an_open_connection_has_a_user(host, netlink):
    table, family = peers.SocketTable(), socket.AF_INET6 if ":" in host else socket.AF_INET
    if not netlink:
        table.close()
    with socket.create_server((host, 0), family=family) as listener:
        server = listener.getsockname()[:2]
        with socket.create_connection(server) as connection:
            caller = connection.getsockname()[:2]
            assert table.user_of(caller, server) == os.geteuid()
        # The kernel reports a closed socket as root's, and a listener in place of a missing one.
        assert table.user_of(caller, server) is None
        assert table.user_of(server, (host, 9)) is None
    table.close()


def test_a_caller_that_cannot_be_identified_is_refused(serve, monkeypatch):
    monkeypatch.setattr(peers.SocketTable, "user_of", lambda *_: None)
    with knnd.connect(serve().address) as client, pytest.raises(knnd.Denied, match="--token"):
        client.models()


def test_commands_reach_a_server_whose_volume_cannot_hold_a_socket(serve, tmp_path):
    (tmp_path / "models" / SOCKET_NAME).mkdir(parents=True)  # so that binding there fails
    server = serve(tmp_path, tokens=(TOKEN,))
    with knnd.embedded(tmp_path, wait=0) as client:
        client.fit("m", [[1]])
    with knnd.connect(server.address, token=TOKEN) as client:
        assert client.model("m").info().count == 1
    assert (tmp_path / SOCKET_NAME).is_file()
    server.stop()
    assert not (tmp_path / SOCKET_NAME).exists()


def test_commands_reach_a_server_with_no_temporary_directory(serve, tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("d")
    monkeypatch.setattr(tempfile, "tempdir", str(directory / "absent"))
    serve(directory)
    with knnd.embedded(directory, wait=0) as client:
        assert client.models() == []
