"""What recall tuning has found of each region of an index, as a float64 table that kernels read.

A query takes the row of its nearest IVF list. It searches harder by that many steps of EFFORT, and
its answer stands only if its k-th neighbour lies between NEAREST and FARTHEST.
"""

import numpy as np

from knnd.values import Array
from knnd_server.search.kernels.jit import inlined

EFFORT, NEAREST, FARTHEST = range(3)
MOST_EFFORT = 4


def uniform(effort: int) -> Array:
    """A table of one row, which serves every list."""
    return np.array([[effort, 0.0, np.inf]])


@inlined
def of_list(table: Array, list_no: int) -> tuple[float, float, float]:
    row = table[min(list_no, len(table) - 1)]
    return row[EFFORT], row[NEAREST], row[FARTHEST]
