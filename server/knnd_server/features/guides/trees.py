"""Boosted trees as arrays, scored without branches as in QuickScorer (Lucchese et al., 2015).

A tree's leaves are the bits of one word, from left to right. Each node whose test sends a row to
the right clears the leaves of its left side. The lowest bit that is left is the row's leaf.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from knnd.values import Array
from knnd_server.features.guides.inputs import RANKS
from knnd_server.features.guides.records import Record, require
from knnd_server.search import POOL, kernel

LEAVES = 32
_BLOCK = 128  # rows that go through a tree together
_FEW = 8  # rows; fewer go one by one


@kernel
def _score_each(
    rows: Array, sets: tuple[Array, Array], trees: tuple[Array, ...], out: Array
) -> None:
    (set_columns, members), (columns, thresholds, masks, leaves, outputs) = sets, trees
    width = rows.shape[1]
    values = np.empty(width + len(set_columns), np.float32)
    for row in range(len(rows)):
        for column in range(width):
            values[column] = rows[row, column]
        for at in range(len(set_columns)):
            values[width + at] = members[at, np.uint8(values[set_columns[at]])]
        for tree in range(len(leaves)):
            left = np.uint32(0xFFFFFFFF)
            for node in range(LEAVES):
                right = values[columns[tree, node]] > thresholds[tree, node]
                left = np.uint32(left & (masks[tree, node] | np.uint32(np.uint32(right) - 1)))
            out[row, outputs[tree]] += leaves[tree, np.uint32(trailing_zeros(left)) % LEAVES]


@kernel
def _score_blocks(
    rows: Array, sets: tuple[Array, Array], trees: tuple[Array, ...], out: Array
) -> None:
    """The same sums in the same order, with a block's rows side by side."""
    (set_columns, members), (columns, thresholds, masks, leaves, outputs) = sets, trees
    width = rows.shape[1]
    values = np.zeros((width + len(set_columns), _BLOCK), np.float32)
    left, sums = np.empty(_BLOCK, np.uint32), np.empty((out.shape[1], _BLOCK))
    for first in range(0, len(rows), _BLOCK):
        count = min(_BLOCK, len(rows) - first)
        for row in range(count):
            for column in range(width):
                values[column, row] = rows[first + row, column]
        for at in range(len(set_columns)):
            for row in range(count):
                values[width + at, row] = members[at, np.uint8(values[set_columns[at], row])]
        for row in range(count):
            for output in range(len(sums)):
                sums[output, row] = out[first + row, output]
        for tree in range(len(leaves)):
            left[:] = 0xFFFFFFFF
            for node in range(0, LEAVES, 2):
                if thresholds[tree, node] == np.inf:
                    break
                one, other = values[columns[tree, node]], values[columns[tree, node + 1]]
                low, high = thresholds[tree, node], thresholds[tree, node + 1]
                mask, other_mask = masks[tree, node], masks[tree, node + 1]
                for row in range(_BLOCK):
                    kept = np.uint32(left[row] & mask) if one[row] > low else left[row]
                    left[row] = np.uint32(kept & other_mask) if other[row] > high else kept
            own, total = leaves[tree], sums[outputs[tree]]
            for row in range(_BLOCK):
                total[row] += own[np.uint32(trailing_zeros(left[row])) % LEAVES]
        for row in range(count):
            for output in range(len(sums)):
                out[first + row, output] = sums[output, row]


@dataclass(frozen=True, eq=False)
class Trees(Record):
    """Of all the folds. The first four are [tree, LEAVES], and spare nodes test for infinity."""

    columns: Array
    """uint32. Past the inputs' own, they are the tests of the sets."""
    thresholds: Array
    masks: Array
    leaves: Array
    outputs: Array
    """uint32: the score that each tree adds to."""
    set_columns: Array
    sets: Array
    """[set, RANKS / 8]: a bit for each rank of a category column, set where it goes right."""
    starts: Array
    """[fold + 1, 2]: each fold's first tree, and first set."""

    @cached_property
    def _folds(self) -> list[tuple[tuple[Array, Array], tuple[Array, ...]]]:
        """Each one's sets and trees, as the kernels take them."""
        members = np.unpackbits(self.sets, axis=1, bitorder="little")
        trees = self.columns, self.thresholds, self.masks, self.leaves, self.outputs
        return [
            ((self.set_columns[a:b], members[a:b]), tuple(each[first:last] for each in trees))
            for (first, a), (last, b) in itertools.pairwise(self.starts.tolist())
        ]

    def check(self, width: int, outputs: int, folds: int) -> None:
        words = self.columns, self.masks, self.outputs, self.set_columns
        tables = self.columns, self.thresholds, self.masks, self.leaves
        require(all(each.dtype == np.uint32 for each in words) and len(self._folds) == folds)
        require(all(each.shape == (len(self.outputs), LEAVES) for each in tables))
        require(self.sets.shape == (len(self.set_columns), RANKS // 8))
        require((self.outputs < outputs).all() and (self.set_columns < width).all())
        require(all((trees[0] < width + len(sets[0])).all() for sets, trees in self._folds))

    def scores(self, inputs: Array, fold: int | None, outputs: int) -> Array:
        """With no fold, the mean of all."""
        total = np.zeros((len(inputs), outputs))
        folds = self._folds if fold is None else [self._folds[fold]]

        def score(part: slice) -> None:
            rows = inputs[part]
            for sets, trees in folds:
                (_score_each if len(rows) < _FEW else _score_blocks)(rows, sets, trees, total[part])

        POOL.map_blocks(score, len(inputs), 64 * _BLOCK, least=2 * _BLOCK)
        return total / len(folds)
