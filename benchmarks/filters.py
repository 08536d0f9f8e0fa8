"""One tenant's rows among many, against a model of that tenant alone. Exact, and embedded."""

import functools

import numpy as np

import knnd
from benchmarks import harness
from benchmarks.harness import Table, race, times

ROWS, K = 200, 10


def singly(model, queries, **options):
    return np.vstack([model.neighbors(row[None], **options).distances for row in queries])


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tenants", nargs="+", type=int, default=[1000, 100, 20])
    arguments = parser.parse_args()
    table = Table("One row under a filter", "set", "tenants", "µs", "a model of its own", "cost")
    with knnd.embedded() as client:
        for data in harness.datasets(arguments):
            random, queries = np.random.default_rng(0), data.test[:ROWS]
            tags = {f"of{n}": random.integers(n, size=len(data.train)) for n in arguments.tenants}
            shared = client.fit("shared", data.train, tags=tags, k=K, replace=True)
            for tenants, (tag, owners) in zip(arguments.tenants, tags.items(), strict=True):
                own = client.fit("own", data.train[owners == 0], k=K, replace=True)
                calls = {
                    "shared": functools.partial(singly, shared, queries, where={tag: 0}),
                    "own": functools.partial(singly, own, queries),
                }
                seconds, found = race(calls)
                assert np.array_equal(found["shared"], found["own"]), "other neighbours"
                each = [1e6 * seconds[name] / len(queries) for name in calls]
                table.row(data.name, tenants, *each, times(each[0] / each[1]))


if __name__ == "__main__":
    main()
