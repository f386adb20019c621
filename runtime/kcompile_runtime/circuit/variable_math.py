"""The mathematics of one variable: from its columns to its leaves, and back.

The torch kernel runs these functions on tensors, and the others trace them into code. An output's
weights sum to 1 (for PREDICT, their maximum is 1), so a circuit that leaves it out needs no
smoothing. An indicator is never left out, and its larger weight is 1. A leaf's *flow*, weight x
adjoint, is the probability of passing through it; what an output's flows lack to 1 is the
probability that it is *free*.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan

from kcompile_runtime.circuit.interface import Arithmetic, Index, Number, Real, Task, Variables
from kcompile_runtime.circuit.plan import Source

ByValue = Callable[[Index], Real]

DOMINANT = 0.75
"""At most one of a variable's marginals is above this, however they round."""


class Formulas:
    """Every column's result is multiplied by `scale`."""

    def __init__(self, task: Task, inputs: str, numbers: Arithmetic, scale: Real) -> None:
        self.task, self.inputs, self.numbers, self.scale = task, inputs, numbers, scale
        self.where = numbers.functions.where

    def weigh(self, variable: Variables) -> Real | None:
        """Set the leaves' weights from the scores. Returns what that adds to the row's value."""
        numbers, where = self.numbers, self.where
        if variable.source is Source.OBSERVED:
            seen = variable.score(0)
            variable.each(
                lambda k: variable.set_weight(
                    k, numbers.select(seen == variable.position(k), numbers.one, numbers.zero)
                )
            )
            return None
        # NaN must reach the loss even from a variable that no rule mentions.
        offset = over_columns(
            variable, lambda k: where(variable.score(k) == variable.score(k), 0.0, nan)
        )
        if variable.source is Source.CHOICE:
            offset = offset + self._weigh_choice(variable)
        else:
            self._weigh_bool(variable)
        if variable.source is Source.INDICATOR and self.task is Task.LOG_PROB:
            offset = offset + where(variable.score(0) < 0.0, -variable.score(0), 0.0)
        if self.task.dual and not self.task.takes_logs:
            feature = self._feature(variable)
            mean = self._mean(variable, feature)
            variable.each(
                lambda k: variable.set_weight(
                    k, numbers.perturb(variable.weight(k), feature(k) - mean)
                )
            )
            offset = offset + mean
        return offset

    def finish(self, variable: Variables, log_z: Real) -> None:
        """Emit the columns' results. An impossible row gets zeros."""
        if variable.source is Source.OBSERVED:
            variable.emit(0, self.filler(log_z))
            return
        if self.task.descends:
            result = self._assignment(variable)
        elif self.task is Task.MARGINALS:
            result = self._marginal(variable)
        elif self.task.covaries:
            result = self.chain_rule(variable, *self._covariances(variable))
        elif self.task is Task.ENTROPY:
            result = self.chain_rule(variable, *self._entropy_derivatives(variable))
        else:
            result = self.gradient_of_log_z(variable)

        def emit(column: Index) -> None:
            scaled = result(column) * self.scale
            if not self.numbers.in_range:
                scaled = self.where(log_z > -inf, scaled, self.filler(log_z))
            variable.emit(column, scaled)

        for_each_column(variable, emit)

    def filler(self, value: Real) -> Real:
        """The result of a column that has none: NaN if the row's value is, and else 0."""
        return self.where(value == value, 0.0, nan)

    def flow(self, variable: Variables) -> ByValue:
        numbers = self.numbers
        return lambda k: numbers.real(numbers.times(variable.adjoint(k), variable.weight(k)))

    def gradient_of_log_z(self, variable: Variables, score: ByValue | None = None) -> ByValue:
        def adjoint(k: Index) -> Real:
            return self.numbers.real(variable.adjoint(k))

        if variable.source is Source.BOOL and self.inputs == "logits" and self.numbers.in_range:
            weight = self._weight(variable)
            return lambda _: (adjoint(1) - adjoint(0)) * (weight(0) * weight(1))
        return self.chain_rule(variable, adjoint, self.flow(variable), score)

    def chain_rule(
        self,
        variable: Variables,
        by_weight: ByValue,
        by_log_weight: ByValue,
        score: ByValue | None = None,
    ) -> ByValue:
        """The derivative by each column, with no division by a weight.

        The arguments are the derivatives by each leaf's weight and by its logarithm. `score`
        stands in for the variable's own scores.
        """
        weight = self._weight(variable)
        if variable.source is Source.INDICATOR:
            return lambda _: -by_log_weight(0)
        # In a smooth circuit, scaling all of a variable's weights changes no marginal.
        is_scale_free = self.task.covaries
        if variable.source is Source.CHOICE:
            shared = 0.0 if is_scale_free else variable.total(by_log_weight)
            if self.inputs == "probs":
                total = variable.total(score or variable.score)
                return lambda k: (by_weight(k) - shared) / total
            return lambda k: by_log_weight(k) - weight(k) * shared
        if self.inputs == "probs":
            return lambda _: by_weight(1) - by_weight(0)
        if self.inputs == "log_probs":
            return lambda _: by_log_weight(1) - weight(1) * by_weight(0)
        return lambda _: by_log_weight(1) * weight(0) - by_log_weight(0) * weight(1)

    def with_feature(self, variable: Variables, k: Index, number: Number) -> Number:
        """The dual number whose slope is a covariance's feature of one value."""
        numbers = self.numbers
        if not self.task.takes_logs:
            return numbers.perturb(number, self._feature(variable)(k))
        if variable.source is Source.CHOICE:
            slope = variable.direction(k)
        else:
            slope = variable.direction(0) * (2.0 * variable.position(k) - 1.0)
        flow = numbers.times(variable.adjoint(k), variable.weight(k))
        return numbers.steepen(number, slope, flow)

    def _weight(self, variable: Variables) -> ByValue:
        return lambda k: self.numbers.real(variable.weight(k))

    def _weigh_bool(self, variable: Variables) -> None:
        numbers, where, score = self.numbers, self.where, variable.score(0)
        is_output = variable.source is Source.BOOL
        if is_output and self.inputs == "probs":
            false, true = numbers.of(1.0 - score), numbers.of(score)
        elif is_output and self.inputs == "log_probs":
            false, true = numbers.of(0.0 - numbers.functions.expm1(score)), numbers.exp(score)
        elif is_output and numbers.in_range:
            # No branch on the sign: odds that overflow make 0 for true, and NaN and so 1 for false.
            odds = numbers.functions.exp(where(-score < 710.0, -score, 710.0))
            chance = 1.0 / (1.0 + odds)
            against = where(odds * chance < 1.0, odds * chance, 1.0)
            false, true = numbers.of(against), numbers.of(chance)
        else:
            light, heavy = numbers.exp(-abs(score)), numbers.one
            if is_output and self.task is not Task.PREDICT:
                heavy = numbers.near_one(1.0 / (1.0 + numbers.real(light)))
                light = numbers.times(light, heavy)
            false = numbers.select(score > 0.0, light, heavy)
            true = numbers.select(score > 0.0, heavy, light)
        variable.set_weight(0, false)
        variable.set_weight(1, true)

    def _weigh_choice(self, variable: Variables) -> Real:
        """Returns -inf if no value has any probability, and else 0."""
        numbers = self.numbers
        if self.inputs == "probs":
            variable.each(lambda k: variable.set_weight(k, numbers.of(variable.score(k))))
            total = variable.total(variable.score)
            offset = self.where(total == 0.0, -inf, 0.0)
        else:
            top = variable.largest(variable.score)
            offset = self.where(top == -inf, -inf, 0.0)
            variable.each(
                lambda k: variable.set_weight(k, numbers.exp_of_gap(variable.score(k), top))
            )
            if self.task is Task.PREDICT:
                return offset
            total = variable.total(self._weight(variable))
        scale = numbers.inverse(numbers.of(total))
        variable.each(lambda k: variable.set_weight(k, numbers.times(variable.weight(k), scale)))
        return offset

    def _feature(self, variable: Variables) -> ByValue:
        """What a dual task takes the expectation of."""
        if self.task is Task.ENTROPY:

            def surprise(k: Index) -> Real:
                log_weight = self.numbers.small_log(variable.weight(k))
                return self.where(log_weight > -inf, -log_weight, 0.0)

            return surprise
        if variable.source is Source.CHOICE:
            return variable.direction
        less = float(variable.source is Source.INDICATOR)
        return lambda k: variable.direction(0) * (variable.position(k) - less)

    def _mean(self, variable: Variables, feature: ByValue) -> Real:
        """What the feature adds on the paths that leave the variable free."""
        if self.task.smooth or variable.source is Source.INDICATOR:
            return 0.0
        weight = self._weight(variable)
        return variable.total(lambda k: weight(k) * feature(k))

    def _assignment(self, variable: Variables) -> ByValue:
        free, default = 1.0 - variable.total(variable.taken), variable.pick()

        def is_chosen(k: Index) -> Real:
            return variable.taken(k) + self.where(default == variable.position(k), free, 0.0)

        return is_chosen if variable.source is Source.CHOICE else lambda _: is_chosen(1)

    def _marginal(self, variable: Variables) -> ByValue:
        flow = self.flow(variable)
        total = variable.total(flow)  # It is 1 but for rounding, which must not pass a certainty.
        if variable.source is Source.CHOICE:
            return lambda k: flow(k) / total
        if variable.source is Source.INDICATOR:
            return lambda _: -flow(0) / total
        return lambda _: flow(1) / total

    def _flow_tangent(self, variable: Variables) -> ByValue:
        numbers = self.numbers
        return lambda k: numbers.tangent(numbers.times(variable.adjoint(k), variable.weight(k)))

    def _adjoint_tangent(self, variable: Variables, k: Index, slope: Real) -> Real:
        numbers = self.numbers
        leaf = numbers.perturb(numbers.one, slope)
        return numbers.tangent(numbers.times(variable.adjoint(k), leaf))

    def _covariances(self, variable: Variables) -> tuple[ByValue, ByValue]:
        """The derivatives of the feature's expectation.

        They sum to 0, so a dominant value's, which would be a difference, comes from the others'.
        """
        where, flow, tangent = self.where, self.flow(variable), self._flow_tangent(variable)
        dominant = -variable.total(lambda k: where(flow(k) > DOMINANT, 0.0, tangent(k)))
        numbers, weight = self.numbers, self._weight(variable)

        def by_weight(k: Index) -> Real:
            leaf = self.with_feature(variable, k, numbers.one)
            direct = numbers.tangent(numbers.times(variable.adjoint(k), leaf))
            return where(flow(k) > DOMINANT, dominant / weight(k), direct)

        return by_weight, lambda k: where(flow(k) > DOMINANT, dominant, tangent(k))

    def _entropy_derivatives(self, variable: Variables) -> tuple[ByValue, ByValue]:
        """The derivatives of the expected surprise. The entropy's other terms cancel."""
        numbers, tangent = self.numbers, self._flow_tangent(variable)
        if variable.source is Source.INDICATOR:
            return tangent, tangent
        free = 1.0 - variable.total(self.flow(variable))

        def by_log_weight(k: Index) -> Real:
            return numbers.tangent(variable.weight(k)) * free + tangent(k)

        if self.inputs == "logits":
            return by_log_weight, by_log_weight
        feature = self._feature(variable)
        mean = self._mean(variable, feature)

        def by_weight(k: Index) -> Real:
            centred = feature(k) - mean
            return centred * free + self._adjoint_tangent(variable, k, centred)

        return by_weight, by_log_weight


def over_columns(variable: Variables, term: ByValue) -> Real:
    return variable.total(term) if variable.source is Source.CHOICE else term(0)


def for_each_column(variable: Variables, action: Callable[[Index], None]) -> None:
    if variable.source is Source.CHOICE:
        variable.each(action)
    else:
        action(0)
