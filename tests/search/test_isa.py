import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from knnd_server.search.kernels.isa import ISA, ISAS

TARGETS = {
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+popcnt"},
    "portable": {"NUMBA_CPU_NAME": "generic"},
    "avx512-layout": {},
}
NAMES = [isa.name for isa in ISAS]
# The rest of the suite runs the best one. A CPU that can run one can run those after it.
OTHERS = NAMES[NAMES.index(ISA.name) + 1 :] + ["avx512-layout"] * (ISA is not ISAS[0])

COMPILE_ONLY = """
import numba, numpy as np
from knnd_server.search.indexes.ivf.kernels import prune
from knnd_server.search.indexes.l1_grid import kernels
from knnd_server.search.kernels import isa

assert isa.ISA.name == "avx512-vnni"

@numba.njit
def both(b, f, i, w):
    n = len(b)
    prune._keep_live((b, n, n, f), (f, n, n, i, n), (f, n), (i, f, i))
    return kernels._full_group((w, f), n, w, f, f)

arrays = (np.zeros(1, t) for t in (np.uint8, np.float32, np.int32, np.uint64))
both.compile(tuple(map(numba.typeof, arrays)))
print(both.inspect_asm(both.signatures[0]))
"""


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("name", OTHERS)
def test_each_instruction_set_equals_the_oracle(name):
    assert f"checked {name}" in run(Path(__file__).with_name("run_isa.py"), name, **TARGETS[name])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-compiles for another x86 CPU")
def test_the_avx512_kernel_compiles_to_its_instructions():
    features = "+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni,+avx2,+fma,+popcnt"
    lines = run("-c", COMPILE_ONLY, NUMBA_CPU_NAME="cascadelake", NUMBA_CPU_FEATURES=features)
    wide = [line.split()[0] for line in lines.splitlines() if "%zmm" in line]
    assert wide.count("vpdpbusd") >= 24 and "vpsadbw" in wide
