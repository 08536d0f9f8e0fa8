"""`benchmarks.gpu` must run where only a few libraries are installed. docs/gpu.md says why."""

import subprocess
import sys
from pathlib import Path

ABSENT = (
    "faiss dask distributed grpc_health grpc_reflection prometheus_client sklearn scipy pandas "
    "threadpoolctl matplotlib platformdirs typer rich python_calamine uvloop httptools msgspec"
)
SCRIPT = f"""
import runpy, sys
sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith("knnd"))  # as on 3.12
sys.modules.update(dict.fromkeys({ABSENT.split()}))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_it_runs_with_eager_imports_and_few_libraries():
    small = "--device", "cpu", "--points", "600", "--queries", "1", "clustered-64", "decaying-80"
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, *small], cwd=Path(__file__).parents[1], text=True
    )
    assert printed.count("at recall 1.0000") >= 4
