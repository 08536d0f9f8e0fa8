"""k-NN beside scikit-learn's other learners, all on one split."""

import time
import warnings
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import compose, ensemble, linear_model, multioutput, naive_bayes, svm, tree
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from knnd.errors import InvalidInput
from knnd.messages import Baseline
from knnd.values import Array, Rows
from knnd_server.insight import validation
from knnd_server.models.tasks import CLASSIFICATION
from knnd_server.models.version import Version
from knnd_server.search import POOL, Points, PointSet, SparsePoints

_MOST_TRAINING, _MOST_TESTED = 10_000, 5000  # an SVM's time grows with the square of the rows


def _matrices(train: PointSet, test: PointSet) -> tuple[Any, Any]:
    """As the model sees them, with categories one-hot."""
    if isinstance(train, Points) and isinstance(test, Points):
        return train.as_vectors().coordinates(), test.as_vectors().coordinates()
    assert isinstance(train, SparsePoints) and isinstance(test, SparsePoints)
    both = SparsePoints.join([train, test]).values
    used, columns = np.unique(both.columns, return_inverse=True)
    arrays = both.values, columns.astype(np.int32), both.offsets.astype(np.int32)
    matrix = scipy.sparse.csr_matrix(arrays, (len(both), max(len(used), 1)))
    return matrix[: len(train)], matrix[len(train) :]


def _learners(classifying: bool, sparse: bool, outputs: bool) -> dict[str, Any]:
    def scaled(learner: Any) -> Any:
        return learner if sparse else make_pipeline(StandardScaler(), learner)

    forest = {"n_jobs": POOL.size, "random_state": 0}
    if classifying:
        return {
            "naive Bayes": naive_bayes.BernoulliNB(alpha=0.1)
            if sparse
            else naive_bayes.GaussianNB(),
            "logistic regression": scaled(linear_model.LogisticRegression(max_iter=300)),
            "decision tree": tree.DecisionTreeClassifier(random_state=0),
            "random forest": ensemble.RandomForestClassifier(**forest),
            "SVM": scaled(svm.SVC()),
        }
    vectors = multioutput.MultiOutputRegressor(svm.SVR()) if outputs else svm.SVR()
    return {
        "linear regression": scaled(linear_model.Ridge()),
        "decision tree": tree.DecisionTreeRegressor(random_state=0),
        "random forest": ensemble.RandomForestRegressor(**forest),
        "SVM": compose.TransformedTargetRegressor(scaled(vectors), transformer=StandardScaler()),
    }


def compare(version: Version, given: Rows | None) -> tuple[tuple[Baseline, ...], str]:
    """Each learner's accuracy or RMSE, and a note on the split."""
    live, settings = version.live_rows(), version.schema.settings
    if given is None:
        tested = validation.sample_of(live, min(len(live) // 5, _MOST_TESTED))
        given, live = version.read(tested), np.setdiff1d(live, tested)
    given = given[validation.sample_of(np.arange(len(given)), _MOST_TESTED)]
    if len(given) == 0 or len(live) < 4:
        raise InvalidInput("baselines need at least 5 rows")
    start = time.perf_counter()
    small = version.subset(validation.sample_of(live, _MOST_TRAINING))
    trial = validation.held_out(small, given, settings.k)
    classifying = version.schema.task is CLASSIFICATION

    def scored(name: str, predicted: Array) -> Baseline:
        assert trial.truth is not None
        misses = predicted.reshape(trial.truth.shape) - trial.truth
        score = (misses == 0).mean() if classifying else np.sqrt((misses**2).mean())
        return Baseline(name, float(score), time.perf_counter() - start)

    results = [scored("k-NN", trial.near.predict(settings.weights))]
    points, answers = small.parts[0].segment.points, small.answers(small.live_rows())
    if classifying and len(small.classes.values) < 2:
        raise InvalidInput("baselines need at least two classes")
    train, test = _matrices(points, version.schema.encoding.encode(given.points, 0))
    for name, learner in _learners(
        classifying, isinstance(points, SparsePoints), answers.ndim > 1
    ).items():
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):  # of convergence; these are only yardsticks
            results.append(scored(name, learner.fit(train, answers).predict(test)))
    return tuple(
        results
    ), f"The baselines were all fitted on {len(points):,} rows and tested on {len(given):,}."
