"""The table of indexes, and how `auto` chooses among them. Each is imported on first use."""

import importlib
from dataclasses import dataclass
from typing import Any

from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd_server.search.indexes import devices
from knnd_server.search.indexes.base import Recipe, State
from knnd_server.search.kernels.jit import BUILD
from knnd_server.search.points import Points
from knnd_server.search.sparse_points import AnyPoints, SparsePoints

_GPU_VALUES = 1 << 24  # under this many, the CPU is done in the time that launches and copies take
_EUCLIDEAN = ("euclidean", "cosine", "haversine")


@dataclass(frozen=True)
class Kind:
    classes: dict[str, str]
    """For each metric served, the module and class that serve it. "" refines every row."""
    library: str = "numba"
    expert: tuple[str, ...] = ()
    """Where it can only approximate: the setting that shapes it, then those that set its effort."""


def _serving(path: str, *metrics: str) -> dict[str, str]:
    return dict.fromkeys((*_EUCLIDEAN, *metrics), path)


_UNSCREENED = dict.fromkeys(("chebyshev", "minkowski", "hamming"), "")
_SPARSE = _serving("inverted.InvertedIndex", "manhattan") | _UNSCREENED
KINDS = {
    "scan": Kind(_serving("scan.ScanIndex") | {"manhattan": "grid.GridIndex"} | _UNSCREENED),
    "kdtree": Kind(_serving("kdtree.TreeIndex", "manhattan", "chebyshev", "minkowski"), "scipy"),
    "faiss-flat": Kind(_serving("faiss_flat.FlatIndex", "manhattan"), "faiss"),
    "torch": Kind(_serving("gpu.index.TorchIndex", "manhattan"), "torch"),
    "faiss-lsh": Kind(_serving("faiss_rough.LshIndex"), "faiss", ("nbits", "candidates")),
    "faiss-hnsw": Kind(
        _serving("faiss_rough.HnswIndex", "manhattan"),
        "faiss",
        ("hnsw_m", "ef_search", "candidates"),
    ),
    "faiss-ivf": Kind(_serving("faiss_rough.IvfIndex"), "faiss", ("nlist", "nprobe", "candidates")),
}


def _tree_wins(points: Points) -> bool:
    """A tree's work grows exponentially with the dimensions; the scan's, with the points."""
    name, dimensions = points.metric.name, points.metric.plain_width(points.dimensions)
    if name in _UNSCREENED:
        return name != "hamming" and dimensions <= 16
    always, factor = (3, 10) if name == "manhattan" else (4, 60)
    return dimensions <= always or len(points) >= factor * 6 ** min(dimensions, 20)


def check(settings: Settings, points: AnyPoints) -> None:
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
    if name != "auto" and metric not in KINDS[name].classes:
        able = ", ".join(other for other, kind in KINDS.items() if metric in kind.classes)
        raise InvalidInput(f"the {name} index cannot serve the {metric} metric; use auto, {able}")
    for option in dict.fromkeys(option for kind in KINDS.values() for option in kind.expert):
        if getattr(settings, option) and (name == "auto" or option not in KINDS[name].expert):
            owners = " or ".join(other for other, kind in KINDS.items() if option in kind.expert)
            raise InvalidInput(f"{option} is a setting of the {owners} index, and not of {name}")


def choose(settings: Settings, points: AnyPoints) -> Recipe:
    """The index and device. A model moved to a machine that lacks its own gets what is there."""
    name, device = settings.index, settings.device
    if isinstance(points, SparsePoints):
        return Recipe("scan")
    tree = _tree_wins(points)
    if name == "auto" and device == "auto":
        wants_gpu = not tree and points.size >= _GPU_VALUES
    else:
        wants_gpu = name in ("auto", "torch") and device != "cpu"
    device = "cuda" if device == "auto" else device
    if wants_gpu and points.metric.name in KINDS["torch"].classes and devices.usable(device):
        return Recipe("torch", device)
    if name == "auto" or (name == "torch" and not devices.has_torch()):
        name = "kdtree" if tree else "scan"
    return Recipe(name, size=sum(getattr(settings, option) for option in KINDS[name].expert[:1]))


def _path(recipe: Recipe, points: AnyPoints) -> str:
    return (_SPARSE if isinstance(points, SparsePoints) else KINDS[recipe.name].classes)[
        points.metric.name
    ]


def recipes(settings: Settings, points: AnyPoints) -> tuple[Recipe | None, Recipe | None]:
    """The exact index, if the metric has one, and any separate approximate one."""
    chosen = choose(settings, points)
    if KINDS[chosen.name].expert:
        return choose(Settings(device="cpu"), points), chosen
    return (chosen if _path(chosen, points) else None), None


def cache_key(settings: Settings, points: AnyPoints) -> str:
    """A saved index is used only where this is unchanged: same recipe, kernels and library."""
    recipe = choose(settings, points)
    library = importlib.import_module(KINDS[recipe.name].library)
    return f"{recipe} {BUILD} {library.__version__}"


def build(recipe: Recipe, points: AnyPoints, saved: State | None = None, *extra: Any) -> Any:
    """An `Index` or a `Rough`, over plain points."""
    module, name = _path(recipe, points).rsplit(".", 1)
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(
        points, recipe, saved, *extra
    )
