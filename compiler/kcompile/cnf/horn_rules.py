"""Formulas over recursive defines become Horn rules, whose least model gives their truth."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kcompile.cnf.constraints import Derivation
from kcompile.grounding.ground_formulas import Derived, Formula, FormulaBuilder, Iff, Junction, Node
from kcompile.support.bit_masks import Literal

Calls = tuple[frozenset[Node], frozenset[Node]]
"""Up to two of the calls that a formula's `and`s and `or`s affirm, and of those that they deny."""

_NO_CALLS: Calls = frozenset(), frozenset()


class Derivations:
    """Gathers the calls of a formula into one constraint, whose states they then share.

    Apart, `forall n: on[n] -> reach(n)` would have to remember which of its calls are still owed.
    `name` gives a literal for a formula that Horn rules cannot state.
    """

    def __init__(self, formulas: FormulaBuilder, name: Callable[[Node], Literal]) -> None:
        self._formulas, self._name = formulas, name
        self._calls: dict[Node, Calls] = {}

    def is_whole(self, formula: Formula) -> bool:
        """Whether it is one call, or affirms several and denies none."""
        affirmed, denied = self._calls_of(formula)
        return not denied and len(affirmed) > (not isinstance(formula, Derived))

    def is_denial(self, formula: Formula) -> bool:
        affirmed, denied = self._calls_of(formula)
        return not affirmed and len(denied) > (not isinstance(formula, Derived))

    def gathered(self, conjuncts: list[Formula]) -> list[Formula]:
        """The same conjunction, with all that affirm calls as one, and all that deny them."""
        build = self._formulas
        if not build.definitions or len(conjuncts) < 2:
            return conjuncts
        sides: dict[tuple[bool, ...], list[Formula]] = {}
        for conjunct in conjuncts:
            for part in self._implications(conjunct):
                sides.setdefault(tuple(map(bool, self._calls_of(part))), []).append(part)
        return [
            part
            for (affirms, denies), parts in sides.items()
            for part in (parts if affirms == denies else [build.join(False, parts)])
        ]

    def _implications(self, formula: Formula) -> list[Formula]:
        build = self._formulas
        if isinstance(formula, Iff):
            left, right = formula.left, formula.right
            if (self._calls_of(left) == _NO_CALLS) != (self._calls_of(right) == _NO_CALLS):
                pairs = (build.negate(left), right), (left, build.negate(right))
                return [build.join(True, pair) for pair in pairs]
        return [formula]

    def _calls_of(self, formula: Formula) -> Calls:
        if isinstance(formula, Derived):
            own = frozenset([formula])
            return (own, frozenset()) if formula.holds else (frozenset(), own)
        if not (self._formulas.definitions and isinstance(formula, Junction)):
            return _NO_CALLS
        if formula not in self._calls:
            affirmed, denied = _NO_CALLS
            for more_affirmed, more_denied in map(self._calls_of, formula.nodes):
                affirmed = affirmed if len(affirmed) > 1 else affirmed | more_affirmed
                denied = denied if len(denied) > 1 else denied | more_denied
            self._calls[formula] = affirmed, denied
        return self._calls[formula]

    def constraint(self, goal: Node, rule: int, always: Callable[[], int]) -> Derivation:
        """`always` makes a variable, for a goal that reads none."""
        bodies: dict[Node, list[list[Literal | Node]]] = {}
        inputs: dict[Literal, None] = {}
        waiting = [goal]
        while waiting:
            if (head := waiting.pop()) not in bodies:
                bodies[head] = list(self._bodies(head))
                parts = [part for body in bodies[head] for part in body]
                self._formulas.spend(len(parts))
                inputs.update((part, None) for part in parts if isinstance(part, tuple))
                waiting += [part for part in reversed(parts) if isinstance(part, Node)]
        if not inputs:
            inputs[always(), 0b10] = None
        calls = [head for head in bodies if isinstance(head, Derived)]
        calls.sort(key=lambda call: (call.table, call.row))
        numbers = {atom: at for at, atom in enumerate(dict.fromkeys([*inputs, *calls, *bodies]))}
        rules = tuple(
            (numbers[head], tuple([numbers[part] for part in body]))
            for head, own in bodies.items()
            for body in own
        )
        return Derivation(tuple(inputs), rules, numbers[goal], None, rule)

    def _bodies(self, head: Node) -> Iterator[list[Literal | Node]]:
        """The conjunctions of which one must hold."""
        formula = self._formulas.definitions[head] if isinstance(head, Derived) else head
        if isinstance(formula, bool):
            yield from [[]] * formula
            return
        for case in _operands(formula, is_or=True):
            yield [self._atom(part) for part in _operands(case, is_or=False)]

    def _atom(self, formula: Literal | Node) -> Literal | Node:
        is_call = isinstance(formula, Derived) and formula.holds
        return formula if isinstance(formula, tuple | Junction) or is_call else self._name(formula)


def _operands(formula: Literal | Node, is_or: bool) -> list[Literal | Node]:
    if isinstance(formula, Junction) and formula.is_or is is_or:
        return [*formula.literals, *formula.nodes]
    return [formula]
