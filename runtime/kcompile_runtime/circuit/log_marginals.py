"""The mathematics of marginals as logits, for one variable.

On a smooth circuit a leaf's flow m is its marginal, a sum of positive terms, so its logarithm is
precise however small it is. The gradient of `direction · log m` is the covariance with the feature
`direction / m`. That takes two rounds: one to find m, and one in dual numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from kcompile_runtime.circuit.interface import Index, Number, Parts, Real, Task, Variables
from kcompile_runtime.circuit.plan import Source
from kcompile_runtime.circuit.variable_math import DOMINANT, ByValue, Formulas, for_each_column


class LogMarginals:
    def __init__(self, formulas: Formulas) -> None:
        self._formulas, self._numbers, self._where = formulas, formulas.numbers, formulas.where

    def examine(self, variable: Variables, root: Number) -> Parts | None:
        """Count the marginals that the arithmetic has lost, and ready a gradient's second round."""
        if variable.source is Source.OBSERVED:
            return None
        flow = self._flow(variable)
        lost = variable.total(
            lambda k: self._where(self._numbers.resolves(flow(k), root), 0.0, 1.0)
        )
        if self._formulas.task is Task.LOGIT_COVARIANCE:
            variable.each(
                lambda k: variable.set_weight(
                    k, self._formulas.with_feature(variable, k, variable.weight(k))
                )
            )
        return (lost,)

    def finish(self, variable: Variables, log_z: Real) -> None:
        """Emit the logits. An impossible row's marginals are 0, so it gets -inf."""
        filler = self._formulas.filler(log_z)
        if variable.source is Source.OBSERVED:
            variable.emit(0, filler)
            return
        flow = self._flow(variable)

        def log_flow(k: Index) -> Real:
            return self._numbers.log(flow(k))

        logit: ByValue = (
            self._log_probabilities(variable, log_flow)
            if variable.source is Source.CHOICE
            else lambda _: log_flow(1) - log_flow(0)
        )
        for_each_column(
            variable, lambda k: variable.emit(k, self._where(log_z > -inf, logit(k), filler - inf))
        )

    def _flow(self, variable: Variables) -> Callable[[Index], Number]:
        return lambda k: self._numbers.times(variable.adjoint(k), variable.weight(k))

    def _log_probabilities(self, choice: Variables, log_flow: ByValue) -> ByValue:
        """A dominant value's is log(1 - the others), which stays precise near 0."""
        where, flow = self._where, self._formulas.flow(choice)
        others = choice.total(lambda k: where(flow(k) > DOMINANT, 0.0, flow(k)))
        # Kahan's log1p: the quotient undoes the rounding of the difference.
        rest = where(others < 0.5, 1.0 - others, 0.5)
        corrected = self._numbers.functions.log(rest) * (others / (1.0 - rest))
        dominant = where(rest == 1.0, 0.0 - others, corrected)

        def log_probability(k: Index) -> Real:
            return where(flow(k) > DOMINANT, dominant, log_flow(k))

        return log_probability
