"""Runs the guide's curl, grpcurl and Node.js examples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.datasets import load_iris

ROOT = Path(__file__).parents[2]
NODE_MODULES = Path(sys.prefix, "node", "node_modules")
EXAMPLES = re.findall(
    r"^```(bash|js)\n(.*?)^```", (ROOT / "docs/guide.md").read_text(), re.M | re.S
)


@pytest.mark.parametrize("at", range(4), ids=["curl", "fetch", "grpcurl", "grpc-js"])
def test_the_guides_examples_classify(server, remote, tmp_path, at):
    language, text = EXAMPLES[at]
    program = "node" if language == "js" else text.split()[0]
    if not shutil.which(program) or ("@grpc" in text and not NODE_MODULES.exists()):
        pytest.skip(f"needs {program}, and what `make test` installs for it")
    iris = load_iris()
    model = remote.fit("iris", iris.data, labels=iris.target_names[iris.target])
    text = text.replace("localhost:8080", server.http_address)
    (script := tmp_path / "example.mjs").write_text(text.replace("localhost:50051", server.address))
    (tmp_path / "protos").symlink_to(ROOT / "protos")
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    said = subprocess.check_output(
        ["node" if language == "js" else "bash", script],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
        text=True,
        timeout=60,
    )
    assert re.search(r'^setosa$|"predictions":[\s{]*("strings": )?\[\s*"setosa"', said), said
    assert model.info().count == 150
