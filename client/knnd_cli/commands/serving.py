"""The commands that run or check a server: serve, health and demo."""

__lazy_modules__ = ["grpc", "grpc_health.v1", "sklearn.datasets"]

import datetime
import json
import logging
import re
import secrets
import signal
import threading
import time
from pathlib import Path
from typing import Annotated

import grpc
import numpy as np
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc
from sklearn.datasets import load_digits

import knnd
from knnd.local import LIVENESS, ServerOptions, runtime
from knnd_cli.flags import DataDir, data_directory, flag, listed
from knnd_cli.terminal import progress

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "taskName"}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        fields |= {
            name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def _size(text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(i?)B?", text, re.IGNORECASE)):
        raise knnd.InvalidInput(f"--max-memory takes a size such as 8GB or 512Mi, not {text!r}")
    return int(
        float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2].upper()) + 1)
    )


def serve(
    host: Annotated[str, flag("The address to listen on.")] = ServerOptions.host,
    port: Annotated[int, flag("0 picks a free one.", min=0, max=65535)] = ServerOptions.port,
    http_port: Annotated[
        int | None, flag("Also serve HTTP and JSON here.", min=0, max=65535)
    ] = None,
    data_dir: DataDir = None,
    dask: Annotated[str | None, flag("A Dask scheduler, for models with shards.")] = None,
    read_only: Annotated[
        bool, flag("Be a replica of the server that writes this directory.", None, "--read-only")
    ] = False,
    tls_cert: Annotated[Path | None, flag("The server's certificate chain.", "Security")] = None,
    tls_key: Annotated[Path | None, flag("Its private key.", "Security")] = None,
    client_ca: Annotated[
        Path | None, flag("Require client certificates from this CA.", "Security")
    ] = None,
    token: Annotated[
        list[str] | None, flag("A read-write bearer token. Prefer the variable.", "Security")
    ] = None,
    read_token: Annotated[list[str] | None, flag("A read-only one.", "Security")] = None,
    insecure: Annotated[
        bool,
        flag(
            "Allow other users, and other machines, without TLS and a token.",
            "Security",
            "--insecure",
        ),
    ] = False,
    allow_host: Annotated[
        list[str] | None, flag("A name by which HTTP callers reach a loopback server.", "Security")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, flag("A web origin that may call, such as https://a.example.", "Security")
    ] = None,
    allow_embedder: Annotated[
        list[str] | None, flag("A sentence-transformers model that embed may name.", "Security")
    ] = None,
    health_port: Annotated[
        int | None, flag("Also answer health checks here, with no TLS.", "Limits", min=1, max=65535)
    ] = None,
    metrics_port: Annotated[
        int | None, flag("Serve Prometheus metrics here.", "Limits", min=1, max=65535)
    ] = None,
    max_queue: Annotated[
        int, flag("Calls that may run or wait at once.", "Limits", min=1, max=4096)
    ] = ServerOptions.max_queue,
    max_memory: Annotated[
        str | None, flag("For all models, such as 8GB. Default: 80% of the machine's.", "Limits")
    ] = None,
    threads: Annotated[
        int | None, flag("That search. Default: the cores it may use.", "Limits", min=1, max=1024)
    ] = None,
    idle_timeout: Annotated[
        float,
        flag("Seconds that a caller may take over one message.", "Limits", min=0.1, max=86400),
    ] = ServerOptions.idle_timeout,
) -> None:
    """Run the server until it is stopped. It then finishes the calls in progress."""
    logging.getLogger().handlers[0].setFormatter(_JsonLines())
    logging.getLogger("knnd_server").setLevel(logging.INFO)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    options = ServerOptions(
        data_directory(data_dir),
        host,
        port,
        tls_cert,
        tls_key,
        client_ca,
        tuple(listed(token)),
        tuple(listed(read_token)),
        insecure,
        health_port,
        metrics_port,
        max_queue,
        _size(max_memory),
        dask,
        read_only,
        threads,
        idle_timeout,
        http_port,
        tuple(listed(allow_host)),
        tuple(listed(allow_origin)),
        warm_fits=True,
        allow_embedders=tuple(listed(allow_embedder)),
    )
    runtime().own_this_process()
    server = runtime().start_server(options)
    print(f"knnd is listening on {server.address}", flush=True)
    if server.http_address:
        print(f"and on {'https' if tls_cert else 'http'}://{server.http_address}", flush=True)
    while not stopping.wait(0.2):  # a signal on another thread would not end a plain wait
        pass
    server.stop()


def health(
    address: Annotated[
        str, typer.Argument(help="A server's --health-port, or its port if it has no TLS.")
    ] = "localhost:50051",
    live: Annotated[bool, flag("Only ask whether it is alive.", None, "--live")] = False,
) -> None:
    """Exit with 0 if a server is ready for calls."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=LIVENESS if live else ""), timeout=5
            )
        except grpc.RpcError as error:
            raise knnd.Unavailable(f"{address} does not answer: {error.code().name}") from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise knnd.Unavailable(f"{address} is alive, but warming up or draining")
    print("alive" if live else "serving")


def demo() -> None:
    """Start a server, classify handwritten digits through it, and print accuracy and speed."""
    points, labels = load_digits(return_X_y=True)
    tested, token = np.arange(len(points)) % 5 == 0, secrets.token_hex(16)
    server = runtime().start_server(ServerOptions(None, port=0, tokens=(token,)))
    try:
        print(f"Started a server on {server.address}.", flush=True)
        with knnd.connect(server.address, token=token, timeout=600) as client:
            with progress("Fitting"):
                model = client.fit("digits", points[~tested], labels=labels[~tested], k=3)
                predicted = model.predict(points[tested])
                model.predict(points[:1])  # its kernel must not be compiled while it is timed
            info, many = model.info(), np.tile(points[tested], (50, 1))
            fitted = f"{info.count:,} images of {info.dimensions} pixels"
            print(f"Fitted {fitted}, with the {info.index} index.")
            accuracy = (predicted == labels[tested]).mean()
            print(f"Accuracy on {tested.sum()} other images: {accuracy:.1%}")
            start = time.perf_counter()
            model.predict(many)
            rate = len(many) / (time.perf_counter() - start)
            print(f"In batches: {rate:,.0f} exact predictions a second")
            start = time.perf_counter()
            for row in many[:200]:
                model.predict(row[None])
            print(f"One row at a time: {(time.perf_counter() - start) / 200 * 1000:.2f} ms a call")
    finally:
        server.stop()
