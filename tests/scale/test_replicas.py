import contextlib
import os
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import knnd
from knnd._transport import links
from knnd_server.api.grpc import transport
from knnd_server.service.service import Service
from processes import eventually, free_port, serving

POINTS = np.arange(600.0)[:, None]


def test_a_replica_follows_the_writer_without_dropping_calls(tmp_path, serve):
    addresses = [serve(tmp_path).address, serve(tmp_path, read_only=True).address]
    with knnd.connect(addresses[0]) as writer, knnd.connect(addresses[1], retries=0) as replica:
        written = writer.fit("m", POINTS, labels=["old"] * 600, k=1)
        model = replica.model("m")
        for write in (lambda: model.upsert([[1]], labels=["x"]), lambda: replica.drop("m")):
            with pytest.raises(knnd.Denied, match="read-only"):
                write()
        with knnd.connect(
            addresses[::-1]
        ) as either:  # a write finds the writer among the addresses
            either.model("m").upsert([[-5]], labels=["a new one"])
        written.delete([0])
        written.compact()
        eventually(
            lambda: (
                model.predict([[-5], [0]]).tolist() == ["a new one", "old"]
                and model.revision == written.info().revision
            )
        )
        writer.fit("m", POINTS, labels=["replaced"] * 600, replace=True)
        eventually(lambda: model.predict([[0]]).item() == "replaced")
        writer.drop("m")
        eventually(lambda: replica.models() == [])


def test_killing_one_of_two_replicas_fails_no_call(tmp_path):
    with knnd.embedded(tmp_path) as writer:
        writer.fit("m", POINTS, k=1)
    with (
        serving(tmp_path, "--read-only") as first,
        serving(tmp_path, "--read-only") as second,
        knnd.connect(f"{first.address},{second.address}") as client,
        ThreadPoolExecutor(4) as threads,
    ):
        model, done, calls = client.model("m"), threading.Event(), []

        def ask(rows):
            while not done.is_set() and len(calls) < 50_000:
                assert model.neighbors(POINTS[:rows]).ids.ravel().tolist() == list(range(rows))
                calls.append(rows)

        callers = [threads.submit(ask, rows) for rows in (1, 1, 5, 600)]
        try:
            eventually(lambda: len(calls) > 200)
            first.kill()
            before = len(calls)
            eventually(lambda: len(calls) > before + 200)
        finally:
            done.set()
        assert [caller.exception() for caller in callers] == [None] * 4


def test_calls_are_balanced(serve):
    addresses = [serve().address for _ in range(2)]
    for label, address in enumerate(addresses):
        with knnd.connect(address) as client:
            client.fit("m", [[0]], labels=[label])
    with knnd.connect(addresses) as client:
        model = client.model("m")
        assert sum(model.predict([[0]]).item() for _ in range(10)) == 5


@pytest.fixture
def quick_keepalive(monkeypatch):
    for name in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
        monkeypatch.setitem(links.OPTIONS, f"grpc.{name}", 500)


@contextlib.contextmanager
def name_for(hosts, port):
    """A dns: address whose name server, on loopback, answers with whatever `hosts` holds."""

    class Answer(socketserver.BaseRequestHandler):
        def handle(self):
            asked, sender = self.request
            question = asked[12 : asked.index(0, 12) + 5]
            listed = list(hosts) if question.endswith(b"\0\1\0\1") else []  # IPv4 only
            head = asked[:2] + struct.pack("!5H", 0x8180, 1, len(listed), 0, 0)
            record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)
            records = b"".join(record + socket.inet_aton(host) for host in listed)
            sender.sendto(head + question + records, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Answer) as names:
        threading.Thread(target=names.serve_forever, args=[0.02]).start()
        try:
            yield f"dns://127.0.0.1:{names.server_address[1]}/replicas.test.:{port}"
        finally:
            names.shutdown()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two processes on one port of two loopback addresses. Each one's model gives its number."""
    port, hosts = free_port(), ["127.0.0.1", "127.0.0.2"]
    with contextlib.ExitStack() as stack:
        servers = []
        for label, host in enumerate(hosts):
            directory = tmp_path_factory.mktemp("replica")
            servers.append(stack.enter_context(serving(directory, "--host", host, port=port)))
            with knnd.connect(servers[-1].address) as client:
                client.fit("m", [[0]], labels=[label]).predict([[0]])
        named = stack.enter_context(name_for(hosts, port))
        yield servers[0], {"list": [server.address for server in servers], "dns": named}


def answerers(model):
    return {model.predict([[0]]).item() for _ in range(12)}


@pytest.mark.parametrize("form", ["list", "dns"])
@pytest.mark.parametrize("timeout", [None, 0.7])
def test_a_silent_replica_is_avoided_until_it_answers(pair, request, form, timeout):
    if timeout is None:
        request.getfixturevalue("quick_keepalive")
    first, addresses = pair
    with knnd.connect(addresses[form], timeout=timeout) as client:
        model, failures = client.model("m"), 0
        eventually(lambda: answerers(model) == {0, 1})
        first.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(first.pid, os.WUNTRACED)
            for _ in range(50):  # for longer than a link is left alone
                try:
                    assert model.predict([[0]]).item() == 1
                except knnd.DeadlineExceeded:
                    failures += 1
                time.sleep(0.05)
        finally:
            first.send_signal(signal.SIGCONT)
        assert failures == (0 if timeout is None else 1)
        eventually(lambda: answerers(model) == {0, 1})


def test_new_replicas_are_found_and_no_call_is_broken(serve, monkeypatch):
    monkeypatch.setitem(transport.OPTIONS, "grpc.max_connection_age_ms", 100)
    port, hosts = free_port(), ["127.0.0.1"]
    for label, host in enumerate(["127.0.0.1", "127.0.0.2"]):
        with knnd.connect(serve(host=host, port=port).address) as client:
            client.fit("m", [[0]], labels=[label])
    with name_for(hosts, port) as address, knnd.connect(address, retries=0) as client:
        model, call = client.model("m"), Service.call
        assert answerers(model) == {0}
        hosts.append("127.0.0.2")
        eventually(lambda: model.info().classes.item() == 1)
        monkeypatch.setattr(Service, "call", lambda *given: (time.sleep(1), call(*given))[1])
        assert model.info().count == 1  # it outlasts its connection's age


BUSY_SERVER = """
import ctypes, sys
from knnd.local import ServerOptions, runtime
from knnd_server.service.service import Service
call = Service.call
Service.call = lambda *given: (ctypes.PyDLL(None).sleep(3), call(*given))[1]  # keeps the GIL
print(runtime().start_server(ServerOptions(None, port=0)).address, flush=True)
sys.stdin.read()
"""


def test_a_busy_server_is_not_taken_for_a_silent_one(quick_keepalive):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", BUSY_SERVER], **pipes) as server,
        knnd.connect(server.stdout.readline().strip(), retries=0) as client,
    ):
        assert client.models() == []
