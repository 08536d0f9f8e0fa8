"""The compiled code that indexes share, and the refine step. An index's own kernels lie beside it.

`distances`, `sparse` and `refine` compute *true* distances, in float64 and in one fixed order of
summation. Every answer that knnd gives comes from them.

An index's kernels only *prune*: on 8-bit codes or float32, they prove that most points are too far
to matter, and keep the rest in `shortlists`. Their results may be loose, and may differ between
CPUs, but a lower bound is never above the true distance.

Kernels are serial and release the GIL; `search.threads` runs them side by side. The innermost loops
are LLVM vector code written with `simd`, in the instruction set that `isa` picks for this CPU.
"""
