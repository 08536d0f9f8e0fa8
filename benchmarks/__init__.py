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

if os.environ.get("HOLD_TO_AVX2"):  # scikit-learn-intelex still picks its own code
    os.environ |= {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma,+popcnt,+bmi,+bmi2",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "Haswell",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "FAISS_SIMD_LEVEL": "AVX2",
    }

# scikit-learn holds each BLAS that was loaded before its first search to one thread. FAISS's BLAS
# passes that limit on to OpenMP, which would leave scikit-learn's own search on one core.
with contextlib.suppress(ImportError):
    from sklearn.neighbors import NearestNeighbors

    NearestNeighbors(n_neighbors=1, algorithm="brute").fit([[0.0]]).kneighbors([[0.0]])
