"""Exact prediction through a gRPC server in another process, against peers called in this one.

Every answer of knnd's that is timed is checked against float64 brute force.
"""

from collections import Counter

import numpy as np

from benchmarks import harness
from benchmarks.exact_peers import exact_peers
from benchmarks.harness import Table, race, times

K = 10
SINGLE_ROWS = 100


def true_votes(labels, rows):
    """The commonest label. A Counter keeps first place for the nearest among equals."""
    return np.array([Counter(labels[own].tolist()).most_common(1)[0][0] for own in rows])


def measure(data, client):
    rows, true = harness.exact_neighbors(data.train, data.test, K)
    votes = true_votes(data.labels, rows)
    client.fit("bench", data.train[:3000], labels=data.labels[:3000], replace=True).predict(
        data.test[:2]
    )
    fitting, model = harness.timed(
        lambda: client.fit("bench", data.train, labels=data.labels, k=K, replace=True)
    )
    found = model.neighbors(data.test)
    assert np.allclose(found.distances, true, rtol=1e-12, atol=0), (
        "knnd's distances are not float64's"
    )
    assert np.allclose(
        harness.distances_to(data.train, data.test, found.ids), true, rtol=1e-12, atol=0
    )

    peers = exact_peers(data.train, data.labels, K)
    probe = data.test[:500]
    rough, answers = race(
        {name: lambda peer=peer: peer.predict(probe) for name, peer in peers.items()}, 2
    )
    wrong = {
        name: 1 - harness.recall(data.train, probe, peer.neighbors(probe), true[:500])
        for name, peer in peers.items()
    }
    finalists = {
        n: peers[n].predict
        for n in peers
        if rough[n] < 2 * min(rough.values()) or n == "scikit-learn"
    }
    calls = finalists | {"knnd": model.predict}
    batch, answers = race({name: lambda call=call: call(data.test) for name, call in calls.items()})
    assert (answers["knnd"] == votes).all(), "knnd's predictions are not float64's"

    some = data.test[:: len(data.test) // SINGLE_ROWS][:SINGLE_ROWS]
    rough, _ = race(
        {name: lambda peer=peer: peer.predict(some[:1]) for name, peer in peers.items()}, 3
    )
    calls = {n: peers[n].predict for n in peers if rough[n] < 2 * min(rough.values())} | {
        "knnd": model.predict
    }
    single, answers = race(
        {
            name: lambda call=call: [call(row[None])[0] for row in some]
            for name, call in calls.items()
        }
    )
    assert (answers["knnd"] == votes[:: len(data.test) // SINGLE_ROWS][:SINGLE_ROWS]).all()
    return model.info().index, fitting, batch, single, wrong


def main():
    arguments = harness.parser(__doc__).parse_args()
    table = Table(
        f"Exact predictions, k={K}, on {harness.CORES} cores",
        *(
            "set",
            "index",
            "fit s",
            "rows/s",
            "fastest peer",
            "its rows/s",
            "lead",
            "lead over scikit-learn",
        ),
        *("one row, ms", "fastest peer", "its ms", "lead", "peers with wrong neighbours"),
    )
    with harness.server() as (client, _, _):
        for data in harness.datasets(arguments):
            index, fitting, batch, single, wrong = measure(data, client)
            ours, ours_single = batch.pop("knnd"), single.pop("knnd")
            best, best_single = min(batch, key=batch.get), min(single, key=single.get)
            table.row(
                *(
                    data.name,
                    index,
                    fitting,
                    len(data.test) / ours,
                    best,
                    len(data.test) / batch[best],
                ),
                *(times(batch[best] / ours), times(batch["scikit-learn"] / ours)),
                *(
                    1000 * ours_single / SINGLE_ROWS,
                    best_single,
                    1000 * single[best_single] / SINGLE_ROWS,
                ),
                times(single[best_single] / ours_single),
                ", ".join(f"{name} {share:.2%}" for name, share in wrong.items() if share)
                or "none",
            )


if __name__ == "__main__":
    main()
