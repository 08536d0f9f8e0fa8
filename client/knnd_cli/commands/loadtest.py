"""The loadtest command: drives a server, and compares speed and answers at each recall."""

__lazy_modules__ = ["knnd_cli.reports.pages"]

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any, Literal

import numpy as np

import knnd
from knnd.local import ServerOptions, SocketLink, runtime
from knnd.settings import APPROXIMATE_ONLY
from knnd.values import count_rows, take
from knnd_cli.commands.insight import Report
from knnd_cli.commands.models import File
from knnd_cli.files.rows import Roles, read_rows
from knnd_cli.flags import AsJson, Connection, FileForm, Name, data_directory, flag, listed
from knnd_cli.load.generator import Plan, drive, ready
from knnd_cli.load.http_caller import HttpServer
from knnd_cli.load.results import Result, choose, quality, speed
from knnd_cli.reports import tables
from knnd_cli.reports.pages import load_page
from knnd_cli.terminal import print_json, print_table, progress

_MOST_ROWS = 10_000


@dataclasses.dataclass(frozen=True)
class Load:
    protocol: Annotated[Literal["grpc", "http"], flag("How requests travel.", "Load")] = "grpc"
    http_port: Annotated[
        int | None, flag("A running server's HTTP port.", "Load", min=1, max=65535)
    ] = None
    concurrency: Annotated[
        str, flag("Callers that each wait for their reply; several, with commas.", "Load")
    ] = "4"
    rate: Annotated[
        str | None,
        flag("Instead, requests a second whatever the server does; several, with commas.", "Load"),
    ] = None
    batch: Annotated[int, flag("Rows in a request.", "Load", min=1)] = 1
    seconds: Annotated[
        float, flag("How long to measure each line.", "Load", min=0.05, max=3600)
    ] = 3.0
    processes: Annotated[
        int | None, flag("That send requests. Default: half the cores.", "Load", min=1, max=256)
    ] = None


def _numbers(text: str, option: str, most: float) -> list[float]:
    with contextlib.suppress(ValueError):
        if (values := [float(part) for part in listed([text])]) and all(
            0 < v <= most for v in values
        ):
            return values
    raise knnd.InvalidInput(f"{option} takes numbers above 0 and up to {most:,g}, not {text!r}")


def _running_http(connection: Connection, load: Load) -> HttpServer | None:
    if load.protocol == "grpc":
        return None
    if load.http_port is None:
        raise knnd.InvalidInput("to drive a running server over HTTP, give its --http-port")
    address = listed([connection.server or "localhost:0"])[0]
    host, options = address.rpartition("/")[2].rpartition(":")[0], connection.remote_options
    return HttpServer(host, load.http_port, options["token"], options["tls"] or None)


@contextlib.contextmanager
def _served(
    connection: Connection, load: Load
) -> Iterator[tuple[str, dict[str, Any], HttpServer | None]]:
    """How to reach the named server, or else the directory's, or a new one."""
    if connection.server:
        yield connection.server, connection.remote_options, _running_http(connection, load)
        return
    directory = data_directory(connection.data_dir)
    with contextlib.ExitStack() as stack:
        link = SocketLink(directory)
        stack.callback(link.remove)
        if link.answers():
            yield f"unix:{link.path}", {}, _running_http(connection, load)
            return
        token, http_port = secrets.token_hex(16), 0 if load.protocol == "http" else None
        options = ServerOptions(directory, port=0, tokens=(token,), http_port=http_port)
        stack.callback((server := runtime().start_server(options)).stop)
        host, _, port = (server.http_address or "").rpartition(":")
        yield server.address, {"token": token}, HttpServer(host, int(port), token) if port else None


@contextlib.contextmanager
def _copy(
    client: knnd.Client, model: knnd.Model, index: str, recall: float
) -> Iterator[knnd.Model]:
    name = f"loadtest-{secrets.token_hex(6)}"
    try:
        yield model.copy(name, index=index, recall=recall)
    finally:
        with contextlib.suppress(knnd.NotFound):
            client.drop(name)


def loadtest(
    name: Name,
    file: File,
    roles: Roles,
    load: Load,
    form: FileForm,
    connection: Connection,
    recall: Annotated[
        str, flag("Recall targets, with commas. Exact search is always measured.")
    ] = "1,0.99,0.9",
    index: Annotated[
        list[str] | None, flag("Other indexes to try, on temporary copies of the model.")
    ] = None,
    as_json: AsJson = False,
    report: Report = None,
) -> None:
    """Drive a real server, and show what each recall gains in speed and costs in answers."""
    targets = sorted({1.0, *_numbers(recall, "--recall", 1)}, reverse=True)
    levels = (
        _numbers(load.rate, "--rate", 1e6)
        if load.rate
        else _numbers(load.concurrency, "--concurrency", 4096)
    )
    workers, results = load.processes or max((os.cpu_count() or 2) // 2, 1), list[Result]()
    with contextlib.ExitStack() as stack:
        address, connect, http = stack.enter_context(_served(connection, load))
        client = stack.enter_context(knnd.connect(address, **connect))
        model = client.model(name)
        info = model.info()
        with read_rows(
            file, form, Roles(roles.classify, roles.regress), info, answers_optional=True
        ) as read:
            points, given = read
        given = {} if info.multilabel else given  # it has no one right label to score by
        if count_rows(points) == 0 or info.count == 0:
            raise knnd.InvalidInput("a load test needs rows to send, and a model with points")
        outputs = [knnd.Output.NEIGHBORS]
        if info.task != "search":
            outputs.append(knnd.Output.PREDICTION)
        rows = np.arange(count_rows(points))
        if len(rows) > _MOST_ROWS:
            rows = np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False))
        points, given = take(points, rows), take(given, rows)
        exact = model.query(points, outputs, recall=1.0)
        pool = stack.enter_context(
            ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        )
        list(pool.map(ready, range(workers)))

        def measure(tested: knnd.Model, title: str, target: float, level: float) -> Result:
            figures = quality(tested.query(points, outputs, recall=target), exact, given)
            start, warm_up = time.time() + 0.3, min(load.seconds / 4, 1)
            count = workers if load.rate else min(workers, max(int(level), 1))
            timing = load.batch, load.seconds, warm_up, start
            plan = Plan(address, connect, tested.name, target, points, *timing, http)
            shares = [
                {"rate": level / count}
                if load.rate
                else {"callers": (max(int(level), 1) + at) // count}
                for at in range(count)
            ]
            plans = [
                dataclasses.replace(plan, phase=at / count, **share)
                for at, share in enumerate(shares)
            ]
            described = f"{level:g} requests/s" if load.rate else f"{level:g} callers"
            figures |= speed(list(pool.map(drive, plans)), load.seconds)
            return Result(title, target, described, **figures)

        others = [other for other in dict.fromkeys(listed(index)) if other != info.index]
        with progress("Measuring", len(targets) * len(levels) * (1 + len(others))) as advance:
            for other in [None, *others]:
                with (
                    _copy(client, model, other, targets[-1])
                    if other
                    else contextlib.nullcontext(model) as tested
                ):
                    # An index that only approximates hands exact search to the scan, which is
                    # measured already.
                    own = targets[1:] if other in APPROXIMATE_ONLY else targets
                    for target, level in itertools.product(own, levels):
                        results.append(measure(tested, other or info.index, target, level))
                        advance(len(results))

    method = (
        f"Each {'HTTP' if http else 'gRPC'} request holds {load.batch:,} of {len(rows):,} rows, "
        f"and each line was measured for {load.seconds:g} s after a warm-up."
    )
    choice = choose(results, by_latency=bool(load.rate))
    if report:
        load_page(info, results, method, choice.reason, report)
    if as_json:
        run = {"model": name, "protocol": load.protocol, "batch": load.batch, "rows": len(rows)}
        print_json(run | {"results": results, "choice": choice})
        return
    table = tables.load(results)
    print_table(table.headings, table.rows)
    print(f"\n{choice.reason}")
    if any(result.generator_bound for result in results):
        print(
            "\nWhere the generator was the limit, the server can do more: raise --processes or "
            "--batch, or use another machine."
        )
