"""Estimators that take a graph give, through ours, what they give through scikit-learn's."""

import numpy as np
import pytest
import sklearn.neighbors
from sklearn.cluster import DBSCAN, SpectralClustering
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline

import knnd.sklearn

X = make_blobs(200, 20, centers=3, cluster_std=6, random_state=0)[0]
GIVEN = {"metric": "precomputed"}


@pytest.mark.parametrize(
    ("transformer", "options", "last"),
    [
        (
            "KNeighborsTransformer",
            {"n_neighbors": 16},
            Isomap(n_neighbors=15, eigen_solver="dense", **GIVEN),
        ),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 16},
            TSNE(perplexity=5, max_iter=250, init="random", random_state=0, **GIVEN),
        ),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 15, "mode": "connectivity"},
            SpectralClustering(3, affinity="precomputed", random_state=0),
        ),
        ("RadiusNeighborsTransformer", {"radius": 28}, DBSCAN(27, **GIVEN)),
    ],
)
@pytest.mark.filterwarnings("ignore:Array is not symmetric")
def test_a_pipeline_gives_the_same_result(transformer, options, last):
    def result(module):
        pipeline = make_pipeline(getattr(module, transformer)(**options), last)
        return (
            pipeline.fit_predict(X) if hasattr(last, "fit_predict") else pipeline.fit_transform(X)
        )

    ours, theirs = result(knnd.sklearn), result(sklearn.neighbors)
    assert len(np.unique(ours)) > 2
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
