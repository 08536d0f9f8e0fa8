"""The table of indexes: what each can serve, its expert settings, and where it is implemented."""

from collections.abc import Callable
from dataclasses import dataclass

MAX_K = 100_000


@dataclass(frozen=True)
class ExpertSetting:
    """A whole number, which is also a field of `Settings`. 0 leaves the choice to knnd."""

    name: str
    help: str
    most: int


@dataclass(frozen=True)
class IndexKind:
    name: str
    factory: str
    """The class or function that builds it, within the server's `search.indexes`."""
    library: str
    """A cached index is built again when this package's version changes."""
    serves: Callable[[float], bool]
    """Whether it can search under the Lp norm of a given power."""
    exact: bool = True
    """If not, it only approximates, and the scan stands beside it for exact search."""
    settings: tuple[ExpertSetting, ...] = ()
    """The one that shapes it, then its search parameters."""


_NBITS = ExpertSetting("nbits", "bits for each point", 16_384)
_HNSW_M = ExpertSetting("hnsw_m", "links for each point", 512)
_EF_SEARCH = ExpertSetting("ef_search", "search breadth, in place of a recall", MAX_K)
_NLIST = ExpertSetting("nlist", "lists", 1 << 20)
_NPROBE = ExpertSetting("nprobe", "lists to search, in place of a recall", 1 << 20)
_CANDIDATES = ExpertSetting("candidates", "rows to refine, in place of a recall", MAX_K)
_LSH, _HNSW = (_NBITS, _CANDIDATES), (_HNSW_M, _EF_SEARCH, _CANDIDATES)
_IVF = _NLIST, _NPROBE, _CANDIDATES
_KINDS = (
    IndexKind("scan", "scan.build_scan", "numba", lambda p: True),
    IndexKind("kdtree", "kdtree.KdTreeIndex", "scipy", lambda p: p >= 1),
    IndexKind("faiss-flat", "faiss.flat.FlatIndex", "faiss", lambda p: p in (1, 2)),
    IndexKind("torch", "gpu.index.TorchIndex", "torch", lambda p: p in (1, 2)),
    IndexKind("faiss-lsh", "faiss.ann.LshIndex", "faiss", lambda p: p == 2, False, _LSH),
    IndexKind("faiss-hnsw", "faiss.ann.HnswIndex", "faiss", lambda p: p in (1, 2), False, _HNSW),
    IndexKind("faiss-ivf", "faiss.ann.IvfIndex", "faiss", lambda p: p == 2, False, _IVF),
)
INDEXES = {kind.name: kind for kind in _KINDS}
EXPERT_SETTINGS = {setting.name: setting for kind in _KINDS for setting in kind.settings}


def indexes_with(setting: str) -> list[str]:
    return [kind.name for kind in _KINDS if EXPERT_SETTINGS[setting] in kind.settings]
