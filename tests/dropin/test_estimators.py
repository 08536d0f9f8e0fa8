import gc
import inspect
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.neighbors
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import awkward
import knnd.sklearn
import oracle
from knnd._options.metrics import METRICS
from knnd.sklearn import KNeighborsClassifier, KNeighborsRegressor

BOTH = knnd.sklearn, sklearn.neighbors
ESTIMATORS = [n for n in knnd.sklearn.__all__ if hasattr(getattr(knnd.sklearn, n), "_knnd")]


def test_every_name_and_parameter_of_scikit_learns_is_there():
    assert sorted(knnd.sklearn.__all__) == sorted(sklearn.neighbors.__all__)
    assert len(ESTIMATORS) == 8
    for name in ESTIMATORS:
        ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in BOTH)
        ours, theirs = ({p.name: (p.kind, p.default) for p in each} for each in (ours, theirs))
        assert ours.items() >= theirs.items()
        assert ours.keys() - theirs.keys() == {"recall", "address", "device"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_check_estimator(name):
    check_estimator(getattr(knnd.sklearn, name)())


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
NAMES = sorted({"l1", "l2", "cityblock", "infinity", *METRICS})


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
    assert ours._knnd is not None
    for asked, exact in ((Q, Q.astype(float)), (None, None)):
        (distances, rows), expected = ours.kneighbors(asked), theirs.kneighbors(exact)
        # Between float32 rows, cosine distances are float32.
        np.testing.assert_allclose(distances, expected[0].astype(distances.dtype), 1e-9)
        assert metric == "hamming" or np.array_equal(rows, expected[1])  # which has many ties
    if metric != "hamming":
        np.testing.assert_allclose(*(e.predict(Q.astype(float)) for e in (ours, theirs)), 1e-8)


def test_a_power_and_radians_decide_the_nearest():
    cubic = KNeighborsClassifier(1, p=3).fit([[3, 0], [2.2, 2.2]], ["a", "b"])
    assert cubic.predict([[0, 0]]).tolist() == ["b"]
    assert cubic.kneighbors([[0, 0]])[0] == pytest.approx(2.772, abs=1e-3)
    places = KNeighborsClassifier(1, metric="haversine").fit(np.radians([[63, 0], [60, 5]]), [1, 2])
    assert places.predict(np.radians([[60, 0]])).tolist() == [2]
    assert places.kneighbors(np.radians([[60, 0]]))[0] == pytest.approx(0.04362, abs=1e-5)


RANDOM = np.random.default_rng(0)
X, Q = RANDOM.normal(size=(300, 20)), RANDOM.normal(size=(30, 20))


def assert_same(ours, theirs):
    """In type, dtype, shape, order and value, through tuples and arrays of arrays."""
    assert type(ours) is type(theirs)
    if scipy.sparse.issparse(ours):
        assert_same(*((g.data, g.indices, g.indptr) for g in (ours, theirs)))
    elif isinstance(ours, tuple | list) or ours.dtype == object:
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6, strict=True)


@pytest.mark.parametrize("form", [np.float32, np.float64, scipy.sparse.csr_array])
@pytest.mark.parametrize(("metric", "radius"), [("l2", 5), ("cosine", 0.7), ("manhattan", 18)])
def test_results_have_scikit_learns_types_and_order(form, metric, radius):
    ours, theirs = (m.NearestNeighbors(metric=metric, radius=radius).fit(form(X)) for m in BOTH)
    for asked in (None, form(Q), form(X), Q, scipy.sparse.csr_array(Q)):
        for call in (
            lambda e, rows: e.kneighbors(rows),
            lambda e, rows: e.kneighbors_graph(rows, 3, "distance"),
            lambda e, rows: e.radius_neighbors(rows),
            lambda e, rows: e.radius_neighbors(rows, return_distance=False),
            lambda e, rows: e.radius_neighbors_graph(rows, mode="distance", sort_results=True),
        ):
            assert_same(call(ours, asked), call(theirs, asked))


@pytest.mark.parametrize(("metric", "radius"), [("haversine", 0.4), ("hamming", 0.5)])
def test_a_radius_is_in_scikit_learns_units(metric, radius):
    rows = X[:, :2] if metric == "haversine" else X[:, :6].round()
    ours, theirs = (m.radius_neighbors_graph(rows, radius, metric=metric) for m in BOTH)
    assert ours.nnz > 1000 and (ours != theirs).nnz == 0


def test_a_radius_list_is_never_cut_short():
    fitted = knnd.sklearn.NearestNeighbors(radius=np.inf).fit(RANDOM.normal(size=(120_000, 2)))
    (found,) = fitted.radius_neighbors([[0.0, 0.0]], return_distance=False)
    assert np.array_equal(np.sort(found), np.arange(120_000))


def test_a_radius_for_each_row():
    radii = np.linspace(0, 1, 30)
    ours, theirs = (
        m.NearestNeighbors().fit(X[:, :3]).radius_neighbors(Q[:, :3], radii) for m in BOTH
    )
    assert_same(ours, theirs)


def test_the_training_rows_as_queries_get_what_any_query_would():
    rows = RANDOM.integers(0, 6, (200, 2)).astype(float)  # with more copies than k, and with fewer
    distances, found = knnd.sklearn.NearestNeighbors().fit(rows).kneighbors(rows.copy())
    oracle.assert_neighbors(found, distances, oracle.distances(rows, rows), 5)


def test_what_knnd_cannot_measure_is_left_to_scikit_learn():
    blank = np.vstack([np.zeros(20), X])
    for train, asked in ((blank, Q), (X, blank[:3])):
        assert_same(
            *(m.NearestNeighbors(metric="cosine").fit(train).kneighbors(asked) for m in BOTH)
        )
    for module in BOTH:
        with pytest.raises(ValueError, match="Input X contains NaN"):
            module.NearestNeighbors().fit(X).kneighbors(Q * np.nan)


def test_mistakes_in_knnds_own_parameters_are_not_passed_over():
    with pytest.raises(ValueError, match="device must be"):
        KNeighborsRegressor(device="gpu").fit(X, X[:, 0])
    with pytest.raises(ValueError, match="cannot serve the manhattan metric"):
        KNeighborsRegressor(algorithm="faiss-ivf", p=1).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="'recall' parameter"):
        KNeighborsRegressor(recall=95).fit(X, X[:, 0])


@pytest.mark.parametrize("options", [{}, {"algorithm": "kdtree"}, {"metric": math.dist}])
def test_adaptive_weights(options):
    true, labels = oracle.distances(X, Q), RANDOM.integers(3, size=300)
    voter = KNeighborsClassifier(9, weights="adaptive", **options).fit(X, labels)
    assert voter.predict(Q).tolist() == oracle.classify(true, labels, 9, "adaptive")
    mean = clone(KNeighborsRegressor(9, weights="adaptive", **options)).fit(X, X[:, 0]).predict(Q)
    np.testing.assert_allclose(mean, oracle.regress(true, X[:, 0], 9, "adaptive"))


def test_recall_reaches_the_model_and_spares_radius_search():
    rows = awkward.decaying(RANDOM, 4000, 64).astype(np.float32)
    fitted = knnd.sklearn.NearestNeighbors(recall=0.8, algorithm="scan").fit(rows)
    assert fitted._knnd.model().info().settings.recall == 0.8
    true = oracle.distances(rows, rows[:200])
    assert oracle.recall(fitted.kneighbors(rows)[0][:200], true) > 0.77
    radius = np.quantile(true, 0.01)
    found = fitted.radius_neighbors(rows[:200], radius, return_distance=False)
    assert [row.tolist() for row in found] == [np.flatnonzero(d <= radius).tolist() for d in true]


def test_recall_is_read_at_each_search_and_1_is_exact_on_any_index():
    points, asked = np.split(np.random.default_rng(0).normal(size=(4090, 32)), [4000])
    exact = sklearn.neighbors.NearestNeighbors().fit(points).kneighbors(asked)[1]
    made = knnd.sklearn.NearestNeighbors(algorithm="faiss-hnsw", recall=0.6).fit(points)
    assert not np.array_equal(made.kneighbors(asked)[1], exact)
    assert np.array_equal(made.set_params(recall=1.0).kneighbors(asked)[1], exact)


def test_an_estimator_uploads_its_model_again(server, remote):
    made = knnd.sklearn.NearestNeighbors(n_neighbors=1, address=server.address).fit([[0], [5]])
    remote.drop(remote.models()[0].name)
    assert made.kneighbors([[4]])[1] == 1
