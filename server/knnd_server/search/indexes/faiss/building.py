"""Trains, fills and saves FAISS's indexes in short steps, with no needless copy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import faiss
import numpy as np

from knnd.values import Array
from knnd_server.cancellation import check_cancelled
from knnd_server.search.indexes.ivf.kmeans import kmeans
from knnd_server.search.points import Points, Scaler
from knnd_server.search.threads import POOL

_ADDED_VALUES = 1 << 22
_BRIEF_KMEANS = 1 << 31  # sampled values x lists, which FAISS clusters in about a second
_SUBQUANTISERS = 16  # trained in one step
_FAISS_SEED = 1234


@contextlib.contextmanager
def threads(count: int = 0) -> Iterator[None]:
    """By default the pool's. OpenMP keeps a count for each thread, which a caller's code shares."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(count or POOL.openmp_threads())
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def make_room(flat: Any, count: int) -> None:
    """For an empty flat index's codes, or they would be held twice each time that they grow."""
    flat.codes.resize(count * flat.code_size)
    flat.codes.resize(0)


def add(index: Any, points: Points, scaler: Scaler, rows: Array, row_seconds: float = 1e-9) -> None:
    def step(block: slice) -> None:
        index.add(scaler.transform(points[rows[block]], width=index.d)[0])

    widest = max(index.d, getattr(index, "nbits", 0))  # LSH projects onto a float for each bit
    POOL.run_paced(step, len(rows), max(_ADDED_VALUES // widest, 1), row_seconds, alone=True)


def train_ivf(index: Any, sample: Array) -> None:
    """As `index.train`, which cannot be stopped."""
    if sample.size * index.nlist > _BRIEF_KMEANS:
        index.quantizer.add(kmeans(sample, index.nlist).values)
    if index.by_residual:  # it has few columns
        index.train(sample)
        return
    index.train_q1(len(sample), faiss.swig_ptr(sample), False, index.metric_type)
    pq, most = index.pq, index.train_encoder_num_vectors()
    if len(sample) > most:
        order = np.empty(len(sample), np.int32)
        faiss.rand_perm(faiss.swig_ptr(order), len(order), _FAISS_SEED)
        sample = sample[order[:most]]
    centroids = []
    for first in range(0, index.d, _SUBQUANTISERS * pq.dsub):
        check_cancelled()
        columns = sample[:, first : first + _SUBQUANTISERS * pq.dsub]
        part = faiss.ProductQuantizer(columns.shape[1], columns.shape[1] // pq.dsub, pq.nbits)
        part.cp = pq.cp
        part.train(columns)
        centroids.append(faiss.vector_to_array(part.centroids))
    faiss.copy_array_to_vector(np.concatenate(centroids), pq.centroids)
    index.is_trained = True


def serialised(index: Any) -> Array:
    data = bytearray()

    def write(part: bytes) -> int:
        data.extend(part)
        return len(part)

    faiss.write_index(index, faiss.PyCallbackIOWriter(write))
    return np.frombuffer(data, np.uint8)


def restored(data: Array) -> Any:
    def read(size: int) -> bytes:
        nonlocal data
        part, data = data[:size], data[size:]
        return part.tobytes()

    return faiss.read_index(faiss.PyCallbackIOReader(read))
