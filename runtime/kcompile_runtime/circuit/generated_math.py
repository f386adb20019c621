"""Mathematics for generated code, written once for the CPU's vectors and the GPU's threads."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

from numpy.polynomial import Chebyshev, Polynomial

from kcompile_runtime.circuit.interface import Real

Word = Any
"""64-bit integers with Python's operators. `>>` brings in zeros."""

LN2 = math.log(2)
_MANTISSA_BITS, _BIAS = 52, 1023
_INTEGER_SHIFT = 2.0**52
"""Added to a small whole number, it leaves that number in the low bits."""


class Local(Protocol):
    """A mutable variable of the generated code."""

    def get(self) -> Any: ...
    def set(self, value: Any) -> None: ...


class Code(ABC):
    """Appends instructions on vectors of float64.

    `precise` series are accurate to float64's rounding, and the others to beyond float32's.
    """

    has_cheap_branches: bool
    """Whether asking all the lanes a question costs about one instruction."""

    def __init__(self, precise: bool) -> None:
        self._exp_terms, self._log_terms = (11, 10) if precise else (6, 5)

    @abstractmethod
    def real(self, value: Any) -> Real:
        """The value itself, or a Python number in every lane."""

    @abstractmethod
    def where(self, condition: Real, then: Any, otherwise: Any) -> Real: ...

    @abstractmethod
    def rint(self, real: Real) -> Real:
        """A nearest whole number."""

    @abstractmethod
    def to_bits(self, real: Real) -> Word: ...

    @abstractmethod
    def from_bits(self, word: Word) -> Real: ...

    @abstractmethod
    def any_above(self, real: Real, bound: float) -> Any:
        """One condition for all the lanes."""

    @abstractmethod
    def local(self, initial: Any) -> Local: ...

    @abstractmethod
    def when(self, condition: Any, likely: bool | None = None) -> AbstractContextManager[None]:
        """The instructions that are written inside run only if the one condition holds."""

    def in_any_lane(self, condition: Real) -> Any:
        return self.any_above(self.where(condition, 1.0, 0.0), 0.0)

    def maximum(self, left: Real, right: Any) -> Real:
        """The larger value, or `right` if either is NaN."""
        return self.where(left > right, left, right)

    def minimum(self, left: Real, right: Any) -> Real:
        return self.where(left < right, left, right)

    def power_of_two(self, exponent: Real) -> Real:
        """2^exponent for a whole exponent of at most 1024; 0 below -1022 and for NaN."""
        biased = self.maximum(exponent, -_BIAS) + (_INTEGER_SHIFT + _BIAS)
        return self.from_bits(self.to_bits(biased) << _MANTISSA_BITS)

    def split(self, positive: Real) -> tuple[Real, Real]:
        """The exponent e that brings the argument into [1, 2), and 2^-e."""
        field = (self.to_bits(positive) >> _MANTISSA_BITS) & 0x7FF
        shifted = self.from_bits(field | ((_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS))
        exponent = shifted - (_INTEGER_SHIFT + _BIAS)
        return exponent, self.from_bits((2 * _BIAS - field) << _MANTISSA_BITS)

    def split_exp(self, argument: Real) -> tuple[Real, Real]:
        """f and a whole e such that exp(argument) = (1 + f) 2^e. For -inf, e is -inf."""
        scaled = argument * (1 / LN2)
        exponent = self.rint(scaled)
        # The subtraction is NaN for -inf, and a fused product can leave more than a half.
        rest = self.minimum(self.maximum(scaled - exponent, -0.5), 0.5)
        return self._exp2_less_one(rest), exponent

    def exp(self, argument: Real) -> Real:
        """For arguments up to 710. It is 0 below 1e-308, and inf above 1e308."""
        fraction, power = self._small_exp(argument)
        return (fraction + 1.0) * power

    def expm1(self, argument: Real) -> Real:
        fraction, power = self._small_exp(argument)
        return fraction * power + (power - 1.0)

    def log(self, positive: Real) -> Real:
        exponent, scale = self.split(positive * math.sqrt(2))
        near_one = positive * scale
        ratio = (near_one - 1.0) / (near_one + 1.0)
        series = [2 / (2 * n + 1) for n in range(self._log_terms)]
        return ratio * self._polynomial(series, ratio * ratio) + exponent * LN2

    def uniform(self, counter: Word) -> Real:
        """A number in [0, 1) from each 64-bit counter, by SplitMix64's mixing function."""
        mixed = counter * (0x9E3779B97F4A7C15 - 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> shift)) * (factor - 2**64)
        mantissa = (mixed ^ (mixed >> 31)) >> (64 - _MANTISSA_BITS)
        return self.from_bits(mantissa | (_BIAS << _MANTISSA_BITS)) - 1.0

    def _small_exp(self, argument: Real) -> tuple[Real, Real]:
        """f and a power of two p such that exp(argument) = (1 + f) p, or 0 if that underflows."""
        scaled = self.maximum(argument * (1 / LN2), -_BIAS)
        rounded = scaled + (_INTEGER_SHIFT + _BIAS)
        power = self.from_bits(self.to_bits(rounded) << _MANTISSA_BITS)
        return self._exp2_less_one(scaled - (rounded - (_INTEGER_SHIFT + _BIAS))), power

    def _exp2_less_one(self, rest: Real) -> Real:
        return rest * self._polynomial(_exp2_series(self._exp_terms), rest)

    def _polynomial(self, coefficients: list[float], at: Real) -> Real:
        """By Horner's rule. Schemes with shorter chains run out of registers on 16 lanes."""
        total: Real = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = at * total + coefficient
        return total


@cache
def _exp2_series(terms: int) -> list[float]:
    """(2^x - 1) / x from -1/2 to 1/2, where a cut Chebyshev series is shorter than Taylor's."""
    taylor = Polynomial([LN2**n / math.factorial(n) for n in range(1, 20)])
    cut: Any = taylor.convert((-0.5, 0.5), Chebyshev).truncate(terms)
    coefficients: list[float] = cut.convert(kind=Polynomial).coef.tolist()
    return coefficients
