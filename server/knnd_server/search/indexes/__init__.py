"""The table of indexes, and how `auto` chooses among them. Each is imported on first use."""

import importlib
from dataclasses import dataclass
from typing import Any

from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd_server.search.indexes import devices
from knnd_server.search.indexes.base import IndexState, Recipe
from knnd_server.search.kernels.jit import BUILD
from knnd_server.search.sparse_points import PointSet, SparsePoints

_GPU_VALUES = 1 << 24  # under this many, the CPU is done in the time that launches and copies take
_FEW = 16  # dimensions; trees and boxes then skip nearly everything, which a GPU cannot


@dataclass(frozen=True)
class Kind:
    path: str
    """The module, and the class or function in it that makes the index."""
    metrics: tuple[str, ...]
    """Those that it serves besides the euclidean ones."""
    library: str
    expert: tuple[str, ...] = ()
    """Where it can only approximate: the setting that shapes it, then those that set its effort."""

    def serves(self, metric: str) -> bool:
        return metric in ("euclidean", "cosine", "haversine", *self.metrics)


KINDS = {
    "scan": Kind("screens.scan_for", ("manhattan", "chebyshev", "minkowski", "hamming"), "numba"),
    "kdtree": Kind("kdtree.TreeIndex", ("manhattan", "chebyshev", "minkowski"), "scipy"),
    "faiss-flat": Kind("faiss_flat.FlatIndex", ("manhattan",), "faiss"),
    "torch": Kind("gpu.index.TorchIndex", ("manhattan",), "torch"),
    "faiss-lsh": Kind("faiss_rough.LshIndex", (), "faiss", ("nbits", "candidates")),
    "faiss-hnsw": Kind(
        "faiss_rough.HnswIndex", ("manhattan",), "faiss", ("hnsw_m", "ef_search", "candidates")
    ),
    "faiss-ivf": Kind("faiss_rough.IvfIndex", (), "faiss", ("nlist", "nprobe", "candidates")),
}


def check_index(settings: Settings, points: PointSet) -> None:
    """Refuses, at fit, what cannot be served here."""
    name, metric, device = settings.index, points.metric.name, settings.device
    if device.startswith("cuda"):
        if name not in ("auto", "torch"):
            raise InvalidInput(f"the {name} index runs on the CPU; on {device}, use auto or torch")
        devices.require(device)
        name = "torch"
    if name == "torch" and not devices.has_torch():
        raise InvalidInput(f"the torch index needs torch; {devices.INSTALL_TORCH}")
    if isinstance(points, SparsePoints) and name not in ("auto", "scan"):
        raise InvalidInput(f"the {name} index cannot serve text or sparse points; use auto or scan")
    if name != "auto" and not KINDS[name].serves(metric):
        able = ", ".join(other for other, kind in KINDS.items() if kind.serves(metric))
        raise InvalidInput(f"the {name} index cannot serve the {metric} metric; use auto, {able}")
    for option in dict.fromkeys(option for kind in KINDS.values() for option in kind.expert):
        if getattr(settings, option) and (name == "auto" or option not in KINDS[name].expert):
            owners = " or ".join(other for other, kind in KINDS.items() if option in kind.expert)
            raise InvalidInput(f"{option} is a setting of the {owners} index, and not of {name}")


def choose_index(settings: Settings, points: PointSet) -> Recipe:
    """The index and device. A model moved to a machine that lacks its own gets what is there."""
    name, device = settings.index, settings.device
    if isinstance(points, SparsePoints):
        return Recipe("scan")
    few = points.metric.plain_width(points.dimensions) <= _FEW
    if name == "auto" and device == "auto":
        wants_gpu = not few and points.size >= _GPU_VALUES
    else:
        wants_gpu = name in ("auto", "torch") and device != "cpu"
    device = "cuda" if device == "auto" else device
    if wants_gpu and KINDS["torch"].serves(points.metric.name) and devices.usable(device):
        return Recipe("torch", device)
    if name == "auto" or (name == "torch" and not devices.has_torch()):
        name = "kdtree" if few and points.metric.name == "minkowski" else "scan"
    size = sum(getattr(settings, option) for option in KINDS[name].expert[:1])
    return Recipe(name, size=size, approximate=settings.recall < 1)


def recipes(settings: Settings, points: PointSet) -> tuple[Recipe, Recipe | None]:
    """The exact index, and any separate approximate one."""
    chosen = choose_index(settings, points)
    return (Recipe("scan"), chosen) if KINDS[chosen.name].expert else (chosen, None)


def index_cache_key(settings: Settings, points: PointSet) -> str:
    """A saved index is used only where this is unchanged: same recipe, kernels and library."""
    recipe = choose_index(settings, points)
    library = importlib.import_module(KINDS[recipe.name].library)
    return f"{recipe} {BUILD} {library.__version__}"


def build(recipe: Recipe, points: PointSet, saved: IndexState | None = None, *extra: Any) -> Any:
    """An `Index`, a `Rough` or None, over plain points."""
    module, name = KINDS[recipe.name].path.rsplit(".", 1)
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(
        points, recipe, saved, *extra
    )
