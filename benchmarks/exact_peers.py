"""Exact peers, each on all cores. Those that are not installed are left out."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import faiss
import numpy as np
import scipy.spatial
import sklearn.neighbors

from benchmarks.harness import CORES

TREE_DIMENSIONS = 32


@dataclass(frozen=True)
class Peer:
    neighbors: Callable
    predict: Callable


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
    index = faiss.IndexFlatL2(train.shape[1])
    index.add(train)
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
    "scikit-learn": scikit_learn,
    "scikit-learn-intelex": intelex,
    "FAISS flat": faiss_flat,
    "torch.cdist": torch_cdist,
}
TREES = {"SciPy cKDTree": scipy_tree, "pykdtree": pykdtree}


def makers(dimensions):
    return PEERS | (TREES if dimensions <= TREE_DIMENSIONS else {})


def exact_peers(train, labels, k):
    peers = {}
    for name, make in makers(train.shape[1]).items():
        with contextlib.suppress(ImportError):
            peers[name] = make(train, labels, k)
    return peers
