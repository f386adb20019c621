"""Each task from start to end, on any kernel's machine."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from kcompile_runtime.circuit.interface import Machine, Number, Parts, Real, Task, Variables
from kcompile_runtime.circuit.likelihood import Likelihood, Observed
from kcompile_runtime.circuit.log_marginals import LogMarginals
from kcompile_runtime.circuit.variable_math import Formulas


def run_task(machine: Machine, formulas: Formulas) -> None:
    numbers = formulas.numbers

    def weigh(variable: Variables) -> Parts | None:
        offset = formulas.weigh(variable)
        return None if offset is None else (offset,)

    start = (numbers.functions.real(0.0),)
    (offset,) = machine.fold_variables(weigh, start, _add)
    root = machine.forward()
    rest = _finish_likelihood if formulas.task.observes else _finish_query
    rest = _finish_logits if formulas.task.takes_logs else rest
    machine.if_held(_held(formulas, root, offset), lambda: rest(machine, formulas, root, offset))


def _held(formulas: Formulas, number: Number, offset: Real) -> Real:
    held = formulas.numbers.holds(number)
    return held & (offset > -inf) if formulas.numbers.in_range else held


def _finish_query(machine: Machine, formulas: Formulas, root: Number, offset: Real) -> None:
    numbers, where, task = formulas.numbers, formulas.where, formulas.task
    small_log = numbers.small_log(root)
    log_z = small_log + offset
    if task is Task.LOG_PROB:
        whole_log = small_log if numbers.in_range else numbers.log(root)
        machine.set_value(_at_most_zero(formulas, whole_log) + offset)
    elif task is Task.ENTROPY:
        entropy = -_at_most_zero(formulas, -(log_z + numbers.slope(root)))
        machine.set_value(where(log_z == -inf, 0.0, entropy))
    else:
        machine.set_value(log_z)

    def find_columns() -> None:
        if task.descends:
            machine.descend()
        else:
            machine.backward(root)
        _visit(machine, lambda variable: formulas.finish(variable, log_z))

    machine.if_columns_wanted(find_columns)


def _finish_logits(machine: Machine, formulas: Formulas, root: Number, offset: Real) -> None:
    numbers, logits = formulas.numbers, LogMarginals(formulas)
    machine.backward(root)
    start = (numbers.functions.real(0.0),)
    (lost,) = machine.fold_variables(lambda variable: logits.examine(variable, root), start, _add)

    def finish() -> None:
        log_z = numbers.small_log(root) + offset
        machine.set_value(log_z)
        emit = logits.finish
        if formulas.task.covaries:
            machine.backward(machine.forward())
            emit = formulas.finish
        _visit(machine, lambda variable: emit(variable, log_z))

    machine.if_held(lost == 0.0, finish)


def _finish_likelihood(machine: Machine, formulas: Formulas, root: Number, offset: Real) -> None:
    numbers, where, likelihood = formulas.numbers, formulas.where, Likelihood(formulas)
    machine.if_columns_wanted(lambda: machine.backward(root))
    observed = Observed.from_parts(
        machine.fold_variables(
            likelihood.observe, likelihood.nothing.as_parts(), likelihood.combine
        )
    )
    restricted = machine.forward()

    def finish() -> None:
        ratio = numbers.times(numbers.times(restricted, numbers.inverse(root)), observed.mass)
        value = _at_most_zero(formulas, numbers.log(ratio) + observed.log_scale)
        has_gradient = is_labelled = observed.known > 0.0
        value = where(is_labelled, value, 0.0)
        if not numbers.in_range:
            is_possible = numbers.small_log(ratio) + offset > -inf
            has_gradient = has_gradient & is_possible
            value = where(is_possible, value, -inf)
            is_refused = observed.log_scale == inf
            if formulas.task is Task.STRICT_LIKELIHOOD:
                # With no certainty among the scores, only the target can be at fault.
                could_hold = (numbers.small_log(root) + offset > -inf) & (observed.certain == 0.0)
                is_refused = is_refused | (could_hold & ~is_possible)
            value = where(is_refused, inf, value) + formulas.filler(offset)
        machine.set_value(value, is_labelled)

        def find_columns() -> None:
            machine.backward(restricted)
            _visit(machine, lambda variable: likelihood.finish(variable, value, has_gradient))

        needed = observed.undecided > 0.0 if numbers.in_range else None
        machine.if_columns_wanted(find_columns, needed)

    held = _held(formulas, restricted, observed.log_scale) & numbers.holds(observed.mass)
    machine.if_held(held, finish)


def _at_most_zero(formulas: Formulas, logarithm: Real) -> Real:
    """For the logarithm of a probability, which only rounding takes above 0."""
    return formulas.where(logarithm > 0.0, 0.0, logarithm)


def _add(left: Parts, right: Parts) -> Parts:
    return (left[0] + right[0],)


def _visit(machine: Machine, action: Callable[[Variables], None]) -> None:
    machine.fold_variables(action, (), lambda left, right: ())
