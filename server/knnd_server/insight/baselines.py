"""k-NN beside scikit-learn's other learners, all on one split."""

import contextlib
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
import scipy.sparse

from knnd.errors import InvalidInput
from knnd.messages import Baseline
from knnd.values import Rows
from knnd_server.cancellation import check_cancelled
from knnd_server.insight import judging, validation
from knnd_server.insight.split import Split
from knnd_server.models.tasks import CLASSIFICATION
from knnd_server.models.version import Version
from knnd_server.search import POOL, Points, PointSet, SparsePoints
from knnd_server.workspace import claim

_MOST_TRAINING, _MOST_TESTED = 10_000, 5000  # an SVM's time grows with the square of the rows


def _matrices(train: PointSet, test: PointSet) -> tuple[Any, Any]:
    """As the model sees them, with categories one-hot."""
    if isinstance(train, Points) and isinstance(test, Points):
        claim(8 * (len(train) + len(test)) * train.metric.vector_width(train.dimensions))
        return train.as_vectors().coordinates(), test.as_vectors().coordinates()
    assert isinstance(train, SparsePoints) and isinstance(test, SparsePoints)
    claim(4 * (train.nbytes + test.nbytes))
    both = SparsePoints.join([train, test]).values
    used, columns = np.unique(both.columns, return_inverse=True)
    arrays = both.values, columns.astype(np.int32), both.offsets.astype(np.int32)
    matrix = scipy.sparse.csr_matrix(arrays, (len(both), max(len(used), 1)))
    return matrix[: len(train)], matrix[len(train) :]


def _others(split: Split) -> list[Baseline]:
    """The scores of `learners`, whose process ends as soon as the caller leaves."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(split.threads))
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "knnd_server.insight.learners"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ
            | threads
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        ) as process,
    ):
        assert process.stdin
        try:
            with contextlib.suppress(BrokenPipeError):  # its output will say why
                pickle.dump(split, process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
            while process.poll() is None:
                check_cancelled()
                time.sleep(0.02)
        finally:
            process.kill()
        output.seek(0)
        if process.returncode:
            raise RuntimeError(f"the baselines failed: {output.read()[-2000:]!r}")
        return [Baseline(*each) for each in json.loads(output.readlines()[-1])]


def compare(version: Version, given: Rows | None) -> tuple[tuple[Baseline, ...], str]:
    """Each learner's accuracy or RMSE, and a note on the split."""
    if version.schema.settings.multilabel:
        raise InvalidInput("baselines need one label for each row")
    live, settings = version.live_rows(), version.schema.settings
    claim(min(len(live) // 5 if given is None else len(given), _MOST_TESTED) * version.row_bytes)
    learned = given is None
    if given is None:
        tested, live = judging.set_aside(version, _MOST_TESTED)
        given = version.read(validation.sample_of(tested, _MOST_TESTED))
    elif len(given) > _MOST_TESTED:
        given = given[validation.sample_of(np.arange(len(given)), _MOST_TESTED)]
    if len(given) == 0 or len(live) < 4:
        raise InvalidInput("baselines need at least 5 rows")
    start = time.perf_counter()
    small = version.subset(validation.sample_of(live, _MOST_TRAINING))
    points, classes = small.parts[0].segment.points, len(small.classes.values)
    if version.schema.task is CLASSIFICATION and classes < 2:
        raise InvalidInput("baselines need at least two classes")
    claim(8 * math.prod(version.schema.outputs) * (len(points) + 5 * len(given)))
    trial = validation.held_out(small, given, settings.k, learned=learned)
    found = trial.map(lambda piece: (piece.near.predict(settings.weights), piece.truth))
    predicted, truth = map(np.concatenate, zip(*found, strict=True))
    seconds, answers = time.perf_counter() - start, small.answers(small.live_rows())
    plain = version.schema.encoding.plain  # the others get no help from a guide
    if plain is not version.schema.encoding:
        points = plain.encode(small.parts[0].segment.rows.points, 0)
    train, test = _matrices(points, plain.encode(given.points, 0))
    split = Split(train, answers, test, truth, classes, POOL.size)
    claim(split.learning_bytes)
    note = f"The baselines were all fitted on {len(points):,} rows and tested on {len(given):,}."
    return (Baseline("k-NN", split.score(predicted), seconds), *_others(split)), note
