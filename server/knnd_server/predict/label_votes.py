"""Votes where each neighbour has any number of labels, and gives its whole vote to each."""

import numpy as np

from knnd.values import Array
from knnd_server.predict.votes import Neighborhoods
from knnd_server.search import kernel

PADDING = -2
"""Fills a list of class numbers to the width of the longest. -1 is a label that is unknown."""
_HALF = 0.5 - 1e-13  # a half can come out lower, by the order in which it was summed


@kernel
def _tally_lists(members: Array, votes: Array, class_count: int) -> tuple[Array, Array]:
    """The classes with half the vote or more, padded; and the sum of the squares of all shares."""
    # The shares sum to at most the width of a list, so at most twice as many reach a half.
    winners = np.full((len(members), 2 * members.shape[2]), PADDING, np.int32)
    totals, squares = np.zeros(class_count), np.zeros(len(members))
    for q in range(len(members)):
        for at in range(members.shape[1]):
            for member in members[q, at]:
                if member >= 0:
                    totals[member] += votes[q, at]
        count = 0
        for at in range(members.shape[1]):
            for member in members[q, at]:
                if member >= 0:
                    total, totals[member] = totals[member], 0.0
                    squares[q] += total * total
                    if total >= _HALF:
                        winners[q, count] = member
                        count += 1
    return winners, squares


def _keys(lists: Array, classes: int) -> Array:
    """A number for each class in each query's lists, and a negative one for any other entry."""
    rows = np.arange(len(lists)).reshape(-1, *[1] * (lists.ndim - 1))
    return np.where(lists >= 0, rows * classes + lists, -1)


def among(lists: Array, truth: Array, classes: int) -> Array:
    """Which entries of each query's lists are in its true list."""
    return np.asarray(np.isin(_keys(lists, classes), _keys(truth, classes)) & (lists >= 0))


class LabelNeighborhoods(Neighborhoods):
    """Its answers are [query, k, member], and its predictions [query, member]."""

    def predict(self, weighting: str) -> Array:
        return _tally_lists(self.answers, self.vote_shares(weighting), self.classes)[0]

    def shares(self, weighting: str) -> Array:
        keys, shape = _keys(self.answers, self.classes), (len(self.answers), self.classes)
        votes = np.broadcast_to(self.vote_shares(weighting)[:, :, None], keys.shape)
        totals = np.bincount(keys[keys >= 0], votes[keys >= 0], shape[0] * shape[1])
        return np.minimum(totals, 1.0).reshape(shape)

    def loss_sums(self, truth: Array, weighting: str) -> tuple[float, float, float]:
        """The labels wrongly given or missed, over all those given or true, make 1 - micro F1."""
        votes = self.vote_shares(weighting)
        winners, squares = _tally_lists(self.answers, votes, self.classes)
        true, hits = int((truth != PADDING).sum()), int(among(winners, truth, self.classes).sum())
        total = true + int((winners >= 0).sum())
        right = (among(self.answers, truth, self.classes).sum(axis=2) * votes).sum()
        brier = (true - 2 * right + squares.sum()) / max(true, 1)
        return total - 2 * hits, brier * total, max(total, 1e-300)
