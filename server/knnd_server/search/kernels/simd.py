"""Helpers for writing SIMD code as LLVM vector intrinsics, which numba kernels can call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
vector = ir.VectorType


def _bits(scalar: Any) -> int:
    return int({F32: 32, F64: 64}.get(scalar) or scalar.width)


def _suffix(kind: Any) -> str:
    """How LLVM spells a vector type in the name of an overloaded intrinsic."""
    letter = "i" if isinstance(kind.element, ir.IntType) else "f"
    return f"v{kind.count}{letter}{_bits(kind.element)}"


class Emitter:
    """Writes the body of one intrinsic. Offsets count elements; tuples of them are summed."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.ir = builder
        self._context = context
        self.arguments = list(map(self._unbox, signature.args, values))
        """Arrays as pointers to their first element, integers as 64 bits, tuples as lists."""

    def _unbox(self, kind: Any, value: Any) -> Any:
        if hasattr(kind, "ndim"):
            return self._context.make_array(kind)(self._context, self.ir, value).data
        if hasattr(kind, "types"):
            return list(map(self._unbox, kind.types, cgutils.unpack_tuple(self.ir, value)))
        return self.index(value) if isinstance(value.type, ir.IntType) else value

    def index(self, value: Any) -> Any:
        if isinstance(value, int):
            return I64(value)
        return value if value.type == I64 else self.ir.sext(value, I64)

    def times(self, a: Any, b: Any) -> Any:
        return self.ir.mul(self.index(a), self.index(b))

    def at(self, pointer: Any, *offsets: Any) -> Any:
        for offset in offsets:
            pointer = self.ir.gep(pointer, [self.index(offset)])
        return pointer

    def load(self, pointer: Any, *offsets: Any, kind: Any = None) -> Any:
        address = self.at(pointer, *offsets)
        if kind is not None:
            address = self.ir.bitcast(address, kind.as_pointer())
        return self.ir.load(address, align=1)

    def store(self, value: Any, pointer: Any, *offsets: Any) -> None:
        address = self.ir.bitcast(self.at(pointer, *offsets), value.type.as_pointer())
        self.ir.store(value, address, align=1)

    def prefetch(self, pointer: Any, *offsets: Any) -> None:
        address = self.ir.bitcast(self.at(pointer, *offsets), I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    def pick(self, value: Any, lanes: Sequence[int]) -> Any:
        return self.ir.shuffle_vector(value, value, vector(I32, len(lanes))(list(lanes)))

    def splat(self, scalar: Any, lanes: int) -> Any:
        single = self.ir.insert_element(vector(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return self.pick(single, [0] * lanes)

    def view(self, value: Any, element: Any) -> Any:
        """The same bits as a vector of another element type."""
        bits = value.type.count * _bits(value.type.element)
        return self.ir.bitcast(value, vector(element, bits // _bits(element)))

    def fold(self, value: Any, run: int, element: Any) -> Any:
        """Sums each run of neighbouring signed integers into one wider integer."""
        count = value.type.count
        parts = [self.pick(value, range(first, count, run)) for first in range(run)]
        total, *rest = (self.ir.sext(part, vector(element, count // run)) for part in parts)
        for part in rest:
            total = self.ir.add(total, part)
        return total

    def call(self, name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), values)

    def math(self, name: str, *values: Any) -> Any:
        """An elementwise LLVM function, such as fabs or fmuladd."""
        return self.call(f"llvm.{name}.{_suffix(values[0].type)}", values[0].type, *values)

    def reduce(self, name: str, value: Any) -> Any:
        """One integer from all of a vector's, by add or smin, say."""
        kind = value.type
        return self.call(f"llvm.vector.reduce.{name}.{_suffix(kind)}", kind.element, value)

    def larger(self, a: Any, b: Any) -> Any:
        return self.ir.select(self.ir.fcmp_ordered(">", a, b), a, b)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.ir.select(self.ir.fcmp_ordered("<", a, b), a, b)

    def together(self, values: Iterable[Any]) -> Any:
        """As a tuple, for an intrinsic to return."""
        return cgutils.pack_array(self.ir, list(values))

    def bits(self, flags: Any) -> Any:
        """A vector of booleans as the low bits of a 64-bit integer."""
        return self.ir.zext(self.ir.bitcast(flags, ir.IntType(flags.type.count)), I64)

    @contextmanager
    def repeat(self, count: Any, start: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Loops `count` times. Yields the counter, and a list of values carried between iterations.

        Assign to the list's items in the body. After the loop it holds their final values.
        """
        op, count = self.ir, self.index(count)
        cells = [cgutils.alloca_once_value(op, value) for value in (I64(0), *start)]
        turn, done = op.append_basic_block("turn"), op.append_basic_block("done")
        op.cbranch(op.icmp_signed(">", count, I64(0)), turn, done)
        op.position_at_end(turn)
        counter, *carried = map(op.load, cells)
        yield counter, carried
        counter = op.add(counter, I64(1))
        for cell, value in zip(cells, (counter, *carried), strict=True):
            op.store(value, cell)
        again = op.cbranch(op.icmp_signed("<", counter, count), turn, done)
        # These loops are short. Unrolled, each would end twice, and mispredict both ends.
        hints = ir.MDValue(op.module, [], name=str(len(op.module.metadata)))
        hints.operands = hints, op.module.add_metadata(["llvm.loop.unroll.disable"])
        again.set_metadata("llvm.loop", hints)
        op.position_at_end(done)
        carried[:] = map(op.load, cells[1:])

    @contextmanager
    def each_bit(self, mask: Any, start: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """As `repeat`, for the number of each bit that is set in a 64-bit mask."""
        op, carried = self.ir, list[Any]()
        with self.repeat(op.ctpop(mask), [mask, *start]) as (_, state):
            rest, *carried[:] = state
            yield op.cttz(rest, ir.IntType(1)(1)), carried
            state[:] = op.and_(rest, op.sub(rest, I64(1))), *carried
        carried[:] = state[1:]


def emitted(signature: Any, body: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What a numba `@intrinsic` returns, for a body that takes an Emitter and the arguments."""

    def generate(context: Any, builder: Any, typed: Any, values: Sequence[Any]) -> Any:
        emit = Emitter(context, builder, typed, values)
        result = body(emit, *emit.arguments)
        return context.get_dummy_value() if result is None else result

    return signature, generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, at: Any) -> Any:
    return emitted(types.none(array, types.int64), Emitter.prefetch)
