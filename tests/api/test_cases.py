"""Cases with known answers, through the public client, on every exact index."""

import math

import numpy as np
import pytest

import awkward
import knnd
import oracle

FILLER = 600


@pytest.fixture(params=["scan", "kdtree", "faiss-flat", "torch"])
def index(request):
    return request.param


@pytest.fixture(params=["alone", "among others"])
def fit(request, client, index):
    """Fits a case. Far-off filler follows it, since a tiny model is searched with no index."""

    def fitted(points, labels=None, targets=None, **options):
        points = np.asarray(points)
        points = points[:, None] if points.ndim == 1 else points
        if request.param == "among others":
            reach = 50 * (1 + np.ptp(points.astype(float)))
            far = points[0] + reach * (
                1 + np.random.default_rng(0).random((FILLER, points.shape[1]))
            )
            points = np.vstack([points, far.astype(np.result_type(points.dtype, np.float32))])
            labels = labels and labels + labels[:1] * FILLER
            targets = targets and targets + [0] * FILLER
        return client.fit("case", points, labels=labels, targets=targets, index=index, **options)

    return fitted


def test_fruit(fit):
    model = fit([(150, 7), (170, 6), (120, 10)], ["apple", "orange", "lemon"], k=1)
    assert (
        model.predict([[160, 8]]).tolist() == model.predict([[160, 8]], k=3).tolist() == ["apple"]
    )
    found = model.neighbors([[160, 8]], k=3)
    assert found.distances.tolist() == [[math.sqrt(101), math.sqrt(104), math.sqrt(1604)]]
    assert found.labels.tolist() == [["apple", "orange", "lemon"]]


def test_two_clear_classes(fit):
    ones = [(3.5, 10.5), (5, 10), (7.5, 9), (8, 11), (9.4, 9.6), (10.3, 10.8)]
    zeros = [(6, -1), (7, -2), (8.5, -1.5), (8.5, -3), (10, -0.7)]
    assert fit(ones + zeros, [1] * 6 + [0] * 5, k=3).predict([(3, 7), (8, 1)]).tolist() == [1, 0]


def test_k_changes_the_vote(fit):
    points = [(3, 3), (4, 3), (4, 10), (3, 6), (5, 10), (3, -1), (3, -5), (4, -5), (5, -10)]
    model = fit(points, [1] * 5 + [0] * 4, k=3)
    assert model.predict([(4, 9), (4, 0)]).tolist() == [1, 1]
    assert model.predict([(4, 0)], k=4).tolist() == [0]


@pytest.mark.parametrize(
    ("points", "targets", "options", "query", "answer"),
    [
        ([1, 2, 3, 50], [1.2, 1.8, 2.1, 9], {"k": 3}, 2, 1.7),
        ([0, 0, 4], [10, 20, 99], {"k": 3, "weights": "distance"}, 0, 15),
        ([1, 2], [0, 30], {"k": 2, "weights": "distance"}, 0, 10),
        ([-1, 1], [10, 20], {"k": 1, "weights": "adaptive"}, 0, 10),
        ([-1, 1], [10, 20], {"k": 2, "weights": "adaptive"}, 0, 15),
    ],
)
def test_means(fit, points, targets, options, query, answer):
    assert fit(points, targets=targets, **options).predict([[query]]) == pytest.approx(
        [answer], 1e-15
    )


def test_an_equal_vote_goes_to_the_nearest_member(fit):
    assert fit([1, 5], ["z", "a"], k=2).predict([[0]]).tolist() == ["z"]


def test_an_equal_distance_goes_to_the_first_stored(fit):
    assert fit([-1, 1], ["a", "b"], k=1).predict([[0]]).tolist() == ["a"]


def test_fewer_points_than_k(client, index):
    model = client.fit("m", [[0], [1]], labels=["a", "b"], k=5, index=index)
    assert model.neighbors([[0]]).ids.tolist() == [[0, 1]]
    assert model.predict_proba([[0]]).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("repeats", [1, 2000])
def test_float32_far_from_the_origin(fit, repeats):
    points = np.zeros((3, 128), np.float32)
    points[:, :2] = [(100003, 100004), (100001, 100000), (100000, 100000)]
    found = fit(points).neighbors(np.repeat(points[2:], repeats, axis=0), k=3)
    assert (found.ids == [2, 1, 0]).all() and (found.distances == [0, 1, 5]).all()


def test_float64_is_not_narrowed(fit):
    found = fit([1.7e9 + 3, 1.7e9 + 1, 0]).neighbors([[1.7e9]], k=2)
    assert (found.ids.tolist(), found.distances.tolist()) == ([[1, 0]], [[1, 3]])


def test_huge_float32_does_not_overflow(fit):
    points = np.array([(1e33, 1), (1e33, 0.25), (0, 0)], np.float32)
    found = fit(points).neighbors(np.array([(1e33, 0.5)], np.float32), k=1)
    assert (found.ids.item(), found.distances.item()) == (1, 0.25)


def test_bytes_do_not_wrap(client, index):
    points = np.array([(0, 0), (255, 255)] + [(0, 0)] * FILLER, np.uint8)
    found = client.fit("m", points, index=index).neighbors(np.array([(250, 250)], np.uint8), k=1)
    assert (found.ids.item(), found.distances.item()) == (1, math.sqrt(50))


@pytest.mark.parametrize("kind", ["two clusters", "one wide column", "extreme codes"])
def test_hard_geometry(client, index, kind):
    random = np.random.default_rng(0)
    both = random.normal(size=(2100, 128))
    if kind == "two clusters":
        both[::2] += 1e6
    elif kind == "one wide column":
        both[:, 5] *= 1e6
    else:
        both = awkward.extreme_codes(random, 2100, 128)
    found = client.fit("m", both[:2000], index=index).neighbors(both[1950:], k=7)
    oracle.assert_neighbors(
        found.ids, found.distances, oracle.distances(both[:2000], both[1950:]), 7
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cosine_is_zero_from_a_point_to_itself(client, index, dtype):
    points = np.random.default_rng(0).normal(size=(700, 37)).astype(dtype)
    found = client.fit("m", points, metric="cosine", index=index).neighbors(points, k=2)
    assert (found.ids[:, 0] == np.arange(700)).all() and (found.distances[:, 0] == 0).all()
    assert (found.distances[:, 1] > 0).all()


def test_a_reply_of_50_mb_arrives_whole(remote):
    points = np.arange(2000.0)[:, None]
    found = remote.fit("m", points).neighbors(np.zeros((1700, 1)), k=2000)
    assert found.ids.nbytes + found.distances.nbytes > 50e6
    assert (found.ids == np.arange(2000)).all() and (found.distances == points.T).all()


GOOD = [[1.0, 2.0], [3.0, 4.0]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"X": [[1, 2], [3, math.nan]]}, "NaN at row 1, column 1"),
        ({"X": [[math.inf, 2], [3, 4]]}, "infinity at row 0, column 0"),
        ({"X": [[1, 2], [None, 4]]}, "NaN at row 1, column 0"),
        ({"X": [[1e305, 2], [3, 4]]}, "within"),
        ({"X": [[1, 2], [0, 0]], "metric": "cosine"}, "row 1 is a zero vector"),
        ({"X": np.array([1.0, 2.0])}, r"ambiguous.*reshape"),
        ({"X": [1.0, 2.0]}, r"ambiguous: write \[\[1, 2\]\]"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"X": np.zeros((2, 2, 2))}, "rows by columns"),
        ({"X": np.zeros((2, 0))}, "1 to 65536 columns"),
        ({"X": np.zeros((2, 70_000))}, "1 to 65536 columns"),
        ({"X": np.ones((2, 2), complex)}, "complex"),
        ({"labels": ["a", None]}, "label of row 1 is missing"),
        ({"labels": [1.0, math.nan]}, "label of row 1 is missing"),
        ({"labels": ["a"]}, "2 points but 1 labels"),
        ({"labels": ["a", 1]}, "int and str"),
        ({"targets": [1, 2]}, "not both"),
        ({"labels": None, "targets": [1, math.nan]}, "targets hold NaN at row 1"),
        ({"labels": None, "targets": ["a", "b"]}, "pass labels="),
        ({"ids": [7, 7]}, "id 7 is given twice"),
        ({"ids": [0.5, 1.5]}, "not float"),
        ({"k": 0}, "k must be"),
        ({"k": 2.5}, "k must be"),
        ({"k": 10**30}, "k must be"),
        ({"metric": "nearest"}, "one of euclidean"),
        ({"n_neighbors": 3}, "no option 'n_neighbors'"),
        ({"name": "../x"}, "model name"),
        ({"name": ""}, "model name"),
    ],
)
def test_a_refused_fit_changes_nothing(either, arguments, cause):
    before = either.fit("m", [[0.0, 0.0]], labels=["kept"]).info()
    call = {"name": "m", "X": GOOD, "labels": ["a", "b"], "replace": True} | arguments
    with pytest.raises(knnd.InvalidInput, match=cause) as refusal:
        either.fit(call.pop("name"), call.pop("X"), **call)
    assert isinstance(refusal.value, ValueError)
    assert [(info.name, info.revision) for info in either.models()] == [("m", before.revision)]


@pytest.mark.parametrize(
    ("queries", "options", "cause"),
    [
        ([[1, 2, 3]], {}, "takes 2 columns, not 3"),
        ([[1, 2], [math.nan, 1]], {}, "NaN at row 1, column 0"),
        ([[0, 0]], {}, "row 0 is a zero vector"),
        (["text"], {}, "not texts"),
        (GOOD, {"k": -1}, "k must be"),
        (GOOD, {"weights": "heavy"}, "one of uniform"),
        (GOOD, {"metric": "cosine"}, "not 'metric'"),
        (np.vstack([np.ones((70_000, 2)), [[1, math.inf]]]), {}, "row 70000, column 1"),
    ],
)
def test_a_refused_query(either, queries, options, cause):
    with pytest.raises(knnd.InvalidInput, match=cause):
        either.fit("m", GOOD, labels=[0, 1], metric="cosine").predict(queries, **options)


def test_no_points(either):
    model = either.fit("m", np.empty((0, 2)), labels=[])
    assert model.neighbors(GOOD).ids.shape == (2, 0)
    with pytest.raises(knnd.EmptyModel):
        model.predict(GOOD)
    model.upsert(GOOD, labels=["a", "b"])
    assert model.predict(GOOD, k=1).tolist() == ["a", "b"]


@pytest.mark.parametrize("nothing", [np.empty((0, 2)), []])
def test_no_queries(either, nothing):
    model = either.fit("m", GOOD, labels=["a", "b"])
    assert model.predict(nothing).shape == (0,)
    assert model.predict_proba(nothing).shape == model.neighbors(nothing).ids.shape == (0, 2)
    assert either.fit("r", GOOD, targets=np.ones((2, 3))).predict(nothing).shape == (0, 3)
