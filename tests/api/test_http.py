"""HTTP's own concerns: who may call, bad requests, connections, and the OpenAPI description."""

import contextlib
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import knnd
from certificates import certificate
from knnd._transport.wire import MAX_MESSAGE_BYTES
from knnd_server.api.http import app
from knnd_server.api.http import connection as http_connection
from knnd_server.api.http.routes import ROUTES
from knnd_server.cancellation import check_cancelled
from knnd_server.service.service import Service
from processes import Http, eventually

WRITER, READER = "writer-0123456789", "reader-0123456789"
ROW = b'{"rows": [[1]]}'
SIZED = f"Content-Length: {len(ROW)}"


def head(framing=SIZED, *more):
    lines = (
        "POST /v1/models/m/predict HTTP/1.1",
        "Host: localhost",
        "Content-Type: application/json",
    )
    return "\r\n".join([*lines, framing, *more, "", ""]).encode()


def connected(server):
    host, port = server.http_address.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def until_closed(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.fixture
def fitted(serve):
    """Starts a server that has the model m."""

    def start(**options):
        server = serve(http_port=0, **options)
        with knnd.embedded(server.service.catalog.directory.root) as client:
            client.fit("m", [[0], [9]], labels=["near", "far"], k=1)
        return server

    return start


@pytest.fixture
def http(server, remote):
    remote.fit("m", [[0], [9]], labels=["near", "far"], k=1)
    with Http(server.http_address) as opened:
        yield opened


def test_models_and_health(http):
    status, info = http.send("GET", "/v1/models/m")
    assert (status, info["count"], info["classes"], info["settings"]["k"]) == (
        200,
        2,
        ["far", "near"],
        1,
    )
    assert [model["name"] for model in http.send("GET", "/v1/models")[1]["models"]] == ["m"]
    assert http.send("GET", "/healthz") == (200, {"status": "serving"})
    assert http.send("HEAD", "/livez") == (200, None)
    assert http.post("m/predict", ROW) == (200, {"predictions": ["near"]})


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("absent/predict", ROW, {}, 404, "no model named 'absent'"),
        ("%0D%0A%FF/predict", ROW, {}, 400, "model name"),
        ("m/guess", ROW, {}, 404, "/openapi.json"),
        ("m", ROW, {}, 405, "takes GET"),
        ("m", ROW, {}, 405, "`knnd fit`"),
        ("new/fit", ROW, {}, 404, "`knnd fit`"),
        ("new/upsert", ROW, {}, 404, "`knnd fit`"),
        ("m/drop", b"{}", {}, 404, "`knnd drop`"),
        ("m/delete", b"{}", {}, 400, "`knnd drop`"),
        ("m/predict", b'{"rows": [["1"]]}', {}, 400, "string '1' in row 0"),
        ("m/predict", b'{"rows": [1, 2]}', {}, 400, "write [[1, 2]]"),
        ("m/predict", b'{"X": [[1]]}', {}, 400, "fields are rows, k, weights"),
        ("m/predict", b"", {}, 400, "cannot be read"),
        ("m/predict", b'{"rows": [[NaN]]}', {}, 400, "cannot be read"),
        ("m/predict", b'{"rows": [[1e999]]}', {}, 400, "out of range"),
        ("m/predict", b'{"rows": ["\xff"]}', {}, 400, "cannot be read"),
        ("m/predict", b'{"rows": [[null]]}', {}, 400, "row 0"),
        ("m/predict", b'{"rows": {"a": 1}}', {}, 400, "rows must be"),
        ("m/predict", b'{"rows": [[1]], "kk": 3}', {}, 400, "kk"),
        ("m/predict", b'{"rows": [[1]], "k": "3"}', {}, 400, "$.k"),
        ("m/predict", b'{"rows": ' + b"[" * 100 + b"]" * 100 + b"}", {}, 400, ""),
        ("m/predict", b'{"rows": ' + b"[" * 500_000 + b"]" * 500_000 + b"}", {}, 400, "too deeply"),
        ("m/predict", ROW, {"Content_Type": "text/plain"}, 415, "application/json"),
        ("m/predict", ROW, {"Content_Encoding": "gzip"}, 415, "uncompressed"),
        ("m/predict", ROW, {"Host": "evil.example"}, 403, "--allow-host"),
        ("m/predict", ROW, {"Host": "127.0.0.1.evil.example:80"}, 403, "--allow-host"),
        ("m/predict", ROW, {"Origin": "https://evil.example"}, 403, "--allow-origin"),
        ("m/predict", ROW, {"Origin": "null"}, 403, "--allow-origin"),
        ("m/predict", ROW, {"Sec_Fetch_Site": "cross-site"}, 403, "--allow-origin"),
        ("m/predict", ROW, {"Padding": "x" * 70_000}, 431, "head"),
        ("m/predict", ROW, {"Padding": "x" * 1_000_000}, 431, "head"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_told_why(http, path, body, headers, status, cause):
    code, reply = http.post(path, body, **headers)
    assert code == status and cause in reply["message"] and hasattr(knnd, reply["error"])
    assert "Access-Control-Allow-Origin" not in http.reply.headers
    assert http.post("m/predict", ROW)[0] == 200


def test_an_oversized_body_is_refused(server, http):
    with connected(server) as connection:
        connection.sendall(head(f"Content-Length: {MAX_MESSAGE_BYTES + 1}"))  # and none of it
        assert until_closed(connection).startswith(b"HTTP/1.1 413")
    chunks = (bytes(1 << 20) for _ in range(65))
    assert http.send("POST", "/v1/models/m/predict", chunks)[0] == 413


def test_a_body_that_would_decode_past_the_memory_limit_is_refused(fitted):
    with Http(fitted(max_memory=300_000_000).http_address) as http:
        status, reply = http.post("m/predict", b'{"rows": [' + b"{}," * 3_000_000 + b"{}]}")
    assert status == 400 and "--max-memory" in reply["message"]


def test_large_requests_and_replies(http, remote, monkeypatch):
    points = np.random.default_rng(0).normal(size=(600, 100))
    remote.fit("wide", points[:1])
    assert http.post("wide/upsert", {"rows": points.tolist()})[1]["ids"] == list(range(1, 601))
    assert http.post("wide/get", {})[1]["rows"][1:] == points.tolist()
    monkeypatch.setattr(app, "MAX_REPLY_BYTES", 1000)
    assert "use gRPC" in http.post("wide/get", {})[1]["message"]


def test_unsigned_labels_and_sparse_rows(http, remote):
    labels = np.array([2**64 - 1, 5], np.uint64)
    remote.fit("sparse", scipy.sparse.csr_array([[0, 2.0], [3, 0]]), labels=labels, k=1)
    assert http.post("sparse/upsert", {"rows": [[0, 0]], "labels": [str(2**64 - 2)]})[0] == 200
    assert http.post("sparse/get", {"ids": ["0", 2]})[1] == {
        "rows": [{"columns": [1], "values": [2]}, {"columns": [], "values": []}],
        "ids": [0, 2],
        "labels": [str(2**64 - 1), str(2**64 - 2)],
    }


def test_a_retried_upsert_is_applied_once_and_its_id_serves_no_other_write(http):
    body = {"rows": [[5]], "labels": ["x"], "request_id": "once"}
    assert [http.post("m/upsert", body)[1] for _ in range(2)] == [{"ids": [2]}] * 2
    for path, other in (
        ("m/upsert", body | {"rows": [[6]]}),
        ("m/delete", {"ids": [0], "request_id": "once"}),
    ):
        status, reply = http.post(path, other)
        assert status == 400 and "'once' was used for a different" in reply["message"]
    assert http.post("m/get", {})[1]["rows"] == [[0], [9], [5]]


def test_an_overwrite_does_not_clear_a_tag_that_only_other_rows_name(http):
    body = {"rows": [[1], [2]], "labels": ["x", "y"], "tags": [{"a": 1}, {"b": 2}]}
    assert http.post("m/upsert", body) == (200, {"ids": [2, 3]})
    status, reply = http.post("m/upsert", body | {"ids": [3, 2]})
    assert status == 400 and "row 0 lacks the tag 'b'" in reply["message"]


def test_named_hosts_and_origins_can_be_allowed(fitted):
    page = "https://app.example"
    server = fitted(allow_hosts=("knnd.example",), allow_origins=(page,), tokens=(WRITER,))
    with Http(server.http_address) as browser, Http(server.http_address, WRITER) as http:
        assert browser.send("OPTIONS", "/v1/models/m/predict", Origin=page)[0] == 200
        assert "authorization" in browser.reply.headers["Access-Control-Allow-Headers"]
        assert browser.send("OPTIONS", "/v1/models/m/predict", Origin=page + ".evil")[0] == 403
        assert http.post("m/predict", ROW, Host="KNND.example:8080", Origin=page)[0] == 200
        assert http.reply.headers["Access-Control-Allow-Origin"] == page


def test_every_route_needs_a_token_and_every_write_a_writing_one(fitted):
    address = fitted(tokens=(WRITER,), read_tokens=(READER,)).http_address

    def status(path, token):
        posted = path in ROUTES and ROUTES[path].body
        with Http(address, token) as http:
            return http.send(
                "POST" if posted else "GET", path.format(name="m"), b"{}" if posted else None
            )[0]

    for path in [*ROUTES, "/openapi.json"]:
        assert status(path, None) == status(path, WRITER + "é") == 401
        assert (status(path, READER) == 403) == path.endswith(("upsert", "update", "delete"))
        assert status(path, WRITER) in (200, 400)
    assert status("/healthz", None) == 200


def test_tls_and_mutual_tls(fitted, tmp_path):
    (cert, key), known, stranger = (
        certificate(tmp_path, n) for n in ("server", "known", "stranger")
    )
    server = fitted(tls_cert=cert, tls_key=key, client_ca=known[0])

    def works(pair):
        context = ssl.create_default_context(cafile=cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if pair:
            context.load_cert_chain(*pair)
        with (
            Http(server.http_address.replace("127.0.0.1", "localhost"), tls=context) as http,
            contextlib.suppress(OSError),
        ):
            return http.post("m/predict", ROW)[0] == 200
        return False

    assert [works(pair) for pair in (known, stranger, ())] == [True, False, False]


def test_slow_callers_starve_nobody_and_are_let_go(fitted):
    server = fitted(max_queue=1, idle_timeout=1)
    with contextlib.ExitStack() as stack, Http(server.http_address) as http:
        slow = [stack.enter_context(connected(server)) for _ in range(150)]
        for connection, sent in zip(slow, [b"", head()[:40], head() + ROW[:5]] * 50, strict=True):
            connection.sendall(sent)
        assert http.post("m/predict", ROW)[0] == 200
        assert [until_closed(each)[:12] for each in slow] == [
            b"",
            b"HTTP/1.1 408",
            b"HTTP/1.1 408",
        ] * 50


def test_unread_replies_cannot_pile_up(fitted, monkeypatch):
    monkeypatch.setattr(http_connection, "MAX_MESSAGE_BYTES", 10_000_000)  # so room for 20 MB
    server = fitted(max_memory=100_000_000)
    with knnd.connect(server.address) as client:
        client.fit("m", np.full((600, 1000), 0.1 + 0.2), replace=True)  # 12 MB as JSON
    request = head("Content-Length: 2").replace(b"predict", b"get") + b"{}"
    with connected(server) as first, connected(server) as second:
        for caller in (first, second):
            caller.sendall(request.replace(b"Host", b"Connection: close\r\nHost"))
            assert caller.recv(12) == b"HTTP/1.1 200"
        assert until_closed(second).endswith(b"]}") and not until_closed(first).endswith(b"]}")


def test_the_forms_that_clients_send(server, http):
    chunked = head("Transfer-Encoding: chunked") + b"%x\r\n%b\r\n0\r\n\r\n" % (
        len(ROW),
        ROW,
    )
    far = head() + ROW.replace(b"1", b"8")
    offer = head(SIZED, "Connection: Upgrade", "Upgrade: h2c") + ROW
    with connected(server) as connection:
        connection.sendall(head(SIZED, "Expect: 100-continue"))
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(ROW + (far + chunked) * 50 + offer)
        replies = until_closed(connection).split(b"HTTP/1.1 200 OK")[1:]
    answers = [json.loads(reply.partition(b"\r\n\r\n")[2])["predictions"] for reply in replies]
    assert answers == [["near"], *[["far"], ["near"]] * 50, ["near"]]
    with connected(server) as connection:
        connection.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert until_closed(connection).startswith(b"HTTP/1.1 400")


@pytest.fixture
def held(monkeypatch):
    """Calls wait, until `held.set()` or until they are cancelled."""
    release, call = threading.Event(), Service.call

    def waiting(*given):
        eventually(lambda: check_cancelled() or release.is_set())
        return call(*given)

    monkeypatch.setattr(Service, "call", waiting)
    return release


def test_the_queue_is_shared_and_a_caller_that_leaves_gives_up_its_place(fitted, request):
    server = fitted(max_queue=1)
    admission, ended = server.dispatcher.admission, []
    admission.observe = lambda method, status, _: ended.append((method, status))
    request.getfixturevalue("held")
    with connected(server) as leaving, Http(server.http_address) as http:
        leaving.sendall(head() + ROW)
        eventually(lambda: admission.queued == 1)
        assert http.post("m/predict", ROW)[0] == 429 and http.send("GET", "/healthz")[0] == 200
        with knnd.connect(server.address, retries=0) as client, pytest.raises(knnd.Overloaded):
            client.models()
    eventually(lambda: admission.queued == 0, 10)
    assert {("Query", "RESOURCE_EXHAUSTED"), ("Query", "CANCELLED")} <= set(ended)


def test_draining_lets_a_request_finish(fitted, request):
    server = fitted()
    held = request.getfixturevalue("held")
    with connected(server) as busy, connected(server) as idle, ThreadPoolExecutor(1) as threads:
        busy.sendall(head() + ROW)
        eventually(lambda: server.dispatcher.admission.queued == 1)
        threads.submit(server.stop)
        assert until_closed(idle) == b""
        held.set()
        assert until_closed(busy).endswith(b'{"predictions":["near"]}')


def test_schemathesis_finds_no_fault(server, remote, tmp_path):
    tags = {"t": ["a", "b"], "n": [1, 2], "day": np.array(["2025-01-01", "NaT"], "M8[D]")}
    remote.fit("array", [[0], [1]], labels=[1, 2], tags=tags, k=1)
    remote.fit("table", {"a": [1, 2], "b": ["x", "y"]}, targets=[1, 2], ids=["p", "q"], k=1)
    remote.fit("text", ["a dog", "a cat"], labels=["x", "y"], k=1)
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.names]\nvalues = ["array", "table", "text"]\n'
        '[parameters]\n"path.name" = { dictionary = "names", probability = 0.9 }\n'
    )
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    examples = 10 * int(os.environ.get("KNND_TEST_EFFORT", 1))
    flags = "--checks", checks, "--phases", "examples,fuzzing", "--max-examples", str(examples)
    url = f"http://{server.http_address}/openapi.json"
    run = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", url, *flags, "--no-color"],
        cwd=tmp_path,
        env=os.environ | {"no_proxy": "*"},
        capture_output=True,
        text=True,
    )
    print(run.stdout[-5000:])
    assert run.returncode == 0 and "Tested: 12" in run.stdout, run.stdout + run.stderr
