"""Tuned models against LightGBM: accuracy, the time to tune and to predict, and honesty."""

import argparse
import functools
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knnd
from benchmarks import harness
from benchmarks.harness import CORES, Table, race, timed, times
from benchmarks.table_sets import split_table

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def loss(model, test, truth, classes):
    """The RMSE, or the root of the Brier score."""
    if classes is None:
        return np.sqrt(np.mean((model.predict(test) - truth) ** 2))
    misses = model.predict_proba(test) - (truth[:, None] == classes)
    return np.sqrt(np.mean((misses**2).sum(axis=1)))


def covered(model, test, truth):
    if model.classes is None:
        low, high = model.predict_interval(test, 0.9)
        return f"{np.mean((low <= truth) & (truth <= high)):.1%}"
    sets = model.predict_set(test, 0.9)
    return f"{np.mean([label in own for label, own in zip(truth, sets, strict=True)]):.1%}"


def speeds(model, boosted, train, answers, test):
    """Leads over scikit-learn's k-NN on a batch, and over LightGBM on one row."""
    kind = KNeighborsRegressor if model.classes is None else KNeighborsClassifier
    plain = make_pipeline(StandardScaler(), kind(n_jobs=CORES)).fit(train, answers)
    calls = {"batch": (model, test), "plain": (plain, test)}
    calls |= {"row": (model, test[:1]), "boosted": (boosted, test[:1])}
    seconds, _ = race({n: functools.partial(own.predict, q) for n, (own, q) in calls.items()})
    return times(seconds["plain"] / seconds["batch"]), times(seconds["boosted"] / seconds["row"])


def suite(fit, arguments):
    headings = "loss over LightGBM's", "guide", "k", "tuning s", "90% covers", "batch", "one row"
    table, ratios = Table("The suite", "table", *headings), []
    for path in sorted((arguments.folder / "suite").glob("*-train.parquet")):
        train, test = (pd.read_parquet(str(path).replace("-train", p)) for p in ("-train", "-test"))
        answers, truth = train.pop("target").to_numpy(), test.pop("target").to_numpy()
        classifies = path.name.startswith("classify")
        given = {"labels" if classifies else "targets": answers}
        seconds, model = timed(functools.partial(fit, train, **given))
        kind = lightgbm.LGBMClassifier if classifies else lightgbm.LGBMRegressor
        boosted, info = kind(verbosity=-1, n_jobs=1).fit(train, answers), model.info()
        ours, theirs = (loss(each, test, truth, model.classes) for each in (model, boosted))
        ratios.append(ours / theirs)
        facts = info.guide, info.k, seconds, covered(model, test, truth)
        leads = speeds(model, boosted, train, answers, test)
        table.row(path.name.removesuffix("-train.parquet"), f"{ratios[-1]:.3f}", *facts, *leads)
    table.row("geometric mean", f"{np.exp(np.mean(np.log(ratios))):.3f}")


def named_set(folder, name):
    """Training points and answers, test points and answers, and options."""
    if (folder / "arrays" / f"{name}.npz").exists():
        data = harness.load(folder / "arrays", name)
        return data.train, data.labels, data.test, data.test_labels, {}
    train, test, target = split_table(folder / "tables", name)
    answers, truth = train[target].to_numpy(), test[target].to_numpy()
    options = {"embed": MINILM} if name == "banking77" else {}
    return train.drop(columns=target), answers, test.drop(columns=target), truth, options


def real_sets(fit, arguments):
    table = Table("Real sets", "set", "on test rows", "reported", "guide", "tuning s", "90% covers")
    for name in arguments.sets:
        train, answers, test, truth, options = named_set(arguments.folder, name)
        field = "targets" if name in ("diamonds", "california-housing") else "labels"
        seconds, model = timed(functools.partial(fit, train, **{field: answers}, **options))
        report, info = model.evaluate(test, **{field: truth}, max_k=1), model.info()
        scores = report.rmse or report.accuracy, info.tuning.after
        shown = (f"RMSE {each:,.0f}" if report.rmse else f"{each:.2%}" for each in scores)
        table.row(name, *shown, info.guide, seconds, covered(model, test, truth))
        if name == "banking77":
            found = model.predict(test, precision=0.97)
            sure = f"{1 - found.mask.mean():.1%} answered, {(found == truth).mean():.1%} right"
            table.row("at precision 0.97", sure)


def new_classes(fit, arguments):
    from sentence_transformers import SentenceTransformer

    train, answers, test, truth, _ = named_set(arguments.folder, "banking77")
    embedder = SentenceTransformer(MINILM)
    train, test = (embedder.encode(part["text"].tolist()) for part in (train, test))
    title = "Accuracy on an eighth of banking77's classes, added later with 10 rows each"
    table = Table(title, "first class", "with a guide", "without")
    for first in (0, 3, 6):
        late, row = np.unique(answers)[first::8], []
        old, asked = ~np.isin(answers, late), np.isin(truth, late)
        added = np.concatenate([np.flatnonzero(answers == label)[:10] for label in late])
        for guide in (True, False):
            model = fit(train[old], labels=answers[old], guide=guide)
            model.upsert(train[added], labels=answers[added])
            row.append(f"{np.mean(model.predict(test[asked]) == truth[asked]):.1%}")
        table.row(first, *row)


def regions(fit, arguments):
    whole = pd.read_csv(arguments.folder / "tables" / "california-housing.csv")
    truth = whole.pop("median_house_value").to_numpy()
    cells = (whole.longitude // 1 * 100 + whole.latitude // 1).to_numpy()
    ways = {"groups": {}, "no groups": {}, "untuned": {"tune": False, "k": 20}}
    headings = (f"{way}: reported, RMSE, 90% covers" for way in ways)
    table = Table(
        "california, with a third held out; groups are cells of 1 degree", "third", *headings
    )
    for column in ("longitude", "latitude"):
        for third, rows in enumerate(np.array_split(whole[column].to_numpy().argsort(), 3)):
            held, row = np.isin(np.arange(len(whole)), rows), []
            ways["groups"] = {"groups": cells[~held]}
            for options in ways.values():
                model = fit(whole[~held], targets=truth[~held], **options)
                scores = model.evaluate(max_k=1).rmse, loss(model, whole[held], truth[held], None)
                row.append(
                    "{:,.0f}, {:,.0f}, ".format(*scores) + covered(model, whole[held], truth[held])
                )
            table.row(f"{column} {third + 1}", *row)


def main():
    parts = {each.__name__: each for each in (suite, real_sets, new_classes, regions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds suite/, tables/ and arrays/")
    parser.add_argument("--only", choices=parts)
    sets = "adult diamonds california-housing clinc150 goemotions fashion-mnist banking77"
    parser.add_argument("--sets", nargs="*", default=sets.split())
    arguments = parser.parse_args()
    with knnd.embedded() as client:
        fit = functools.partial(client.fit, "m", tune=True, replace=True)
        for name, part in parts.items():
            if arguments.only in (None, name):
                part(fit, arguments)


if __name__ == "__main__":
    main()
