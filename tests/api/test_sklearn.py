import gc
import pickle

import numpy as np
import pytest
import sklearn.neighbors
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import knnd.sklearn
from knnd.settings import OPTIONS
from knnd.sklearn import KNeighborsClassifier, KNeighborsRegressor


@parametrize_with_checks([KNeighborsClassifier(), KNeighborsRegressor()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("name", "load"), [("KNeighborsClassifier", load_wine), ("KNeighborsRegressor", load_diabetes)]
)
def test_a_grid_search_over_a_pipeline_scores_as_scikit_learn_does(name, load):
    grid = {"n_neighbors": [1, 4, 9], "weights": ["uniform", "distance"], "p": [1, 2]}
    grid = {f"{name.lower()}__{key}": values for key, values in grid.items()}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), getattr(module, name)()), grid, cv=3)
        .fit(*load(return_X_y=True, as_frame=True))
        .cv_results_["mean_test_score"]
        for module in (knnd.sklearn, sklearn.neighbors)
    )
    np.testing.assert_allclose(ours, theirs, 1e-9)


def test_kneighbors_of_the_training_rows_leave_each_row_out():
    X, y = load_wine(return_X_y=True)
    ours, theirs = (
        m.KNeighborsClassifier(3).fit(X, y).kneighbors() for m in (knnd.sklearn, sklearn.neighbors)
    )
    np.testing.assert_allclose(ours, theirs, 1e-9)
    copies = KNeighborsClassifier(2).fit(np.ones((5, 1)), y[:5]).kneighbors(return_distance=False)
    assert copies.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]


def test_an_equal_vote_goes_to_the_first_class():
    assert KNeighborsClassifier(2).fit([[1], [5]], ["z", "a"]).predict([[0]]).tolist() == ["a"]


def test_a_model_on_a_server_lasts_as_long_as_its_estimator(server, remote):
    X, y = load_wine(return_X_y=True)
    estimator = KNeighborsClassifier(address=server.address).fit(X, y)
    expected, saved = estimator.predict(X), pickle.dumps(estimator)
    assert len(remote.models()) == 1
    del estimator
    gc.collect()
    assert remote.models() == []
    assert np.array_equal(pickle.loads(saved).predict(X), expected)


POWERS = [1, 1.5, 2, 3, np.inf]
NAMES = sorted({*knnd.sklearn._METRICS, *OPTIONS["metric"].expected[7:].split(", ")})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("metric", "p"), [("minkowski", p) for p in POWERS] + [(name, 3) for name in NAMES]
)
def test_each_metric_gives_scikit_learns_neighbours_in_its_units(metric, p, dtype):
    random = np.random.default_rng(0)
    both = random.normal(0, 3, (440, 2 if metric == "haversine" else 7)).astype(dtype)
    both = both.round() if metric == "hamming" else both
    X, Q, y = both[:400], both[400:], random.normal(size=400)
    options = {"metric": metric, "p": p, "weights": "distance"}
    ours = pickle.loads(pickle.dumps(KNeighborsRegressor(**options).fit(X, y)))
    theirs = sklearn.neighbors.KNeighborsRegressor(**options).fit(X.astype(float), y)
    for asked, exact in ((Q, Q.astype(float)), (None, None)):
        (distances, rows), expected = ours.kneighbors(asked), theirs.kneighbors(exact)
        np.testing.assert_allclose(distances, expected[0], 1e-9)
        assert metric == "hamming" or np.array_equal(rows, expected[1])  # which has many ties
    if metric != "hamming":
        np.testing.assert_allclose(ours.predict(Q), theirs.predict(Q.astype(float)), 1e-8)


def test_a_power_and_radians_decide_the_nearest():
    cubic = KNeighborsClassifier(1, p=3).fit([[3, 0], [2.2, 2.2]], ["a", "b"])
    assert cubic.predict([[0, 0]]).tolist() == ["b"]
    assert cubic.kneighbors([[0, 0]])[0] == pytest.approx(2.772, abs=1e-3)
    places = KNeighborsClassifier(1, metric="haversine").fit(np.radians([[63, 0], [60, 5]]), [1, 2])
    assert places.predict(np.radians([[60, 0]])).tolist() == [2]
    assert places.kneighbors(np.radians([[60, 0]]))[0] == pytest.approx(0.04362, abs=1e-5)
