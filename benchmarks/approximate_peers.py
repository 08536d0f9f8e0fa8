"""Approximate peers. Each yields ladders of searches, from the cheapest setting to the dearest."""

import math

import faiss
import hnswlib
import lorann

from benchmarks.harness import CORES

_EF = (10, 12, 14, 17, 20, 24, 28, 34, 40, 48, 58, 70, 85, 100, 130, 170, 220, 300, 400, 600)
_PROBES = (*range(1, 9), 10, 12, 14, 17, 20, 24, 28, 34, 40, 48, 58, 70, 85, 100, 130, 170, 220)


def hnswlib_index(train, links=16):
    index = hnswlib.Index("l2", train.shape[1])
    index.init_index(len(train), M=links, ef_construction=200)
    index.add_items(train, num_threads=CORES)
    return index


def hnswlib_ladder(index, k):
    def search(ef):
        def run(queries):
            index.set_ef(ef)
            return index.knn_query(queries, k, num_threads=CORES if len(queries) > 1 else 1)[
                0
            ].astype(int)

        return run

    return [search(ef) for ef in _EF if ef >= k]


def hnswlib_peer(train, k):
    for links in (16, 32):
        yield hnswlib_ladder(hnswlib_index(train, links), k)


def faiss_hnsw(train, k):
    index = faiss.IndexHNSWFlat(train.shape[1], 32)
    index.hnsw.efConstruction = 100
    index.add(train)
    settings = (faiss.SearchParametersHNSW(efSearch=ef) for ef in _EF if ef >= k)
    yield [lambda queries, each=each: index.search(queries, k, params=each)[1] for each in settings]


def faiss_fast_scan(train, k):
    for cells in _cell_counts(train):
        index = faiss.index_factory(train.shape[1], f"IVF{cells},PQ{train.shape[1] // 2}x4fs,RFlat")
        inner = faiss.downcast_index(index.base_index)
        inner.cp.max_points_per_centroid, inner.pq.cp.max_points_per_centroid = 64, 256
        index.train(train)
        index.add(train)

        def search(probes, factor, index=index, inner=inner):
            def run(queries):
                inner.nprobe, index.k_factor = probes, factor
                return index.search(queries, k)[1]

            return run

        for factor in (2, 4):
            yield [search(probes, factor) for probes in _PROBES]


def lorann_peer(train, k):
    for cells in _cell_counts(train):
        for kept in (128, 256):
            reduced = kept if kept < train.shape[1] else None
            index = lorann.LorannIndex(
                train, cells, reduced, quantization_bits=8, distance=lorann.L2
            )
            index.build(n_threads=CORES)

            def search(probes, reranked, index=index):
                return lambda queries: index.search(queries, k, probes, reranked, n_threads=CORES)

            for reranked in (2 * k, 4 * k, 8 * k, 16 * k, 32 * k):
                yield [search(probes, reranked) for probes in _PROBES]


def _cell_counts(train):
    return [2 ** round(math.log2(factor * math.sqrt(len(train)))) for factor in (1, 2.9)]


PEERS = {
    "hnswlib": hnswlib_peer,
    "FAISS HNSW": faiss_hnsw,
    "FAISS IVF-PQ FastScan": faiss_fast_scan,
    "LoRANN": lorann_peer,
}
