"""What each index takes in memory, known before it is built. benchmarks/limits.py tries these."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from knnd.settings import Settings
from knnd_server.search import indexes
from knnd_server.search.indexes import sizes
from knnd_server.search.indexes.base import IndexSpec
from knnd_server.search.points import PointSet
from knnd_server.search.sparse_points import SparsePoints


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    held: int
    building: int
    """Besides that, while it is built, saved or loaded."""


@dataclass(frozen=True)
class _Shape:
    """Of the vectors that an index is built from."""

    count: int
    width: int
    itemsize: int
    power: float
    expanded: int
    """The bytes of all the vectors at once, where they are not the points themselves."""

    @property
    def floats(self) -> int:
        return 4 * self.count * self.width

    def sample(self, most: int, copies: int) -> int:
        """Some rows and their float32 form, or else that many `copies` of the float32 form."""
        return min(most, self.count) * self.width * max(self.itemsize + 4, 4 * copies)


def _box_tree(shape: _Shape) -> Footprint:
    held = shape.floats * 8 // 7 + 4 * shape.count
    return Footprint(held, shape.floats * 9 // 4 + 8 * shape.count + shape.expanded)


def _ivf_scan(shape: _Shape, spec: IndexSpec) -> Footprint:
    count, width, most = shape.count, shape.width, sizes.ivf_sample(shape.width)
    lists, pca = (
        max(min(sizes.ivf_lists(count, spec), most // 16), 1),
        sizes.worth_pca(count, width),
    )
    basis = width * width if pca else 0
    held = (count + 8 * lists) * (width * 11 // 10 + 40) + 5 * (lists * width + basis)
    training = max(
        shape.sample(min(sizes.PCA_SAMPLE, most), 2) + 24 * basis,
        min(48 * lists, most, count) * 4 * width,
    )
    # Training ends before the codes are made. Loading holds them twice.
    return Footprint(held, max(training - held, held, 72 * count + training // 3))


def _scan(shape: _Shape, spec: IndexSpec) -> Footprint:
    if shape.power not in (1, 2):
        boxed = shape.power == math.inf and shape.width <= sizes.MAX_NORM_BOXES
        return _box_tree(shape) if boxed else Footprint(0, 0)
    if shape.width <= sizes.ALWAYS_BOXES:
        return _box_tree(shape)
    if shape.power == 1:
        other = Footprint(shape.count * (shape.width + 20), 0)
    else:
        other = _ivf_scan(shape, spec)
    if not sizes.tries_boxes(shape.count, shape.width, shape.power):
        return other
    boxes = _box_tree(shape)
    return Footprint(max(boxes.held, other.held), max(boxes.building, other.building))


def _kdtree(shape: _Shape, spec: IndexSpec) -> Footprint:
    return Footprint(2 * shape.floats + 24 * shape.count, 16 * shape.count + shape.expanded)


def _flat(shape: _Shape, spec: IndexSpec) -> Footprint:
    return Footprint(shape.floats, 8 * shape.count)


def _torch(shape: _Shape, spec: IndexSpec) -> Footprint:
    """What a GPU has no room for is counted when that is known."""
    return Footprint(shape.floats + 4 * shape.count if spec.device == "cpu" else 0, 0)


def _lsh(shape: _Shape, spec: IndexSpec) -> Footprint:
    bits = sizes.lsh_bits(shape.width, spec.size)
    rotation = 4 * bits * max(bits, shape.width)
    held = shape.count * bits // 8 + rotation
    training = shape.sample(sizes.FAISS_SAMPLE, 1) + 8 * bits * sizes.FAISS_SAMPLE
    return Footprint(held, max(held, training))


def _faiss_ivf(shape: _Shape, spec: IndexSpec) -> Footprint:
    lists, code = sizes.faiss_lists(shape.count, spec.size), max(shape.width // 4, 32)
    # Its lists grow by doubling.
    held = (shape.count + 16 * lists) * (code + 8) * 3 // 2 + lists * (4 * shape.width + 4096)
    training = shape.sample(max(64 * lists, sizes.FAISS_SAMPLE), 1)
    return Footprint(held, max(held, training))


def _hnsw(shape: _Shape, spec: IndexSpec) -> Footprint:
    held = shape.floats + shape.count * (9 * sizes.hnsw_links(spec.size) + 32)
    return Footprint(held, held + 48 * shape.count)


_DENSE: dict[str, Callable[[_Shape, IndexSpec], Footprint]] = {
    "scan": _scan,
    "kdtree": _kdtree,
    "faiss-flat": _flat,
    "torch": _torch,
    "faiss-lsh": _lsh,
    "faiss-ivf": _faiss_ivf,
    "faiss-hnsw": _hnsw,
}


def of_spec(spec: IndexSpec, like: PointSet, count: int) -> Footprint:
    """Of one index over `count` points like these."""
    if isinstance(like, SparsePoints):
        entries = like.size * count // max(len(like), 1)
        return Footprint(16 * (entries + min(entries, like.values.width)), 16 * entries)
    metric = like.metric
    width = metric.vector_width(like.scratch)
    if metric.category_weights or metric.kind.geographic:
        shape = _Shape(count, width, 8, metric.power, 8 * count * (width + 2 * like.scratch))
    else:
        shape = _Shape(count, width, like.operand[0].itemsize, metric.power, 0)
    return _DENSE[spec.name](shape, spec)


def of_graph(settings: Settings, like: PointSet, count: int) -> Footprint | None:
    """None where a `Searcher` makes no graph: for one thing, where all that it holds would then
    take more than the points do.
    """
    if settings.index != "auto" or settings.recall == 1 or count < sizes.LEAST_GRAPH_POINTS:
        return None
    if isinstance(like, SparsePoints) or like.metric.power != 2:
        return None
    width = like.metric.vector_width(like.scratch)
    each = -(-width // 16) * 16 + 16 + 4 * sizes.GRAPH_DEGREE
    large = width > sizes.EVER_BOXES and count * width >= sizes.LEAST_GRAPH_VALUES
    if not large or each > 0.65 * like.scratch * like.operand[0].itemsize:
        return None
    on_cpu = indexes.choose_index(settings, like).name == "scan"
    return Footprint(count * each, count * each) if on_cpu else None


def index_footprint(settings: Settings, like: PointSet, count: int) -> Footprint:
    """Of a `Searcher` over `count` points like these."""
    if count == 0:
        return Footprint(0, 0)
    exact, separate = indexes.index_specs(settings, like)
    found = [of_spec(exact, like, count)]
    if separate and count >= sizes.LEAST_TUNED:
        found.append(of_spec(separate, like, count))
    # Duplicates are ranked by a sort of all the rows.
    building = max(48 * count, *(each.building for each in found))
    if graph := of_graph(settings, like, count):  # it is saved and loaded with the scan
        found.append(graph)
        building = max(building, graph.building + found[0].held)
    return Footprint(sum(each.held for each in found) + 4 * count, building)
