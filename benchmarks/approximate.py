"""Approximate search through the embedded client, against each peer at the recall that knnd got.

knnd is only told the target. Peers are swept on the very queries that they are judged on.
"""

import functools
import time

import numpy as np

import knnd
from benchmarks import cache, harness, worker
from benchmarks.approximate_peers import PEERS, Indexes
from benchmarks.curves import Curves, Judge
from benchmarks.harness import Table, race, timed, times

SETS = ("fashion-mnist", "goemotions", "clinc150", "sift", "words")
QUERIES, SINGLE_ROWS = 2000, 200
_FINALIST = 1.5  # peers this close to the fastest get more turns


def judge_of(data, k, folder):
    sample = np.random.default_rng(0).permutation(len(data.test))[:QUERIES]
    rows, distances = cache.truth(data, k, folder)
    return Judge(data.train, data.test[sample], rows[sample], distances[sample])


def race_curves(ours, curves, brackets, method, queries):
    """knnd's seconds, and each peer's seconds and bracket. Both rungs of a bracket take turns."""
    best = {}

    def run(names, rounds):
        calls = {"knnd": ours}
        for name in names:
            search = getattr(curves[name].indexes, method)
            for each in brackets[name]:
                for rung in each.shares:
                    work = functools.partial(search, each.ladder, rung, queries)
                    calls[name, each.ladder, rung] = work
        for key, seconds in race(calls, rounds)[0].items():
            best[key] = min(seconds, best.get(key, seconds))

    def reading(name, bracket):
        return bracket.read(lambda rung: best[name, bracket.ladder, rung]), bracket

    def readings():
        return {
            name: min((reading(name, each) for each in own), key=lambda pair: pair[0])
            for name, own in brackets.items()
        }

    run(brackets, 1)
    rough = {name: seconds for name, (seconds, _) in readings().items()}
    run([name for name in rough if rough[name] < _FINALIST * min(rough.values())], 3)
    return best["knnd"], readings()


def compare(model, target, judge, curves):
    """A row's cells, from knnd's recall onwards."""

    def search(queries):
        return model.neighbors(queries, recall=target).ids

    queries, rows = judge.queries, judge.queries[:SINGLE_ROWS]
    recall = judge.recall(search(queries))
    brackets = {name: found for name, own in curves.items() if (found := own.brackets(recall))}
    ours, theirs = race_curves(lambda: search(queries), curves, brackets, "search", queries)
    ours_singly, theirs_singly = race_curves(
        lambda: [search(row) for row in rows[:, None]], curves, brackets, "search_singly", rows
    )

    def rate(name):
        if name not in theirs:
            return f"ends at {curves[name].highest_recall():.4f}"
        seconds, bracket = theirs[name]
        return f"{len(queries) / seconds:,.0f}" + ("*" if len(bracket.shares) == 1 else "")

    cells = [f"{recall:.4f}", len(queries) / ours, *map(rate, curves)]
    if not theirs:
        return [*cells, "", 1e6 * ours_singly / len(rows), *[""] * 5]
    name = min(theirs, key=lambda each: theirs[each][0])
    name_singly = min(theirs_singly, key=lambda each: theirs_singly[each][0])
    (seconds, bracket), seconds_singly = theirs[name], theirs_singly[name_singly][0]
    return [
        *(*cells, times(seconds / ours)),
        *(1e6 * ours_singly / len(rows), name_singly, 1e6 * seconds_singly / len(rows)),
        times(seconds_singly / ours_singly),
        " ".join([name, *bracket.ladder]).strip(),
        timed(lambda: curves[name].indexes.build_seconds(bracket.ladder)).result,
    ]


def measure(data, client, names, arguments, table):
    with cache.folder_of(data, arguments.cache) as folder:
        judges = {k: judge_of(data, k, folder) for k in arguments.k}
        peers = {
            name: worker.create(PEERS[name].library, Indexes, name, data.train, folder)
            for name in names
        }
        if arguments.prepare:
            return
        # So that the timed fit neither loads kernels nor compiles them.
        client.fit("bench", data.train[:5000], recall=0.95, replace=True).neighbors(data.test[:2])
        for k, judge in judges.items():
            options = {"k": k, "recall": arguments.targets[0], "replace": True}
            start = time.process_time()
            fitting, model = timed(functools.partial(client.fit, "bench", data.train, **options))
            processor = time.process_time() - start
            curves = {name: Curves(indexes, judge) for name, indexes in peers.items()}
            for target in arguments.targets:
                cells = compare(model, target, judge, curves)
                table.row(data.name, k, target, *cells, processor, fitting)


def main():
    parser = harness.parser(__doc__, *SETS)
    parser.add_argument("--k", nargs="+", type=int, default=[10, 100])
    parser.add_argument("--targets", nargs="+", type=float, default=[0.95, 0.99])
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--scale", action="store_true", help="instead, grow to a million points")
    cache.add_options(parser)
    arguments = parser.parse_args()
    names = [name for name in arguments.peers if worker.available(PEERS[name].library)]
    if arguments.scale:
        sets = (harness.clustered(count, 128, QUERIES) for count in (100_000, 1_000_000))
    else:
        sets = harness.datasets(arguments)
    table = Table(
        "Rows a second at knnd's recall. * The peer's cheapest setting already reaches it",
        *("set", "k", "target", "knnd's recall", "knnd", *names, "lead"),
        *("one row, µs", "fastest peer", "its µs", "lead"),
        *("fastest in a batch", "its build, CPU s", "knnd's fit, CPU s", "knnd's fit, s"),
    )
    with knnd.embedded() as client:
        for data in sets:
            measure(data, client, names, arguments, table)


if __name__ == "__main__":
    main()
