"""Finding indices that are out of range, without grounding."""

from __future__ import annotations

from collections.abc import Iterable

from kcompile_runtime.errors import LimitError
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.static import Scope, bind, evaluate
from kcompile_runtime.ir.terms import Op, Term, walk

# Larger quantifiers are checked when they are grounded or evaluated.
_MOST_INSTANCES = 250_000
_BINDING = (Op.FORALL, Op.EXISTS, Op.EACH)
_CAN_FAIL = (Op.POSITION, Op.ROW, Op.DIVIDE, Op.FLOOR_DIVIDE, Op.MODULO, Op.POWER)


def check_indices(body: Term, program: Program) -> None:
    _check(body, Scope(program, limit=_MOST_INSTANCES), set())


def is_sized(terms: Iterable[Term], program: Program) -> bool:
    """Whether the terms neither walk, index nor measure an unsized domain."""
    for term in walk(terms):
        if term.op in (Op.FOR_DOMAIN, Op.POSITION, Op.LENGTH):
            name = term.value[1] if term.op is Op.FOR_DOMAIN else term.value
            if program.domains[name].size is None:
                return False
    return True


def _check(term: Term, scope: Scope, seen: set[Term]) -> None:
    if not term.args or term in seen:
        return
    seen.add(term)
    try:
        if term.op in _BINDING:
            if is_sized(term.args[:-1], scope.program):
                inner, _ = bind(term.args[:-1], scope)
                if inner.shape != (0,):
                    _check(term.args[-1], inner, seen)
        elif term.op in _CAN_FAIL and term.static:
            if not _is_plainly_valid(term, scope.program) and is_sized([term], scope.program):
                evaluate(term, scope)
        else:
            for arg in term.args:
                _check(arg, scope, seen)
    except LimitError:
        if term.op not in _BINDING:
            raise


def _is_plainly_valid(term: Term, program: Program) -> bool:
    if term.op is not Op.POSITION or term.args[0].op is not Op.NUMBER:
        return False
    domain = program.domains[term.value]
    return domain.named or (
        isinstance(domain.values, range) and term.args[0].value in domain.values
    )
