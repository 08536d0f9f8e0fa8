"""Approximate peers. Each imports its own library, which an interpreter may lack.

A peer lists the `builds` worth trying, and for each built index gives `ladders`: lists of searches
that run from the cheapest setting to the dearest.
"""

import functools
import itertools
import math
import time

from benchmarks.harness import CORES

LARGE = 200_000  # from this many points on, a build takes minutes, so fewer are tried
RERANKED = (8, 4, 16, 2, 32)  # candidates for each neighbour wanted, the likeliest first
_STEPS = sorted({round(1.2**power) for power in range(48)})


def _steps(least, most):
    return [least, *(step for step in _STEPS if least < step < most), most]


def _beams(k):
    return _steps(k, max(_STEPS[-1], 4 * k))


def _list_counts(train):
    factors = (2.9,) if len(train) >= LARGE else (2.9, 1)
    return [2 ** round(math.log2(factor * math.sqrt(len(train)))) for factor in factors]


def _threads(queries):
    return CORES if len(queries) > 1 else 1


class Hnswlib:
    library = "hnswlib"

    def builds(self, train):
        return [{"links": 16}, {"links": 32}]

    def build(self, train, path, links):
        import hnswlib

        index = hnswlib.Index("l2", train.shape[1])
        index.init_index(len(train), M=links, ef_construction=200)
        index.add_items(train, num_threads=CORES)
        index.save_index(path)

    def ladders(self, path, dimensions, k):
        import hnswlib

        index = hnswlib.Index("l2", dimensions)
        index.load_index(path)

        def search(beam, queries):
            index.set_ef(beam)
            return index.knn_query(queries, k, num_threads=_threads(queries))[0]

        yield "", [functools.partial(search, beam) for beam in _beams(k)]


class FaissHnsw:
    library = "faiss"

    def builds(self, train):
        return [{"links": 32}]

    def build(self, train, path, links):
        import faiss

        index = faiss.IndexHNSWFlat(train.shape[1], links)
        index.hnsw.efConstruction = 100
        index.add(train)
        faiss.write_index(index, path)

    def ladders(self, path, dimensions, k):
        import faiss

        index = faiss.read_index(path)

        def search(settings, queries):
            return index.search(queries, k, params=settings)[1]

        settings = (faiss.SearchParametersHNSW(efSearch=beam) for beam in _beams(k))
        yield "", [functools.partial(search, each) for each in settings]


class FastScan:
    library = "faiss"

    def builds(self, train):
        return [{"lists": lists} for lists in _list_counts(train)]

    def build(self, train, path, lists):
        import faiss

        index = faiss.index_factory(train.shape[1], f"IVF{lists},PQ{train.shape[1] // 2}x4fs,RFlat")
        inner = faiss.downcast_index(index.base_index)
        inner.cp.max_points_per_centroid, inner.pq.cp.max_points_per_centroid = 64, 256
        inner.cp.min_points_per_centroid = 1  # only silences a warning
        index.train(train)
        index.add(train)
        faiss.write_index(index, path)

    def ladders(self, path, dimensions, k):
        import faiss

        index = faiss.read_index(path)
        inner = faiss.downcast_index(index.base_index)

        def search(probes, factor, queries):
            inner.nprobe, index.k_factor = probes, factor
            return index.search(queries, k)[1]

        for factor in RERANKED:
            rungs = [functools.partial(search, probes, factor) for probes in _steps(1, inner.nlist)]
            yield f"reranked={factor}k", rungs


class Lorann:
    library = "lorann"

    def builds(self, train):
        """It keeps 128 columns, as its authors advise, or up to 384, which a high recall needs."""
        most = min(train.shape[1] // 32 * 32, 384)
        kept = [most] if len(train) >= LARGE or most <= 128 else [128, most]
        pairs = itertools.product(_list_counts(train), kept)
        return [{"lists": lists, "columns": columns} for lists, columns in pairs]

    def build(self, train, path, lists, columns):
        import lorann

        index = lorann.LorannIndex(train, lists, columns, quantization_bits=8, distance=lorann.L2)
        index.build(n_threads=CORES)
        index.save(path)

    def ladders(self, path, dimensions, k):
        import lorann

        index = lorann.LorannIndex.load(path)

        def search(probes, factor, queries):
            return index.search(queries, k, probes, factor * k, n_threads=_threads(queries))

        for factor in RERANKED:
            steps = _steps(1, index.n_clusters)
            yield f"reranked={factor}k", [functools.partial(search, each, factor) for each in steps]


class SymphonyQg:
    library = "rabitqlib"

    def builds(self, train):
        if len(train) >= LARGE:
            return [{"degree": 32, "bits": 32}]
        return [{"degree": d, "bits": bits} for d, bits in ((32, 32), (32, 8), (64, 32))]

    def build(self, train, path, degree, bits):
        import rabitqlib

        index = rabitqlib.SymqgIndex(train.shape[1], nbits=bits, max_degree=degree, seed=0)
        index.add(train, num_threads=CORES)
        index.save(path)

    def ladders(self, path, dimensions, k):
        import rabitqlib

        index = rabitqlib.SymqgIndex.load(path)

        def search(beam, queries):
            return index.search(queries, k, beam, num_threads=_threads(queries))[0]

        yield "", [functools.partial(search, beam) for beam in _beams(k)]


class IvfRabitq:
    library = "rabitqlib"

    def builds(self, train):
        """With 32 bits it re-ranks by the points themselves, and with fewer by their codes."""
        widths = (32, 8) if len(train) >= LARGE else (32, 8, 5)
        pairs = itertools.product(_list_counts(train), widths)
        return [{"lists": lists, "bits": bits} for lists, bits in pairs]

    def build(self, train, path, lists, bits):
        import rabitqlib

        index = rabitqlib.IvfIndex(train.shape[1], lists, nbits=bits, seed=0)
        index.cp.min_points_per_centroid = 1  # only silences a warning
        index.add(train, num_threads=CORES)
        index.save(path)

    def ladders(self, path, dimensions, k):
        import rabitqlib

        index = rabitqlib.IvfIndex.load(path)

        def search(probes, accurate, queries):
            threads = _threads(queries)
            return index.search(queries, k, probes, high_accuracy=accurate, num_threads=threads)[0]

        for accurate in (False,) if index.nbits == 32 else (True, False):
            steps = _steps(1, index.num_clusters)
            rungs = [functools.partial(search, probes, accurate) for probes in steps]
            yield f"high_accuracy={accurate}", rungs


PEERS = {
    "SymphonyQG": SymphonyQg(),
    "IVF-RaBitQ": IvfRabitq(),
    "LoRANN": Lorann(),
    "FastScan": FastScan(),
    "hnswlib": Hnswlib(),
    "FAISS-HNSW": FaissHnsw(),
}


class Indexes:
    """All of one peer's indexes of one set. It builds those that the folder lacks."""

    def __init__(self, name, train, folder):
        self._peer, self._dimensions = PEERS[name], train.shape[1]
        self._paths, self._ladders = {}, {}
        for options in self._peer.builds(train):
            build = ",".join(f"{option}={value}" for option, value in options.items())
            path = self._paths[build] = folder / f"{name},{build}.index"
            if not (receipt := path.with_suffix(".seconds")).exists():
                start = time.process_time()
                self._peer.build(train, str(path), **options)
                receipt.write_text(str(time.process_time() - start))

    def load(self, k):
        """Makes the ladders for this k, and returns how many rungs each has."""
        self._ladders = {}
        for build, path in self._paths.items():
            for setting, rungs in self._peer.ladders(str(path), self._dimensions, k):
                self._ladders[build, setting] = rungs
        return {ladder: len(rungs) for ladder, rungs in self._ladders.items()}

    def build_seconds(self, ladder):
        """The processor time that the ladder's index took to build and save."""
        return float(self._paths[ladder[0]].with_suffix(".seconds").read_text())

    def search(self, ladder, rung, queries):
        return self._ladders[ladder][rung](queries)

    def search_singly(self, ladder, rung, queries):
        search = self._ladders[ladder][rung]
        return [search(row) for row in queries[:, None]]
