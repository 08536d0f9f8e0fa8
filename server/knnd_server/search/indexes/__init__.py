"""The table of indexes, and how `auto` chooses among them. Each is imported on first use."""

import importlib
from dataclasses import dataclass

from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd_server.search.indexes import devices
from knnd_server.search.indexes.base import Index, Recipe, State
from knnd_server.search.kernels.jit import BUILD
from knnd_server.search.points import Points


_GPU_VALUES = 1 << 24  # under this many, the CPU is done in the time that launches and copies take


@dataclass(frozen=True)
class Kind:
    classes: dict[str, str]
    """For each metric served, the module and class that serve it."""
    library: str = "numba"


def _serving(path: str, *metrics: str) -> dict[str, str]:
    return dict.fromkeys(("euclidean", "cosine", *metrics), path)


KINDS = {
    "scan": Kind(_serving("scan.ScanIndex") | {"manhattan": "grid.GridIndex"}),
    "kdtree": Kind(_serving("kdtree.TreeIndex", "manhattan"), "scipy"),
    "faiss-flat": Kind(_serving("faiss_flat.FlatIndex", "manhattan"), "faiss"),
    "torch": Kind(_serving("gpu.index.TorchIndex", "manhattan"), "torch"),
}


def _tree_wins(points: Points) -> bool:
    """A tree's work grows exponentially with the dimensions; the scan's, with the points."""
    if points.metric == "manhattan":
        return points.dimensions <= 3 or len(points) >= 10 * 6 ** min(points.dimensions, 20)
    return points.dimensions <= 4 or len(points) >= 60 * 6 ** min(points.dimensions, 20)


def check(settings: Settings) -> None:
    """Refuses, at fit, what cannot be served here."""
    name, metric, device = settings.index, settings.metric, settings.device
    if device.startswith("cuda"):
        if name not in ("auto", "torch"):
            raise InvalidInput(f"the {name} index runs on the CPU; on {device}, use auto or torch")
        devices.require(device)
        name = "torch"
    if name == "torch" and not devices.has_torch():
        raise InvalidInput(f"the torch index needs torch; {devices.INSTALL_TORCH}")
    if name != "auto" and metric not in KINDS[name].classes:
        able = ", ".join(other for other, kind in KINDS.items() if metric in kind.classes)
        raise InvalidInput(f"the {name} index cannot serve the {metric} metric; use one of {able}")


def choose(settings: Settings, points: Points) -> Recipe:
    """The index and device. A model moved to a machine that lacks its own gets what is there."""
    name, device = settings.index, settings.device
    tree = _tree_wins(points)
    if name == "auto" and device == "auto":
        wants_gpu = not tree and points.values.size >= _GPU_VALUES
    else:
        wants_gpu = name in ("auto", "torch") and device != "cpu"
    device = "cuda" if device == "auto" else device
    if wants_gpu and points.metric in KINDS["torch"].classes and devices.usable(device):
        return Recipe("torch", device)
    if name == "auto" or (name == "torch" and not devices.has_torch()):
        name = "kdtree" if tree else "scan"
    return Recipe(name)


def cache_key(settings: Settings, points: Points) -> str:
    """A saved index is used only where this is unchanged: same recipe, kernels and library."""
    recipe = choose(settings, points)
    library = importlib.import_module(KINDS[recipe.name].library)
    return f"{recipe} {BUILD} {library.__version__}"


def build(recipe: Recipe, points: Points, saved: State | None = None) -> Index:
    module, name = KINDS[recipe.name].classes[points.metric].rsplit(".", 1)
    kind: type[Index] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return kind(points, recipe, saved)
