"""Chooses and builds the indexes in `knnd._options.indexes`, importing each on first use."""

import importlib
from collections.abc import Callable

from knnd._options.indexes import EXPERT_SETTINGS, INDEXES, indexes_with
from knnd._options.metrics import NORMS
from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd.values import Array
from knnd_server.search.indexes.base import ApproximateIndex, Index, IndexSpec, IndexState
from knnd_server.search.indexes.gpu import devices
from knnd_server.search.kernels.jit import BUILD
from knnd_server.search.points import Points, PointSet
from knnd_server.search.sparse_points import SparsePoints

_FEW = 16  # dimensions; a tree then skips nearly everything


def check_index(settings: Settings, points: PointSet) -> None:
    """Refuses, at fit, what cannot be served here."""
    name, metric, device = settings.index, points.metric, settings.device
    if device.startswith("cuda"):
        if name not in ("auto", "torch"):
            raise InvalidInput(f"the {name} index runs on the CPU; on {device}, use auto or torch")
        devices.require(device)
        name = "torch"
    if name == "torch" and not devices.has_torch():
        raise InvalidInput(f"the torch index needs torch; {devices.INSTALL_TORCH}")
    if isinstance(points, SparsePoints) and name not in ("auto", "scan"):
        raise InvalidInput(f"the {name} index cannot serve text or sparse points; use auto or scan")
    if name != "auto" and not INDEXES[name].serves(metric.power):
        able = ", ".join(other for other, kind in INDEXES.items() if kind.serves(metric.power))
        refusal = f"the {name} index cannot serve the {metric.kind.name} metric"
        raise InvalidInput(f"{refusal}; use auto, {able}")
    for option in EXPERT_SETTINGS:
        if getattr(settings, option) and name not in indexes_with(option):
            owners = " or ".join(indexes_with(option))
            raise InvalidInput(f"{option} is a setting of the {owners} index, and not of {name}")


def choose_index(settings: Settings, points: PointSet) -> IndexSpec:
    """The index and device. A model moved to a machine that lacks its own gets what is there.

    Where both are `auto` it is on the CPU, and `gpu_routing` may add a GPU beside it.
    """
    name, device = settings.index, settings.device
    if not isinstance(points, Points):
        return IndexSpec("scan")
    few = points.metric.vector_width(points.dimensions) <= _FEW
    wants_gpu = device.startswith("cuda") or (name, device) == ("torch", "auto")
    device = "cuda" if device == "auto" else device
    if wants_gpu and INDEXES["torch"].serves(points.metric.power) and devices.usable(device):
        return IndexSpec("torch", device)
    if name == "auto" or (name == "torch" and not devices.has_torch()):
        name = "kdtree" if few and points.metric.power not in (0, *NORMS) else "scan"
    size = sum(getattr(settings, setting.name) for setting in INDEXES[name].settings[:1])
    return IndexSpec(name, size=size, approximate=settings.recall < 1)


def index_specs(settings: Settings, points: PointSet) -> tuple[IndexSpec, IndexSpec | None]:
    """The exact index, and any separate approximate one."""
    chosen = choose_index(settings, points)
    return (chosen, None) if INDEXES[chosen.name].exact else (IndexSpec("scan"), chosen)


def index_cache_key(settings: Settings, points: PointSet) -> str:
    """A saved index is used only where this is unchanged: same spec, kernels and library."""
    spec = choose_index(settings, points)
    library = importlib.import_module(INDEXES[spec.name].library)
    return f"{spec} {BUILD} {library.__version__}"


def _factory(spec: IndexSpec) -> Callable[..., object]:
    module, name = INDEXES[spec.name].factory.rsplit(".", 1)
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)  # type: ignore[no-any-return]


def build[P: PointSet](
    spec: IndexSpec, vectors: P, saved: IndexState | None = None
) -> Index[P] | None:
    """None where no index helps under this metric, and every row is refined."""
    index = _factory(spec)(vectors, spec, saved)
    assert index is None or isinstance(index, Index)
    return index


def build_approximate(
    spec: IndexSpec, vectors: Points, saved: IndexState | None, held_out: Array
) -> ApproximateIndex:
    index = _factory(spec)(vectors, spec, saved, held_out)
    assert isinstance(index, ApproximateIndex)
    return index
