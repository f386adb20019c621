"""Writing LLVM vector code with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kcompile_runtime.circuit.generated_math import Code

INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()


def _binary(for_floats: str, for_ints: str, swap: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = [self.raw, self.like(other).raw][:: -1 if swap else 1]
        if self.floating:
            return self.wrap(getattr(self.builder, for_floats)(*operands, flags=["contract"]))
        return self.wrap(getattr(self.builder, for_ints)(*operands))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        compare = self.builder.fcmp_ordered if self.floating else self.builder.icmp_signed
        return self.wrap(compare(symbol, self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or a vector in the code being written. Operators append instructions."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self.raw = raw
        self.type = raw.type
        self.floating = getattr(raw.type, "element", raw.type) in (FLOAT, DOUBLE)

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", swap=True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", "sdiv"), _binary("fdiv", "sdiv", swap=True)
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "lshr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __neg__(self) -> Value:
        return self.wrap(self.builder.fneg(self.raw))

    def __invert__(self) -> Value:
        return self ^ self.like(1)

    def __abs__(self) -> Value:
        return self.call("fabs")

    def wrap(self, raw: ir.Value) -> Value:
        return Value(self.builder, raw)

    def like(self, other: Any) -> Value:
        """`other` itself, or a constant of this type."""
        if isinstance(other, Value):
            return other
        if isinstance(self.type, ir.VectorType):
            return self.wrap(ir.Constant(self.type, [self.type.element(other)] * self.type.count))
        return self.wrap(self.type(other))

    def call(self, intrinsic: str) -> Value:
        """Apply one of LLVM's unary functions to a vector of doubles."""
        name = f"llvm.{intrinsic}.v{self.type.count}f64"
        signature = ir.FunctionType(self.type, [self.type])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.wrap(self.builder.call(function, [self.raw]))

    def cast(self, instruction: str, to: ir.Type) -> Value:
        return self.wrap(getattr(self.builder, instruction)(self.raw, to))

    def shuffle(self, other: Value, picks: list[int]) -> Value:
        mask = ir.Constant(ir.VectorType(INT32, len(picks)), picks)
        return self.wrap(self.builder.shuffle_vector(self.raw, other.raw, mask))

    def load(self, of: ir.Type) -> Value:
        """Read from the address that this integer holds."""
        return self.wrap(self.builder.load(self._pointer(of), align=1, typ=of))

    def store(self, value: Value) -> None:
        self.builder.store(value.raw, self._pointer(value.type), align=1)

    def fetch_and_add(self, amount: Value) -> Value:
        """Add to the integer at this address, atomically, and give what it was."""
        pointer = self._pointer(amount.type)
        return self.wrap(self.builder.atomic_rmw("add", pointer, amount.raw, "monotonic"))

    def prefetch(self) -> None:
        """Start to bring this address into the second cache. It need not be valid."""
        pointer, (read, second_level, data) = self._pointer(ir.IntType(8)), map(INT32, (0, 2, 1))
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch")
        self.builder.call(function, [pointer, read, second_level, data])

    def _pointer(self, to: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.raw, to.as_pointer())


class Cell:
    """A mutable local, which LLVM keeps in registers."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(initial.builder, initial.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class VectorCode(Code):
    """Code on vectors of `lanes` doubles: one lane for each row."""

    has_cheap_branches = True

    def __init__(self, builder: ir.IRBuilder, lanes: int, precise: bool) -> None:
        super().__init__(precise)
        self.builder = builder
        self.lanes = lanes
        self.reals = ir.VectorType(DOUBLE, lanes)
        self.words = ir.VectorType(INT64, lanes)
        self._some_real = Value(builder, self.reals(ir.Undefined))

    def real(self, value: Any) -> Value:
        return self._some_real.like(value)

    def integer(self, value: Any) -> Value:
        return Value(self.builder, INT64(0)).like(value)

    def splat(self, scalar: Value) -> Value:
        empty = ir.VectorType(scalar.type, 1)(ir.Undefined)
        single = scalar.wrap(self.builder.insert_element(empty, scalar.raw, INT32(0)))
        return single.shuffle(single, [0] * self.lanes)

    def where(self, condition: Value, then: Any, otherwise: Any) -> Value:
        model = next(
            (branch for branch in (then, otherwise) if isinstance(branch, Value)), self._some_real
        )
        choices = model.like(then).raw, model.like(otherwise).raw
        return condition.wrap(self.builder.select(condition.raw, *choices))

    def rint(self, real: Value) -> Value:
        return real.call("rint")

    def to_bits(self, real: Value) -> Value:
        return real.cast("bitcast", self.words)

    def from_bits(self, word: Value) -> Value:
        return word.cast("bitcast", self.reals)

    def local(self, initial: Value) -> Cell:
        return Cell(initial)

    def bits(self, condition: Value) -> Value:
        """A bit for each lane."""
        return condition.cast("bitcast", ir.IntType(self.lanes)).cast("zext", INT32)

    def any_above(self, real: Value, bound: float) -> Value:
        vector = real
        while (count := vector.type.count) > 4:
            halves = (list(range(count // 2)), list(range(count // 2, count)))
            vector = self.maximum(*(vector.shuffle(vector, half) for half in halves))
        return (vector > bound).cast("bitcast", ir.IntType(count)).cast("zext", INT32) > 0

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        ends = (self.integer(end).raw for end in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *ends) as (index, _):
            yield Value(self.builder, index)

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.raw, likely):
            yield
