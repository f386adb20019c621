"""The fuzzy reading: truths from 0 to 1."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from kcompile_runtime.direct.lowering.chances import ChanceLowering, Chances
from kcompile_runtime.direct.lowering.connectives import LOGICS, Frame
from kcompile_runtime.direct.lowering.ranges import Range
from kcompile_runtime.direct.lowering.stages import Do, Value
from kcompile_runtime.errors import check_choice, check_number
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.terms import Op, Term

# Up to this power, whatever underflows is too small to matter in float32.
_LARGEST_UNSCALED_POWER = 4
_MEANS = frozenset({"mean", "pmean"})


@dataclass(frozen=True)
class Semantics:
    """The choices that give a rule its fuzzy meaning."""

    tnorm: str = "product"
    implication: str = "residual"
    forall: str = "mean"
    exists: str = "max"
    p: float = 2
    penalty: str = "linear"

    def __post_init__(self) -> None:
        check_choice("tnorm", self.tnorm, LOGICS)
        check_choice("implication", self.implication, ("residual", "material"))
        check_choice("forall", self.forall, ("mean", "pmean", "min", "tnorm"))
        check_choice("exists", self.exists, ("max", "pmean", "mean", "tnorm"))
        check_choice("penalty", self.penalty, ("linear", "log"))
        check_number("p", self.p, 1)


class FuzzyLowering(ChanceLowering):
    """A rule's value is 1 - truth for the linear penalty, and its truth for the log penalty."""

    on_truths = True
    _counting = False

    def __init__(self, semantics: Semantics, program: Program, sizes: Mapping[str, int]) -> None:
        super().__init__(program, sizes)
        self.semantics = semantics
        self.logic = LOGICS[semantics.tnorm]
        if semantics.implication == "material":
            self.logic = self.logic._replace(residual=None)

    def root(self, body: Term) -> Value:
        return self.formula(body, self.top, self.semantics.penalty == "log")

    def bernoulli(self, term: Term, frame: Frame) -> Chances:
        """A formula used as a number must be 0 or 1 on 0/1 predictions, which a mean is not."""
        if self._counting or not term.args:
            return super().bernoulli(term, frame)
        self._counting = True
        try:
            return super().bernoulli(term, frame.once("counting", lambda: Frame(frame.scope)))
        finally:
            self._counting = False

    def quantified(self, term: Term, frame: Frame, holds: bool) -> Value:
        universal = term.op is Op.FORALL
        method = self.semantics.forall if universal else self.semantics.exists
        if method == "tnorm" or (self._counting and method in _MEANS):
            return super().quantified(term, frame, holds)
        both = universal == holds
        span, truth = self.over(term, frame, partial(self.formula, holds=holds))
        if span is None:
            return self.builder.constant(both)
        if method in ("min", "max"):
            return span.reduce(self.builder, Do.MIN if both else Do.MAX, truth, int(both))
        if method == "mean":
            return self.mean(span, truth, int(both))
        if not both:
            return self._power_mean(span, truth)
        truth = self.builder.store(truth) if self.semantics.penalty == "log" else truth
        result = self.complement(self._power_mean(span, self.complement(truth)))
        if self.semantics.penalty == "linear":
            return result
        # A lower bound, which takes over where 1 - p-mean has cancelled to nothing.
        share = self.builder.constant(1 / float(self.semantics.p))
        return self.apply(Do.MAX, result, self.apply(Do.MULTIPLY, self.mean(span, truth), share))

    def mean(self, span: Range, value: Value, empty: int = 0) -> Value:
        total = span.reduce(self.builder, Do.ADD, value, empty)
        share = self.builder.constant(1 / np.maximum(span.counts(), 1))
        return self.apply(Do.MULTIPLY, total, share)

    def _power_mean(self, span: Range, value: Value) -> Value:
        p, scale = float(self.semantics.p), self.builder.one
        if p > _LARGEST_UNSCALED_POWER:
            scale = span.reduce(self.builder, Do.MAX, value)
            value = self.apply(Do.RATIO, span.inherit(scale), value)
        mean = self.mean(span, self._power(value, p))
        root = self.apply(Do.POWER, mean, self.builder.constant(1 / p)) if p != 1 else mean
        return self.apply(Do.MULTIPLY, root, scale)

    def _power(self, value: Value, p: float) -> Value:
        """Whole powers are products, which are several times faster."""
        if p % 1:
            return self.apply(Do.POWER, value, self.builder.constant(p))
        if p == 1:
            return value
        half = self._power(value, p // 2)
        square = self.apply(Do.MULTIPLY, half, half)
        return self.apply(Do.MULTIPLY, square, value) if p % 2 else square
