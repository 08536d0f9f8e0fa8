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
