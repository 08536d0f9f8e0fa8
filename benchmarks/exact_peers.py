"""Exact peers, each on all cores. Each imports its own library, which an interpreter may lack."""

import functools
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.spatial
import sklearn.neighbors

from benchmarks import worker
from benchmarks.harness import CORES, timed

TREE_DIMENSIONS = 32
PANORAMA_LEVEL_WIDTHS, PANORAMA_BATCHES = (16, 32, 64), (512, 2048)


@dataclass(frozen=True)
class Peer:
    neighbors: Callable
    predict: Callable

    def predict_singly(self, queries):
        return [self.predict(row[None])[0] for row in queries]


@dataclass(frozen=True)
class Maker:
    library: str
    make: Callable


def _with_votes(neighbors, labels):
    """For libraries that only search: the quickest plain NumPy vote."""
    classes, numbers = np.unique(labels, return_inverse=True)

    def predict(queries):
        votes = numbers[neighbors(queries)]
        if votes.shape[1] ** 2 < len(classes):
            shared = (votes[:, :, None] == votes[:, None, :]).sum(axis=2)
            return classes[votes[np.arange(len(votes)), shared.argmax(axis=1)]]
        cells = votes + len(classes) * np.arange(len(votes))[:, None]
        return classes[
            np.bincount(cells.ravel(), None, len(votes) * len(classes))
            .reshape(len(votes), -1)
            .argmax(axis=1)
        ]

    return Peer(neighbors, predict)


def _estimator(module, train, labels, k):
    fitted = module.KNeighborsClassifier(k, n_jobs=CORES).fit(train, labels)

    def with_jobs(method, **options):
        def call(queries):
            fitted.n_jobs = CORES if len(queries) > 200 else None  # its pool takes 10 ms to start
            return method(queries, **options)

        return call

    return Peer(with_jobs(fitted.kneighbors, return_distance=False), with_jobs(fitted.predict))


def scikit_learn(train, labels, k):
    return _estimator(sklearn.neighbors, train, labels, k)


def intelex(train, labels, k):
    import sklearnex.neighbors

    logging.getLogger("sklearnex").setLevel(logging.ERROR)
    return _estimator(sklearnex.neighbors, train, labels, k)


def faiss_flat(train, labels, k):
    import faiss

    index = faiss.IndexFlatL2(train.shape[1])
    index.add(train)
    return _with_votes(lambda queries: index.search(queries, k)[1], labels)


def faiss_panorama(train, labels, k):
    """Panorama after a full PCA, which lets early levels rule points out, in its fastest layout."""
    import faiss

    dimensions = train.shape[1]
    pca = faiss.PCAMatrix(dimensions, dimensions)
    pca.train(train[:: max(len(train) // 20_000, 1)])
    rotated = pca.apply(train)
    probe = rotated[:: max(len(train) // 16, 1)]

    def layouts():
        counts = {max(math.ceil(dimensions / width), 2) for width in PANORAMA_LEVEL_WIDTHS}
        for levels, batch in itertools.product(counts, PANORAMA_BATCHES):
            index = faiss.IndexFlatL2Panorama(dimensions, min(levels, dimensions), batch)
            index.add(rotated)
            yield index

    def seconds(index):
        return min(timed(functools.partial(index.search, probe, k)).seconds for _ in range(2))

    index = faiss.IndexPreTransform(pca, min(layouts(), key=seconds))
    return _with_votes(lambda queries: index.search(queries, k)[1], labels)


def torch_cdist(train, labels, k):
    import torch

    points, step = torch.from_numpy(train).float(), max(50_000_000 // len(train), 1)

    def neighbors(queries):
        # For a few rows, cdist's matrix product would spend its time on copying the points.
        mode = "donot_use_mm_for_euclid_dist" if len(queries) < 8 else "use_mm_for_euclid_dist"
        blocks = torch.from_numpy(queries).float().split(step)
        return torch.cat(
            [
                torch.cdist(b, points, compute_mode=mode).topk(k, largest=False).indices
                for b in blocks
            ]
        ).numpy()

    return _with_votes(neighbors, labels)


def scipy_tree(train, labels, k):
    tree = scipy.spatial.cKDTree(train, balanced_tree=False)
    return _with_votes(
        lambda q: tree.query(q, k, workers=CORES if len(q) > 200 else 1)[1].reshape(len(q), k),
        labels,
    )


def pykdtree(train, labels, k):
    from pykdtree.kdtree import KDTree

    train = train.astype(np.promote_types(train.dtype, np.float32), copy=False)
    tree = KDTree(train)
    return _with_votes(
        lambda q: tree.query(q.astype(train.dtype, copy=False), k)[1].reshape(len(q), k), labels
    )


PEERS = {
    "scikit-learn": Maker("sklearn", scikit_learn),
    "scikit-learn-intelex": Maker("sklearnex", intelex),
    "FAISS flat": Maker("faiss", faiss_flat),
    "FAISS Panorama": Maker("faiss", faiss_panorama),
    "torch.cdist": Maker("torch", torch_cdist),
}
TREES = {"SciPy cKDTree": Maker("scipy", scipy_tree), "pykdtree": Maker("pykdtree", pykdtree)}


def makers(dimensions):
    return PEERS | (TREES if dimensions <= TREE_DIMENSIONS else {})


def exact_peers(train, labels, k, without=()):
    """Those that are installed. Call them through `timed` or `race`: some are in a worker."""
    return {
        name: worker.create(maker.library, maker.make, train, labels, k)
        for name, maker in makers(train.shape[1]).items()
        if name not in without and worker.available(maker.library)
    }
