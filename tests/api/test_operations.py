"""Security, limits, metrics and draining."""

import functools
import json
import signal
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import knnd
from certificates import certificate
from knnd import messages
from knnd._transport import wire
from knnd.local import ServerOptions
from knnd.v1 import service_pb2 as pb
from knnd_cli.commands.serving import health
from knnd_server.api import auth
from knnd_server.api.grpc import inference
from knnd_server.models.version import Version
from knnd_server.search import POOL
from knnd_server.service.service import Service
from processes import eventually, free_port, serving

WRITER, READER = "writer-0123456789", "reader-0123456789"
CHANGING = {
    "CreateModel",
    "DeleteModel",
    "UpsertPoints",
    "DeletePoints",
    "CompactModel",
    "RecoverModel",
    "CopyModel",
    "Calibrate",
    "UpdatePoints",
    "TuneModel",
    "LoadModel",
    "Upsert",
    "Update",
    "Delete",
}


def status_of(address, path, shape, token):
    with grpc.insecure_channel(address) as channel:
        request = iter([b""]) if shape.startswith("stream") else b""
        try:
            list(
                getattr(channel, shape)(path)(
                    request, metadata=token and [("authorization", f"Bearer {token}")]
                )
            )
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_every_call_needs_a_token_and_every_write_a_writing_one(serve, caplog):
    address = serve(tokens=(WRITER,), read_tokens=(READER,)).address
    routes = {rpc.name: (wire.route(rpc).path, wire.route(rpc).shape) for rpc in messages.RPCS}
    routes |= {
        m.name: (f"/{inference.SERVICE.full_name}/{m.name}", "unary_unary")
        for m in inference.SERVICE.methods
    }
    routes["reflection"] = (
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        "stream_stream",
    )
    for name, route in routes.items():
        for wrong in (None, WRITER[:-1], WRITER + "x"):
            assert status_of(address, *route, wrong) == "UNAUTHENTICATED", name
        assert (status_of(address, *route, READER) == "PERMISSION_DENIED") == (name in CHANGING), (
            name
        )
        assert status_of(address, *route, WRITER) in ("OK", "INVALID_ARGUMENT"), name
    assert status_of(address, "/grpc.health.v1.Health/Check", "unary_unary", None) == "OK"
    with knnd.connect(address) as client, pytest.raises(knnd.Denied):
        client.models()
    assert "0123456789" not in caplog.text + repr(ServerOptions(None, tokens=(WRITER,)))


def test_tls_and_mutual_tls(serve, tmp_path):
    (cert, key), known, stranger = (
        certificate(tmp_path, name) for name in ("server", "known", "stranger")
    )
    probes = free_port()
    plain = serve(tls_cert=cert, tls_key=key, tokens=(WRITER,), health_port=probes)
    mutual = serve(tls_cert=cert, tls_key=key, client_ca=known[0])

    def works(server, tls):
        with knnd.connect(
            server.address.replace("127.0.0.1", "localhost"), tls=tls, token=WRITER, retries=0
        ) as client:
            try:
                return client.models() == []
            except knnd.Unavailable:
                return False

    assert [works(plain, tls) for tls in (cert, False, True, stranger[0])] == [
        True,
        False,
        False,
        False,
    ]
    assert [works(mutual, knnd.Tls(cert, *pair)) for pair in (known, stranger, ())] == [
        True,
        False,
        False,
    ]
    assert (
        status_of(f"127.0.0.1:{probes}", "/grpc.health.v1.Health/Check", "unary_unary", None)
        == "OK"
    )
    assert (
        status_of(
            f"127.0.0.1:{probes}", wire.route(messages.LIST_MODELS).path, "unary_unary", WRITER
        )
        == "UNIMPLEMENTED"
    )


def test_listening_beyond_loopback_needs_protection(tmp_path):
    cert, key = certificate(tmp_path, "server")
    tls = {"tls_cert": cert, "tls_key": key}
    for host in ("0.0.0.0", "::", "knnd.example"):
        for weak in ({}, tls, {"tokens": (WRITER,)}):
            with pytest.raises(knnd.InvalidInput, match="--insecure"):
                auth.checked_tls(ServerOptions(None, host, **weak))
        assert auth.checked_tls(ServerOptions(None, host, insecure=True)) is None
        for strong in ({"tokens": (WRITER,)}, {"client_ca": cert}):
            assert auth.checked_tls(ServerOptions(None, host, **tls, **strong)) is not None
    with pytest.raises(knnd.InvalidInput, match="16 or more"):
        auth.Access(ServerOptions(None, tokens=("short",)))


def test_an_internal_error_reaches_the_log_and_not_the_caller(remote, monkeypatch, caplog):
    model = remote.fit("m", [[1]])
    monkeypatch.setattr(Version, "search", lambda *_: open("/no/such/secret"))  # noqa: SIM115
    with pytest.raises(knnd.Error, match="incident") as failure:
        model.neighbors([[1]])
    assert "secret" not in str(failure.value) and "secret" in caplog.text


@pytest.fixture
def stalled(monkeypatch):
    """Searches wait at a gate. `stalled.rows` lists those that have begun."""
    gate, search = threading.Event(), Version.search
    gate.rows = []

    def waiting(version, queries, *rest):
        gate.rows.append(len(queries))
        assert len(queries) == 1 or gate.wait(60)
        return search(version, queries, *rest)

    monkeypatch.setattr(Version, "search", waiting)
    yield gate
    gate.set()


def test_overload_is_refused_at_once_while_health_still_answers(serve, stalled):
    address = serve(max_queue=2).address
    with knnd.connect(address, retries=0) as client, ThreadPoolExecutor(2) as threads:
        model = client.fit("m", [[1]])
        held = [threads.submit(model.neighbors, np.ones((20, 1))) for _ in range(2)]
        eventually(lambda: stalled.rows.count(20) == 2)
        with pytest.raises(knnd.Overloaded):
            model.neighbors([[1]])
        assert status_of(address, "/grpc.health.v1.Health/Check", "unary_unary", None) == "OK"
        stalled.set()
        assert [each.result().ids.shape for each in held] == [(20, 1)] * 2
        assert model.neighbors([[1]]).ids.item() == 0


def test_large_jobs_do_not_starve_small_ones_and_stop_when_they_expire(server, remote, stalled):
    model = remote.fit("m", [[1]])
    with knnd.connect(server.address, timeout=1) as hasty, ThreadPoolExecutor(4) as threads:
        jobs = [threads.submit(hasty.model("m").neighbors, np.ones((300_000, 1))) for _ in range(4)]
        eventually(lambda: len(stalled.rows) == 2)
        assert model.neighbors([[1]]).ids.item() == 0
        assert all(isinstance(job.exception(), knnd.DeadlineExceeded) for job in jobs)
    stalled.set()
    eventually(lambda: server.dispatcher.admission.queued == 0)
    assert sum(stalled.rows) < 300_000  # of the 1,200,000 that were sent


def test_the_memory_limit_is_checked_before_allocating(serve):
    with knnd.connect(serve(max_memory=10_000_000).address) as client:
        with pytest.raises(knnd.InvalidInput, match="--max-memory"):
            client.fit("m", np.zeros((10_000, 200)))
        client.fit("m", np.zeros((10_000, 50)))
        with pytest.raises(knnd.Full, match="--max-memory"):
            client.model("m").upsert(np.zeros((10_000, 50)))
        client.drop("m")
        assert client.fit("other", np.zeros((10_000, 50))).info().count == 10_000


def test_metrics(serve):
    port = free_port()
    with knnd.connect(serve(metrics_port=port, max_memory=10**9).address) as client:
        client.fit("m", [[1], [2]]).neighbors([[1]] * 3)
        with pytest.raises(knnd.NotFound):
            client.model("absent")
    lines = (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://127.0.0.1:{port}/metrics")
        .read()
        .decode()
    )
    for line in (
        'knnd_requests_total{method="Query",status="OK"} 1.0',
        'knnd_requests_total{method="GetModel",status="NOT_FOUND"} 1.0',
        'knnd_request_seconds_count{method="Query"} 1.0',
        "knnd_batch_rows_sum 3.0",
        "knnd_queue_length 0.0",
        "knnd_models_loaded 1.0",
        'knnd_memory_bytes{kind="limit"} 1e+09',
        'knnd_points{model="m"} 2.0',
        'knnd_measured_recall{model="m"} 1.0',
    ):
        assert line in lines.splitlines()


def test_sigterm_lets_a_call_in_progress_finish(tmp_path):
    with (
        serving(tmp_path, stderr=subprocess.PIPE) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        with knnd.connect(server.address) as client:
            client.fit("m", [[1]], labels=["a"])
        draining = threading.Event()
        part = pb.StreamQueryRequest(
            query={"model": "m", "points": {"rows": [{"values": [1]}]}}
        ).SerializeToString()

        def requests():
            yield part
            draining.wait(30)
            yield part

        replies = channel.stream_stream(wire.route(messages.STREAM_QUERY).path)(requests())
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(replies) and next(health).status == health_pb2.HealthCheckResponse.SERVING
        server.send_signal(signal.SIGTERM)
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        health.cancel()
        draining.set()
        assert len(list(replies)) == 1 and server.wait(30) == 0
        assert [json.loads(line)["message"] for line in server.stderr] == [
            "serving",
            "draining",
            "stopped",
        ]


def test_a_server_is_live_at_once_and_ready_when_warm(serve, monkeypatch, stalled):
    warm = threading.Event()
    monkeypatch.setattr(Service, "warm_up", lambda _: warm.wait(60))
    address = serve(max_queue=1).address

    def probes():
        with grpc.insecure_channel(address) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            said = [
                check(health_pb2.HealthCheckRequest(service=name)).status == 1
                for name in ("liveness", "readiness", "")
            ]
            return said + [
                channel.unary_unary(f"/{inference.SERVICE.full_name}/{name}")(b"") == b"\x08\x01"
                for name in ("ServerLive", "ServerReady")
            ]

    assert probes() == [True, False, False, True, False]
    health(address, live=True)
    with pytest.raises(knnd.Unavailable, match="warming up"):
        health(address)
    warm.set()
    eventually(lambda: all(probes()))
    with knnd.connect(address) as client, ThreadPoolExecutor(1) as threads:
        threads.submit(client.fit("m", [[1]]).neighbors, np.ones((20, 1)))
        eventually(lambda: 20 in stalled.rows)
        assert all(probes())  # with the queue full
        stalled.set()


def test_threads_sets_the_size_of_the_pool(serve, request):
    request.addfinalizer(functools.partial(POOL.resize, POOL.size))
    serve(threads=5)
    assert POOL.size == 5
