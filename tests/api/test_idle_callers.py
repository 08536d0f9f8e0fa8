"""No caller can hold the server: not by idling, by leaving, or by sending too much at once."""

import asyncio
import contextlib
import resource
import signal
import socket
import subprocess
import sys
import threading

import grpc
import numpy as np
import psutil
import pytest

import knnd
from knnd import messages
from knnd._transport import wire
from knnd.v1 import service_pb2 as pb
from knnd_server import cancellation
from knnd_server.api import waiting
from knnd_server.service.service import Service
from processes import eventually, serving

TOKEN = "writer-0123456789"
BEARER = (("authorization", f"Bearer {TOKEN}"),)
ROW = {"rows": [{"values": [1]}]}
PART = pb.UpsertPointsRequest(model="m", total_rows=1000, rows={"points": ROW}).SerializeToString()
HEALTH = "/grpc.health.v1.Health/Check"


def path(rpc):
    return wire.route(rpc).path


def channel_to(server, *options):
    return grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0), *options])


async def opened(channel, method, *parts, metadata=None):
    """A call that sends these messages, and then neither sends more nor ends."""
    call = channel.stream_stream(method)(metadata=metadata, timeout=60)
    for part in parts:
        await call.write(part)
    return call


async def codes(calls):
    return [(await call.code()).name for call in calls]


def test_idle_calls_hold_no_place_and_end(serve):
    server = serve(max_queue=4, idle_timeout=3, tokens=(TOKEN,))
    query = pb.StreamQueryRequest(query={"model": "m", "points": ROW}).SerializeToString()
    waits, admission = server.dispatcher.waits, server.dispatcher.admission

    async def idle(model):
        async with channel_to(server) as channel:
            strangers = [await opened(channel, path(messages.QUERY)) for _ in range(150)]
            assert set(await codes(strangers)) == {"UNAUTHENTICATED"}
            calls = [await opened(channel, HEALTH) for _ in range(10)]
            for rpc in messages.RPCS * 9:
                calls.append(await opened(channel, path(rpc), metadata=BEARER))
            for rpc, part in [(messages.UPSERT_POINTS, PART), (messages.STREAM_QUERY, query)] * 5:
                calls.append(await opened(channel, path(rpc), part, metadata=BEARER))
                if rpc is messages.STREAM_QUERY:
                    await calls[-1].read()
                await asyncio.to_thread(eventually, lambda: admission.queued == 0)
            await asyncio.to_thread(eventually, lambda: len(waits._waits) == len(calls), 2)
            assert (await asyncio.to_thread(model.neighbors, [[1]])).ids.item() == 0
            assert await channel.unary_unary(HEALTH)(b"") == b"\x08\x01"
            assert set(await codes(calls)) == {"DEADLINE_EXCEEDED"}
            assert "in 3 s" in await calls[-1].details()

    with knnd.connect(server.address, token=TOKEN, retries=0) as client:
        model = client.fit("m", [[1]])
        model.neighbors([[1]])
    with knnd.connect(server.address, token=TOKEN, retries=0) as client:
        asyncio.run(idle(client.model("m")))
        assert client.model("m").info().count == 1


def test_stalled_uploads_cannot_take_every_thread(serve, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_WAITING_THREADS", 3)
    server = serve()

    async def stall():
        async with channel_to(server) as channel:
            calls = []
            for _ in range(8):
                calls.append(await opened(channel, path(messages.UPSERT_POINTS), PART))
                await asyncio.sleep(0.05)
            await asyncio.to_thread(eventually, lambda: sum(c.done() for c in calls) == 5)
            assert set(await codes(c for c in calls if c.done())) == {"RESOURCE_EXHAUSTED"}

    with knnd.connect(server.address) as client:
        client.fit("m", [[1]])
        asyncio.run(stall())


def test_a_caller_that_stops_reading_is_let_go(serve):
    server = serve(max_queue=1, idle_timeout=1)
    ended = []
    server.dispatcher.admission.observe = lambda method, status, _: ended.append((method, status))

    async def stop_reading(model):
        async with channel_to(server, ("grpc.http2.bdp_probe", 0)) as channel:
            request = pb.GetPointsRequest(model="m").SerializeToString()
            call = await opened(channel, path(messages.GET_POINTS), request)
            await asyncio.to_thread(eventually, lambda: ("GetPoints", "DEADLINE_EXCEEDED") in ended)
            assert (await asyncio.to_thread(model.info)).count == 200
            call.cancel()

    with knnd.connect(server.address) as client:
        asyncio.run(stop_reading(client.fit("m", np.zeros((200, 8000)))))


def test_large_messages_from_many_callers_stay_within_the_memory_limit(tmp_path):
    rows = {"points": {"dense": {"dtype": 11, "shape": [16_000, 1024], "data": bytes(65_536_000)}}}
    message = pb.UpsertPointsRequest(model="absent", rows=rows).SerializeToString()
    with serving(tmp_path, "--max-memory", "500MB") as server:
        port = int(server.address.rpartition(":")[2])
        assert send_together(port, path(messages.UPSERT_POINTS), message, 128) == 128
        with open(f"/proc/{server.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        assert peak * 1024 < 850e6
        with knnd.connect(server.address) as client:
            assert client.fit("m", np.zeros((100, 20_000), np.float32)).info().count == 100


def send_together(port, method, message, callers):
    """Speaks HTTP/2 itself, since gRPC would copy the message for each caller. Counts replies."""

    def frame(kind, flags, stream, size):
        return size.to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4)

    fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    head = b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()
        for name, value in fields.items()
    )
    whole = memoryview(b"\0" + len(message).to_bytes(4) + message)
    data, headers, settings, ping, window_update = 0, 1, 4, 6, 8

    async def call():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings, 0, 0, 0))
        writer.write(frame(headers, 4, 1, len(head)) + head)
        windows, sent = [65_535, 65_535], 0
        with contextlib.closing(writer):
            while True:
                while size := min(*windows, len(whole) - sent, 1 << 14):
                    writer.writelines([frame(data, 0, 1, size), whole[sent : sent + size]])
                    sent, windows = sent + size, [window - size for window in windows]
                start = await reader.readexactly(9)
                body = await reader.readexactly(int.from_bytes(start[:3]))
                kind, acknowledges, stream = start[3], start[4] & 1, start[8]
                if kind == headers:
                    return 1
                if kind == window_update:
                    windows[stream] += int.from_bytes(body)
                elif kind == ping and not acknowledges:
                    writer.write(frame(ping, 1, 0, 8) + body)
                elif kind == settings and not acknowledges:
                    writer.write(frame(settings, 1, 0, 0))
                    for at in range(0, len(body), 6):
                        if body[at : at + 2] == b"\0\4":  # the initial window
                            windows[1] += int.from_bytes(body[at + 2 : at + 6]) - 65_535

    async def all_calls():
        async with asyncio.timeout(100):
            return sum(await asyncio.gather(*(call() for _ in range(callers))))

    return asyncio.run(all_calls())


def test_connections_are_accepted_again_once_descriptors_are_free(tmp_path):
    with serving(tmp_path) as server, contextlib.ExitStack() as held:
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (64, 64))
        host, port = server.address.split(":")
        for _ in range(80):
            held.enter_context(socket.create_connection((host, int(port))))
        eventually(lambda: psutil.Process(server.pid).num_fds() == 64)
        held.close()
        with knnd.connect(server.address, timeout=20) as client:
            assert client.models() == []


@pytest.fixture
def endless(monkeypatch):
    """Fits and upserts run until they are cancelled. `began` and `stopped` say so."""
    events = threading.Event(), threading.Event()
    call = Service.call

    def until_cancelled(service, rpc, requests):
        if rpc in (messages.CREATE_MODEL, messages.UPSERT_POINTS):
            events[0].set()
            try:
                eventually(cancellation.check_cancelled, 30)
            except knnd.Error:
                events[1].set()
                raise
        return call(service, rpc, requests)

    monkeypatch.setattr(Service, "call", until_cancelled)
    return events


def test_work_is_cancelled_at_its_deadline(server, endless):
    with knnd.connect(server.address, timeout=0.5) as client, pytest.raises(knnd.DeadlineExceeded):
        client.fit("m", [[1]])
    assert endless[1].wait(10)
    eventually(lambda: server.dispatcher.admission.queued == 0)


def test_a_tuned_fit_that_is_abandoned_stops_and_replaces_nothing(server, remote):
    points = np.random.default_rng(0).normal(size=(60_000, 30)).astype(np.float32)
    before = remote.fit("m", [[1]]).revision
    with knnd.connect(server.address, timeout=0.5) as hasty, pytest.raises(knnd.DeadlineExceeded):
        hasty.fit("m", points, labels=points[:, 0] > 0, tune=True, replace=True)
    eventually(lambda: server.dispatcher.admission.queued == 0, 120)
    assert remote.model("m").revision == before


INTERRUPTED = """
import signal, sys, numpy, knnd
signal.signal(signal.SIGINT, signal.default_int_handler)
client = knnd.connect(sys.argv[1])
try:
    client.fit("m", numpy.zeros((int(sys.argv[2]), 1)))
except KeyboardInterrupt:
    sys.stdin.read()  # the connection stays open, as in a notebook
"""


@pytest.mark.parametrize("rows", [1, 100_000])
def test_ctrl_c_cancels_the_call(server, endless, rows):
    command = [sys.executable, "-c", INTERRUPTED, server.address, str(rows)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as caller:
        assert endless[0].wait(30)
        caller.send_signal(signal.SIGINT)
        assert endless[1].wait(10) and caller.poll() is None
    assert caller.returncode == 0


@pytest.mark.parametrize("rows", [1, 100, 100_000])  # merged, one message, a stream
def test_cancelling_a_task_cancels_the_call(server, remote, request, rows):
    remote.fit("m", [[1]])
    began, stopped = request.getfixturevalue("endless")

    async def cancel():
        async with knnd.aio.connect(server.address) as client:
            model = await client.model("m")
            task = asyncio.create_task(model.upsert(np.zeros((rows, 1))))
            assert await asyncio.to_thread(began.wait, 10)
            task.cancel()
            assert await asyncio.to_thread(stopped.wait, 10)
            assert (await model.neighbors([[1]])).ids.item() == 0

    asyncio.run(cancel())
