"""Checks the GPU path against float64 and times it. Run it from a checkout, with no install:

    python -m benchmarks.gpu

It needs only Python 3.12, NumPy, torch with Triton, numba, grpcio, protobuf and pyarrow.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import os
import secrets
import sys

# A GPU machine's protobuf may be older than our generator. The messages use nothing new of it.
os.environ["TEMPORARILY_DISABLE_PROTOBUF_VERSION_CHECK"] = "true"

import torch

import knnd
from benchmarks import harness
from benchmarks.harness import Table, race, times
from knnd.local import ServerOptions
from knnd_server.api.auth import Access
from knnd_server.api.dispatch import Dispatcher, LoopThread
from knnd_server.api.grpc.knn import knn_handler
from knnd_server.api.grpc.transport import Port, listen
from knnd_server.models.catalog import Catalog
from knnd_server.search.indexes.gpu import self_check
from knnd_server.service.service import Service

CHECKED = 200


def matmul_topk(points, dtype):
    values = points.to(dtype)
    squares = (points**2).sum(1).to(dtype)

    def search(queries, k):
        blocks = (
            torch.from_numpy(queries)
            .to(points.device, dtype)
            .split(max(2_000_000_000 // len(points), 1))
        )
        return (
            torch.cat(
                [
                    torch.addmm(squares, b, values.T, alpha=-2).topk(k, largest=False).indices
                    for b in blocks
                ]
            )
            .cpu()
            .numpy()
        )

    return search


def peers_for(points):
    peers = {
        "float32": matmul_topk(points, torch.float32),
        "half": matmul_topk(points, torch.float16),
    }
    with contextlib.suppress(ImportError):
        from flashlib import flash_knn

        def flash(queries, k):
            return (
                flash_knn(torch.from_numpy(queries).to(points.device), points, k)[1].cpu().numpy()
            )

        peers["FlashLib"] = flash
    return peers


def true_distances(points, queries, k):
    """float64 direct differences, on the device."""
    batch = torch.from_numpy(queries).to(points.device).double()
    parts = [
        torch.cdist(batch, part.double(), compute_mode="donot_use_mm_for_euclid_dist")
        for part in points.split(20_000)
    ]
    return torch.cat(parts, 1).topk(k, largest=False).values.cpu().numpy()


def measure(data, device, clients, table):
    local = clients[0].fit("bench", data.train, index="torch", device=device, replace=True)
    remote, points = clients[1].model("bench"), torch.from_numpy(data.train).to(device)
    peers, true = peers_for(points), true_distances(points, data.test[:CHECKED], 100)
    for k, count in itertools.product((10, 100), sorted({1, 100, len(data.test)})):
        queries, checked = data.test[:count], min(count, CHECKED)
        calls = {
            "knnd": lambda q, k: local.neighbors(q, k).ids,
            "gRPC": lambda q, k: remote.neighbors(q, k).ids,
        } | peers
        seconds, rows = race(
            {name: functools.partial(call, queries, k) for name, call in calls.items()},
            3 if count > 100 else 6,
        )
        recalls = {
            name: harness.recall(data.train, queries[:checked], found[:checked], true[:checked, :k])
            for name, found in rows.items()
        }
        assert recalls["knnd"] == recalls["gRPC"] == 1, "knnd's neighbours are not float64's"
        others = "; ".join(
            f"{name} {count / seconds[name]:,.0f} at recall {recalls[name]:.4f}" for name in peers
        )
        table.row(
            data.name,
            k,
            count,
            count / seconds["knnd"],
            count / seconds["gRPC"],
            times(seconds["float32"] / seconds["knnd"]),
            others,
        )


async def serve(service, token):
    port = Port(Dispatcher(service, 16, 60), Access(ServerOptions(None, tokens=(token,))))
    return await listen("127.0.0.1:0", [knn_handler(port)], 60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu only tries this script out")
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=10_000)
    arguments = parser.parse_args()
    if (on_gpu := arguments.device != "cpu") and not torch.cuda.is_available():
        sys.exit("there is no GPU here")
    service = Service(Catalog(None))
    loop, token = LoopThread(asyncio.new_event_loop()), secrets.token_hex(16)
    server, port = loop.run(serve(service, token))
    title = (
        f"Rows a second on {torch.cuda.get_device_name(arguments.device) if on_gpu else 'the CPU'}"
    )
    table = Table(
        title, "set", "k", "batch", "in process", "through gRPC", "lead over float32", "peers"
    )
    with knnd.Client(service) as local, knnd.connect(f"127.0.0.1:{port}", token=token) as remote:
        for dimensions in (128, 768):
            if on_gpu and not self_check.kernel_works(torch.device(arguments.device), dimensions):
                print("The Triton kernel failed its check, so these are the plain path's figures.")
            measure(
                harness.clustered(arguments.points, dimensions, arguments.queries),
                arguments.device,
                (local, remote),
                table,
            )
    loop.run(server.stop(None))


if __name__ == "__main__":
    main()
