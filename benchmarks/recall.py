"""Whether recall targets hold on real test queries, for every approximate index."""

import functools
import itertools

import numpy as np

import knnd
from benchmarks import harness
from benchmarks.harness import Table

TARGETS, KS = (0.9, 0.95, 0.99), (1, 10, 100)
INDEXES = ("scan", "faiss-lsh", "faiss-hnsw", "faiss-ivf")


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--indexes", nargs="+", default=INDEXES)
    arguments = parser.parse_args()
    table = Table(
        "Recall less its target: the worst over k = 1, 10 and 100",
        "set",
        "metric",
        "index",
        *TARGETS,
        "fit s",
    )
    for data, metric in itertools.product(harness.datasets(arguments), ("euclidean", "cosine")):
        train = data.train
        test = data.test[np.random.default_rng(0).permutation(len(data.test))[: arguments.queries]]
        seen, asked = train, test
        if metric == "cosine":
            seen, asked = (
                x / np.linalg.norm(x.astype(float), axis=1)[:, None] for x in (train, test)
            )
        true = harness.exact_neighbors(seen, asked, max(KS))[1]
        for index in arguments.indexes:
            with knnd.embedded() as client:
                seconds, model = harness.timed(
                    functools.partial(
                        client.fit, "m", train, metric=metric, index=index, k=10, recall=0.95
                    )
                )
                gaps = [
                    min(
                        harness.recall(
                            seen, asked, model.neighbors(test, k, recall=target).ids, true[:, :k]
                        )
                        for k in KS
                    )
                    - target
                    for target in TARGETS
                ]
            table.row(data.name, metric, index, *(f"{gap:+.3f}" for gap in gaps), seconds)


if __name__ == "__main__":
    main()
