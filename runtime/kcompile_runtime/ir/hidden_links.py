"""Rules that share hidden variables hold or fail together."""

from __future__ import annotations

from collections.abc import Sequence

from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Role


def linked_rules(program: Program, indices: Sequence[int]) -> list[list[int]]:
    """These rules in groups, no two of which share a hidden variable."""
    hidden = {variable.name for variable in program.with_role(Role.HIDDEN)}
    groups: list[tuple[set[str], list[int]]] = []
    for at in indices:
        names, members = hidden & program.rules[at].variables, [at]
        for group in [group for group in groups if group[0] & names]:
            groups.remove(group)
            names, members = names | group[0], members + group[1]
        groups.append((names, sorted(members)))
    return [members for _, members in groups]
