"""The subsumptions that EL++ normal forms entail, by completion.

It is complete but for nominals, which count as ordinary concepts. Only what some rule can use is
passed down the hierarchy, so a plain taxonomy costs no more than reading it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

import networkx as nx
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kcompile_runtime.errors import LimitError
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.methods.ontology.forms import BOTTOM, NormalForms, is_class

MAX_CONCLUSIONS = 30_000_000

_TOP, _BOTTOM = 0, -1
_Item = int | tuple[int, int]
"""What a concept is known to lie within: a concept, or ∃role.concept as (role, concept)."""


def entailed_inclusions(
    forms: NormalForms, check: Callable[[], None]
) -> tuple[list[tuple[str, str]], Ints]:
    """Inclusions among the classes, TOP and BOTTOM that, with the stated ones, imply all others.

    The second result is the form `empty`, with every concept that can have no member.
    """
    completion = _Completion(forms, check)
    completion.run()
    names = [*forms.concepts, BOTTOM]
    inclusions = [(names[child], names[parent]) for child, parent in completion.new_edges()]
    empty = [at for at in range(len(forms.concepts)) if _BOTTOM in completion.known[at]]
    return inclusions, np.array(empty, np.int64).reshape(-1, 1)


class _Completion:
    def __init__(self, forms: NormalForms, check: Callable[[], None]) -> None:
        self.check = check
        rows = {form: table.tolist() for form, table in forms.rows.items()}
        self.named = {
            _TOP,
            _BOTTOM,
            *(at for at, concept in enumerate(forms.concepts) if is_class(concept)),
        }
        self.size = len(forms.concepts)
        self.parents: defaultdict[int, set[int]] = defaultdict(set)
        self.children: defaultdict[int, list[int]] = defaultdict(list)
        self.known: defaultdict[int, set[_Item]] = defaultdict(set)
        self.pending: dict[int, set[_Item]] = {}
        self.sources: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
        self.meets: defaultdict[_Item, dict[_Item, list[int]]] = defaultdict(dict)
        for first, second, *upper in rows["intersection"] + rows["disjoint"]:
            self.meets[first].setdefault(second, []).extend(upper or [_BOTTOM])
            self.meets[second].setdefault(first, []).extend(upper or [_BOTTOM])
        self._index_roles(rows, len(forms.roles))
        self.stated = {(child, parent) for child, parent in rows["subclass"] + rows["instance"]}
        self.stated.update((concept, _BOTTOM) for (concept,) in rows["empty"])
        self._start(rows)

    def _index_roles(self, rows: dict[str, list[list[int]]], roles: int) -> None:
        """Tabulate, for each role, all that its super-roles' axioms say."""
        graph = nx.DiGraph(map(tuple, rows["subrole"]))
        graph.add_nodes_from(range(roles))
        below = [{role, *nx.ancestors(graph, role)} for role in range(roles)]
        self.triggers: list[dict[_Item, list[int]]] = [{_BOTTOM: [_BOTTOM]} for _ in range(roles)]
        self.chains: list[dict[int, list[int]]] = [{} for _ in range(roles)]
        self.ranges: list[set[int]] = [set() for _ in range(roles)]
        for role, filler, upper in rows["exists_left"]:
            for narrower in below[role]:
                self.triggers[narrower].setdefault(filler, []).append(upper)
        for role, concept in rows["range"]:
            for narrower in below[role]:
                self.ranges[narrower].add(concept)
        # A chain matters only if its result can set off an axiom, at once or through more chains.
        useful = {role for role in range(roles) if len(self.triggers[role]) > 1}
        waiting = rows["chain"]
        while ready := [chain for chain in waiting if chain[2] in useful]:
            waiting = [chain for chain in waiting if chain[2] not in useful]
            for first, second, result in ready:
                useful |= below[first] | below[second]
                for left in below[first]:
                    for right in below[second]:
                        self.chains[left].setdefault(right, []).append(result)
        self.followed = {role for table in self.chains for role in table}

    def _start(self, rows: dict[str, list[list[int]]]) -> None:
        watched = {concept for concept in self.meets if isinstance(concept, int)}
        watched.update(filler for _, filler, _ in rows["exists_left"])
        watched.update(upper for *_, upper in rows["exists_left"] + rows["intersection"])
        watched.update(parent for child, parent in self.stated if child not in self.named)
        for child, parent in sorted(self.stated):
            self._connect(child, parent)
        narrowed: dict[tuple[int, ...], int] = {}
        links = []
        for concept, role, filler in rows["exists_right"] + rows["relation"]:
            if self.ranges[role]:
                # The successor lies in the role's ranges too, which the filler at large may not.
                parents = (filler, *sorted(self.ranges[role]))
                filler = narrowed.setdefault(parents, self.size + len(narrowed))
                for parent in parents:
                    self._connect(filler, parent)
            links.append((concept, role, filler))
        self.size += len(narrowed)
        if _TOP in watched or self.parents[_TOP] or any(link[0] == _TOP for link in links):
            for concept in range(1, self.size):
                self._connect(concept, _TOP)
        for concept in sorted(watched | {_BOTTOM}):
            self._push(concept, {concept})
        for link in links:
            self._link(*link)

    def run(self) -> None:
        conclusions = 0
        while self.pending:
            for concept in list(self.pending):
                self.check()
                news = self.pending.pop(concept) - self.known[concept]
                if news:
                    conclusions += len(news)
                    self._learn(concept, news)
                if conclusions > MAX_CONCLUSIONS:
                    raise LimitError(
                        f"reasoning over the ontology passed {MAX_CONCLUSIONS:,} conclusions",
                        hint="extract the part that your labels need, as 'robot extract' does",
                    )

    def _learn(self, concept: int, news: set[_Item]) -> None:
        known = self.known[concept]
        known |= news
        for child in self.children[concept]:
            self._push(child, news)
        for first in self.meets.keys() & news:
            partners = self.meets[first]
            for second in partners.keys() & known:
                for upper in partners[second]:
                    if upper == _BOTTOM and upper not in known and {first, second} <= self.named:
                        # The rule that makes the two disjoint already says so.
                        self.stated.add((concept, upper))
                    self._conclude(concept, upper)
        for source, role in list(self.sources.get(concept, ())):
            for link in self._follow(source, role, news):
                self._link(*link)

    def _follow(self, source: int, role: int, items: set[_Item]) -> list[tuple[int, int, int]]:
        """Draw what follows from `source` having a successor within the items; return new links."""
        triggers, chains = self.triggers[role], self.chains[role]
        for item in triggers.keys() & items:
            for upper in triggers[item]:
                self._conclude(source, upper)
        steps = (item for item in items if isinstance(item, tuple)) if chains else ()
        return [(source, result, end) for step, end in steps for result in chains.get(step, ())]

    def _link(self, source: int, role: int, filler: int) -> None:
        stack = [(source, role, filler)]
        while stack:
            self.check()
            source, role, filler = stack.pop()
            if (source, role) not in self.sources[filler]:
                self.sources[filler].add((source, role))
                if role in self.followed:
                    self._push(source, {(role, filler)})
                stack += self._follow(source, role, self.known[filler])

    def _conclude(self, concept: int, upper: int) -> None:
        if upper not in self.known[concept] and self._connect(concept, upper):
            self._push(concept, self.known[upper])

    def _connect(self, child: int, parent: int) -> bool:
        if parent == child or parent in self.parents[child]:
            return False
        self.parents[child].add(parent)
        self.children[parent].append(child)
        return True

    def _push(self, concept: int, items: set[_Item]) -> None:
        self.pending.setdefault(concept, set()).update(items)

    def new_edges(self) -> Iterator[tuple[int, int]]:
        """The edges between named concepts that are neither stated nor skip a concept."""
        edges = [(child, parent) for child, above in self.parents.items() for parent in above]
        ends = np.array(edges, np.int64).reshape(-1, 2).T % (self.size + 1)
        graph = coo_array((np.ones(len(edges)), tuple(ends)), (self.size + 1,) * 2)
        equal = connected_components(graph, connection="strong")[1].tolist()
        for child in sorted(self.named - {_BOTTOM}):
            self.check()
            parents = self._named_parents(child)
            for parent in sorted(parents - {child, _TOP}):
                ends_of_edge = (equal[child], equal[parent])
                if (child, parent) not in self.stated and not any(
                    parent in self.known[other] and equal[other] not in ends_of_edge
                    for other in parents
                ):
                    yield child, parent

    def _named_parents(self, concept: int) -> set[int]:
        seen, stack = set(self.parents[concept]), list(self.parents[concept] - self.named)
        while stack:
            above = self.parents[stack.pop()] - seen
            seen |= above
            stack += above - self.named
        return seen & self.named
