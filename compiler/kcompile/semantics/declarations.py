"""Checking the statements that declare names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial

from lark import Token

from kcompile.readers.fact_rows import Cells, Column, make_fact, scaled_column
from kcompile.semantics import domains
from kcompile.semantics.defines import Define
from kcompile.semantics.expression_context import Context
from kcompile.semantics.expressions import check
from kcompile.semantics.from_clauses import fact_cells, list_cells
from kcompile.semantics.meanings import (
    Generator,
    ItemGroup,
    Meaning,
    Slice,
    Sort,
    TypedTerm,
    Whole,
    Word,
    constant,
    mismatch,
    number,
    resolved,
)
from kcompile.semantics.recursive_facts import least_facts
from kcompile.semantics.slips import check_type
from kcompile.semantics.symbol_table import Declared, Symbols
from kcompile.semantics.uses import cycle_of, defines_in_cycles, names_used
from kcompile.semantics.walks import Values, columns_of, untupled
from kcompile.support.limits import MAX_AXES, MAX_COLUMNS
from kcompile.support.read_log import ReadLog
from kcompile.support.suggestions import suggest
from kcompile.syntax.parser import Node, SourceText, Statement, spelling
from kcompile_runtime.errors import InputError, LimitError, SourceError, Span, listing
from kcompile_runtime.ir.symbols import Domain, Fact, Kind, Role, Variable
from kcompile_runtime.ir.terms import Op

_TYPES = {"bool": Kind.BOOL, "real": Kind.REAL}
_OTHER_TYPES = {
    "float": "real",
    "double": "real",
    "boolean": "bool",
    "int": "0..9",
    "str": "{a, b}",
}


class Declarations:
    """Registers each declaration with `symbols`, which works it out on first use."""

    def __init__(self, overrides: Mapping[str, int | Fraction], log: ReadLog) -> None:
        self.symbols = Symbols(log)
        self._overrides = overrides
        self._log = log
        self._statements: dict[str, Statement] = {}
        self._cells: dict[str, Cells] = {}
        self._without_values: set[str] = set()
        self._uses: dict[str, list[tuple[str, int]]] = {}
        """The facts and columns that name each domain."""
        self._columns = 0

    def add(self, statement: Statement) -> None:
        tree, source = statement.tree, statement.source
        if tree.data == "variables":
            role = Role(tree.children[0])
            for *declarators, type_node in (group.children for group in tree.children[1:]):
                for token, *axes in (declarator.children for declarator in declarators):
                    make = partial(self._variable, token, role, axes, type_node, source)
                    self.symbols.declare(spelling(token), source.span(token), make)
            return
        token = tree.children[1]
        name = spelling(token)
        self._statements[name] = statement
        makers: dict[str, Callable[[str, Statement], Declared]] = {
            "const": self._constant,
            "domain": self._domain,
            "fact": self._fact,
            "define": self._define,
            "query": self._query,
        }
        is_list = tree.data == "const" and getattr(tree.children[2], "data", None) == "collection"
        maker = self._list if is_list else makers[tree.data]
        self.symbols.declare(name, source.span(token), partial(maker, name, statement))
        if tree.data == "const" and not is_list:
            self.symbols.constants.add(name)
        elif tree.data == "domain" and len(tree.children) == 2:
            self._without_values.add(name)
        elif tree.data == "fact":
            for at, node in enumerate(tree.children[2].children):
                if isinstance(node, Token) and node.type != "NUMBER":
                    self._uses.setdefault(spelling(node), []).append((name, at))

    def close(self, declared_domains: Sequence[str]) -> None:
        """Declare the domains that only facts name, and check the overrides' names."""
        for name, uses in self._uses.items():
            if name not in self.symbols.names and name != "real":
                statement, at = self._statements[uses[0][0]], uses[0][1]
                span = statement.source.span(statement.tree.children[2].children[at])
                hint = suggest(name, declared_domains)
                if hint or name[:1].isdigit() or name in _TYPES:
                    own = f"to take its values from the data, declare 'domain {name}'"
                    raise SourceError(
                        f"unknown domain '{name}'", span, f"{hint or ''} {own}".strip()
                    )
                self._without_values.add(name)
                self.symbols.declare(name, span, partial(self._data_domain, name, span))
        for name in self._overrides:
            if name not in self.symbols.constants:
                known = sorted(self.symbols.constants)
                declared = listing(known) or "none"
                raise InputError(
                    f"there is no const '{name}' to set; the rules declare {declared}",
                    hint="only a const that is one number can be set"
                    if name in self.symbols.names
                    else suggest(name, known),
                )

    def _check(self, node: Node, source: SourceText) -> Meaning:
        return domains.worked_out(check(node, Context(self.symbols, source, {})), self.symbols)

    def _constant(self, name: str, statement: Statement) -> TypedTerm:
        context = Context(self.symbols, statement.source, {})
        meaning = resolved(check(statement.tree.children[2], context))
        value = constant(domains.worked_out(meaning, self.symbols), "a const")
        return number(self._overrides.get(name, value), statement.span)

    def _list(self, name: str, statement: Statement) -> Define:
        return Define(name, (), lambda _: self._check(statement.tree.children[2], statement.source))

    def _define(self, name: str, statement: Statement) -> Define:
        _, token, parameters, body = statement.tree.children
        names = tuple(map(str, parameters.children if parameters else ()))
        if len(set(names)) < len(names):
            raise SourceError("two parameters have the same name", statement.source.span(token))
        return Define(
            name,
            names,
            lambda local: check(body, Context(self.symbols, statement.source, local)),
            name in self._calling_themselves,
        )

    @cached_property
    def _calling_themselves(self) -> set[str]:
        return defines_in_cycles(self._statements)

    def _query(self, name: str, statement: Statement) -> Define:
        """To other statements, a query is a define."""
        context = Context(self.symbols, statement.source, {})
        return Define(name, (), lambda _: check(statement.tree.children[2], context))

    def _domain(self, name: str, statement: Statement) -> Domain:
        source, span = statement.source, statement.span
        if name in self._without_values:
            return self._data_domain(name, span) if name in self._uses else Domain(name, None)
        node = statement.tree.children[2]
        if getattr(node, "data", None) == "file":
            return Domain(name, domains.listed_values(list_cells(node, source, self._log), span))
        meaning = resolved(self._check(node, source))
        if isinstance(meaning, Whole) and isinstance(meaning.of, Domain):
            return Domain(name, meaning.of.values)
        return Domain(name, self._values(meaning))

    def _values(self, meaning: Meaning) -> Values:
        if isinstance(meaning, Slice):
            return domains.slice_values(meaning)
        if isinstance(meaning, ItemGroup):
            return domains.set_values(meaning, self.symbols)
        raise mismatch("a domain", meaning, "write a range such as 0..9, or a set such as {a, b}")

    def _as_domain(self, meaning: Meaning) -> Domain:
        meaning = resolved(meaning)
        if isinstance(meaning, Whole) and isinstance(meaning.of, Domain):
            return meaning.of
        return self.symbols.unnamed_domain(self._values(meaning))

    def axis(self, node: Node, source: SourceText) -> Domain | Fact:
        meaning = resolved(self._check(node, source))
        if isinstance(meaning, Whole):
            return meaning.of
        if not isinstance(meaning, TypedTerm):
            return self._as_domain(meaning)
        size = meaning.term.value
        if meaning.term.op is not Op.NUMBER or meaning.type is not Sort.INTEGER or size < 1:
            raise SourceError("a size must be a constant integer, at least 1", meaning.span)
        return self.symbols.unnamed_domain(domains.range_values(0, size - 1, meaning.span))

    def _variable(
        self, token: Token, role: Role, axes: list[Node], type_node: Node, source: SourceText
    ) -> Variable:
        name, span = spelling(token), source.span(token)
        if len(axes) > MAX_AXES:
            raise LimitError(f"an array may have at most {MAX_AXES} axes", span)
        kind, domain = self._type(type_node, source)
        if role is Role.HIDDEN and kind is Kind.REAL:
            raise SourceError("a hidden variable cannot be real", span, "make it an output")
        variable = Variable(
            name, role, kind, tuple(self.axis(axis, source) for axis in axes), domain
        )
        for axis in variable.axes:
            if any(column in self.symbols.scales for column in columns_of(axis)):
                cause = f"'{axis.name}' has a real column, so it cannot index an array"
                hint = f"compute a fact without it, as in '{{(a, b) for (a, b, _) in {axis.name}}}'"
                raise SourceError(cause, span, hint)
        if role is Role.OUTPUT:
            axis_domains = [column for axis in variable.axes for column in columns_of(axis)]
            for labels in filter(None, [domain, *axis_domains]):
                self._check_labels(labels, name)
        self._columns += math.prod(abs(size) for size in variable.shape) * variable.width
        if self._columns > MAX_COLUMNS:
            cause = (
                f"the variables have {self._columns:,} columns, and the limit is {MAX_COLUMNS:,}"
            )
            raise LimitError(cause, span)
        return variable

    def _check_labels(self, domain: Domain, output: str) -> None:
        """A slip in the data must not add a column to the network."""
        # Another name for a domain shares its values.
        given = (self.symbols.program.domains.get(name) for name in self._without_values)
        origin = next((other for other in given if other and other.values is domain.values), None)
        if origin is None or not (pair := domains.look_alikes(origin)):
            return
        uses = [
            (self._cells[fact], at) for fact, at in self._uses[origin.name] if fact in self._cells
        ]
        counts = [sum(cells.columns[at].count(label) for cells, at in uses) for label in pair]
        usual, rare = pair if counts[0] >= counts[1] else pair[::-1]
        cells, at = next((cells, at) for cells, at in uses if rare in cells.columns[at])
        raise SourceError(
            f"'{rare}' and '{usual}' differ only in case, spacing or width, "
            f"and would be two labels of '{output}'",
            cells.span(cells.columns[at].index(rare), at),
            f"spell them alike; if both are meant, declare the values of {origin.name}",
        )

    def _type(self, node: Node, source: SourceText) -> tuple[Kind, Domain | None]:
        if getattr(node, "data", None) == "index" and node.children[0] in tuple(_TYPES):
            advice = "write the size after the name, as in 'output x[3]: bool'"
            raise SourceError("a type takes no size", source.span(node), advice)
        meaning = self._check(node, source)
        if isinstance(meaning, Word) and meaning.text in _TYPES:
            return _TYPES[meaning.text], None
        if isinstance(meaning, Word) and not meaning.declared:
            other = _OTHER_TYPES.get(meaning.text.lower())
            near = suggest(meaning.text, [*_TYPES, *self.symbols.names])
            hint = f"did you mean '{other}'?" if other else near
            usual = "a type is bool, real, a domain, a range or a set"
            raise SourceError(f"unknown type '{meaning.text}'", meaning.span, hint or usual)
        domain = self._as_domain(meaning)
        if domain.values is None:
            cause = f"{domain.name} has no values, so it can only index arrays"
            raise SourceError(cause, meaning.span, f"list them: 'domain {domain.name} = {{a, b}}'")
        check_type(node, domain, Context(self.symbols, source, {}))
        return Kind.CHOICE, domain

    def _data_domain(self, name: str, span: Span) -> Domain:
        labels: set[str] = set()
        uses = self._uses[name]
        sources = [use for use in uses if name not in names_used(use[0], self._statements)]
        for fact, at in sources or uses:
            labels.update(self._fact_cells(fact).columns[at])
        return Domain(name, domains.data_values(labels, span))

    def _fact(self, name: str, statement: Statement) -> Fact:
        if name in self._cells or not (cycle := cycle_of(name, self._statements)):
            return self._with_cells(name, self._fact_cells(name))

        def check_set(statement: Statement) -> Meaning:
            return self._check(statement.tree.children[3], statement.source)

        def make(name: str, meaning: Meaning) -> Fact:
            return self._with_cells(name, self._written_cells(meaning, self._columns_of(name)))

        empty = [make(member, ItemGroup((), statement.span)) for member in cycle]
        least_facts(empty, self._statements, self.symbols, check_set, make)
        return self.symbols.program.facts[name]

    def _columns_of(self, fact: str) -> list[Column]:
        tree, source, _ = self._statements[fact]
        return [self._column(node, source) for node in tree.children[2].children]

    def _with_cells(self, name: str, cells: Cells) -> Fact:
        statement, columns = self._statements[name], []
        for at, node in enumerate(statement.tree.children[2].children):
            if self._is_real(node):
                cells, scale = scaled_column(cells, at)
                values = domains.data_values(set(cells.columns[at]) or ["0"], statement.span)
                columns.append(self.symbols.new_domain(f"multiples of 1/{scale}", values))
                self.symbols.scales[columns[-1]] = scale
            else:
                columns.append(self._column_domain(node, statement.source))
        self.symbols.headers[name] = cells.header
        return make_fact(name, columns, cells)

    def _is_real(self, column: Node) -> bool:
        return bool(column == "real") and "real" not in self.symbols.names

    def _column(self, node: Node, source: SourceText) -> Column:
        if self._is_real(node):
            return Column("real", None, is_real=True)
        if isinstance(node, Token) and spelling(node) in self._without_values:
            return Column(spelling(node), None)
        domain = self._column_domain(node, source)
        return Column(domain.name, domain)

    def _column_domain(self, node: Node, source: SourceText) -> Domain:
        domain = self.axis(node, source)
        if isinstance(domain, Fact) or domain.values is None:
            raise SourceError("a fact's column must be a domain with values", source.span(node))
        return domain

    def _fact_cells(self, name: str) -> Cells:
        if name not in self._cells:
            tree, source, _ = self._statements[name]
            columns = self._columns_of(name)
            node = tree.children[3]
            if getattr(node, "data", None) == "file":
                self._cells[name] = fact_cells(node, source, columns, self._log)
            else:
                self._cells[name] = self._written_cells(self._check(node, source), columns)
        return self._cells[name]

    def _written_cells(self, meaning: Meaning, columns: list[Column]) -> Cells:
        group = resolved(meaning)
        if not isinstance(group, ItemGroup):
            raise mismatch("a set of tuples", group, 'write {(a, b), (c, d)}, or from "file.csv"')
        rows: list[list[str]] = []
        spans: list[list[Span]] = []
        for item in group.items:
            if isinstance(item, Generator):
                cells = untupled([item.body])
                added = domains.computed_rows(item, self.symbols)
            else:
                cells = list(item.items) if isinstance(item, ItemGroup) else [item]
                added = [list(map(self._cell, cells, columns))]
            if len(cells) != len(columns):
                raise SourceError(f"expected {len(columns)} values, not {len(cells)}", item.span)
            rows += added
            spans += [[cell.span for cell in cells]] * len(added)
        by_column = [[row[at] for row in rows] for at in range(len(columns))]
        return Cells(by_column, lambda row, column: spans[row][column])

    def _cell(self, meaning: Meaning, column: Column) -> str:
        if column.is_real:
            return str(constant(meaning, "a real column's value"))
        is_named = column.domain and column.domain.named
        integer = None if is_named else domains.integer_of(meaning, self.symbols)
        return domains.label_of(meaning) if integer is None else str(integer)
