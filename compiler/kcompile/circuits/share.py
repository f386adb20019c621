"""Computes once the operands that several gates have in common: abc and abd share ab."""

from __future__ import annotations

from collections import Counter
from heapq import heapify, heappop, heappush
from itertools import chain

from kcompile.circuits.builder import Built, CircuitBuilder
from kcompile.circuits.flatten import flat_gates
from kcompile.support.budget import Budget, batch_checked

_WORK_PER_EDGE = 60


def share(builder: CircuitBuilder, root: int, budget: Budget) -> Built:
    flat, parents = flat_gates(builder, root, budget)
    is_or = {gate: builder.is_or[gate - builder.leaves] for gate in flat}
    gates = dict(flat)
    reread = {node for node, count in parents.items() if count > 1}
    for kind in (False, True):
        operands = {
            gate: set(flat[gate]) for gate in batch_checked(flat, budget) if is_or[gate] == kind
        }
        _Sharer(operands, reread, max(gates, default=0) + 1, kind, budget).run()
        for gate, members in batch_checked(operands.items(), budget):
            gates[gate] = list(members)
            is_or[gate] = kind
    if all(len(gates[gate]) == len(children) for gate, children in flat.items()):
        return builder, root

    result = CircuitBuilder(builder.sizes, budget)
    nodes: dict[int, int] = {}
    for top in batch_checked(flat, budget):
        pending = [top]
        while pending:
            children = gates[pending[-1]]
            missing = [child for child in children if child in gates and child not in nodes]
            if missing:
                pending += missing
            else:
                gate = pending.pop()
                join = result.disjoin if is_or[gate] else result.conjoin
                nodes[gate] = join(map(nodes.get, children, children))
    return result, nodes.get(root, root)


class _Sharer:
    """Among gates of one kind, gives operands that often go together a gate of their own."""

    def __init__(
        self,
        operands: dict[int, set[int]],
        reread: set[int],
        next_gate: int,
        is_or: bool,
        budget: Budget,
    ) -> None:
        self.budget = budget
        self.operands = operands
        self.next_gate = next_gate
        self.is_or = is_or
        self.readers: dict[int, set[int]] = {}
        for gate, children in batch_checked(operands.items(), budget):
            for child in children & reread:
                self.readers.setdefault(child, set()).add(gate)
        self.wide = {gate for gate, children in operands.items() if len(children) > 2}
        # An entry's count bounds how many gates read the node together with any one other.
        self.heap = [
            (-len(readers), node)
            for node, readers in batch_checked(self.readers.items(), budget)
            if len(readers) > 1 and not self.wide.isdisjoint(readers)
        ]
        heapify(self.heap)

    def run(self) -> None:
        work = _WORK_PER_EDGE * sum(map(len, self.operands.values()))
        while self.heap and work > 0:
            self.budget.check()
            _, node = heappop(self.heap)
            readers = self.readers[node]
            if len(readers) < 2:
                continue
            rows = [self.operands[gate] for gate in readers]
            work -= sum(map(len, rows))
            together = Counter(chain.from_iterable(rows))
            del together[node]
            partners = [(-count, other) for other, count in together.items() if count > 1]
            # Serving every partner that is nearly as good as the next node's saves recounting.
            enough = -self.heap[0][0] * 3 // 4 if self.heap else 0
            for minus_count, other in sorted(partners):
                both = readers & self.readers[other]
                if len(both) >= max(2, enough):
                    self.budget.check()
                    self._extract(both)
                elif len(both) > 1:
                    bound = min(-minus_count, enough - 1)
                    heappush(self.heap, (-bound, node))
                    break

    def _extract(self, gates: set[int]) -> None:
        common = set.intersection(*[self.operands[gate] for gate in gates])
        shared = min((gate for gate in gates if self.operands[gate] == common), default=None)
        if shared is None:
            if self.is_or and len(common) == len(gates) == 2:
                return
            shared = self.next_gate
            self.next_gate += 1
            self.operands[shared] = common
        gates.discard(shared)
        for gate in gates:
            self.operands[gate] -= common
            self.operands[gate].add(shared)
        for node in common:
            self.readers[node] -= gates
            self.readers[node].add(shared)
        readers = self.readers.setdefault(shared, set())
        readers |= gates
        heappush(self.heap, (-len(readers), shared))
