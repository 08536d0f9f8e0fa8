"""The public tables, split into training and test rows."""

import pandas as pd

_TARGETS = {"california-housing": "median_house_value", "diamonds": "price", "titanic": "Survived"}


def split_table(folder, name):
    """Training rows, test rows and the target's name.

    Without a split of its own, every fifth row tests.
    """
    parts = [folder / f"{name}-{part}.csv" for part in ("train", "test")]
    if name == "adult":
        names = [f"c{at}" for at in range(15)]
        train, test = (
            pd.read_csv(path, names=names, skipinitialspace=True).dropna() for path in parts
        )
        return train, test.assign(c14=test["c14"].str.rstrip(".")), "c14"
    if name == "banking77":
        return *map(pd.read_csv, parts), "category"
    whole = pd.read_csv(folder / f"{name}.csv")
    return whole[whole.index % 5 > 0], whole[whole.index % 5 == 0], _TARGETS[name]
