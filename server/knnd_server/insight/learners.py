"""Fits other learners, as a program that reads a `Split` and prints their scores.

They cannot be stopped once started, except by ending their process.
"""

import json
import os
import pickle
import sys
import threading
import time
import warnings
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import compose, ensemble, linear_model, multioutput, naive_bayes, svm, tree
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from knnd.values import Array
from knnd_server.insight.split import HISTOGRAMS_MB, SVM_CACHE_MB, TREES, Split


class _Forest:
    """A random forest that holds only a few of its trees at a time."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def fit(self, train: Any, answers: Array) -> "_Forest":
        self._data = train, answers
        return self

    def predict(self, test: Any) -> Array:
        split, seeds, total = self._split, np.random.RandomState(0), np.zeros(())
        kind = ensemble.RandomForestClassifier if split.classes else ensemble.RandomForestRegressor
        for first in range(0, TREES, split.trees_at_once):
            count = min(split.trees_at_once, TREES - first)
            trees = kind(count, n_jobs=split.threads, random_state=seeds).fit(*self._data)
            total = total + count * (trees.predict_proba if split.classes else trees.predict)(test)
            del trees
        return np.asarray(total.argmax(axis=1) if split.classes else total / TREES)


def _boosting(split: Split) -> dict[str, Any]:
    if not split.is_boosted:
        return {}
    try:
        import lightgbm
    except OSError:  # it needs the system's OpenMP library
        return {}
    kind = lightgbm.LGBMClassifier if split.classes else lightgbm.LGBMRegressor
    learner: Any = kind(n_jobs=split.threads, histogram_pool_size=HISTOGRAMS_MB, verbosity=-1)
    several = split.answers.ndim > 1
    return {"gradient boosting": multioutput.MultiOutputRegressor(learner) if several else learner}


def _learners(split: Split) -> dict[str, Any]:
    sparse = scipy.sparse.issparse(split.train)

    def scaled(learner: Any) -> Any:
        return learner if sparse else make_pipeline(StandardScaler(), learner)

    if split.classes:
        return {
            "naive Bayes": naive_bayes.BernoulliNB(alpha=0.1)
            if sparse
            else naive_bayes.GaussianNB(),
            "logistic regression": scaled(linear_model.LogisticRegression(max_iter=300)),
            "decision tree": tree.DecisionTreeClassifier(random_state=0),
            "random forest": _Forest(split),
            **_boosting(split),
            "SVM": scaled(svm.SVC(cache_size=SVM_CACHE_MB)),
        }
    vectors = svm.SVR(cache_size=SVM_CACHE_MB)
    if split.answers.ndim > 1:
        vectors = multioutput.MultiOutputRegressor(vectors)
    return {
        "linear regression": scaled(linear_model.Ridge()),
        "decision tree": tree.DecisionTreeRegressor(random_state=0),
        "random forest": _Forest(split),
        **_boosting(split),
        "SVM": compose.TransformedTargetRegressor(scaled(vectors), transformer=StandardScaler()),
    }


def _end_with_the_parent() -> None:
    """It keeps standard input open for as long as it waits."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    split = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    learners, scores = _learners(split), []
    warnings.simplefilter("ignore")  # of convergence; these are only yardsticks
    for name in list(learners):
        start = time.perf_counter()
        predicted = learners.pop(name).fit(split.train, split.answers).predict(split.test)
        scores.append((name, split.score(predicted), time.perf_counter() - start))
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
