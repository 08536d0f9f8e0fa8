"""Compiled loops: the only code that touches every stored point.

Two kinds of kernel live here, and they keep different promises.

`distances` and `refine` compute *true* distances, in float64 and in one fixed order of summation.
Every answer that knnd gives comes from them.

`scan`, `boxes` and `grid` *screen*. They work on 8-bit codes or float32, and only prove that most
points are too far to matter. Their results may be loose, and may differ between CPUs, but a lower
bound is never above the true distance. docs/exactness.md derives the bounds.

To follow the scan, start at `scan`. It has `queries` code a batch, takes it through `tiles` of
points with `screen`, and keeps what survives in `shortlists`.

Kernels are serial and release the GIL; `search.threads` runs them side by side. The innermost loops
are LLVM vector code written with `vectors.Emitter`, in the form that `forms` picks for this CPU.
Importing this package's modules imports numba, and the first call of a kernel compiles it.
"""
