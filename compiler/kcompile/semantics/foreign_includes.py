"""Including DIMACS files and ontologies in a rule file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from kcompile.axioms.read_ontology import read_ontology
from kcompile.readers.dimacs import clause_rules, parse_dimacs
from kcompile.readers.tables import read_text
from kcompile.semantics.expression_context import Context
from kcompile.semantics.expressions import check
from kcompile.semantics.includes import is_ontology, over, read_options
from kcompile.semantics.meanings import Array, mismatch, resolved
from kcompile.semantics.symbol_table import Declared, Symbols
from kcompile.support.read_log import ReadLog
from kcompile.syntax.parser import Statement
from kcompile_runtime.errors import SourceError
from kcompile_runtime.ir.program import Program, Rule
from kcompile_runtime.ir.symbols import Domain, Kind, Role, Variable
from kcompile_runtime.ir.terms import Op, Term, walk


def include_rules(statement: Statement, symbols: Symbols, log: ReadLog) -> Iterable[Rule]:
    """The included file's rules. An ontology's declarations join the symbols."""
    _, token, *options = statement.tree.children
    source = statement.source
    path, span = source.existing_path(token, log), source.span(token)
    array = _array_over(statement, symbols)
    if array and not is_ontology(path):
        read_options(options, source, ["over"])
        dimacs, hidden = parse_dimacs(read_text(path), str(path), log), None
        # An array for all of the file's variables asks for them, whatever its projection.
        if len(dimacs.shown) == array.elements < dimacs.variables:
            others = symbols.unnamed_domain(range(dimacs.variables - array.elements))
            name = f"{path.name} over {array.name}"
            # Each include hides variables of its own.
            while name in symbols.names:
                name += "'"
            hidden = Variable(name, Role.HIDDEN, Kind.BOOL, (others,))
            symbols.declare(name, span, partial(_same, hidden))
        return list(clause_rules(dimacs, array, hidden))
    part_of = read_options(options, source, ["over", "part_of"]).get("part_of", False)
    if array is None:
        ontology = read_ontology(path, part_of=part_of, log=log)
    else:
        labels, *more = array.axes
        if more or not isinstance(labels, Domain) or not labels.named:
            cause = f"'{array.name}' must be indexed by one domain, of the ontology's names"
            raise SourceError(cause, span)
        keep = [str(label) for label in labels.values or ()]
        ontology = _moved(read_ontology(path, part_of=part_of, keep=keep, log=log), array)
    declarations: Iterable[Mapping[str, Declared]]
    declarations = (ontology.domains, ontology.facts, ontology.variables)
    for name, declared in (item for table in declarations for item in table.items()):
        # The user's own domain of labels may have the name that the ontology gives its copy.
        if array and name == array.axes[0].name:
            continue
        if name in symbols.names:
            hint = "rename the other one; to use two ontologies, merge them into one file"
            raise SourceError(f"the ontology declares '{name}', which is taken", span, hint)
        symbols.declare(name, span, partial(_same, declared))
    return ontology.rules


def _same(declared: Declared) -> Declared:
    return declared


def _array_over(statement: Statement, symbols: Symbols) -> Variable | None:
    token = over(statement)
    if token is None:
        return None
    array = resolved(check(token, Context(symbols, statement.source, {})))
    if not isinstance(array, Array):
        raise mismatch("a bool array", array)
    if array.variable.kind is not Kind.BOOL or not array.variable.sized:
        raise SourceError(f"'{array.variable.name}' must be a sized bool array", array.span)
    return array.variable


def _moved(ontology: Program, array: Variable) -> Program:
    """The ontology with its rules on the array, which has the same labels as its output."""
    (output,) = ontology.with_role(Role.OUTPUT)
    copies: dict[Term, Term] = {}
    for term in walk(rule.body for rule in ontology.rules):
        args, value = tuple(copies[arg] for arg in term.args), term.value
        if term.op is Op.VARIABLE and value == output.name:
            args, value = (Term(Op.POSITION, args[0].args, array.axes[0].name),), array.name
        copies[term] = Term(term.op, args, value, term.span)
    variables = {
        name: variable for name, variable in ontology.variables.items() if variable is not output
    }
    rules = tuple(replace(rule, body=copies[rule.body]) for rule in ontology.rules)
    return replace(ontology, variables=variables, rules=rules)
