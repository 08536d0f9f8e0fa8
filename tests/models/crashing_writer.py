"""Writes to a directory until it is killed. `python crashing_writer.py DIRECTORY SEED`

Step n replaces the model, or overwrites a block of ids with rows that all hold n, or deletes a
block. Its number is printed once it is acknowledged. What the model must then hold follows from n.
"""

import sys

import numpy as np

import knnd

COLUMNS = 64


def step(number):
    random = np.random.default_rng(number)
    kind = "fit" if number == 0 else random.choice(["upsert", "delete", "fit"], p=[0.75, 0.2, 0.05])
    first, count = int(random.integers(3000)), int(random.choice([1, 20, 400, 3500]))
    return kind, np.arange(first, first + count)


def after(stored, number):
    kind, ids = step(number)
    gone = set(ids.tolist())
    kept = {} if kind == "fit" else {key: value for key, value in stored.items() if key not in gone}
    return kept | ({} if kind == "delete" else dict.fromkeys(ids.tolist(), number))


def points(ids, number):
    return (ids[:, None] * np.arange(COLUMNS) % 101 + number).astype(np.float32)


if __name__ == "__main__":
    client = knnd.embedded(sys.argv[1])
    for number in range(int(sys.argv[2]), int(sys.argv[2]) + 20_000):
        kind, ids = step(number)
        if kind == "fit":
            client.fit("m", points(ids, number), labels=[number] * len(ids), ids=ids, replace=True)
        elif kind == "upsert":
            client.model("m").upsert(points(ids, number), labels=[number] * len(ids), ids=ids)
        else:
            client.model("m").delete(ids)
        print(number, flush=True)
        if number % 11 == 0:
            client.model("m").compact()
