"""The constraint of a recursive define, and the frontier method that compiles it.

Take the rules `goal <- c, r2`, `r2 <- b, r1` and `r1 <- a`, with the inputs read as b, a, c. A true
`b` leaves `r2 <- r1`. A true `a` then derives `r1` and `r2`, and both are forgotten, since no later
rule mentions them. A state is what is derived, and what would follow from what, among the atoms
that later rules still mention. For reachability, that is who reaches whom on the frontier.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from heapq import heappop, heappush
from typing import Any, NamedTuple

from kcompile.cnf.constraints.protocols import Automaton, Substitution, open_result
from kcompile.cnf.gate_encodings import Conditions
from kcompile.cnf.logic_gates import FALSE, TRUE, Gates
from kcompile.support.bit_masks import Literal, bits

HornRule = tuple[int, tuple[int, ...]]
"""(head, body): the head holds if all the atoms of the body do."""
_Implication = tuple[int, int]
"""The same, with each side as a mask of atoms."""
_State = tuple[int, frozenset[_Implication]]

_MOST_GUARDS = 4
_GIVEN = -1


class Derivation(NamedTuple):
    """The `goal` is in the least model of the `rules`.

    Atom k holds if the literal `inputs[k]` does. The later atoms hold only if a rule derives them.
    `result` is as in `Linear`.
    """

    inputs: tuple[Literal, ...]
    rules: tuple[HornRule, ...]
    goal: int
    result: int | None
    rule: int

    @property
    def is_on_graph(self) -> bool:
        return True

    def scope(self) -> list[int]:
        result = [] if self.result is None else [self.result]
        return [*dict.fromkeys(variable for variable, _ in self.inputs), *result]

    def length(self) -> int:
        return len(self.inputs) + sum(len(body) for _, body in self.rules)

    def renamed(self, names: Mapping[int, int], rule: int = 0) -> Derivation:
        inputs = tuple([(names[variable], mask) for variable, mask in self.inputs])
        result = None if self.result is None else names[self.result]
        return self._replace(inputs=inputs, result=result, rule=rule)

    def substituted(self, substitution: Substitution) -> Derivation:
        inputs = tuple([substitution.literal(*literal) for literal in self.inputs])
        result = None if self.result is None else substitution.variable(self.result)
        return self._replace(inputs=inputs, result=result)

    def required_bools(self) -> list[int]:
        return [] if self.result is None else [self.result]

    def says_exactly_one(self, exclusive: Set[tuple[int, ...]]) -> bool:
        return False

    def simplified(self, domains: list[int]) -> Derivation:
        return self._replace(result=open_result(self.result, domains))

    def determines(self, unknown: Sequence[int], domains: Sequence[int]) -> bool:
        return list(unknown) == [self.result]

    def neighbourhoods(self, domains: Sequence[int]) -> list[list[int]]:
        """For each atom, the variables of the rules that mention it.

        In `not on[n] or reach(n)`, `on[n]` belongs with `reach(n)` too.
        """
        count = len(self.inputs)
        stars: dict[int, dict[int, None]] = {}
        for head, body in self.rules:
            variables = dict.fromkeys(self.inputs[atom][0] for atom in body if atom < count)
            for atom in (head, *body):
                stars.setdefault(atom, {}).update(variables if atom >= count else {})
        for head, body in self.rules:
            if len(body) == 1 and body[0] >= count and len(stars[head]) <= _MOST_GUARDS:
                stars[body[0]] = stars[head] | stars[body[0]]
        return [list(star) for _, star in sorted(stars.items()) if star]

    def as_linear(self, sizes: Sequence[int]) -> None:
        return None

    def shape(self) -> Hashable:
        return self

    def clauses(
        self, gates: Gates, values: Sequence[Sequence[int]], most_spread: int
    ) -> Conditions:
        """Atoms that depend on each other are solved for, or take a round for each of them."""
        literals = dict(zip(self.scope(), values, strict=True))
        truths = {
            atom: gates.any([literals[variable][value] for value in bits(mask)])
            for atom, (variable, mask) in enumerate(self.inputs)
        }
        bodies: dict[int, list[tuple[int, ...]]] = {}
        for head, body in self.rules:
            bodies.setdefault(head, []).append(body)
        for atoms in _strata(self.rules):
            heads = sorted(atoms & bodies.keys())
            is_linear = all(len(atoms & {*body}) < 2 for head in heads for body in bodies[head])
            if is_linear and len(heads) > 1:
                _solve_linear({head: bodies[head] for head in heads}, truths, gates)
                continue
            for head in heads * len(heads):
                cases = [[truths.get(atom, FALSE) for atom in body] for body in bodies[head]]
                truths[head] = gates.any([gates.all(case) for case in cases])
        return [[truths.get(self.goal, FALSE)]]

    def automaton(self, domains: Sequence[int], position: Sequence[int]) -> Automaton:
        return HornAutomaton(self, domains, position)


def _solve_linear(
    bodies: Mapping[int, Sequence[tuple[int, ...]]], truths: dict[int, int], gates: Gates
) -> None:
    """Add the truths of atoms whose bodies each have at most one of them, by Gauss's method.

    `ways[head][atom]` is when the head follows from the atom, or from none of them at `_GIVEN`. In
    a least model, an atom gains nothing by following from itself.
    """
    ways: dict[int, dict[int, int]] = {head: {} for head in bodies}
    users: dict[int, set[int]] = {atom: set() for atom in (*bodies, _GIVEN)}

    def add(head: int, atom: int, conditions: Iterable[int]) -> None:
        if atom != head:
            ways[head][atom] = gates.any([ways[head].get(atom, FALSE), gates.all(conditions)])
            users[atom].add(head)

    def cost(atom: int) -> tuple[int, int]:
        return len(ways[atom]) * len(users[atom]), atom

    for head, own in bodies.items():
        for body in own:
            inner = next((atom for atom in body if atom in bodies), _GIVEN)
            add(head, inner, [truths.get(atom, FALSE) for atom in body if atom != inner])
    waiting, solved = sorted(map(cost, bodies)), dict[int, dict[int, int]]()
    while waiting:
        entry = heappop(waiting)
        if (head := entry[1]) in solved or entry != cost(head):
            continue
        solved[head] = ways[head]
        for atom in ways[head]:
            users[atom].discard(head)
        for user in sorted(users[head]):
            link = ways[user].pop(head)
            for atom, condition in ways[head].items():
                add(user, atom, (link, condition))
        for atom in (users[head] | ways[head].keys()) - {_GIVEN}:
            heappush(waiting, cost(atom))
    for head, own_ways in reversed(solved.items()):
        cases = [
            (when, TRUE if atom == _GIVEN else truths[atom]) for atom, when in own_ways.items()
        ]
        truths[head] = gates.any([gates.all(case) for case in cases])


def _strata(rules: Sequence[HornRule]) -> list[set[int]]:
    """The sets of atoms that depend on each other, each after all that it depends on."""
    import networkx

    needs = networkx.DiGraph((head, atom) for head, body in rules for atom in (head, *body))
    parts = networkx.condensation(needs)
    return [parts.nodes[part]["members"] for part in networkx.topological_sort(parts)][::-1]


def _dependencies(rules: Sequence[HornRule]) -> dict[int, int]:
    """For each atom, the mask of itself and of all that it may follow from."""
    premises: dict[int, set[int]] = {}
    for head, body in rules:
        premises.setdefault(head, set()).update(body)
    masks: dict[int, int] = {}
    for atoms in _strata(rules):
        mask = sum(1 << atom for atom in atoms)
        for premise in {each for atom in atoms for each in premises.get(atom, ())} - atoms:
            mask |= masks[premise]
        masks.update(dict.fromkeys(atoms, mask))
    return masks


class HornAutomaton:
    """A rule joins the state at its first input. An atom leaves it after its last rule has joined.

    Resolution keeps what followed through an atom that leaves. What can no longer lead to the goal
    is dropped.
    """

    most_states = 2**32

    def __init__(
        self, derivation: Derivation, domains: Sequence[int], position: Sequence[int]
    ) -> None:
        inputs = derivation.inputs
        self.variables = sorted({variable for variable, _ in inputs}, key=position.__getitem__)
        self.start: _State = (0, frozenset())
        self._goal = 1 << derivation.goal
        steps = {variable: step for step, variable in enumerate(self.variables)}
        # For each step, the masks of values that make the same inputs true, with those inputs.
        self._cases = [[(domains[variable], 0)] for variable in self.variables]
        self._inputs = [0] * len(steps)
        for atom, (variable, mask) in enumerate(inputs):
            step = steps[variable]
            self._inputs[step] |= 1 << atom
            inside = [(values & mask, true | 1 << atom) for values, true in self._cases[step]]
            outside = [(values & ~mask, true) for values, true in self._cases[step]]
            self._cases[step] = [case for case in outside + inside if case[0]]
        self._joining: list[list[_Implication]] = [[] for _ in steps]
        self._leaving: list[list[int]] = [[] for _ in steps]
        last_steps: dict[int, int] = {}
        self._dependencies = _dependencies(derivation.rules)
        # For each step, what the goal's later rules may follow from.
        self._needed_later = [0] * len(steps)
        joins = _joining_steps(derivation, [steps[variable] for variable, _ in inputs])
        for (head, body), step in zip(derivation.rules, joins, strict=True):
            self._joining[step].append((1 << head, sum(1 << atom for atom in set(body))))
            for atom in (head, *body):
                last_steps[atom] = max(step, last_steps.get(atom, 0))
            if head == derivation.goal and step:
                for atom in body:
                    self._needed_later[step - 1] |= self._dependencies[atom]
                self._needed_later[step - 1] |= self._goal
        for step in reversed(range(len(steps) - 1)):
            self._needed_later[step] |= self._needed_later[step + 1]
        for atom, step in last_steps.items():
            if atom >= len(inputs) and atom != derivation.goal:
                self._leaving[step].append(1 << atom)

    def read(self, step: int, state: Any) -> tuple[int, list[tuple[int, Any]]]:
        holding, onward = 0, []
        rules = [*state[1], *self._joining[step]]
        for values, true in self._cases[step]:
            false = self._inputs[step] ^ true
            derived, left = _derive(
                state[0] | true, [each for each in rules if not each[1] & false]
            )
            if derived & self._goal:
                holding |= values
                continue
            needed = self._needed(step, left)
            left = [each for each in left if each[0] & needed]
            for atom in self._leaving[step]:
                if atom & needed:
                    left = _without(atom, left)
                    needed ^= atom
            has_hope = self._needed_later[step] or any(head == self._goal for head, _ in left)
            if has_hope and step + 1 < len(self.variables):
                onward.append((values, (derived & needed & ~true, _closed(left))))
        return holding, onward

    def _needed(self, step: int, rules: list[_Implication]) -> int:
        """The atoms that the goal may yet follow from."""
        needed = self._needed_later[step] | self._goal
        for head, body in rules:
            if head == self._goal:
                while missing := body & ~needed:
                    needed |= self._dependencies[missing.bit_length() - 1]
        return needed


def _joining_steps(derivation: Derivation, input_steps: list[int]) -> list[int]:
    """A rule without inputs joins just before one of its atoms could otherwise leave."""
    count = len(input_steps)
    firsts = [
        min((input_steps[atom] for atom in body if atom < count), default=None)
        for _, body in derivation.rules
    ]
    lasts: dict[int, int] = {}
    for (head, body), step in zip(derivation.rules, firsts, strict=True):
        for atom in () if step is None else (head, *body):
            lasts[atom] = max(step or 0, lasts.get(atom, 0))
    return [
        min((lasts[atom] for atom in (head, *body) if atom in lasts), default=0)
        if step is None
        else step
        for (head, body), step in zip(derivation.rules, firsts, strict=True)
    ]


def _derive(derived: int, rules: list[_Implication]) -> tuple[int, list[_Implication]]:
    """All that follows, and what is left of the rules."""
    earlier = -1
    while derived != earlier:
        earlier, left = derived, []
        for head, body in rules:
            if not head & (derived | body):
                if rest := body & ~derived:
                    left.append((head, rest))
                else:
                    derived |= head
        rules = left
    return derived, rules


def _without(atom: int, rules: list[_Implication]) -> list[_Implication]:
    """Put each of the atom's bodies in its place."""
    ways = _least([body for head, body in rules if head == atom])
    kept = {(head, body) for head, body in rules if not (head | body) & atom}
    uses = [(head, body ^ atom) for head, body in rules if body & atom]
    kept.update((head, rest | way) for head, rest in uses for way in ways if not head & way)
    return list(kept)


def _closed(rules: list[_Implication]) -> frozenset[_Implication]:
    """Follow the rules of one premise, and drop the needless, so that more states are equal."""
    bodies: dict[int, set[int]] = {}
    for head, body in rules:
        bodies.setdefault(head, set()).add(body)
    for middle, ways in bodies.items():
        for own in bodies.values():
            if middle in own:
                own |= ways
    return frozenset(
        (head, body) for head, own in bodies.items() for body in _least(own) if not head & body
    )


def _least(bodies: Iterable[int]) -> list[int]:
    """The masks that contain no other."""
    kept: list[int] = []
    singles = 0
    for body in sorted(bodies, key=int.bit_count):
        if body.bit_count() == 1:
            singles |= body
            kept.append(body)
        elif not (body & singles or any(body & other == other for other in kept)):
            kept.append(body)
    return kept
