"""Exact prediction through a gRPC server in another process, against peers called as libraries.

Every answer of knnd's that is timed is checked against float64 brute force.
"""

import functools
from collections import Counter

import numpy as np

from benchmarks import cache, harness
from benchmarks.exact_peers import PEERS, TREES, exact_peers
from benchmarks.harness import Table, race, timed, times

PROBED, SINGLE_ROWS = 500, 50
_FINALIST = 1.6  # peers this close to the fastest, on a few rows, are timed in full
_BRIEF = 0.3  # and so are those that would take less than this many seconds


def true_votes(labels, rows):
    """The commonest label. A Counter keeps first place for the nearest among equals."""
    return np.array([Counter(labels[own].tolist()).most_common(1)[0][0] for own in rows])


def fit_and_check(data, client, k, true):
    """The seconds of a fit, and its model."""
    fit = functools.partial(client.fit, "bench", k=k, replace=True)
    fit(data.train[:3000], labels=data.labels[:3000]).predict(data.test[:2])  # loads the kernels
    fitting, model = timed(lambda: fit(data.train, labels=data.labels))
    found = model.neighbors(data.test)
    for distances in (found.distances, harness.distances_to(data.train, data.test, found.ids)):
        assert np.allclose(distances, true, rtol=1e-12, atol=0), "not float64's neighbours"
    return fitting, model


def finalists(rough, scale):
    """The peers worth timing on `scale` times the rows. Few rows overstate a call's fixed cost."""
    limit = max(_FINALIST * min(rough.values()), _BRIEF / scale)
    return [name for name, seconds in rough.items() if seconds < limit]


def final(ours, peers, close, method, queries, votes):
    """knnd's seconds, and the name and seconds of the fastest peer."""
    calls = {name: functools.partial(getattr(peers[name], method), queries) for name in close}
    seconds, answers = race(calls | {"knnd": lambda: ours(queries)})
    assert (answers["knnd"] == votes).all(), "not float64's predictions"
    name = min(close, key=seconds.get)
    return seconds["knnd"], name, seconds[name]


def batch_cells(data, model, peers, votes, true):
    probe = data.test[:PROBED]
    calls = {name: functools.partial(peer.neighbors, probe) for name, peer in peers.items()}
    first, found = race(calls, 1)
    hopeful = {n: calls[n] for n in calls if first[n] < 3 * _FINALIST * min(first.values())}
    rough = first | {n: min(first[n], seconds) for n, seconds in race(hopeful, 1)[0].items()}
    close = finalists(rough, len(data.test) / len(probe))
    ours, name, theirs = final(model.predict, peers, close, "predict", data.test, votes)
    wrong = {n: 1 - harness.recall(data.train, probe, found[n], true[:PROBED]) for n in peers}
    return [
        *(len(data.test) / ours, name, len(data.test) / theirs, times(theirs / ours)),
        ", ".join(f"{n} {len(probe) / rough[n]:,.0f}" for n in sorted(rough, key=rough.get)),
        ", ".join(f"{n} {share:.2%}" for n, share in wrong.items() if share) or "none",
    ]


def one_row_cells(data, model, peers, votes):
    def singly(queries):
        return [model.predict(row[None])[0] for row in queries]

    some = np.linspace(0, len(data.test) - 1, SINGLE_ROWS, dtype=int)
    rows = data.test[some]
    probes = {n: functools.partial(peer.predict_singly, rows[::20]) for n, peer in peers.items()}
    close = finalists(race(probes, 2)[0], len(rows) / len(rows[::20]))
    ours, name, theirs = final(singly, peers, close, "predict_singly", rows, votes[some])
    return 1000 * ours / len(rows), name, 1000 * theirs / len(rows), times(theirs / ours)


def measure(data, client, k, truth, arguments):
    rows, true = truth
    votes = true_votes(data.labels, rows)
    fitting, model = fit_and_check(data, client, k, true)
    peers = exact_peers(data.train, data.labels, k, arguments.without)
    *batch, probed, wrong = batch_cells(data, model, peers, votes, true)
    single = [""] * 4 if arguments.batches_only else one_row_cells(data, model, peers, votes)
    return model.info().index, fitting, *batch, *single, probed, wrong


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--k", nargs="+", type=int, default=[10, 100])
    parser.add_argument("--batches-only", action="store_true", help="do not time single rows")
    parser.add_argument("--without", nargs="+", default=[], choices=PEERS | TREES, help="peers")
    cache.add_options(parser)
    arguments = parser.parse_args()
    table = Table(
        f"Exact predictions on {harness.CORES} cores",
        *("set", "k", "index", "fit s", "rows/s", "fastest peer", "its rows/s", "lead"),
        *("one row, ms", "fastest peer", "its ms", "lead"),
        *(f"peers' rows/s on {PROBED} rows", "peers with wrong neighbours"),
    )
    with harness.server() as (client, _, _):
        for data in harness.datasets(arguments):
            with cache.folder_of(data, arguments.cache) as folder:
                truths = {k: cache.truth(data, k, folder) for k in arguments.k}
            if arguments.prepare:
                continue
            for k, truth in truths.items():
                table.row(data.name, k, *measure(data, client, k, truth, arguments))


if __name__ == "__main__":
    main()
