"""knnd against its peers. docs/performance.md gives the commands and the method."""

import contextlib
import os
import sys
from pathlib import Path

# So that they run from a checkout, with no install.
sys.path += [str(Path(__file__).parents[1] / part) for part in ("client", "server")]

# Some machines pin OpenBLAS to slow kernels, which would flatter knnd. FAISS's own OpenBLAS, on
# the other hand, does not recognise new CPUs and has to be told.
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.pop("OPENBLAS_CORETYPE", None)
with contextlib.suppress(OSError):
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
