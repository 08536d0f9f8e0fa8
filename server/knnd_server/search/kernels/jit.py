"""How kernels are compiled and cached."""

import contextlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba

from knnd_server.nonblocking import may_block
from knnd_server.search.kernels.cache import KernelCache
from knnd_server.search.kernels.isa import ISA

_PLACES = "kernels/*.py", "indexes/*/kernels.py", "indexes/*/kernels/*.py"
SOURCES = sorted(path for place in _PLACES for path in Path(__file__).parents[1].glob(place))
BUILD = f"{zlib.crc32(b''.join(map(Path.read_bytes, SOURCES)) + ISA.name.encode()):08x}"
"""Identifies these kernels, in this instruction set. A kernel elsewhere must call only these."""

# Sums may be reordered, so that they vectorise. Only for finite values in pruning.
_RELAXED = {"reassoc", "contract", "nsz", "nnan"}
_COMMON = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER = _COMMON | {"_nrt": False, "no_cpython_wrapper": True}
INLINED = _INNER | {"forceinline": True}


def _compile[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    # numba's cache notices edits to a kernel's own file only. It names its files after the
    # function, so with BUILD in the name an edit to any kernel or intrinsic is noticed.
    function.__qualname__ += f"_{BUILD}"
    compiled = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError, OSError):  # nowhere to write: compile in each process
        compiled._cache = KernelCache(function)
    compile_for = compiled.compile

    def compile(signature: Any) -> Any:
        may_block()  # even loading from the cache waits for the compiler's lock
        return compile_for(signature)

    compiled.compile = compile
    return cast(Function, compiled)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles a function that Python calls, or that allocates."""
    return _compile(function, **_COMMON)


def inner[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles a function that only kernels call. It cannot allocate, and counts no references."""
    return _compile(function, **_INNER)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """An `inner` function small enough, or hot enough, to be merged into its callers."""
    return _compile(function, **INLINED)


def relaxed[Function: Callable[..., Any]](function: Function) -> Function:
    """An `inner` function whose floating-point sums may be taken in any order."""
    return _compile(function, **_INNER, fastmath=_RELAXED)
