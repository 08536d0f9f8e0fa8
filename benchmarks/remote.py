"""One row at a time over gRPC and HTTP, against an empty gRPC handler and Redis's vector sets.

Needs redis-server 8 and wrk on the PATH. Contenders take turns, so that noise falls on all alike.
"""

import asyncio
import contextlib
import json
import multiprocessing
import re
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import msgspec
import numpy as np
import redis
import uvloop

import knnd
from benchmarks import harness
from benchmarks.harness import Table
from knnd.v1 import service_pb2 as pb

K, RECALL, ASKED, CALLERS = 10, 0.95, 200, 32
QUERY = "/knnd.v1.KnnService/Query"
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve_nothing(port):
    method = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    handler = grpc.method_handlers_generic_handler("knnd.v1.KnnService", {"Query": method})
    server = grpc.server(ThreadPoolExecutor(CALLERS), [handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


@contextlib.contextmanager
def empty_handler():
    process = multiprocessing.get_context("spawn").Process(
        target=serve_nothing, args=[port := free_port()]
    )
    process.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS) as channel:
            grpc.channel_ready_future(channel).result(60)
        yield f"127.0.0.1:{port}"
    finally:
        process.kill()


@contextlib.contextmanager
def redis_with(data, folder):
    """A vector set with Redis's defaults: HNSW over 8-bit codes, by cosine. Kept in `folder`."""
    port = free_port()
    flags = "--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", ""
    with subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL) as process:
        try:
            client = redis.Redis("127.0.0.1", port)
            for _ in range(600):
                with contextlib.suppress(redis.ConnectionError):
                    client.ping()
                    break
                time.sleep(0.1)
            if not client.exists(data.name):
                pipeline = client.pipeline(transaction=False)
                for row, values in enumerate(data.train):
                    pipeline.execute_command("VADD", data.name, "FP32", values.tobytes(), row)
                pipeline.execute()
                client.save()
            yield client, port
        finally:
            process.kill()


def similar(name, row, *how):
    return "VSIM", name, "FP32", row.tobytes(), "COUNT", K, *how


def least_effort(client, data, queries, true, recall):
    """Redis's quickest setting that reaches the recall, or else its best."""
    for effort in (10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128, 200, 400):
        found = [client.execute_command(*similar(data.name, q, "EF", effort)) for q in queries]
        reached = harness.recall(data.train, queries, np.array(found).astype(int), true)
        if reached >= recall:
            break
    return effort, reached


class Http:
    """A kept-alive connection, with about as little Python to each call as redis-py and hiredis."""

    def __init__(self, port):
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @staticmethod
    def request(route, row, recall):
        body = msgspec.json.encode({"rows": [row.tolist()], "recall": recall})
        head = f"POST /v1/models/bench/{route} HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        return head.encode() + body

    def send(self, request):
        self._socket.sendall(request)
        reply = self._socket.recv(1 << 16)
        assert reply.startswith(b"HTTP/1.1 200"), reply
        return msgspec.json.decode(reply.partition(b"\r\n\r\n")[2])

    def ask(self, route, row, recall):
        return self.send(self.request(route, row, recall))


def medians(contenders, queries, rounds):
    """Each one's median microseconds for one row."""
    seconds = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, ask in contenders.items():
            for row in queries:
                start = time.perf_counter()
                ask(row)
                if turn:  # the first warms up
                    seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) * 1e6 for name, each in seconds.items()}


def plain_query(row):
    query = pb.QueryRequest(model="bench", recall=RECALL)
    query.points.rows.add(values=row.tolist())
    return query


def latencies(data, queries, model, addresses, http, database, effort, rounds):
    empty, unary = (
        grpc.insecure_channel(addresses[name], OPTIONS).unary_unary(QUERY)
        for name in ("empty", "knnd")
    )
    built = {row.tobytes(): plain_query(row) for row in queries}
    written = {row.tobytes(): http.request("predict", row, RECALL) for row in queries}

    def plain(row):
        return pb.QueryResponse.FromString(unary(built[row.tobytes()].SerializeToString()))

    took = medians(
        {
            "an empty unary grpcio call": lambda row: empty(b""),
            "knnd's Python client": lambda row: model.predict(row[None], recall=RECALL),
            "a plain unary call": plain,
            "Redis VSIM": lambda row: database.execute_command(
                *similar(data.name, row, "EF", effort)
            ),
            "HTTP": lambda row: http.ask("predict", row, RECALL),
            "HTTP, the request already encoded": lambda row: http.send(written[row.tobytes()]),
            "HTTP, neighbours": lambda row: http.ask("neighbors", row, RECALL),
            "Redis's full scan": lambda row: database.execute_command(
                *similar(data.name, row, "TRUTH")
            ),
            "HTTP, exact": lambda row: http.ask("predict", row, 1.0),
        },
        queries,
        rounds,
    )
    table = Table(f"One row on {data.name}", "call", "median µs", "against its baseline")
    for name, microseconds in took.items():
        if name.startswith(("an empty", "Redis")):
            baseline = microseconds
        table.row(name, microseconds, f"{microseconds / baseline:.2f}x")


def wrk_rate(port, requests, seconds):
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(scratch, "requests.lua")
        listed = ",\n".join(json.dumps(request.decode()) for request in requests)
        script.write_text(
            f"local all, at = {{{listed}}}, 0\n"
            "request = function() at = at % #all + 1 return all[at] end"
        )
        flags = "-t1", f"-c{CALLERS}", f"-d{seconds}s", "-s", script, f"http://127.0.0.1:{port}"
        said = subprocess.check_output(["wrk", *flags], text=True)
    assert "Non-2xx" not in said and "Socket errors" not in said, said
    return float(re.search(r"Requests/sec:\s+([\d.]+)", said)[1])


def redis_rate(port, commands, seconds):
    """wrk speaks only HTTP. This driver also sends ready bytes, and parses next to nothing."""
    answered, deadline = 0, time.perf_counter() + seconds

    class Caller(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.lines = transport, 0

        def data_received(self, data):
            nonlocal answered
            self.lines += data.count(b"\n")
            if self.lines == 1 + 2 * K:
                answered, self.lines = answered + 1, 0
                self.transport.write(commands[answered % len(commands)])

    async def run():
        loop = asyncio.get_running_loop()
        made = [await loop.create_connection(Caller, "127.0.0.1", port) for _ in range(CALLERS)]
        for (transport, _), command in zip(made, commands, strict=False):
            transport.write(command)
        await asyncio.sleep(deadline - time.perf_counter())
        for transport, _ in made:
            transport.abort()

    uvloop.run(run())
    return answered / seconds


def grpc_rate(connect, seconds):
    """Of callers that each have a connection of their own."""

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            callers = [await connect(stack) for _ in range(CALLERS)]
            await asyncio.gather(*(ask(0) for ask in callers))
            answered, deadline = 0, time.perf_counter() + seconds

            async def loop(ask):
                nonlocal answered
                while time.perf_counter() < deadline:
                    await ask(answered % ASKED)
                    answered += 1

            await asyncio.gather(*map(loop, callers))
            return answered / seconds

    return uvloop.run(run())


def rates(data, queries, addresses, ports, effort, rounds, seconds=2):
    def unary(name, requests):
        async def connect(stack):
            channel = grpc.aio.insecure_channel(addresses[name], OPTIONS)
            call = (await stack.enter_async_context(channel)).unary_unary(QUERY)
            return lambda at: call(requests[at])

        return lambda: grpc_rate(connect, seconds)

    async def library(stack):
        client = await stack.enter_async_context(knnd.aio.connect(addresses["knnd"]))
        model = await client.model("bench")
        return lambda at: model.predict(queries[at : at + 1], recall=RECALL)

    pack = redis.Connection().pack_command
    commands = [b"".join(pack(*similar(data.name, row, "EF", effort))) for row in queries]
    requests = [Http.request("predict", row, RECALL) for row in queries]
    contenders = {
        "Redis VSIM": lambda: redis_rate(ports["redis"], commands, seconds),
        "HTTP, by wrk": lambda: wrk_rate(ports["http"], requests, seconds),
        "an empty unary grpcio handler": unary("empty", [b""] * ASKED),
        "knnd's async clients": lambda: grpc_rate(library, seconds),
        "plain unary calls": unary("knnd", [plain_query(q).SerializeToString() for q in queries]),
    }
    turns = [[run() for run in contenders.values()] for _ in range(rounds)]
    table = Table(
        f"{CALLERS} connections on {data.name}", "calls", "a second", "against its baseline"
    )
    for name, rate in zip(contenders, np.median(turns, axis=0).tolist(), strict=True):
        if name.startswith(("an empty", "Redis")):
            baseline = rate
        table.row(name, rate, f"{rate / baseline:.2f}x")


def compare(data, arguments):
    queries = data.test[:: len(data.test) // ASKED][:ASKED]
    true = harness.exact_neighbors(data.train, queries, K)[1]
    with contextlib.ExitStack() as stack:
        ports = {"http": free_port()}
        kept = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (kept := kept / data.name).mkdir(parents=True, exist_ok=True)
        database, ports["redis"] = stack.enter_context(redis_with(data, kept))
        client, _, address = stack.enter_context(harness.server("--http-port", ports["http"]))
        addresses = {"knnd": address, "empty": stack.enter_context(empty_handler())}
        model = client.fit("bench", data.train, labels=data.labels, k=K, recall=RECALL)
        http = Http(ports["http"])
        found = np.vstack([http.ask("neighbors", row, RECALL)["ids"] for row in queries])
        reached = harness.recall(data.train, queries, found, true)
        effort, peers = least_effort(database, data, queries, true, min(reached, arguments.match))
        print(f"\n{data.name}: recall {reached:.3f}, and Redis's {peers:.3f} at EF {effort}")
        if arguments.only != "rates":
            latencies(data, queries, model, addresses, http, database, effort, arguments.rounds)
        if arguments.only != "latencies":
            rates(data, queries, addresses, ports, effort, arguments.rounds)


def main():
    parser = harness.parser(__doc__, "clinc150", "goemotions")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["latencies", "rates"])
    parser.add_argument("--keep", type=Path, help="a folder for Redis's graphs, which build slowly")
    parser.add_argument(
        "--match", type=float, default=RECALL, help="the recall asked of Redis; 1 for knnd's own"
    )
    arguments = parser.parse_args()
    for data in harness.datasets(arguments):
        compare(data, arguments)


if __name__ == "__main__":
    main()
