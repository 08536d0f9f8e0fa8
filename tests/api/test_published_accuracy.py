"""Figures that others have published. KNND_TEST_DATA names a folder with the .npz files."""

import os
from pathlib import Path

import numpy as np
import pytest

from knnd.sklearn import KNeighborsClassifier


def load(name):
    path = Path(os.environ.get("KNND_TEST_DATA", ""), f"{name}.npz")
    if not path.exists():
        pytest.skip(f"KNND_TEST_DATA has no {path.name}")
    return np.load(path)


@pytest.mark.parametrize("index", ["scan", "kdtree", "faiss-flat", "torch"])
def test_optdigits_matches_its_authors_table(client, index):
    data = load("optdigits")
    model = client.fit("digits", data["train"], labels=data["train_labels"], index=index)
    predicted = [
        model.classes[model.predict_proba(data["test"], k=k).argmax(1)] for k in range(1, 12)
    ]
    found = " ".join(f"{100 * (each == data['test_labels']).mean():.2f}" for each in predicted)
    assert found == "98.00 97.38 97.83 97.61 97.89 97.77 97.66 97.66 97.72 97.55 97.89"


def test_fashion_mnist_matches_scikit_learn():
    data = load("fashion-mnist")
    estimator = KNeighborsClassifier(5).fit(data["train"], data["train_labels"])
    assert estimator.score(data["test"], data["test_labels"]) == pytest.approx(0.8554, abs=1e-9)
