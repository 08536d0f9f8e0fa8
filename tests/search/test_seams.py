"""The tables of metrics and indexes agree with the code that they name."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from knnd._options.indexes import EXPERT_SETTINGS
from knnd._options.metrics import METRICS
from knnd.settings import OPTIONS
from knnd_server import search
from knnd_server.search.kernels import distances, jit
from knnd_server.search.metrics import Metric

USED_INDEXES = """
import sys, numpy as np, knnd
with knnd.embedded() as client:
    client.fit("m", np.random.default_rng(0).normal(size=(3000, 2))).neighbors([[0, 0]])
print(*(name.split(".")[3] for name in sys.modules if ".search.indexes." in name))
"""


def test_every_metric_has_a_formula_and_every_expert_setting_a_field():
    assert set(METRICS) == set(distances.FORMULAS)
    assert set(EXPERT_SETTINGS) <= set(OPTIONS)


def test_a_metric_with_no_formula_is_not_measured_as_another():
    metric = Metric.named("euclidean")
    vars(metric)["operand"] = len(distances.FORMULAS), 2.0, np.empty(0)
    points = search.Points.of(np.eye(2), metric)
    with pytest.raises(NotImplementedError, match="no formula"):
        search.search(points, None, points, 1, None)


def test_the_build_covers_every_file_that_a_kernel_can_call():
    paths = set(Path(search.__file__).parent.rglob("*.py"))
    marks = "@inner", "@inlined", "@relaxed", "@kernel", "intrinsic"
    compiled = {path for path in paths if any(mark in path.read_text() for mark in marks)}
    self_contained = {"guard.py", "kmeans.py"}
    assert {path.name for path in compiled - set(jit.SOURCES)} == self_contained


def test_only_the_index_in_use_is_imported():
    used = set(subprocess.check_output([sys.executable, "-c", USED_INDEXES], text=True).split())
    assert "box_tree" in used and not used & {"ivf", "l1_grid", "inverted", "faiss", "kdtree"}
