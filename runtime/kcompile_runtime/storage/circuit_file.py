"""A `Compiled` as a `.pt` file. docs/architecture.md describes the format."""

from __future__ import annotations

from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np

from kcompile_runtime.errors import Span
from kcompile_runtime.ir.clauses import Clauses
from kcompile_runtime.ir.compiled import Compiled, CompiledQuery, CompileOptions
from kcompile_runtime.ir.conditions import Condition
from kcompile_runtime.ir.gate_graph import Circuit
from kcompile_runtime.ir.long_sum import LongSum
from kcompile_runtime.ir.program import Factor, Program, Query, Rule
from kcompile_runtime.ir.symbols import Domain, Fact, Ints, Kind, Role, Variable
from kcompile_runtime.ir.terms import Op, Term, walk
from kcompile_runtime.ir.verify import ensure, verify
from kcompile_runtime.storage.atomic_write import FilePath
from kcompile_runtime.storage.container import (
    MALFORMED,
    Arrays,
    damaged,
    read_container,
    write_container,
)

FORMAT_VERSION = 2
_CIRCUIT_ARRAYS = ("sizes", "is_or", "starts", "children")
_CLAUSE_ARRAYS = ("starts", "literals", "owners")


def write_artifact(compiled: Compiled, path: FilePath) -> None:
    write_container(path, "circuit", FORMAT_VERSION, *compiled_as_data(compiled))


def compiled_as_data(compiled: Compiled) -> tuple[dict[str, Any], Arrays]:
    """The file's content, fit for JSON, and its arrays."""
    program, clauses = compiled.program, compiled.clauses
    arrays: dict[str, Any] = {"indicator_rules": compiled.indicator_rules}
    for at, fact in enumerate(program.facts.values()):
        arrays[f"fact{at}"] = fact.rows
        if fact.lines is not None:  # Their steps are small, and fit a narrow type.
            arrays[f"fact{at}.line_steps"] = np.diff(fact.lines, prepend=0)
    for at, circuit in enumerate(compiled.circuits):
        arrays |= {f"circuit{at}.{name}": getattr(circuit, name) for name in _CIRCUIT_ARRAYS}
    if clauses:
        arrays |= {f"clauses.{name}": getattr(clauses, name) for name in _CLAUSE_ARRAYS}
    for at, condition in enumerate(compiled.conditions):
        arrays[f"condition{at}"] = condition.codes
    for at, table in enumerate(compiled.tables.values()):
        arrays[f"table{at}"] = np.ascontiguousarray(table).view(np.int64)
    if long_sum := compiled.long_sum:
        arrays["long_sum"] = long_sum.steps
    roots = [
        *(rule.body for rule in program.rules),
        *(query.body for query in program.queries.values()),
        *(factor.body for factor in program.factors.values()),
        *(condition.term for condition in compiled.conditions),
    ]
    numbers = {term: at for at, term in enumerate(walk(roots))}
    content = {
        **_program_as_data(program, numbers),
        "conditions": [
            [condition.name, numbers[condition.term], condition.bound, condition.rules]
            for condition in compiled.conditions
        ],
        "circuits": len(compiled.circuits),
        "split": compiled.is_split,
        "on_demand": compiled.on_demand,
        "long_sum": long_sum and [long_sum.low, long_sum.high],
        "tables": list(compiled.tables),
        "clause_variables": int(clauses.variables) if clauses else None,
    }
    content["query_circuits"] = [
        _query_as_data(name, query, f"query{at}.", arrays)
        for at, (name, query) in enumerate(compiled.queries.items())
    ]
    return content, {name: _narrow(array) for name, array in arrays.items()}


def _query_as_data(
    name: str, query: CompiledQuery, prefix: str, arrays: dict[str, Any]
) -> list[Any]:
    """Adds the arrays of the query's circuits, under the prefix."""
    contents: list[Any] = [None, None]
    for at, tied in enumerate((query.joint, query.alone)):
        if tied:
            contents[at], own = compiled_as_data(tied)
            arrays.update({f"{prefix}{at}.{key}": array for key, array in own.items()})
    return [name, [[value.numerator, value.denominator] for value in query.values], contents]


def _query_from_data(values: Any, contents: Any, prefix: str, arrays: Arrays) -> CompiledQuery:
    def tied(at: int) -> Compiled | None:
        start = f"{prefix}{at}."
        own = {key[len(start) :]: array for key, array in arrays.items() if key.startswith(start)}
        ensure(not (contents[at] and contents[at]["query_circuits"]), "a query has queries")
        return compiled_from(contents[at], own) if contents[at] else None

    ensure(all(bottom > 0 for _, bottom in values), "a query's value is no number")
    return CompiledQuery(tuple(Fraction(*pair) for pair in values), tied(0), tied(1))


def read_artifact(path: FilePath) -> Compiled:
    content, stored = read_container(path, "circuit", FORMAT_VERSION)
    try:
        compiled = compiled_from(content, stored)
        verify(compiled)
    except MALFORMED as error:
        raise damaged(path, error) from None
    return compiled


def compiled_from(content: dict[str, Any], stored: Arrays) -> Compiled:
    arrays = {name: array.astype(np.int64, casting="safe") for name, array in stored.items()}
    circuits = []
    for at in range(content["circuits"]):
        sizes, is_or, starts, children = (arrays[f"circuit{at}.{name}"] for name in _CIRCUIT_ARRAYS)
        circuits.append(Circuit(sizes, is_or.astype(bool), starts, children))
    clauses = None
    if content["clause_variables"] is not None:
        parts = (arrays[f"clauses.{name}"] for name in _CLAUSE_ARRAYS)
        clauses = Clauses(content["clause_variables"], *parts)
    terms = _terms_from_data(content)
    program = _program_from_data(content, arrays, terms)
    # Format 1 has none, and `Compiled.left_out` then has every rule that mentions a real.
    conditions = tuple(
        Condition(name, terms[term], tuple(bound), arrays[f"condition{at}"], tuple(rules))
        for at, (name, term, bound, rules) in enumerate(content.get("conditions", ()))
    )
    indicator_rules = arrays["indicator_rules"]
    is_split = bool(content.get("split", len(circuits) > 1))  # Format 1 does not say.
    queries = {
        name: _query_from_data(values, contents, f"query{at}.", arrays)
        for at, (name, values, contents) in enumerate(content.get("query_circuits", ()))
    }
    options, bounds = content.get("on_demand"), content.get("long_sum")
    tables = {
        name: arrays[f"table{at}"].view(np.float64)
        for at, name in enumerate(content.get("tables", ()))
    }
    return Compiled(
        program,
        tuple(circuits),
        indicator_rules,
        clauses,
        conditions,
        is_split,
        queries=queries,
        on_demand=options and CompileOptions(*options),
        tables=tables,
        long_sum=bounds and LongSum(arrays["long_sum"], *bounds),
    )


def _narrow(array: Ints) -> Any:
    """The array in the smallest signed type that holds it."""
    largest = max(int(array.max(initial=0)), -int(array.min(initial=0)))
    return array.astype(np.min_scalar_type(max(-largest - 1, -(2**63))))


def _program_as_data(program: Program, numbers: dict[Term, int]) -> dict[str, Any]:
    return {
        "domains": [[domain.name, _values_as_data(domain)] for domain in program.domains.values()],
        "facts": [
            [fact.name, [axis.name for axis in fact.domains], PurePath(fact.file).name]
            for fact in program.facts.values()
        ],
        "variables": [
            [
                variable.name,
                variable.role,
                variable.kind,
                [[isinstance(axis, Fact), axis.name] for axis in variable.axes],
                variable.domain and variable.domain.name,
                variable.bare,
            ]
            for variable in program.variables.values()
        ],
        "terms": [
            [
                term.op,
                [numbers[arg] for arg in term.args],
                str(term.value) if isinstance(term.value, Fraction) else term.value,
            ]
            for term in numbers
        ],
        # Without its folder, a file's name neither leaks a path nor varies between machines.
        "rules": [
            [
                rule.name,
                numbers[rule.body],
                rule.weight,
                _file_name(rule.span),
                rule.span.line,
                rule.text,
            ]
            for rule in program.rules
        ],
        "queries": [
            [
                query.name,
                numbers[query.body],
                _file_name(query.span),
                query.span.line,
                query.text,
                query.is_formula,
                query.is_whole,
                query.domain and query.domain.name,
            ]
            for query in program.queries.values()
        ],
        "factors": [
            [
                factor.name,
                [axis and [isinstance(axis, Fact), axis.name] for axis in factor.axes],
                numbers[factor.body],
                _file_name(factor.span),
                factor.span.line,
                factor.text,
            ]
            for factor in program.factors.values()
        ],
    }


def _file_name(span: Span) -> str:
    return PurePath(span.file).name


def _values_as_data(domain: Domain) -> Any:
    if isinstance(domain.values, range):
        return {"start": domain.values.start, "stop": domain.values.stop}
    return domain.values


def _program_from_data(content: dict[str, Any], arrays: Arrays, terms: list[Term]) -> Program:
    domains = {
        name: Domain(
            name,
            range(values["start"], values["stop"]) if isinstance(values, dict) else _frozen(values),
        )
        for name, values in content["domains"]
    }
    facts = {
        name: Fact(
            name,
            tuple(domains[column] for column in columns),
            arrays[f"fact{at}"],
            file[0] if file else "",  # Format 1 has no file and no lines.
            arrays[key].cumsum() if (key := f"fact{at}.line_steps") in arrays else None,
        )
        for at, (name, columns, *file) in enumerate(content["facts"])
    }
    variables = {
        name: Variable(
            name,
            Role(role),
            Kind(kind),
            tuple(facts[axis] if is_fact else domains[axis] for is_fact, axis in axes),
            None if domain is None else domains[domain],
            bool(bare),
        )
        for name, role, kind, axes, domain, bare in content["variables"]
    }
    rules = tuple(
        Rule(name, terms[body], weight, Span(file, line), text)
        for name, body, weight, file, line, text in content["rules"]
    )
    factors = {
        name: Factor(
            name,
            tuple(axis and (facts if axis[0] else domains)[axis[1]] for axis in axes),
            terms[body],
            Span(file, line),
            text,
        )
        for name, axes, body, file, line, text in content.get("factors", ())
    }
    queries = {
        name: Query(
            name,
            terms[body],
            None,
            Span(file, line),
            text,
            formula,
            whole,
            named and domains[named],
        )
        for name, body, file, line, text, formula, whole, named in content.get("queries", ())
    }
    return Program(domains, facts, variables, rules, factors, queries)


def _terms_from_data(content: dict[str, Any]) -> list[Term]:
    terms: list[Term] = []
    for op, args, value in content["terms"]:
        if op == Op.NUMBER and isinstance(value, str):
            value = Fraction(*map(int, value.split("/")))
        ensure(min(args, default=0) >= 0, "a term has a negative argument")
        terms.append(Term(Op(op), tuple(terms[arg] for arg in args), _frozen(value)))
    return terms


def _frozen(value: Any) -> Any:
    """JSON turns tuples into lists."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
