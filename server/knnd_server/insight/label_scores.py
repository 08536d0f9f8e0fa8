"""F1 and its kin, where a row has any number of labels."""

from typing import Any

import numpy as np

from knnd.values import Array, Column
from knnd_server.models.version import Version
from knnd_server.predict.label_votes import PADDING, among


class LabelScores:
    """Each label's hits, predictions and true rows, gathered over pieces."""

    def __init__(self, version: Version) -> None:
        self._version, self._count = version, len(version.classes.values)
        self._sums = np.zeros((3, self._count), np.int64)
        self._rows = self._right = self._unknown = 0

    def add(self, predicted: Array, truth: Array) -> None:
        hit = among(predicted, truth, self._count)
        for sums, own in zip(self._sums, (predicted[hit], predicted, truth), strict=True):
            sums += np.bincount(own[own >= 0], minlength=self._count)
        given, true = (predicted >= 0).sum(axis=1), (truth != PADDING).sum(axis=1)
        self._right += int((2 * hit.sum(axis=1) == given + true).sum())
        self._rows += len(truth)
        self._unknown += int((truth == -1).sum())

    def unseen(self, labels: Column | None) -> Column | None:
        if labels is None or not self._unknown:
            return None
        return self._version.schema.vocabulary.unseen(labels, self._version.classes)

    def figures(self, unseen: Column | None) -> dict[str, Any]:
        """The macro mean is over the labels that are true or predicted somewhere."""
        hits, given, support = self._sums
        occurs, total = given + support > 0, int((given + support).sum()) + self._unknown
        scores = 2 * hits[occurs] / (given + support)[occurs]
        labels = len(scores) + (0 if unseen is None else len(unseen))
        with np.errstate(invalid="ignore"):
            precision, recall = hits / given, hits / support
        return {
            "accuracy": self._right / self._rows,
            "micro_f1": 2 * int(hits.sum()) / total if total else 1.0,
            "macro_f1": float(scores.sum()) / labels if labels else 1.0,
            "classes": self._version.classes.values,
            "precision": precision,
            "recall": recall,
            "support": support,
        }
