"""k-means cells. They only order the work, so a rough clustering will do."""

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import products
from knnd_server.search.kernels.jit import kernel
from knnd_server.search.threads import POOL

_ROUNDS = 8


class Centres:
    def __init__(self, values: Array) -> None:
        self.values = values
        self.panels = products.panels(values)
        self.squares = np.einsum("ij,ij->i", values, values, dtype=np.float64)

    def assign(self, vectors: Array) -> tuple[Array, Array]:
        """Each float32 vector's nearest centre, and its squared distance from it."""
        halves = (0.5 * self.squares).astype(np.float32)

        def nearest(block: slice) -> Array:
            scores = products.product(vectors[block], self.panels)[:, : len(halves)]
            scores -= halves
            return np.asarray(scores.argmax(axis=1))

        cells = np.concatenate(POOL.map_blocks(nearest, len(vectors), most=384, least=96))
        gaps = vectors[:, : self.values.shape[1]] - self.values[cells]
        return cells, np.einsum("ij,ij->i", gaps, gaps)


@kernel
def _sums(sample: Array, cells: Array, count: int) -> Array:
    """NumPy's ways to do this hold the GIL for long enough to stall queries."""
    sums = np.zeros((count, sample.shape[1]))
    for row, cell in enumerate(cells):
        for column in range(sample.shape[1]):
            sums[cell, column] += sample[row, column]
    return sums


def cluster(sample: Array, count: int) -> Centres:
    """Lloyd's algorithm, which between rounds moves the least useful centres to the worst cells."""
    random = np.random.default_rng(0)
    values = sample[random.choice(len(sample), count, replace=False)]
    for remaining in range(_ROUNDS - 1, -1, -1):
        cells, squares = Centres(values).assign(sample)
        order = np.lexsort((random.random(len(cells)), cells))
        sizes = np.bincount(cells, minlength=count)
        starts = np.cumsum(sizes) - sizes
        filled = np.flatnonzero(sizes)
        values[filled] = _sums(sample, cells, count)[filled] / sizes[filled, None]
        if remaining >= 2:
            costs = np.bincount(cells, squares, count)
            ranked = np.argsort(costs)
            light, heavy = ranked[: count // 8], ranked[::-1][: count // 8]
            moved = costs[heavy] > 4 * costs[light]
            light, heavy = light[moved], heavy[moved]
            values[light] = 0.9 * values[heavy] + 0.1 * sample[order[starts[heavy]]]
    return Centres(values)
