"""Vector and text columns in tables, and text by meaning."""

import argparse
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import knnd
from benchmarks import harness
from benchmarks.harness import Table, race, timed
from benchmarks.table_sets import split_table

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CALLERS, ASKED, FITTED = 32, 512, 2500


def accuracy(train, test, target, table):
    with knnd.embedded() as client:
        model = client.fit("m", train, labels=target, embed=EMBEDDER, k=10)
        table.row("accuracy with k=10", f"{model.evaluate(test).accuracy:.1%}")


def fitting(train, test, target, table):
    from sentence_transformers import SentenceTransformer

    train = train.sample(FITTED, random_state=0)
    embedder, texts = SentenceTransformer(EMBEDDER), train["text"].tolist()
    with knnd.embedded() as client:
        fit = functools.partial(client.fit, "m", labels=target, embed=EMBEDDER, k=10, replace=True)
        fit(train[::10])
        seconds, _ = race({"fit": lambda: fit(train), "own": lambda: embedder.encode(texts)}, 2)
    table.row("fitting; the embedder alone, s", f"{seconds['fit']:.1f}; {seconds['own']:.1f}")


def serving(train, test, target, table):
    from sentence_transformers import SentenceTransformer

    embedder, texts = SentenceTransformer(EMBEDDER), test["text"].sample(ASKED, random_state=0)
    with (
        harness.server("--allow-embedder", EMBEDDER) as (client, _, address),
        knnd.connect(address, merge=False) as unmerged,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        client.fit("m", train.sample(FITTED, random_state=0), labels=target, embed=EMBEDDER, k=10)

        def ask(through):
            model = through.model("m")
            return list(pool.map(lambda text: model.predict([text]), texts))

        seconds, _ = race(
            {
                "the embedder, one text at a time": lambda: list(map(embedder.encode, texts)),
                f"{CALLERS} one-row callers on one client": lambda: ask(client),
                "the same, each in a request of its own": lambda: ask(unmerged),
            },
            2,
        )
    for name, taken in seconds.items():
        table.row(f"{name}, rows/s", ASKED / taken)


def beside_noise(train, test, target, table):
    random = np.random.default_rng(0)
    train, test = (part.assign(noise=random.normal(size=len(part))) for part in (train, test))
    with knnd.embedded() as client:
        for tune in (False, True):
            fit = functools.partial(client.fit, str(tune), train, labels=target, tune=tune)
            seconds, model = timed(fit)
            name = "words beside noise" + ", tuned" * tune
            table.row(name, f"{model.evaluate(test).accuracy:.1%}, fitted in {seconds:.1f} s")


def beside_columns(arrays, table):
    data, random = harness.load(arrays, "goemotions"), np.random.default_rng(0)
    vectors = np.vstack([data.train, data.test])
    stored, asked = slice(50_000), slice(50_000, None)
    others = {
        "three numbers and two categories": {
            **{f"x{at}": random.normal(size=len(vectors)) for at in range(3)},
            "kind": random.choice(list("abcd"), len(vectors)),
            "shop": random.choice([f"shop {n}" for n in range(30)], len(vectors)),
        },
        "five columns that seldom differ": {
            f"x{at}": np.where(random.random(len(vectors)) < 0.001, "rare", "usual")
            for at in range(5)
        },
    }
    with knnd.embedded() as client:
        alone = client.fit("alone", vectors[stored], k=10)
        for name, columns in others.items():
            rows, queries = (
                {n: c[part] for n, c in ({"e": vectors} | columns).items()}
                for part in (stored, asked)
            )
            mixed = client.fit("mixed", rows, k=10, replace=True)
            seconds, _ = race(
                {
                    "alone": lambda: alone.neighbors(vectors[asked]),
                    "mixed": functools.partial(mixed.neighbors, queries),
                }
            )
            ratio = seconds["mixed"] / seconds["alone"]
            table.row(f"a vector beside {name}", f"{ratio:.2f} of the time of the vector alone")


def main():
    parts = {"accuracy": accuracy, "fitting": fitting, "serving": serving, "noise": beside_noise}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="holds the banking77 files")
    parser.add_argument("arrays", type=Path, help="holds goemotions.npz")
    parser.add_argument("--only", choices=[*parts, "vectors"])
    arguments, table = parser.parse_args(), Table("Vectors and text", "what", "result")
    for name, part in parts.items():
        if arguments.only in (None, name):
            part(*split_table(arguments.tables, "banking77"), table)
    if arguments.only in (None, "vectors"):
        beside_columns(arguments.arrays, table)


if __name__ == "__main__":
    main()
