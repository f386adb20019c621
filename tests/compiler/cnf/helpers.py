from pysat.solvers import Solver

from kcompile.cnf.encode import encode
from kcompile.cnf.plain_clauses import to_clauses
from kcompile.grounding.grounder import ground
from kcompile.semantics.read_program import parse_program
from kcompile.support.budget import Budget
from kcompile_runtime.ir.compiled import Compiled


def encoded(text, **limits):
    budget = Budget(**limits)
    return encode(ground(parse_program(text), budget), budget)


def with_clauses(text):
    """The rules with their clauses and no circuit."""
    program = parse_program(text)
    encoding = encode(ground(program, Budget()), Budget())
    return Compiled(program, (), encoding.indicator_rules, to_clauses(encoding, Budget()))


def sat_models(clauses, variables):
    with Solver(bootstrap_with=[*clauses, *([v, -v] for v in range(1, variables + 1))]) as solver:
        return list(solver.enum_models())
