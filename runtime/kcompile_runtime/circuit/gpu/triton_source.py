"""Writing Triton source with Python's operators. Every vector has one lane for each thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import count
from typing import Any, NamedTuple

from kcompile_runtime.circuit.generated_math import Code


class Type(StrEnum):
    BOOL = "tl.int1"
    INT32 = "tl.int32"
    INT64 = "tl.int64"
    FLOAT32 = "tl.float32"
    FLOAT64 = "tl.float64"


_PTX = {Type.INT32: ("b32", "r"), Type.FLOAT32: ("f32", "f"), Type.FLOAT64: ("f64", "d")}
"""A type's name in an instruction, and the letter of its registers."""


def _operator(symbol: str, swap: bool = False, gives: Type | None = None) -> Callable[..., Name]:
    def apply(self: Name, other: Any) -> Name:
        left, right = [self.text, _spelled(other, self.type)][:: -1 if swap else 1]
        is_wider = isinstance(other, Name) and other.type is Type.INT64
        result = gives or (Type.INT64 if is_wider else self.type)
        return self.code.define(f"{left} {symbol} {right}", result)

    return apply


def _spelled(operand: Any, beside: Type) -> str:
    """Triton gives a literal the type of the other operand, with all its digits."""
    if isinstance(operand, Name):
        return operand.text
    if beside is not Type.FLOAT64:
        return str(int(operand))
    return repr(float(operand)) if math.isfinite(operand) else f'float("{operand}")'


class Name:
    """A value in the source: a vector, or a scalar that all the threads share."""

    def __init__(self, code: TritonCode, text: str, of: Type) -> None:
        self.code, self.text, self.type = code, text, of

    __add__, __radd__ = _operator("+"), _operator("+", swap=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swap=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swap=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swap=True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", swap=True)
    __lt__, __gt__ = _operator("<", gives=Type.BOOL), _operator(">", gives=Type.BOOL)
    __ge__ = _operator(">=", gives=Type.BOOL)
    __eq__: Any = _operator("==", gives=Type.BOOL)
    __ne__: Any = _operator("!=", gives=Type.BOOL)

    def __rshift__(self, bits: Any) -> Name:
        shifted: Name = _operator(">>")(self, bits)
        # Only words can be negative, and Triton would bring in their sign.
        return shifted & ((1 << (64 - bits)) - 1) if self.type is Type.INT64 else shifted

    def __neg__(self) -> Name:
        negated: Name = self * -1
        return negated

    def __invert__(self) -> Name:
        return self.code.define(f"{self.text} == 0", Type.BOOL)

    def __abs__(self) -> Name:
        return self.code.define(f"tl.abs({self.text})", self.type)

    def to(self, of: Type) -> Name:
        return self if of is self.type else self.code.define(f"{self.text}.to({of})", of)


class DeviceArray(NamedTuple):
    start: Name
    item: Type

    def address(self, index: Name | int) -> str:
        size = 8 if self.item in (Type.INT64, Type.FLOAT64) else 4
        offset = index.to(Type.INT64) * size if isinstance(index, Name) else index * size
        address: Name = self.start + offset
        return address.text


class MutableName:
    """A name that is assigned again. Triton carries it through loops and branches."""

    def __init__(self, initial: Name) -> None:
        self.name = initial.code.define(initial.text, initial.type)

    def get(self) -> Name:
        return self.name.code.define(self.name.text, self.name.type)

    def set(self, value: Name) -> None:
        self.name.code.write(f"{self.name.text} = {value.text}")


class TritonCode(Code):
    """The body of a function that `threads` threads run together."""

    has_cheap_branches = False

    def __init__(self, threads: int, precise: bool, is_interpreted: bool) -> None:
        super().__init__(precise)
        self._is_interpreted = is_interpreted
        self.lines: list[str] = []
        self._threads, self._depth, self._numbers = threads, 1, count()
        self.thread = self.define(f"tl.arange(0, {threads})", Type.INT32)

    def write(self, statement: str) -> None:
        self.lines.append("    " * self._depth + statement)

    def define(self, expression: str, of: Type) -> Name:
        name = Name(self, f"v{next(self._numbers)}", of)
        self.write(f"{name.text} = {expression}")
        return name

    def real(self, value: Any) -> Name:
        if isinstance(value, Name):
            return value
        spelled = _spelled(value, Type.FLOAT64)
        return self.define(f"tl.full([{self._threads}], {spelled}, tl.float64)", Type.FLOAT64)

    def in_every_thread(self, value: Name) -> Name:
        """A scalar as a vector. The interpreter cannot do that for a bool."""
        spread: Name = self.thread * 0 + value
        return spread

    def where(self, condition: Name, then: Any, otherwise: Any) -> Name:
        if not isinstance(otherwise, Name):
            then = self.real(then)
        of = (then if isinstance(then, Name) else otherwise).type
        choices = ", ".join(_spelled(choice, of) for choice in (then, otherwise))
        return self.define(f"tl.where({condition.text}, {choices})", of)

    def rint(self, real: Name) -> Name:
        return self.define(f"tl.floor({real.text} + 0.5)", Type.FLOAT64)

    def to_bits(self, real: Name) -> Name:
        return self.define(f"{real.text}.to(tl.int64, bitcast=True)", Type.INT64)

    def from_bits(self, word: Name) -> Name:
        return self.define(f"{word.text}.to(tl.float64, bitcast=True)", Type.FLOAT64)

    def any_above(self, real: Name, bound: float) -> Name:
        return self.in_any_lane(real > bound)

    def in_any_lane(self, condition: Name) -> Name:
        return self.define(f"tl.max({condition.text}.to(tl.int32), 0) > 0", Type.BOOL)

    def local(self, initial: Name) -> MutableName:
        return MutableName(initial)

    @contextmanager
    def when(self, condition: Name, likely: bool | None = None) -> Iterator[None]:
        yield from self._block(f"if {condition.text}:")

    @contextmanager
    def while_less(self, left: Name | MutableName, right: Name | MutableName) -> Iterator[None]:
        names = (side.name if isinstance(side, MutableName) else side for side in (left, right))
        yield from self._block(f"while {' < '.join(name.text for name in names)}:")

    def load(self, array: DeviceArray, index: Name | int) -> Name:
        address, of = array.address(index), array.item
        if self._is_interpreted:
            return self.define(f"tl.load({address}.to(tl.pointer_type({of})))", of)
        kind, register = _PTX[of]
        return self._ptx(f"ld.global.{kind} $0, [$1];", f"={register},l", address, of)

    def store(self, array: DeviceArray, index: Name, value: Name, mask: Name) -> None:
        address, of = array.address(index), array.item
        stored = value.to(of).text
        if self._is_interpreted:
            self.write(f"tl.store({address}.to(tl.pointer_type({of})), {stored}, {mask.text})")
            return
        kind, register = _PTX[of]
        store = f"{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.{kind} [$1], $2; }}"
        arguments = f"{address}, {stored}, {mask.to(Type.INT32).text}"
        self._ptx(store, f"=r,l,{register},r", arguments, Type.INT32)

    def barrier(self) -> None:
        """After it, each thread sees what the program's others have stored."""
        self.write("tl.debug_barrier()")

    def from_thread(self, vector: Name, thread: Name) -> Name:
        return self.define(f"tl.gather({vector.text}, {thread.text}, 0)", vector.type)

    def _ptx(self, text: str, constraints: str, arguments: str, of: Type) -> Name:
        """`tl.load` and `tl.store` would make the program take 4 times as long to compile."""
        call = f'"{text}", "{constraints}", [{arguments}], {of}, False, 1'
        return self.define(f"tl.inline_asm_elementwise({call})", of)

    def _block(self, heading: str) -> Iterator[None]:
        self.write(heading)
        self._depth += 1
        yield
        self._depth -= 1
