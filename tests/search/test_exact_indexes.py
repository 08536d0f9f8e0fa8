import numpy as np
import pytest

import awkward
import contract
import oracle
from contract import points_of
from knnd.settings import Settings
from knnd_server.search import indexes
from knnd_server.search.engine import search
from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.threads import POOL

EXACT = ["scan", "kdtree", "faiss-flat", "torch"]


def builder(name):
    return lambda points: indexes.build(IndexSpec(name), points)


@pytest.mark.parametrize("shape", awkward.SHAPES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("name", [*EXACT, "codes", "boxes"])
def test_equals_the_oracle(name, metric, shape):
    """The scan chooses between 8-bit codes and boxes, and each must be right on any points."""
    build = {"codes": contract.quantised, "boxes": contract.boxed}.get(name) or builder(name)
    contract.check_shape(build, metric, shape, 5 if name == "codes" else 2)


def test_a_large_batch_on_many_points_keeps_its_order():
    both = np.random.default_rng(0).normal(size=(105_000, 2))
    points, queries = points_of(both[:100_000], "euclidean"), points_of(both[100_000:], "euclidean")
    found = search(points, builder("scan")(points), queries, 3, None)[::50]
    oracle.assert_neighbors(
        found.rows, found.distances, oracle.distances(both[:100_000], both[100_000::50]), 3
    )


@pytest.mark.parametrize("share", [0.6, 0.1, 0.005])
@pytest.mark.parametrize(("build", "dimensions"), [(contract.quantised, 70), (contract.boxed, 3)])
def test_a_filtered_batch_is_searched_in_an_index_of_its_own(build, dimensions, share):
    random = np.random.default_rng(0)
    both, allowed = awkward.decaying(random, 9500, dimensions), random.random(8000) < share
    points, queries = points_of(both[:8000], "euclidean"), points_of(both[8000:], "euclidean")
    index = build(points)
    few = index.filtered(allowed, int(allowed.sum()), len(queries))
    proposed = few.candidates(queries, 5, 30, contract.EVERY_ROW).rows
    assert allowed[proposed[:, :5]].all()
    found = search(points, index, queries, 5, allowed)[::10]
    true = oracle.distances(both[:8000], both[8000::10])
    oracle.assert_neighbors(found.rows, found.distances, true, 5, allowed)


@pytest.mark.parametrize("dimensions", [6, 200])
@pytest.mark.parametrize("index", [*EXACT, "faiss-hnsw"])
def test_a_small_model_gets_an_index_for_a_large_batch(client, index, dimensions):
    both = awkward.lattice(np.random.default_rng(0), 3200, dimensions)
    model = client.fit("m", both[:40], index=index)
    for count in (40, 50):
        found = model.neighbors(both[200:])
        assert client._transport.catalog.get("m").version.parts[0].segment.searcher
        true = oracle.distances(both[:count], both[200::10])
        oracle.assert_neighbors(found.ids[::10], found.distances[::10], true, 5)
        model.upsert(both[40:50])


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "hamming"])
def test_heavily_copied_points_are_searched_without_their_spare_copies(client, metric):
    both = awkward.lattice(np.random.default_rng(0), 6100, 3)
    model = client.fit("m", both[:6000], metric=metric)
    true = oracle.distances(both[:6000], both[6000:], metric)
    for k in (1, 8, 9, 100, 700):
        found = model.neighbors(both[6000:], k)
        oracle.assert_neighbors(found.ids, found.distances, true, k, noise=1e-16)
    searcher = client._transport.catalog.get("m").version.parts[0].segment.searcher
    assert len(searcher._duplicates.deduplicated(8).rows) == 27 * 8


@pytest.mark.parametrize("spread", [1.0, 1e-13])
def test_later_points_are_found_within_the_reach_of_earlier_ones(client, spread):
    """With the small spread, the queries are too far out for the later points' index."""
    random = np.random.default_rng(0)
    earlier, later, queries = (random.normal(size=(count, 40)) for count in (3000, 600, 50))
    model = client.fit("m", earlier, k=5)
    model.upsert(later * spread)
    found = model.neighbors(queries)
    assert len(client._transport.catalog.get("m").version.parts) > 1 and (found.ids >= 3000).any()
    true = oracle.distances(np.vstack([earlier, later * spread]), queries)
    oracle.assert_neighbors(found.ids, found.distances, true, 5)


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
def test_the_scan_prunes_nearly_everything(metric):
    both = awkward.decaying(np.random.default_rng(2), 20_050, 96).astype(np.float32)
    points, queries = points_of(both[:20_000], metric), points_of(both[20_000:], metric)
    found = builder("scan")(points).candidates(queries, 10, 320, contract.EVERY_ROW)
    assert np.argmax(found.rows < 0, axis=1).mean() < 100
    kth = np.sort(oracle.distances(points.values, queries.values, metric))[:, 9]
    assert (found.floors * found.unit > kth).all()


@pytest.mark.parametrize(("filled", "form"), [(2, "BoxTreeIndex"), (16, "IvfScanIndex")])
def test_the_scan_follows_the_dimensions_that_the_points_fill(filled, form):
    random = np.random.default_rng(0)
    points = points_of(random.normal(size=(20_000, filled)) @ np.eye(16)[:filled], "euclidean")
    assert type(indexes.build(indexes.choose_index(Settings(), points), points)).__name__ == form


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
