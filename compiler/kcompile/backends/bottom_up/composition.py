"""Compiles nested formulas by putting each auxiliary's definition in its place.

Under `ok <-> (a and b and ...)`, where each part is a sum with a bool for its result, the other
methods tell apart every set of parts that may have failed. Here each such bool becomes a diagram
over the variables that it reads. A diagram depends only on its function and on the order, so the
result is the same however the rules were phrased.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain, groupby, islice

from kcompile.backends.bottom_up.ordered_diagrams import OrderedDiagrams, Steps, level_of
from kcompile.backends.elimination.variable_orders import places
from kcompile.backends.frontier.diagram import Diagram, expand, scaled
from kcompile.backends.prepare.component import Component
from kcompile.backends.race import Attempt
from kcompile.circuits.builder import FALSE, TRUE
from kcompile.cnf.constraints import Clause, Constraint, of_kind
from kcompile.cnf.constraints.protocols import IS_EITHER
from kcompile.support.bit_masks import bits
from kcompile.support.budget import Budget, checked

_MOST_VALUES = 256
_MANY = 8
_SHARE_OF_DEFINITIONS = 0.3


def suits_composition(component: Component) -> bool:
    """It needs a bool to put a definition for, and its nodes have a child for each value."""
    return IS_EITHER in component.domains[component.kept :] and max(component.sizes) <= _MOST_VALUES


def compose(component: Component, order: Sequence[int], budget: Budget) -> Attempt:
    """`order` lists the variables from the root down."""
    return _Composition(component, order, budget).run()


def needs_composition(component: Component) -> bool:
    """Whether some clause reads so many projected bools that their sets are too many to list."""
    return any(
        sum([variable >= component.kept for variable in clause.scope()]) >= _MANY
        for clause in of_kind(Clause, component.constraints)
    )


def with_selectors_first(order: Sequence[int], component: Component, budget: Budget) -> list[int]:
    """A variable such as `ok`, which many parts of a formula read as a whole, goes on top.

    It is often read together with auxiliaries, or else by no definition. Only once it is known can
    one failed part stand for all the others.
    """
    definitions, uses = _definitions(component, budget)
    in_uses = [constraint.scope() for constraint in checked(uses, budget)]
    inputs = [sorted(each.scope())[:-1] for each in checked(chain(*definitions.values()), budget)]
    is_input = set(chain(*inputs))
    counts = Counter(variable for variable in chain(*in_uses) if variable not in is_input)
    for scope in checked(in_uses + inputs, budget):
        if not definitions.keys().isdisjoint(scope):
            counts.update(is_input.intersection(scope))
    return sorted(order, key=lambda variable: counts[variable] < _MANY)


def _definitions(
    component: Component, budget: Budget
) -> tuple[dict[int, list[Constraint]], list[Constraint]]:
    """For each projected bool in turn, the constraints that look like its definition; and the rest.

    An auxiliary follows all that it reads, and its definition comes before its uses. That is one
    global constraint, or a run of clauses for each of its literals.
    """
    ending_in: dict[int, list[Constraint]] = {}
    for constraint in checked(component.constraints, budget):
        ending_in.setdefault(max(constraint.scope()), []).append(constraint)
    definitions: dict[int, list[Constraint]] = {}
    uses: list[Constraint] = []
    for variable, constraints in checked(sorted(ending_in.items()), budget):
        inputs: set[int] = set()
        if variable >= component.kept and component.domains[variable] == IS_EITHER:
            sides = groupby(
                constraints, lambda each: max(each.literals) if isinstance(each, Clause) else each
            )
            for _, side in islice(sides, 2 if isinstance(constraints[0], Clause) else 1):
                inputs.update(*[constraint.scope() for constraint in side])
        for constraint in constraints:
            is_own = inputs.issuperset(constraint.scope())
            (definitions.setdefault(variable, []) if is_own else uses).append(constraint)
    return definitions, uses


class _Composition:
    def __init__(self, component: Component, order: Sequence[int], budget: Budget) -> None:
        self._component = component
        self._order = order
        self._budget = budget
        self._levels = places(order)
        self._values = list(map(bits, component.domains))
        self._diagrams = OrderedDiagrams(len(order))
        self._defined: dict[int, Sequence[int]] = {}
        """For each bool that has been replaced, where it is false and where it is true."""
        self._expanded: dict[Constraint, Diagram] = {}

    def run(self) -> Attempt:
        component, diagrams = self._component, self._diagrams
        definitions, uses = _definitions(component, self._budget)
        required = []
        for done, (variable, constraints) in enumerate(definitions.items()):
            diagrams.done = _SHARE_OF_DEFINITIONS * done / len(definitions)
            required += yield from self._define(variable, constraints)
            self._expanded.clear()
        required += yield from self._each(uses)
        root = yield from diagrams.combine(False, required)
        if component.existential:
            root = yield from self._projected(root)
        diagrams.done = 1.0
        return (yield from self._as_gates(root))

    def _define(self, variable: int, constraints: list[Constraint]) -> Steps[list[int]]:
        """What the constraints require. If they do fix the bool, it is replaced from now on."""
        diagrams = self._diagrams
        cases = []
        for assumed in ((diagrams.true, diagrams.false), (diagrams.false, diagrams.true)):
            self._defined[variable] = assumed
            parts = yield from self._each(constraints)
            cases.append((yield from diagrams.combine(False, parts)))
        if (yield from diagrams.combine(False, cases)) == diagrams.false:
            self._defined[variable] = cases
            return [(yield from diagrams.combine(True, cases))]
        del self._defined[variable]
        return (yield from self._each(constraints))

    def _each(self, constraints: list[Constraint]) -> Steps[list[int]]:
        diagrams, domains = self._diagrams, self._component.domains
        nodes = []
        for constraint in constraints:
            if isinstance(constraint, Clause):
                literals = [self._literal(*literal) for literal in constraint.literals]
                nodes.append((yield from diagrams.combine(True, literals)))
                yield from diagrams.pause()
                continue
            if constraint not in self._expanded:
                automaton = constraint.automaton(domains, self._levels)
                expansion = expand(automaton, domains, self._budget)
                self._expanded[constraint] = yield from scaled(expansion, 0.0)
            expanded, result = self._expanded[constraint], constraint.result
            cases = []
            for truth in [1] if result is None else self._values[result]:
                is_possible = result is None or self._literal(result, 1 << truth) != diagrams.false
                cases.append(
                    (yield from self._fold(expanded, truth)) if is_possible else diagrams.false
                )
            nodes.append(cases[0] if result is None else (yield from self._choose(result, cases)))
        return nodes

    def _literal(self, variable: int, mask: int) -> int:
        diagrams = self._diagrams
        if variable in self._defined:
            diagrams.work += 1
            return self._defined[variable][mask.bit_length() - 1]
        truths = [diagrams.false + (mask >> value & 1) for value in self._values[variable]]
        return diagrams.node(self._levels[variable], tuple(truths))

    def _fold(self, expanded: Diagram, truth: int) -> Steps[int]:
        """Where the automaton's verdict is this one."""
        diagrams = self._diagrams
        decided = [diagrams.true - truth, diagrams.false + truth]
        below = decided
        for variable, table in zip(expanded.variables[::-1], expanded.tables[::-1], strict=True):
            layer = decided.copy()
            for row in table[len(decided) :].tolist():
                layer.append((yield from self._choose(variable, [below[state] for state in row])))
            below = layer
        return below[expanded.start]

    def _choose(self, variable: int, children: Sequence[int]) -> Steps[int]:
        """Each child, where the variable has the value in its place."""
        diagrams, level = self._diagrams, self._levels[variable]
        diagrams.work += 1
        yield from diagrams.pause()
        if variable not in self._defined and level < level_of(min(children)):
            return diagrams.node(level, tuple(children))
        terms = []
        for value, child in zip(self._values[variable], children, strict=True):
            literal = self._literal(variable, 1 << value)
            terms.append((yield from diagrams.combine(False, (literal, child))))
        return (yield from diagrams.combine(True, terms))

    def _projected(self, root: int) -> Steps[int]:
        diagrams = self._diagrams
        renamed: dict[int, int] = {}
        for node in (yield from diagrams.below(root)):
            children = tuple([renamed.get(child, child) for child in diagrams.children[node]])
            if self._order[level_of(node)] in self._component.existential:
                renamed[node] = yield from diagrams.combine(True, children)
            else:
                renamed[node] = diagrams.node(level_of(node), children)
            yield from diagrams.pause()
        return renamed.get(root, root)

    def _as_gates(self, root: int) -> Attempt:
        component, diagrams = self._component, self._diagrams
        builder = component.builder(self._budget)
        # A way down must keep to the domain of each variable that it skips.
        narrowed = [
            (self._levels[variable], builder.literal(variable, domain))
            for variable, domain in enumerate(component.domains[: component.kept])
            if domain.bit_count() < component.sizes[variable]
        ]
        gates = {diagrams.false: FALSE, diagrams.true: TRUE}

        def way_to(node: int, above: int) -> int:
            skipped = [gate for level, gate in narrowed if above < level < level_of(node)]
            diagrams.work += 2 + len(narrowed) // 16
            return builder.conjoin([gates[node], *skipped]) if skipped else gates[node]

        for node in (yield from diagrams.below(root)):
            level = level_of(node)
            variable = self._order[level]
            masks: dict[int, int] = {}
            for value, child in zip(self._values[variable], diagrams.children[node], strict=True):
                masks[child] = masks.get(child, 0) | 1 << value
            masks.pop(diagrams.false, None)
            gates[node] = builder.disjoin(
                builder.product(builder.literal(variable, mask), way_to(child, level))
                for child, mask in masks.items()
            )
            yield from diagrams.pause()
        yield diagrams.work, 1.0
        return builder.circuit(way_to(root, -1))
