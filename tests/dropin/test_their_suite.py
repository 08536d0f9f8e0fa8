"""scikit-learn's own tests of its neighbours, as installed, run on knnd's estimators."""

import json
import os
import subprocess
import sys
from pathlib import Path

MODULES = "test_neighbors", "test_lof", "test_neighbors_pipeline"
KNOWN = {
    "test_auto_algorithm[X3-euclidean-None-kd_tree]": "a private detail: `_fit_method`",
    **{
        f"test_k_and_radius_neighbors_duplicates[{algorithm}]": "which of three equal rows is first"
        for algorithm in ("auto", "ball_tree", "brute", "kd_tree")
    },
}


def test_all_pass_but_those_of_private_details(tmp_path):
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    modules = (f"sklearn.neighbors.tests.{name}" for name in MODULES)
    ran = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "--disable-warnings",
            "-p",
            "in_place",
            "--pyargs",
            *modules,
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path, "OUTCOMES": "outcomes.json"},
        capture_output=True,
        text=True,
    )
    outcomes, searches = json.loads((tmp_path / "outcomes.json").read_text())
    failed = {name for name, outcome in outcomes.items() if outcome == "failed"}
    assert failed == KNOWN.keys(), ran.stdout[-20_000:]
    assert list(outcomes.values()).count("passed") >= 690
    assert searches > 2000, "scikit-learn did the searching"
