"""Choosing k, uncertainty, density and editing, on real data."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity, KNeighborsClassifier

import knnd
from benchmarks import harness
from benchmarks.harness import CORES, Table, race, timed, times
from benchmarks.table_sets import split_table


def covered(model, data, coverage):
    sets = model.predict_set(data.test, coverage)
    share = np.mean([label in each for label, each in zip(data.test_labels, sets, strict=True)])
    return f"{share:.1%} covered, mean size {np.mean(list(map(len, sets))):.2f}"


def on_tables(fit, folder, table):
    for name in ("california-housing", "diamonds"):
        train, test, target = split_table(folder, name)
        points, truth = train.drop(columns=target), test[target].to_numpy()
        model = fit(points, targets=train[target])
        low, high = model.predict_interval(test, 0.9)
        inside = ((low <= truth) & (truth <= high))[model.predict(test).argsort()]
        worst = min(fifth.mean() for fifth in np.array_split(inside, 5))
        table.row(
            f"{name}, 90% intervals", f"{inside.mean():.1%} covered; the worst fifth {worst:.1%}"
        )
    train, test, target = split_table(folder, "titanic")
    points = {name: np.concatenate([train[name], test[name]]) for name in ("Pclass", "Sex")}
    labels, scores = np.concatenate([train[target], test[target]]), []
    for seed in range(30):
        tested, rest = np.split(
            np.random.default_rng(seed).permutation(len(labels)), [len(labels) // 5]
        )
        model = fit({n: c[rest] for n, c in points.items()}, labels=labels[rest])
        held_out = model.evaluate({n: c[tested] for n, c in points.items()}, labels=labels[tested])
        scores.append((model.evaluate().accuracy, held_out.accuracy))
    table.row(
        "titanic's Pclass and Sex, 30 splits",
        "leave-one-out {:.1%}, held out {:.1%}".format(*np.mean(scores, axis=0)),
    )


def on_intents(fit, folder, table):
    data = harness.load(folder, "clinc150")
    model = fit(data.train, labels=data.labels)
    strange = np.load(folder / "clinc150.npz")["out_of_scope"]
    area = roc_auc_score(
        [1] * len(data.test) + [0] * len(strange), model.novelty(np.vstack([data.test, strange]))
    )
    table.row("clinc150, novelty of out-of-scope rows", f"AUROC {area:.3f}")
    model = fit(data.train[:-3000], labels=data.labels[:-3000])
    table.row("clinc150, 95% sets by leave-one-out", covered(model, data, 0.95))
    model.calibrate(data.train[-3000:], labels=data.labels[-3000:])
    table.row("the same, calibrated on its validation rows", covered(model, data, 0.95))


def on_letters_and_digits(fit, folder, table):
    data = harness.load(folder, "letter")
    for copies in (1, 2):
        model = fit(np.tile(data.train, (copies, 1)), labels=np.tile(data.labels, copies))
        table.row(
            "letter, 99% sets" + ", every row duplicated" * (copies - 1), covered(model, data, 0.99)
        )
    grid = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": range(1, 31)}, n_jobs=CORES)
    ours = min(
        timed(lambda: fit(data.train, labels=data.labels).evaluate(max_k=30))[0] for _ in range(2)
    )
    theirs, _ = timed(lambda: grid.fit(data.train, data.labels))
    table.row(
        "letter, choosing among 30 values of k",
        f"{ours:.2f} s, {times(theirs / ours)} as fast as GridSearchCV",
    )

    for name, bandwidth in (("letter", 1.0), ("geonames", 1.0)):
        data = harness.load(folder, name)
        model, queries = fit(data.train), data.test[:300]
        peer = KernelDensity(bandwidth=bandwidth, breadth_first=False).fit(data.train)
        calls = {
            "knnd": lambda m=model, q=queries, h=bandwidth: m.density(q, bandwidth=h, log=True),
            "peer": lambda p=peer, q=queries: p.score_samples(q),
        }
        seconds, logs = race(calls, 2)
        gap = np.abs(np.expm1(logs["knnd"] - logs["peer"])).max()
        table.row(
            f"{name}, Gaussian density",
            f"{times(seconds['peer'] / seconds['knnd'])} as fast as KernelDensity, within "
            f"{gap:.0e}",
        )

    data, random = harness.load(folder, "optdigits"), np.random.default_rng(0)
    wrong = random.choice(len(data.labels), len(data.labels) // 10, replace=False)
    labels = data.labels.copy()
    labels[wrong] = (labels[wrong] + random.integers(1, 10, len(wrong))) % 10
    model = fit(data.train, labels=labels)
    found, small = model.suspects(), model.condense("small", replace=True)
    table.row(
        "optdigits with 10% wrong labels, suspects",
        f"{np.isin(wrong, found.ids).mean():.1%} of them, in a list of {len(found)}",
    )
    accuracy = (small.predict(data.test) == data.test_labels).mean()
    table.row(
        "the same, condensed",
        f"{small.info().count / len(labels):.1%} of the rows, accuracy {accuracy:.1%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="holds the CSV files")
    parser.add_argument("arrays", type=Path, help="holds the .npz files")
    arguments, table = parser.parse_args(), Table("Knowing a model", "what", "result")
    with knnd.embedded() as client:

        def fit(points, **options):
            return client.fit("bench", points, replace=True, **options)

        on_intents(fit, arguments.arrays, table)
        on_letters_and_digits(fit, arguments.arrays, table)
        on_tables(fit, arguments.tables, table)


if __name__ == "__main__":
    main()
