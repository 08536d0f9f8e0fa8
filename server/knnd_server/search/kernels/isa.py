"""The instruction sets that kernels are written for: how each multiplies and sums bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core.registry import cpu_target

from knnd_server.search.kernels.simd import I8, I16, I32, I64, Emitter, vector

Step = Callable[[Emitter, Any, Any, Any], Any]


@dataclass(frozen=True)
class InstructionSet:
    """Each 32-bit lane of a register holds four codes of one point."""

    name: str
    needs: set[str]
    """CPU features, in LLVM's spelling."""
    lanes: int
    """Points in one register."""
    group: int
    """Queries scanned at once. With two registers of points, 2 x group sums stay in registers."""
    dot: Step
    """Adds unsigned point codes times signed query codes to the running sums."""
    differences: Step
    """Adds the absolute differences of each eight unsigned bytes to a 64-bit lane."""
    roomy: bool = False
    """Whether there are registers enough to use a group's sums at once. If not, a second loop does
    it: after each group's products, its long chain of steps would stall the next.
    """
    halves: bool = False
    """Whether `dot` sums in two 16-bit halves of each lane, which limits the size of the codes."""

    @property
    def tile(self) -> int:
        """Points scanned at once."""
        return 2 * self.lanes

    @property
    def point_peak(self) -> int:
        """The largest point code. Codes are stored with point_peak + 1 added, to be unsigned."""
        return 63 if self.halves else 127  # vpmaddubsw saturates past 2 x 127 x 127


def _dot_vnni(emit: Emitter, sums: Any, points: Any, query: Any) -> Any:
    return emit.call("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, points, query)


def _dot_avx2(emit: Emitter, sums: Any, points: Any, query: Any) -> Any:
    # Widening each product to 32 bits would halve the speed. The 16-bit sums may wrap on the way:
    # `sq8.quantise` keeps the final ones in range, and arithmetic modulo 2^16 does the rest.
    a, b = emit.view(points, I8), emit.view(query, I8)
    products = emit.call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), a, b)
    return emit.view(emit.ir.add(emit.view(sums, I16), products), I32)


def _dot_portable(emit: Emitter, sums: Any, points: Any, query: Any) -> Any:
    a, b, wide = emit.view(points, I8), emit.view(query, I8), vector(I16, 4 * sums.type.count)
    products = emit.ir.mul(emit.ir.zext(a, wide), emit.ir.sext(b, wide))
    return emit.ir.add(sums, emit.fold(products, 4, I32))


def _differences_x86(instruction: str) -> Step:
    def step(emit: Emitter, sums: Any, points: Any, query: Any) -> Any:
        found = emit.call(instruction, sums.type, emit.view(points, I8), emit.view(query, I8))
        return emit.ir.add(sums, found)

    return step


def _differences_portable(emit: Emitter, sums: Any, points: Any, query: Any) -> Any:
    a, b = emit.view(points, I8), emit.view(query, I8)
    gaps = emit.ir.select(emit.ir.icmp_unsigned(">", a, b), emit.ir.sub(a, b), emit.ir.sub(b, a))
    wide = emit.ir.zext(gaps, ir.VectorType(I16, gaps.type.count))
    return emit.ir.add(sums, emit.fold(wide, 8, I64))


_VNNI = {"avx512vnni", "avx512bw"}
_SAD_512 = _differences_x86("llvm.x86.avx512.psad.bw.512")
_SAD_256 = _differences_x86("llvm.x86.avx2.psad.bw")
ISAS = (
    InstructionSet("avx512-vnni", _VNNI, 16, 6, _dot_vnni, _SAD_512, roomy=True),
    InstructionSet("avx2", {"avx2"}, 8, 4, _dot_avx2, _SAD_256, halves=True),
    InstructionSet("portable", set(), 4, 4, _dot_portable, _differences_portable),
)
"""The best first."""


def _best_isa() -> InstructionSet:
    # Ask numba, not the host: an instruction that numba's target lacks aborts the process.
    *_, listed = cpu_target.target_context.codegen().magic_tuple()
    features = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    return next(isa for isa in ISAS if isa.needs <= features)


ISA = _best_isa()
