"""Computed facts that use themselves: start from no tuples, and repeat until none is added."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kcompile.semantics.meanings import Generator, ItemGroup, Meaning, resolved
from kcompile.semantics.recursion import require_monotone
from kcompile.semantics.symbol_table import Symbols
from kcompile.semantics.uses import names_used
from kcompile.syntax.parser import Statement
from kcompile_runtime.errors import SourceError
from kcompile_runtime.ir.symbols import Fact
from kcompile_runtime.ir.terms import Op, Term


def least_facts(
    empty: Sequence[Fact],
    statements: Mapping[str, Statement],
    symbols: Symbols,
    check: Callable[[Statement], Meaning],
    make: Callable[[str, Meaning], Fact],
) -> None:
    """Give the symbols the least facts that equal their definitions, with their tuples sorted."""
    facts = {fact.name: fact for fact in empty}
    for fact in empty:
        symbols.assume(fact)
        _require_uncounted(fact.name, facts, statements)
    has_grown = True
    while has_grown:
        has_grown = False
        for name, fact in facts.items():
            symbols.log.check()
            with symbols.expander.afresh():
                meaning = check(statements[name])
            _require_monotone(name, meaning, facts)
            found = make(name, meaning)
            rows = np.unique(found.rows, axis=0)
            if len(np.unique(np.concatenate([rows, fact.rows]), axis=0)) > len(rows):
                raise _not_monotone(name, "loses a tuple as it grows", statements)
            has_grown |= len(rows) > fact.size
            facts[name] = replace(found, rows=rows)
            symbols.assume(facts[name])


def _require_uncounted(
    name: str, facts: Mapping[str, Fact], statements: Mapping[str, Statement]
) -> None:
    """A constant, a domain or a `len` is worked out on the spot, and leaves no term to look at."""
    for used in sorted(names_used(name, statements, only_sets=True) & statements.keys()):
        tree = statements[used].tree
        if name not in names_used(used, statements, only_sets=True):
            continue
        if tree.data in ("const", "domain"):
            raise _not_monotone(name, f"uses itself through the {tree.data} '{used}'", statements)
        for function, *arguments in (call.children for call in tree.find_data("call")):
            if function == "len" and any(argument in tuple(facts) for argument in arguments):
                raise _not_monotone(name, "uses itself inside len", statements)


def _require_monotone(name: str, meaning: Meaning, facts: Mapping[str, Fact]) -> None:
    def is_use(term: Term) -> bool:
        walked = term.op is Op.FOR_FACT and term.value[1] in facts
        return walked or (term.op is Op.FACT and term.value in facts)

    group = resolved(meaning)
    items = group.items if isinstance(group, ItemGroup) else ()
    binders = [each for item in items if isinstance(item, Generator) for each in item.binders]
    require_monotone(binders, is_use, f"the fact '{name}'")


def _not_monotone(name: str, why: str, statements: Mapping[str, Statement]) -> SourceError:
    cause = f"the fact '{name}' {why}, so the recursion is not monotone"
    return SourceError(cause, statements[name].span)
