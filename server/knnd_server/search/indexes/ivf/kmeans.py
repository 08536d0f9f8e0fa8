"""k-means, for the IVF lists. They only order the work, so a rough clustering will do."""

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels import matmul
from knnd_server.search.kernels.jit import kernel
from knnd_server.search.threads import POOL

_ROUNDS = 8


class Centroids:
    def __init__(self, values: Array) -> None:
        self.values = values
        self.panels = matmul.panels(values)
        self.squares = np.einsum("ij,ij->i", values, values, dtype=np.float64)

    def assign(self, vectors: Array) -> tuple[Array, Array]:
        """Each float32 vector's nearest centroid, and its squared distance from it."""
        halves = (0.5 * self.squares).astype(np.float32)

        def nearest(part: slice) -> tuple[Array, Array]:
            scores = matmul.product(vectors[part], self.panels)[:, : len(halves)]
            scores -= halves
            labels = scores.argmax(axis=1)
            gaps = vectors[part, : self.values.shape[1]] - self.values[labels]
            return labels, np.einsum("ij,ij->i", gaps, gaps)

        found = POOL.map_blocks(nearest, len(vectors), most=384, least=96)
        labels, squares = map(np.concatenate, zip(*found, strict=True))
        return labels, squares


@kernel
def _sums(sample: Array, labels: Array, count: int) -> Array:
    """NumPy's ways to do this hold the GIL for long enough to stall queries."""
    sums = np.zeros((count, sample.shape[1]))
    for row, label in enumerate(labels):
        for column in range(sample.shape[1]):
            sums[label, column] += sample[row, column]
    return sums


def kmeans(sample: Array, count: int) -> Centroids:
    """Lloyd's algorithm. Between rounds, the least useful centroids move to the worst clusters."""
    random = np.random.default_rng(0)
    values = sample[random.choice(len(sample), count, replace=False)]
    for remaining in range(_ROUNDS - 1, -1, -1):
        labels, squares = Centroids(values).assign(sample)
        order = np.lexsort((random.random(len(labels)), labels))
        sizes = np.bincount(labels, minlength=count)
        starts = np.cumsum(sizes) - sizes
        filled = np.flatnonzero(sizes)
        values[filled] = _sums(sample, labels, count)[filled] / sizes[filled, None]
        if remaining >= 2:
            costs = np.bincount(labels, squares, count)
            ranked = np.argsort(costs)
            light, heavy = ranked[: count // 8], ranked[::-1][: count // 8]
            moved = costs[heavy] > 4 * costs[light]
            light, heavy = light[moved], heavy[moved]
            values[light] = 0.9 * values[heavy] + 0.1 * sample[order[starts[heavy]]]
    return Centroids(values)
