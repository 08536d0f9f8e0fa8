"""Each term of the scan's bound is needed: with one taken out, the contract fails."""

import numpy as np
import pytest

import contract
from knnd_server.search.indexes import rounding
from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.indexes.faiss.flat import FlatIndex
from knnd_server.search.indexes.ivf import build as ivf_build
from knnd_server.search.indexes.ivf.index import IvfScanIndex
from knnd_server.search.indexes.ivf.kernels import sq8
from knnd_server.search.indexes.ivf.kernels.tiles import Term
from knnd_server.search.indexes.l1_grid.index import L1GridIndex


def near_copies(offset, dimensions=96):
    """Queries beside stored points, with fast-decaying directions and a little in every other."""
    random = np.random.default_rng(0)
    points = random.normal(size=(3000, dimensions)) * np.where(np.arange(dimensions) < 20, 1, 0.04)
    points += offset * random.choice([-1, 1], (3000, 1))
    return points, points[:200] + random.normal(size=(200, dimensions)) * 1e-3


def check(build, points, queries, metric="euclidean"):
    contract.check_points(build, metric, points, queries, 3)


def scan_without(term=None):
    def build(points):
        index = IvfScanIndex(points, IndexSpec("scan"), None)
        if term == "tails":
            index.tiles.block_terms[:, :, sq8.TAIL] = 0
        elif term == "a band's reach":
            index.tiles.bands[:, Term.REACH] = 0
        elif term == "a band's errors":
            index.tiles.bands[:, [Term.ERROR, Term.LENGTH]] = 0
        elif term:
            index.tiles.terms[:, Term[term]] = 0
        return index

    return build


def on_the_code_grid():
    """Points that code without error, so that only float32's rounding is left to bound."""
    random = np.random.default_rng(0)
    points = np.repeat(random.choice([-1.0, 1.0], (16, 8)) * 1.2345, 200, axis=0)
    points = np.vstack([points, -points])
    return points, points[::200] * 1.0


def test_the_whole_bound_holds():
    for shape in ((0, 2), (30, 4), (0, 96)):
        check(scan_without(), *near_copies(*shape))
    check(scan_without(), *on_the_code_grid())


@pytest.mark.parametrize(
    ("term", "shape"),
    [
        ("ERROR", (0, 2)),
        ("LENGTH", (30, 4)),
        ("tails", (0, 96)),
        ("a band's reach", (0, 2)),
        ("a band's errors", (30, 4)),
    ],
)
def test_each_term_is_needed(term, shape):
    with pytest.raises(AssertionError):
        check(scan_without(term), *near_copies(*shape))


def test_the_rounding_allowance_is_needed(monkeypatch):
    monkeypatch.setattr(ivf_build, "_slack", lambda *_, **__: 0.0)
    with pytest.raises(AssertionError):
        check(scan_without(), *on_the_code_grid())


def test_the_grid_error_is_needed():
    def build(points):
        index = L1GridIndex(points, IndexSpec("scan"), None)
        index.grid.errors[: len(points)] = 0
        return index

    with pytest.raises(AssertionError):
        check(build, *near_copies(0, 2), "manhattan")


def test_the_float32_error_is_needed(monkeypatch):
    monkeypatch.setattr(rounding, "float32_error", lambda dimensions: 0.0)
    with pytest.raises(AssertionError):
        check(lambda points: FlatIndex(points, IndexSpec("faiss-flat"), None), *near_copies(1e5))
