"""Sessions, and queries that run on the event loop."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import knnd
from knnd._transport import sessions
from knnd.v1 import service_pb2 as pb
from knnd_server.cancellation import check_cancelled
from knnd_server.models.version import Version
from knnd_server.nonblocking import THIS_THREAD, WouldBlock, may_block
from knnd_server.search.kernels.jit import kernel
from knnd_server.service import brief, compile_notice
from processes import Http, eventually

LINE = np.arange(300.0)[:, None]


class Awaited:
    """An async model behind blocking methods."""

    def __init__(self, runner, model):
        self._runner, self._model = runner, model

    def predict(self, *given, **options):
        return self._runner.run(self._model.predict(*given, **options))


@pytest.fixture(params=["blocking", "async"])
def connect(request, monkeypatch):
    """Gives a handle on the model m, from either client."""
    monkeypatch.setattr(sessions, "LIFE_SECONDS", 600)  # a first search may have to compile
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def model(address, **options):
            if request.param == "blocking":
                return stack.enter_context(knnd.connect(address, **options)).model("m")
            client = knnd.aio.connect(address, **options)
            stack.callback(lambda: runner.run(client.close()))
            return Awaited(runner, runner.run(client.model("m")))

        yield model


@pytest.fixture
def searches(monkeypatch):
    """For each search, whether it was on the event loop, and its rows. A row of -1 never ends."""
    seen, search = [], Version.search
    monkeypatch.setattr(brief, "_BRIEF_SECONDS", 10)  # however slow this machine is

    def noted(version, queries, *rest):
        seen.append((threading.current_thread().name == "knnd-loop", len(queries)))
        if (queries.values == -1).any():
            may_block()
            eventually(check_cancelled, 30)
        return search(version, queries, *rest)

    monkeypatch.setattr(Version, "search", noted)
    return seen


def waiting_sessions(server):
    return sum(wait.between_calls for wait in list(server.dispatcher.waits._waits.values()))


def test_a_session_sees_each_write_and_outlives_an_error(serve, connect):
    server = serve(max_queue=1, idle_timeout=600)
    calls = []
    server.dispatcher.admission.observe = lambda method, *_: calls.append(method)
    with knnd.connect(server.address) as writer:
        written, model = writer.fit("m", [[0]], labels=["old"], k=1), connect(server.address)
        assert model.predict([[5]]) == ["old"]
        written.upsert([[5]], labels=["new"])  # so the idle session holds no place
        with pytest.raises(knnd.InvalidInput, match="1 columns"):
            model.predict([[5, 5]])
        assert model.predict([[5]]) == ["new"]
        writer.fit("m", [[0]], labels=["replaced"], replace=True)
        assert model.predict([[5]]) == ["replaced"]
    eventually(lambda: waiting_sessions(server) == 1)
    assert calls.count("Query") == 4 and "QuerySession" not in calls  # it has not ended


def test_each_query_has_its_own_deadline(server, remote, connect, searches):
    remote.fit("m", LINE, targets=LINE[:, 0], k=1).predict([[1]])
    model = connect(server.address, timeout=0.5)
    for _ in range(2):
        assert model.predict([[7]]) == [7]
        with pytest.raises(knnd.DeadlineExceeded, match=r"0\.5 s"):
            model.predict([[-1]])
    eventually(lambda: server.dispatcher.admission.queued == 0, 10)


def test_a_session_that_the_server_ends_costs_no_retry(serve, connect):
    server = serve(idle_timeout=0.5)
    with knnd.connect(server.address) as client:
        client.fit("m", [[0]], labels=["a"])
    model = connect(server.address, retries=0)
    for _ in range(2):
        # The first may find its session ended, and go as a unary call.
        assert [model.predict([[0]]).item() for _ in range(2)] == ["a", "a"]
        eventually(lambda: waiting_sessions(server) == 1)
        eventually(lambda: waiting_sessions(server) == 0)


def test_draining_does_not_wait_for_sessions_and_their_queries_fail_over(serve, connect):
    servers = [serve(idle_timeout=600), serve()]
    for label, server in enumerate(servers):
        with knnd.connect(server.address) as client:
            client.fit("m", [[0]], labels=[label])
    model = connect([server.address for server in servers], retries=0)
    assert {model.predict([[0]]).item() for _ in range(4)} == {0, 1}
    ended = []
    servers[0].dispatcher.admission.observe = lambda *call: ended.append(call[:2])
    eventually(lambda: waiting_sessions(servers[0]) == 1)
    servers[0].stop()
    assert ended == [("QuerySession", "OK")]
    assert {model.predict([[0]]).item() for _ in range(4)} == {1}


def test_a_server_without_sessions_gets_unary_calls(server, remote, connect, monkeypatch):
    remote.fit("m", [[0]], labels=["a"])
    monkeypatch.setattr(sessions, "PATH", sessions.PATH + "Unknown")
    model = connect(server.address, retries=0)
    assert [model.predict([[0]]).item() for _ in range(2)] == ["a", "a"]


def test_an_old_session_is_closed(remote):
    (link,) = remote._transport._links.all
    link.sessions.life = 1
    remote.fit("m", [[0]]).neighbors([[0]])
    assert link.sessions.supported and remote._transport._watchdog._running
    eventually(lambda: not link.sessions.open and not remote._transport._watchdog._running, 10)


def test_a_session_from_another_language(server, remote, searches):
    remote.fit("m", LINE, targets=LINE[:, 0], k=1).predict([[1]])

    def asked(value, name="m", **options):
        query = {"model": name, "points": {"rows": [{"values": [value]}]}}
        return pb.QuerySessionRequest(query=query, **options).SerializeToString()

    requests = [asked(3), asked(-1, timeout_seconds=0.05), asked(1, "absent"), b"\xff", asked(4)]
    with grpc.insecure_channel(server.address) as channel:
        replies = channel.stream_stream(sessions.PATH)(iter(requests), timeout=30)
        outcomes = [
            reply.error.reason or reply.answer.predictions.numbers[0]
            for reply in map(pb.QuerySessionResponse.FromString, replies)
        ]
    assert outcomes == [3, "DeadlineExceeded", "NotFound", "InvalidInput", 4]


def on_loop(searches, ask):
    searches.clear()
    ask()
    return searches[-1][0]


def test_only_what_is_known_to_be_brief_runs_on_the_loop(remote, searches, monkeypatch):
    model = remote.fit("m", LINE, labels=np.arange(300) % 2, k=1)

    def runs(ask):
        return [on_loop(searches, ask) for _ in range(4)]

    def one():
        model.predict([[1]])

    assert runs(one)[::3] == [False, True]
    model.upsert([[0.5]], labels=[1])
    assert runs(one)[::3] == [False, True]  # a new version is unknown again
    assert not any(runs(lambda: model.predict(LINE)))
    threaded = remote.fit("flat", LINE, k=1, index="faiss-flat")  # it has threads of its own
    assert not any(runs(lambda: threaded.neighbors([[1]])))
    monkeypatch.setattr(brief, "_MOST_VALUES", 100)
    assert not any(runs(one))


def test_one_slow_query_leaves_its_like_brief_and_several_do_not(client):
    client.fit("m", LINE)
    version, timed = client._transport.catalog.get("m").version, brief.BriefQueries()
    known = []
    for seconds in (0.001, 1, 0.001, 1, 1, 1, 0.001):
        timed.record("key", version, 1, seconds)
        known.append(timed.seconds("key", version, 1) is not None)
    assert known == [True] * 5 + [False, True]


def test_a_query_that_would_block_moves_to_a_thread(server, remote, searches):
    model = remote.fit("m", LINE, targets=LINE[:, 0], k=1)
    eventually(lambda: on_loop(searches, lambda: model.predict([[1]])))
    with knnd.connect(server.address, timeout=1) as hasty, ThreadPoolExecutor(1) as threads:
        stuck = threads.submit(hasty.model("m").predict, [[-1]])
        eventually(lambda: searches[-2:] == [(True, 1), (False, 1)])
        assert model.info().count == 300 and not stuck.done()


def test_compiling_is_logged_and_a_fit_waits_for_it(serve, caplog, monkeypatch):
    new_kernel, search = (
        kernel(eval("lambda x: x + 1", {"__name__": "knnd_server.search"})),
        Version.search,
    )
    monkeypatch.setattr(compile_notice, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(Version, "search", lambda *given: new_kernel(1) and search(*given))
    with knnd.connect(serve(warm_fits=True).address) as client, caplog.at_level("INFO"):
        model = client.fit("m", [[0]], labels=["a"])
        assert new_kernel.signatures and "compiling kernels" in caplog.text
        caplog.clear()
        assert model.predict([[0]]) == ["a"] and "compiling" not in caplog.text


def test_a_kernel_is_never_compiled_on_the_loop(monkeypatch):
    compiled = kernel(eval("lambda x: x + 1"))  # it has no file, so no cache
    assert compiled(1) == 2
    monkeypatch.setattr(THIS_THREAD, "forbidden", True)
    assert compiled(2) == 3
    with pytest.raises(WouldBlock):
        compiled(0.5)


def test_queries_that_arrive_together_are_one_batch_and_fail_alone(server, remote, searches):
    remote.fit("m", LINE, targets=LINE[:, 0], k=1).predict(LINE[:8])
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(Http(server.http_address)) for _ in range(8)]
        for http in callers:
            eventually(
                lambda http=http: on_loop(searches, lambda: http.post("m/predict", {"rows": [[1]]}))
            )

        def together(values):
            paused, sent = threading.Event(), threading.Event()
            server._loop._loop.call_soon_threadsafe(lambda: (paused.set(), sent.wait(10)))
            paused.wait(10)
            searches.clear()
            for http, value in zip(callers, values, strict=True):
                body = json.dumps({"rows": [[value]]}).encode()
                http.connection.request("POST", "/v1/models/m/predict", body, http._headers)
            sent.set()
            replies = [json.load(http.connection.getresponse()) for http in callers]
            return [reply.get("error") or reply["predictions"][0] for reply in replies]

        assert together(range(8)) == list(range(8))
        assert searches == [(True, 1), (True, 7)]
        assert together([0, 1, 2, 1e308, 4, 5, 6, 7]) == [0, 1, 2, "InvalidInput", 4, 5, 6, 7]


def test_a_session_that_broke_while_idle_costs_no_retry(server, remote):
    remote.fit("m", [[0]], labels=["a"])
    port, pairs = int(server.address.rpartition(":")[2]), []

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def relay(listener):
        with contextlib.suppress(OSError):
            while True:
                pairs.append(
                    ends := (listener.accept()[0], socket.create_connection(("127.0.0.1", port)))
                )
                for way in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=way, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        with knnd.connect(f"127.0.0.1:{listener.getsockname()[1]}", retries=0) as client:
            model = client.model("m")
            assert model.predict([[0]]) == ["a"]
            for end in pairs[0]:
                end.shutdown(socket.SHUT_RDWR)
            time.sleep(0.2)
            assert model.predict([[0]]) == ["a"] and len(pairs) == 2
        listener.shutdown(socket.SHUT_RDWR)
    for ends in pairs:
        for end in ends:
            end.close()


INTERRUPTED = """
import os, signal, sys, knnd
signal.signal(signal.SIGINT, signal.default_int_handler)
model = knnd.connect(sys.argv[1]).model("m")
try:
    model.predict([[-1]])
except KeyboardInterrupt:
    sys.stdin.read()
print(model.predict([[7]]).item(), flush=True)
if (child := os.fork()) == 0:
    signal.alarm(30)
    print(knnd.connect(sys.argv[1]).model("m").predict([[8]]).item(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(model.predict([[9]]).item())  # and it exits with the session open
"""


def test_a_client_outlives_ctrl_c_and_a_fork(server, remote, searches):
    remote.fit("m", LINE, targets=LINE[:, 0], k=1).predict([[1]])
    searches.clear()
    command = [sys.executable, "-W", "ignore", "-c", INTERRUPTED, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        eventually(lambda: searches and server.dispatcher.admission.queued == 1)
        caller.send_signal(signal.SIGINT)
        eventually(lambda: server.dispatcher.admission.queued == 0, 10)
        assert caller.communicate(timeout=60)[0].split() == [b"7.0", b"8.0", b"9.0"]
    assert caller.returncode == 0


def test_a_few_rows_can_have_a_reply_of_many_parts(server, remote):
    points = np.arange(100_000.0)[:, None]
    asked, expected = -1 - points[:4], np.tile(np.arange(100_000), (4, 1))
    assert np.array_equal(remote.fit("m", points).neighbors(asked, 100_000).ids, expected)

    async def main():
        async with knnd.aio.connect(server.address) as client:
            return await (await client.model("m")).within(asked, 1e6, limit=None)

    assert np.array_equal([each.ids for each in asyncio.run(main())], expected)
