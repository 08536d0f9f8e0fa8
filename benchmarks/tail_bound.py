"""The share of pairs that the GPU's tail bound leaves, counted on the CPU."""

import numpy as np

from benchmarks import harness
from knnd_server.search.indexes.gpu import codes
from knnd_server.search.metrics import Metric
from knnd_server.search.points import Points


def main():
    arguments = harness.parser(__doc__, "fashion-mnist", "goemotions").parse_args()
    widths = 64, 128, 192, 256
    table = harness.Table(
        "Pairs left at k=10, by leading directions", "set", *widths, "columns used"
    )
    for data in harness.datasets(arguments):
        points = Points.of(data.train, Metric.named("euclidean"))
        shares = codes.shares_left(points, codes.leading_directions(points).astype(np.float32))
        cells = [f"{share:.3%}" for share in shares] + [""] * len(widths)
        table.row(data.name, *cells[: len(widths)], codes.choose_coder(points).columns)


if __name__ == "__main__":
    main()
