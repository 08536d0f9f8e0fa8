import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import load_digits, make_classification
from sklearn.neighbors import KernelDensity

import knnd
import oracle

RANDOM = np.random.default_rng(0)
X, Y = make_classification(7000, 8, n_informative=5, n_classes=4, flip_y=0.02, random_state=0)
TRAIN, TEST = slice(0, 4000), slice(4000, None)
TARGET = X[:, 0] * 3 + RANDOM.normal(size=7000) * (0.2 + np.abs(X[:, 1]))


@pytest.mark.parametrize(
    ("method", "answer"),
    [("histogram", 0.25), ("naive", 0.5), ("gaussian", 0.2603862408), ("knn", 0.7142857143)],
)
def test_textbook_densities(either, method, answer):
    model = either.fit("m", [[0], [1], [1.25], [4]])
    assert model.density([[0.9]], method, 1.0, k=2).item() == pytest.approx(answer, abs=1e-10)


def test_gaussian_density_equals_scikit_learns_across_writes(client):
    model = client.fit("m", X[:900])
    model.upsert(X[900:1000])
    model.delete(range(100))
    expected = (
        KernelDensity(bandwidth=0.7, breadth_first=False)
        .fit(X[100:1000])
        .score_samples(X[1000:1100])
    )
    np.testing.assert_allclose(model.density(X[1000:1100], bandwidth=0.7), np.exp(expected), 1e-6)


def test_log_density_holds_in_many_dimensions_and_the_default_bandwidth_integrates_to_one(client):
    points = RANDOM.normal(size=(51, 2000))
    logs = (
        np.logaddexp.reduce(-0.5 * oracle.distances(points[1:], points[:1])[0] ** 2)
        - np.log(50)
        - 1000 * np.log(2 * np.pi)
    )
    assert client.fit("m", points[1:]).density(
        points[:1], bandwidth=1, log=True
    ).item() == pytest.approx(logs, 1e-12)
    model, grid = client.fit("n", X[:500, :1]), np.arange(-15, 15, 0.002)[:, None]
    for method in ("gaussian", "naive", "histogram"):
        assert model.density(grid, method).sum() * 0.002 == pytest.approx(1, abs=0.005)
    with pytest.raises(knnd.InvalidInput, match="dense columns of numbers"):
        client.fit("t", ["some text"]).density(["text"])


def test_radius_search_is_bounded(either):
    true = oracle.distances(X[TRAIN], X[4000:5500])
    found = either.fit("m", X[TRAIN], labels=Y[TRAIN]).within(X[4000:5500], 3.0, limit=300)
    for near, distances in zip(found, true, strict=True):
        inside = distances.argsort(kind="stable")[: (distances <= 3).sum()]
        assert near.ids.tolist() == inside[:300].tolist() and near.truncated == (len(inside) > 300)
        assert near.labels.tolist() == Y[near.ids].tolist()
    assert {near.truncated for near in found} == {True, False}


def test_leave_one_out_equals_refitting_without_each_point(either):
    points, labels = X[:80], Y[:80]
    report = either.fit("m", points, labels=labels, k=4, weights="distance").evaluate()
    true = oracle.distances(points, points) + np.diag([np.inf] * 80)
    for row, weights in enumerate(report.weightings):
        errors = [np.mean(oracle.classify(true, labels, k, weights) != labels) for k in report.ks]
        np.testing.assert_allclose(report.errors[row], errors)
    predicted = oracle.classify(true, labels, 4, "distance")
    assert report.ks.tolist() == list(range(1, 31)) and report.accuracy == np.mean(
        predicted == labels
    )
    assert np.array_equal(report.confusion, metrics.confusion_matrix(labels, predicted))
    np.testing.assert_allclose(
        [report.precision, report.recall],
        metrics.precision_recall_fscore_support(labels, predicted, average=None)[:2],
    )


def test_copies_are_left_out_together_but_discrete_repeats_are_not(client):
    once = client.fit("a", X[:500], labels=Y[:500], k=1).evaluate()
    twice = client.fit("b", np.tile(X[:500], (2, 1)), labels=np.tile(Y[:500], 2), k=1).evaluate()
    assert twice.accuracy == once.accuracy < 0.9 and (once.duplicates, twice.duplicates) == (
        0,
        1000,
    )
    cells = np.arange(200) % 4
    assert client.fit("c", cells[:, None], labels=cells % 2).evaluate().accuracy == 1


def test_evaluating_given_rows(either):
    model = either.fit("r", X[:500], targets=TARGET[:500])
    report, predicted = model.evaluate(X[TEST], targets=TARGET[TEST]), model.predict(X[TEST])
    scores = (metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
    assert [report.rmse, report.mae, report.r2] == pytest.approx(
        [score(TARGET[TEST], predicted) for score in scores]
    )
    report = either.fit("c", [[0], [1]], labels=["a", "b"], k=1).evaluate(
        [[0], [1]], labels=["a", "new"]
    )
    assert report.unseen_labels.tolist() == ["new"] and report.accuracy == 0.5


def test_lost_contrast_is_noted(client):
    notes = [
        client.fit(f"m{d}", RANDOM.random((300, d)), labels=Y[:300]).evaluate().notes
        for d in (3, 500)
    ]
    assert [any("contrast" in note for note in each) for each in notes] == [False, True]


def test_baselines_show_when_another_learner_suits_the_data(client):
    report = client.fit("r", X[:300], targets=X[:300] @ np.arange(8)).evaluate(baselines=True)
    assert min(report.baselines, key=lambda each: each.score).name == "linear regression"
    texts = [f"word{label} filler{n % 7}" for n, label in enumerate(Y[:200])]
    scores = {
        b.name: b.score
        for b in client.fit("t", texts, labels=Y[:200]).evaluate(baselines=True).baselines
    }
    assert len(scores) == 7 and scores["decision tree"] == 1


def test_tuning_finds_the_column_that_matters_and_keeps_what_is_named(tmp_path):
    table = {"signal": X[:1500, 0]} | {f"noise{n}": RANDOM.normal(size=1500) for n in range(3)}
    with knnd.embedded(tmp_path) as client:
        info = client.fit("m", table, targets=np.sin(X[:1500, 0]), tune=True).info()
        before = client.model("m").predict(table)
        named = client.fit(
            "n", X[:300], labels=Y[:300], tune=True, k=2, weights="uniform", metric="euclidean"
        ).info()
    signal, *noise = (column.weight for column in info.columns)
    assert (
        signal > 10 * max(noise)
        and info.tuning.after < info.tuning.before / 3
        and info.tuning.rows == 300
    )
    assert (named.k, named.weights, named.metric) == (2, "uniform", "euclidean")
    with knnd.embedded(tmp_path) as client:
        assert np.array_equal(client.model("m").predict(table), before)


def test_balanced_class_weights_give_a_rare_class_its_say(client):
    points, labels = [[0], [1], [2], *[[9]] * 7], ["common", "common", "rare", *["common"] * 7]
    model = client.fit("m", points, labels=labels, k=3, class_weights="balanced")
    assert model.predict([[0]]).item() == "rare" and model.predict_proba([[0]])[0] == pytest.approx(
        [2 / 11, 9 / 11]
    )


@pytest.mark.parametrize("copies", [1, 2])
def test_sets_cover(either, copies):
    model = either.fit("m", np.tile(X[TRAIN], (copies, 1)), labels=np.tile(Y[TRAIN], copies))
    sets = model.predict_set(X[TEST], coverage=0.95)
    assert np.mean(
        [label in each for label, each in zip(Y[TEST], sets, strict=True)]
    ) == pytest.approx(0.95, abs=0.02)
    assert all(label in each for label, each in zip(model.predict(X[TEST]), sets, strict=True))
    assert np.mean(list(map(len, sets))) < 2.2


def test_intervals_cover_and_widen_with_the_noise(either):
    low, high = either.fit("m", X[TRAIN, :2], targets=TARGET[TRAIN]).predict_interval(
        X[TEST, :2], 0.9
    )
    noisy = np.abs(X[TEST, 1]) > 1
    for part in (noisy, ~noisy):
        assert ((low <= TARGET[TEST]) & (TARGET[TEST] <= high))[part].mean() == pytest.approx(
            0.9, abs=0.05
        )
    assert (high - low)[noisy].mean() > 2 * (high - low)[~noisy].mean()


def test_a_coverage_that_the_data_cannot_support_is_refused(client):
    with pytest.raises(knnd.InvalidInput, match="at least 99 calibration rows, and there are 40"):
        client.fit("a", X[:40], targets=TARGET[:40]).predict_interval(X[:1], 0.99)
    with pytest.raises(knnd.InvalidInput, match="supports a coverage of up to"):
        client.fit("b", X[:900], labels=np.arange(900) % 300).predict_set(X[:1], 0.9)


def test_calibration_follows_held_out_rows_and_writes_across_restarts(tmp_path):
    harder = TARGET + RANDOM.normal(0, 6, 7000)

    def covered(model):
        low, high = model.predict_interval(X[5500:])
        return ((low <= harder[5500:]) & (harder[5500:] <= high)).mean()

    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", X[TRAIN], targets=TARGET[TRAIN])
        assert covered(model) < 0.7
        model.calibrate(X[4000:5500], targets=harder[4000:5500])
    with knnd.embedded(tmp_path) as client:
        model = client.model("m")
        assert covered(model) == pytest.approx(0.9, abs=0.03)
        model.calibrate(None)
        assert covered(model) < 0.7
        model.upsert(X[TRAIN], targets=harder[TRAIN], ids=np.arange(4000))
        assert covered(model) == pytest.approx(0.9, abs=0.03)


def test_novelty_is_uniform_on_like_rows_and_small_on_strange_ones(either):
    model = either.fit("m", X[TRAIN])
    assert (model.novelty(X[TEST]) <= 0.1).mean() == pytest.approx(0.1, abs=0.02)
    assert (model.novelty(X[:5] + 20) == 1 / 4001).all()


def test_suspects_and_condensing(either):
    points, labels = load_digits(return_X_y=True)
    wrong = np.arange(0, 1500, 10)
    given = labels[:1500].copy()
    given[wrong] = (given[wrong] + RANDOM.integers(1, 10, 150)) % 10
    model = either.fit("m", points[:1500], labels=given)
    found = model.suspects()
    assert np.isin(wrong, found.ids).mean() >= 0.95 and len(found) < 190
    assert (np.diff(found.shares) >= 0).all() and (
        found.suggested == labels[found.ids]
    ).mean() > 0.85
    small = model.condense("small")
    assert small.condensation.rows_kept == small.info().count < 250
    assert small.condensation.accuracy_after > small.condensation.accuracy_before - 0.06
    assert (small.predict(points[1500:]) == labels[1500:]).mean() > 0.9
