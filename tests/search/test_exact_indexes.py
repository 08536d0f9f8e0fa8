import numpy as np
import pytest

import awkward
import contract
import oracle
from contract import points_of
from knnd.settings import Settings
from knnd_server.search import indexes
from knnd_server.search.engine import search
from knnd_server.search.indexes.base import Recipe
from knnd_server.search.threads import POOL

EXACT = ["scan", "kdtree", "faiss-flat", "torch"]


def builder(name):
    return lambda points: indexes.build(Recipe(name), points)


@pytest.mark.parametrize("shape", awkward.SHAPES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("name", EXACT)
def test_equals_the_oracle(name, metric, shape):
    contract.check_shape(builder(name), metric, shape, 6 if name == "scan" else 2)


def test_faiss_flat_is_exact_on_its_lossy_batch_formula():
    random = np.random.default_rng(0)
    both = awkward.far_clusters(random, 2500, 200).astype(np.float32)
    contract.check_points(builder("faiss-flat"), "euclidean", both[:1500], both[1500:], 5)


@pytest.mark.parametrize("name", EXACT)
def test_threads_change_nothing(name):
    both = awkward.lattice(np.random.default_rng(1), 9000, 24)
    points, queries = points_of(both[:8000], "euclidean"), points_of(both[8000:], "euclidean")
    index, usual, answers = builder(name)(points), POOL.size, []
    try:
        for size in (1, 5):
            POOL.resize(size)
            answers.append(search(points, index, queries, 7, None))
    finally:
        POOL.resize(usual)
    assert np.array_equal(answers[0].rows, answers[1].rows)
    assert np.array_equal(answers[0].distances, answers[1].distances)


@pytest.mark.parametrize("name", EXACT)
def test_a_sea_of_equal_distances_takes_few_passes(name):
    points = points_of(np.repeat(np.eye(6), 10_000, axis=0), "euclidean")
    index, widths = builder(name)(points), []
    ask = index.candidates
    index.candidates = lambda *arguments: widths.append(arguments[2]) or ask(*arguments)
    assert search(points, index, points[-1:], 3, None).rows.tolist() == [[50_000, 50_001, 50_002]]
    assert sum(widths) < 2 * len(points)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_scan_screens_out_nearly_everything(metric):
    both = awkward.decaying(np.random.default_rng(2), 20_050, 96).astype(np.float32)
    points, queries = points_of(both[:20_000], metric), points_of(both[20_000:], metric)
    found = builder("scan")(points).candidates(queries, 10, 320, contract.EVERY_ROW)
    assert np.argmax(found.rows < 0, axis=1).mean() < 100
    kth = np.sort(oracle.distances(points.values, queries.values, metric))[:, 9]
    assert (found.floors * found.unit > kth).all()


@pytest.mark.parametrize(("dimensions", "chosen"), [(2, "kdtree"), (64, "scan")])
def test_auto_follows_the_dimensions(dimensions, chosen):
    points = points_of(np.ones((1000, dimensions)), "euclidean")
    assert indexes.choose(Settings(), points) == Recipe(chosen, "cpu")


class TestTheComparison:
    true = np.array([[3.0, 1.0, 1.0, 2.0]])

    def check(self, rows, found):
        oracle.assert_neighbors(np.array([rows]), np.array([found]), self.true, len(rows))

    def test_accepts_the_answer(self):
        self.check([1, 2, 3], [1.0, 1.0, 2.0])

    @pytest.mark.parametrize(
        ("rows", "found"),
        [
            ([2], [1.0]),
            ([2, 1], [1.0, 1.0]),
            ([1, 1], [1.0, 1.0]),
            ([1, 3], [1.0, 2.0]),
            ([1, -1], [1.0, 2.0]),
            ([1, 2], [1.0, 1.0 + 1e-9]),
        ],
    )
    def test_rejects_a_wrong_one(self, rows, found):
        with pytest.raises(AssertionError):
            self.check(rows, found)
