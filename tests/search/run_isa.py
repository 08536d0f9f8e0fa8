"""Runs the contract on one instruction set, which is fixed for the life of a process."""

import dataclasses
import importlib.util
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

# The package's own imports would take the instruction set before it could be changed.
package = "knnd_server.search"
sys.modules[package] = importlib.util.module_from_spec(spec := importlib.util.find_spec(package))

from knnd_server.search.kernels import isa  # noqa: E402

if sys.argv[1] == "avx512-layout":
    # The AVX-512 kernel's tiles, groups and codes, with its two instructions spelled out portably.
    vnni, *_, portable = isa.ISAS
    isa.ISA = dataclasses.replace(
        vnni, name="avx512-layout", dot=portable.dot, differences=portable.differences
    )
assert sys.argv[1] == isa.ISA.name and f"{package}.kernels.jit" not in sys.modules
spec.loader.exec_module(sys.modules[package])

import awkward  # noqa: E402
import contract  # noqa: E402

for shape in awkward.SHAPES:
    for metric in ("euclidean", "manhattan"):
        for seed in range(3 * awkward.EFFORT):
            points, *rest = awkward.example(shape, seed)
            contract.check_points(contract.quantised, metric, points.astype(float), *rest)
print("checked", isa.ISA.name)
