"""What `evaluate` says of where a model goes wrong, and what a long call shows meanwhile."""

import io
import sys
import time

import numpy as np
import pytest
from sklearn.datasets import make_classification, make_friedman1
from sklearn.neighbors import KNeighborsClassifier

from knnd._transport import progress
from knnd_server.insight import evaluation

X, Y = make_classification(900, 8, n_informative=5, n_classes=4, flip_y=0.1, random_state=0)
LABELS = np.array(list("abcd"))[Y]


def test_mistakes_are_real_and_the_worst_class_comes_first(either):
    model = either.fit("m", X[:600], labels=LABELS[:600], ids=np.arange(600) + 1000, k=1)
    report = model.evaluate(X[600:], labels=LABELS[600:])
    found, predicted = report.mistakes, model.predict(X[600:])
    assert found.ids is None and len(found.to_pandas()) == 12
    assert (found.labels == LABELS[600:][found.rows]).all()
    assert (found.predictions == predicted[found.rows]).all()
    assert (found.labels != found.predictions).all()
    assert found.labels[::3].tolist() == report.classes[report.recall.argsort()].tolist()
    assert (np.diff(found.confidences.reshape(4, 3)) <= 0).all()

    own = model.evaluate().mistakes
    left_out = KNeighborsClassifier(1).fit(X[:600], LABELS[:600]).predict(None)
    assert own.rows is None and (own.predictions == left_out[own.ids - 1000]).all()


def test_a_perfect_model_has_no_mistakes(either):
    model = either.fit("m", X + 100 * Y[:, None], labels=LABELS)
    assert len(model.evaluate().mistakes) == 0


def test_a_regression_gives_its_rows_and_the_coverage_of_its_own_intervals(either):
    points, targets = make_friedman1(1500, noise=1, random_state=0)
    model = either.fit("m", points[:1000], targets=targets[:1000])
    points, targets = points[1000:], targets[1000:] + np.where(points[1000:, 3] > 0.8, 9, 0)
    report, (low, high) = model.evaluate(points, targets=targets), model.predict_interval(points)
    assert np.array_equal(report.actual, targets)
    assert np.allclose(report.predicted, model.predict(points))
    covered = ((low <= targets) & (targets <= high))[report.predicted.argsort()]
    assert np.allclose(report.coverage, covered.reshape(5, -1).mean(axis=1))
    assert report.coverage[0] > 0.85 > report.coverage[-1]
    assert either.fit("few", points[:8], targets=targets[:8]).evaluate().coverage is None


def test_a_note_says_when_the_best_k_is_the_last_tried(client):
    model = client.fit("m", X, targets=np.random.default_rng(0).normal(size=len(X)))
    assert any("last one tried, 10" in note for note in model.evaluate(max_k=10).notes)
    smooth = client.fit("s", X, targets=X[:, 0])
    assert not any("last one" in note for note in smooth.evaluate().notes)


def test_gradient_boosting_is_a_baseline(client):
    report = client.fit("m", X, targets=np.sign(X[:, 0]) * 5).evaluate(baselines=True)
    scores = {each.name: each.score for each in report.baselines}
    assert scores["gradient boosting"] < scores["k-NN"] / 2


@pytest.mark.parametrize(
    ("terminal", "switch", "shown"), [(True, "", True), (True, "0", False), (False, "", False)]
)
def test_a_long_call_shows_progress_on_a_terminal(client, monkeypatch, terminal, switch, shown):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    def slowly(*arguments, evaluate=evaluation.evaluate):
        deadline = time.monotonic() + (30 if shown else 0.1)
        while not screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return evaluate(*arguments)

    model = client.fit("m", X, labels=Y)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(evaluation, "evaluate", slowly)
    monkeypatch.setenv("KNND_PROGRESS", switch)
    model.evaluate()
    assert ("knnd: evaluating 'm', " in screen.getvalue()) == shown
    assert screen.getvalue().endswith(" \r") == shown
