"""Approximate search through the embedded client, against each peer's best setting for the recall.

knnd is only told the target. Peers are swept on the very queries that they are judged on.
"""

import bisect
import functools

import numpy as np

import knnd
from benchmarks import harness
from benchmarks.approximate_peers import PEERS, hnswlib_index, hnswlib_ladder
from benchmarks.harness import Table, race, timed, times
from knnd_server.search.points import Points

K, TARGETS, JUDGED = 10, (0.95, 0.99), 1500


def judge_of(data):
    """What gives a search's recall, on a random sample of the queries."""
    queries = data.test[np.sort(np.random.default_rng(0).permutation(len(data.test))[:JUDGED])]
    true = harness.exact_neighbors(data.train, queries, K)[1]
    return functools.cache(
        lambda search: harness.recall(data.train, queries, search(queries), true)
    )


def cheapest(ladder, judge, target):
    rung = bisect.bisect_left(ladder, target, key=judge)
    return ladder[rung : rung + 1]


def in_the_engine(client, target):
    """One row at a time, with no client or request around it."""
    version = client._transport.catalog.get("bench").version
    segment = version.parts[0].segment
    return lambda row: segment.searcher.search(
        Points.of(row, segment.points.metric), K, None, target
    )


def compare(data, client, peers, table):
    judge = judge_of(data)
    model = client.fit("bench", data.train, k=K, recall=TARGETS[0], replace=True)
    ladders = {name: list(PEERS[name](data.train, K)) for name in peers}
    for target in TARGETS:
        calls = {"knnd": lambda queries, target=target: model.neighbors(queries, recall=target).ids}
        for name, own in ladders.items():
            if able := [search for ladder in own for search in cheapest(ladder, judge, target)]:
                calls[name] = min(
                    able,
                    key=lambda search: timed(functools.partial(search, data.test[::2].copy()))[0],
                )
        seconds, _ = race(
            {name: functools.partial(call, data.test) for name, call in calls.items()}, 5
        )
        ours, rows = seconds.pop("knnd"), data.test[:: len(data.test) // 500, None]
        alone = {"knnd": in_the_engine(client, target)} | {
            n: calls[n] for n in calls if n == "hnswlib"
        }
        single, _ = race(
            {
                name: lambda call=call, rows=rows: [call(row) for row in rows]
                for name, call in alone.items()
            }
        )
        table.row(
            *(data.name, target, f"{judge(calls['knnd']):.3f}", len(data.test) / ours),
            *(len(data.test) / seconds[name] if name in seconds else "" for name in peers),
            times(min(seconds.values(), default=np.inf) / ours),
            *(
                1e6 * single[name] / len(rows) if name in single else ""
                for name in ("knnd", "hnswlib")
            ),
        )


def scale(client):
    table = Table(
        "Clustered points at recall 0.95",
        "points",
        "fit s",
        "recall",
        "rows/s",
        "hnswlib's build s",
        "its rows/s",
    )
    for count in (100_000, 1_000_000):
        data = harness.clustered(count, 128, queries=10_000)
        judge = judge_of(data)
        fitting, model = timed(
            lambda data=data: client.fit("bench", data.train, k=K, recall=0.95, replace=True)
        )
        building, graph = timed(lambda data=data: hnswlib_index(data.train))
        calls = [
            lambda queries, model=model: model.neighbors(queries).ids,
            *cheapest(hnswlib_ladder(graph, K), judge, 0.95),
        ]
        ours, theirs = race(
            {at: functools.partial(call, data.test) for at, call in enumerate(calls)}
        )[0].values()
        table.row(
            f"{count:,}",
            fitting,
            f"{judge(calls[0]):.3f}",
            10_000 / ours,
            building,
            10_000 / theirs,
        )


def main():
    parser = harness.parser(__doc__, "fashion-mnist", "goemotions", "clinc150")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--scale", action="store_true", help="instead, grow to a million points")
    arguments = parser.parse_args()
    with knnd.embedded() as client:
        if arguments.scale:
            return scale(client)
        headings = (
            "set",
            "target",
            "knnd's recall",
            "knnd",
            *arguments.peers,
            "lead",
            "one row, µs",
            "hnswlib's",
        )
        table = Table(f"Rows a second, k={K}", *headings)
        for data in harness.datasets(arguments):
            compare(data, client, arguments.peers, table)
    return None


if __name__ == "__main__":
    main()
