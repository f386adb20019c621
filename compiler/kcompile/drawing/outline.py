"""A circuit as a few labelled boxes, with whatever does not fit counted instead of shown."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from kcompile_runtime.errors import listing
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.gate_graph import Circuit
from kcompile_runtime.ir.symbols import Domain, Ints

_MOST_LINES = 20
_FEWEST_CHILDREN = 4


class Style(StrEnum):
    ALL = "all of"
    ONE = "one of"
    FOLDED = "not shown"


@dataclass(eq=False)
class DrawnBox:
    """A gate, whose leaves are its lines of text, or the summary of some gates."""

    style: Style
    lines: list[str] = field(default_factory=list)
    children: list[DrawnBox] = field(default_factory=list)


class Captions:
    """The names of the circuits' variables and of their values."""

    def __init__(self, compiled: Compiled) -> None:
        program = compiled.program
        self.variables: list[str] = []
        self._domains: list[Domain | None] = []
        for variable in compiled.variables:
            self.variables += variable.element_names()
            self._domains += [variable.domain] * variable.elements
        rules = compiled.indicator_rules.tolist()
        instances, seen = Counter(rules), Counter[int]()
        for rule in rules:
            seen[rule] += 1
            number = f" #{seen[rule]}" if instances[rule] > 1 else ""
            self.variables.append(f"holds({program.rules[rule].name}{number})")
            self._domains.append(None)

    def literal(self, variable: int, values: Sequence[int]) -> str:
        """Says that the variable has one of the values."""
        name, domain = self.variables[variable], self._domains[variable]
        if domain is None:
            return " or ".join(name if value else f"not {name}" for value in values)
        others = sorted(set(range(domain.size or 0)).difference(values))
        negated = 0 < len(others) < len(values)
        labels = [domain.label(value) for value in (others if negated else sorted(values))]
        if len(labels) == 1:
            return f"{name} {'!=' if negated else '=='} {labels[0]}"
        return f"{name} {'not in' if negated else 'in'} {{{listing(labels)}}}"


class Outline:
    """The gates nearest to the root, as about `most` boxes. `boxes[0]` is the root."""

    def __init__(self, circuit: Circuit, names: Captions, most: int) -> None:
        self._circuit, self._names = circuit, names
        self._variable_of = np.repeat(np.arange(len(circuit.sizes)), circuit.sizes)
        root = circuit.leaves + len(circuit.is_or) - 1
        self._by_gate = {root: DrawnBox(Style.FOLDED)}
        self.boxes = [self._by_gate[root]]
        waiting = deque([root])
        while waiting:
            waiting += self._open(waiting.popleft(), most)

    def _open(self, gate: int, most: int) -> list[int]:
        """Fill in a gate's box, and return its children that have a new box."""
        box, children = self._by_gate[gate], self._children(gate).tolist()
        literals = {child: self._literal(child) for child in children}
        gates = [child for child in children if literals[child] is None]
        new = [child for child in gates if child not in self._by_gate]
        room = most - len(self.boxes)
        if len(new) > room and (len(new) <= _FEWEST_CHILDREN or room < _FEWEST_CHILDREN):
            box.lines = self._describe([gate])
            return []
        box.style = Style.ONE if self._circuit.is_or[gate - self._circuit.leaves] else Style.ALL
        shown = sorted(literal for literal in literals.values() if literal)
        box.lines = [self._names.literal(*literal) for literal in shown[:_MOST_LINES]]
        if len(shown) > _MOST_LINES:
            box.lines[-1] = f"and {len(shown) - _MOST_LINES + 1:,} more"
        if not children:
            box.lines = ["false" if box.style is Style.ONE else "true"]
        # A gate too wide to show keeps a few children, so that there is room to look inside them.
        if len(self._circuit.is_or) > most:
            room = min(room, max(_FEWEST_CHILDREN, most // 10))
        kept = new if len(new) <= room else new[: room - 1]
        self._by_gate |= {child: DrawnBox(Style.FOLDED) for child in kept}
        self.boxes += [self._by_gate[child] for child in kept]
        box.children = [self._by_gate[child] for child in gates if child in self._by_gate]
        if rest := new[len(kept) :]:
            box.children.append(
                DrawnBox(Style.FOLDED, [f"{len(rest):,} parts", *self._describe(rest)])
            )
            self.boxes.append(box.children[-1])
        return kept

    def _children(self, gate: int) -> Ints:
        circuit, at = self._circuit, gate - self._circuit.leaves
        return circuit.children[circuit.starts[at] : circuit.starts[at + 1]]

    def _literal(self, node: int) -> tuple[int, list[int]] | None:
        """(variable, values) for a leaf, and for a gate over the leaves of one variable."""
        circuit = self._circuit
        leaves = np.array([node]) if node < circuit.leaves else self._children(node)
        if not len(leaves) or leaves.max() >= circuit.leaves:
            return None
        variable, *others = np.unique(self._variable_of[leaves]).tolist()
        return None if others else (variable, (leaves - circuit.first_leaves[variable]).tolist())

    def _describe(self, gates: list[int]) -> list[str]:
        """The size of all that lies below the gates, and the variables there."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import breadth_first_order

        circuit = self._circuit
        # One more node, above the gates, lets one search find everything.
        top = circuit.leaves + len(circuit.is_or)
        children = np.concatenate([circuit.children, gates])
        starts = np.concatenate([np.zeros(circuit.leaves, int), circuit.starts, [len(children)]])
        graph = csr_array((np.ones(len(children)), children, starts), (top + 1, top + 1))
        below = breadth_first_order(graph, top, return_predecessors=False)[1:]
        variables = np.unique(self._variable_of[below[below < circuit.leaves]]).tolist()
        names = [self._names.variables[variable] for variable in variables[:3] + variables[-1:]]
        return [
            f"{np.diff(starts)[below].sum():,} edges",
            f"{len(variables):,} variables:",
            *([*names[:2], "…", names[-1]] if len(variables) > 4 else dict.fromkeys(names)),
        ]
