"""Checks the GPU path against float64 and times it. Run it from a checkout, with no install:

    python -m benchmarks.gpu

It needs only Python 3.12, NumPy, torch with Triton, numba, grpcio, protobuf and pyarrow.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import logging
import os
import secrets
import sys
import time
from pathlib import Path

# A GPU machine's protobuf may be older than our generator. The messages use nothing new of it.
os.environ["TEMPORARILY_DISABLE_PROTOBUF_VERSION_CHECK"] = "true"

import numpy as np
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
from knnd_server.service.service import Service

CHECKED = 200
SETS = "clustered-128", "flat-128", "clustered-960", "decaying-960", "flat-960"


def generated(name, count, queries, device):
    """`flat` is normal noise, and `clustered` is as `harness.clustered`. `decaying` has such
    clusters in all of its directions, and the i-th direction's variance falls as i^-1.4.
    """
    kind, dimensions = name.split("-")
    shape, random = (count + queries, int(dimensions)), torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=random, device=device)
    rows = normal(shape)
    if kind != "flat":
        inner = 48 if kind == "clustered" else shape[1]
        directions = torch.linalg.qr(normal(shape[1], inner))[0].T
        owners = torch.randint(1000, shape[:1], generator=random, device=device)
        spreads = (normal(1000, inner) > 0.43) * 0.8 + 0.1
        latent = normal(1000, inner)[owners] + spreads[owners] * normal(shape[0], inner)
        if kind == "clustered":
            rows = latent @ directions + rows * shape[1] ** -0.5
        else:
            rows = (latent * torch.arange(1, inner + 1, device=device) ** -0.7) @ directions
    train, test = np.split(rows.cpu().numpy(), [count])
    return harness.Dataset(f"{kind} {count:,} x {dimensions}", train, None, test, None)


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
    start = time.perf_counter()
    local = clients[0].fit("bench", data.train, index="torch", device=device, replace=True)
    fitted = time.perf_counter() - start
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
            fitted,
        )


async def serve(service, token):
    port = Port(Dispatcher(service, 16, 60), Access(ServerOptions(None, tokens=(token,))))
    return await listen("127.0.0.1:0", [knn_handler(port)], 60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu only tries this script out")
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("sets", nargs="*", default=SETS, help="KIND-COLUMNS, or an .npz file")
    arguments = parser.parse_args()
    logging.basicConfig()  # which shows it if the kernels fail their check
    if (on_gpu := arguments.device != "cpu") and not torch.cuda.is_available():
        sys.exit("there is no GPU here")
    service = Service(Catalog(None))
    loop, token = LoopThread(asyncio.new_event_loop()), secrets.token_hex(16)
    server, port = loop.run(serve(service, token))
    title = (
        f"Rows a second on {torch.cuda.get_device_name(arguments.device) if on_gpu else 'the CPU'}"
    )
    table = Table(
        title,
        "set",
        "k",
        "batch",
        "in process",
        "through gRPC",
        "lead over float32",
        "peers",
        "fit s",
    )
    with knnd.Client(service) as local, knnd.connect(f"127.0.0.1:{port}", token=token) as remote:
        for name in arguments.sets:
            if (path := Path(name)).suffix == ".npz":
                data = harness.load(path.parent, path.stem)
            else:
                data = generated(name, arguments.points, arguments.queries, arguments.device)
            measure(data, arguments.device, (local, remote), table)
    loop.run(server.stop(None))


if __name__ == "__main__":
    main()
