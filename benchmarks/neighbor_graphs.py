"""The scikit-learn estimators, fit included: graphs against PyNNDescent, and radius search and
LocalOutlierFactor against scikit-learn."""

import functools

import numpy as np
import sklearn.neighbors

from benchmarks import harness, worker
from benchmarks.harness import Table, race, times

K, CHECKED = 15, 500
GRAPHS = "fashion-mnist", "goemotions"
OTHERS = "fashion-mnist", "goemotions", "clinc150", "optdigits", "letter", "shuttle", "geonames"


class Descent:
    def __init__(self, train):
        import pynndescent

        self._build = functools.partial(pynndescent.NNDescent, n_neighbors=K, n_jobs=harness.CORES)
        self._train = train
        self._build(train[:5000])  # compiles it

    def graph(self):
        return self._build(self._train).neighbor_graph[0]


def graphs(ours, sets, rounds):
    table = Table(
        f"Seconds for the {K} nearest of every point, itself among them",
        *("set", "PyNNDescent", "its recall", "exact", "lead", "at its recall", "reached", "lead"),
    )
    for data in sets:
        train = data.train
        sample = np.random.default_rng(0).choice(len(train), CHECKED, replace=False)
        true = harness.exact_neighbors(train, train[sample], K)[1]

        def recall(rows, train=train, sample=sample, true=true):
            return harness.recall(train, train[sample], rows[sample], true)

        def graph(wanted, train=train):
            made = ours.KNeighborsTransformer(n_neighbors=K - 1, recall=wanted)
            return made.fit_transform(train).indices.reshape(-1, K)

        peer = worker.create("pynndescent", Descent, train)
        theirs = recall(harness.timed(peer.graph).result)
        calls = {"exact": functools.partial(graph, 1.0), "level": functools.partial(graph, theirs)}
        seconds, found = race({"peer": peer.graph} | calls, rounds)
        assert recall(found["exact"]) == 1
        exact, level = (times(seconds["peer"] / seconds[name]) for name in calls)
        reached = recall(found["level"])
        row = seconds["exact"], exact, seconds["level"], reached, level
        table.row(data.name, seconds["peer"], theirs, *row)


def _search(module, train, test, radius, distances):
    fitted = module.NearestNeighbors(n_jobs=-1).fit(train)
    found = fitted.radius_neighbors(test, radius, return_distance=distances)
    return sum(map(len, found[1] if distances else found)) / len(test)


def radii(ours, sets, rounds):
    table = Table(
        "Milliseconds to fit, and list all within a radius of up to 5,000 test rows",
        *("set", "neighbours a row", "distances", "scikit-learn", "knnd", "lead"),
    )
    for data in sets:
        train, test = data.train, data.test[:5000]
        near = ours.NearestNeighbors().fit(train).kneighbors(test[:200], 500)[0]
        for rank, distances in ((10, True), (500, True), (500, False)):
            radius = float(np.quantile(near[:, rank - 1], 0.25)) * 1.0001  # past any tie
            given = train, test, radius, distances
            calls = {m: functools.partial(_search, m, *given) for m in (sklearn.neighbors, ours)}
            seconds, found = race(calls, rounds)
            assert np.isclose(*found.values(), rtol=0.01)
            theirs, own = (1000 * each for each in seconds.values())
            cells = found[ours], "yes" if distances else "no", theirs, own, times(theirs / own)
            table.row(data.name, *cells)


def _factors(module, train):
    return module.LocalOutlierFactor(n_jobs=-1).fit(train).negative_outlier_factor_


def outliers(ours, sets, rounds):
    table = Table(
        "Milliseconds for LocalOutlierFactor on up to 20,000 rows",
        *("set", "scikit-learn", "knnd", "lead"),
    )
    for data in sets:
        train = data.train[:20_000]
        calls = {m: functools.partial(_factors, m, train) for m in (sklearn.neighbors, ours)}
        seconds, found = race(calls, rounds)
        assert np.isclose(*found.values(), rtol=0.05).mean() > 0.95  # ties are broken differently
        theirs, own = (1000 * each for each in seconds.values())
        table.row(data.name, theirs, own, times(theirs / own))


def main():
    import knnd.sklearn  # not at the top: the peers' interpreter imports this file

    parts = {"graphs": (graphs, GRAPHS), "radii": (radii, OTHERS), "outliers": (outliers, OTHERS)}
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name, (part, usual) in parts.items():
        if arguments.only in (None, name) and (name != "graphs" or worker.available("pynndescent")):
            sets = (harness.load(arguments.folder, each) for each in arguments.sets or usual)
            part(knnd.sklearn, sets, arguments.rounds)


if __name__ == "__main__":
    from benchmarks.neighbor_graphs import main as imported  # so that a worker can find `Descent`

    imported()
