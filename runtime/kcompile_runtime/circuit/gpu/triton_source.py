"""Writing Triton source with Python's operators. Every vector has one lane for each thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import count
from typing import Any

from kcompile_runtime.circuit.generated_math import Code


class Type(StrEnum):
    BOOL = "tl.int1"
    INT32 = "tl.int32"
    INT64 = "tl.int64"
    FLOAT32 = "tl.float32"
    FLOAT64 = "tl.float64"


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

    def __init__(self, threads: int, precise: bool) -> None:
        super().__init__(precise)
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

    def pointer(self, address: str, of: Type) -> Name:
        """Adding to a pointer moves it by whole elements."""
        return self.define(f"{address}.to(tl.pointer_type({of}))", of)

    def load(self, pointer: Name, index: Name | int) -> Name:
        return self.define(f"tl.load({pointer.text} + {_spelled(index, Type.INT32)})", pointer.type)

    def store(self, pointer: Name, index: Name, value: Name, mask: Name) -> None:
        stored = value.to(pointer.type).text
        self.write(f"tl.store({pointer.text} + {index.text}, {stored}, {mask.text})")

    def barrier(self) -> None:
        """After it, each thread sees what the program's others have stored."""
        self.write("tl.debug_barrier()")

    def from_thread(self, vector: Name, thread: Name) -> Name:
        return self.define(f"tl.gather({vector.text}, {thread.text}, 0)", vector.type)

    def _block(self, heading: str) -> Iterator[None]:
        self.write(heading)
        self._depth += 1
        yield
        self._depth -= 1
