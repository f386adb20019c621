"""Which declarations use which, as far as their text shows."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from lark import Token, Tree

from kcompile.syntax.parser import Node, Statement, spelling


def names_used(name: str, statements: Mapping[str, Statement], only_sets: bool = False) -> set[str]:
    """The names that working out a fact's tuples may need, at any remove.

    With `only_sets`, the way through another fact's columns does not count.
    """

    def parts(name: str, is_whole: bool) -> list[Node]:
        tree = statements[name].tree
        if is_whole or tree.data != "fact":
            return list(tree.children[2:])
        body = tree.children[3]
        return [body] if isinstance(body, Token) else list(body.find_data("generator"))

    waiting, seen = parts(name, False), set[str]()
    while waiting:
        node = waiting.pop()
        if isinstance(node, Tree):
            waiting += node.children
        elif isinstance(node, Token) and (used := spelling(node)) not in seen:
            seen.add(used)
            waiting += parts(used, not only_sets) if used in statements else []
    return seen


def cycle_of(fact: str, statements: Mapping[str, Statement]) -> list[str]:
    """The facts that use this one and that it uses, itself among them, in their order."""
    used = names_used(fact, statements, only_sets=True)
    if fact not in used:
        return []
    return [
        name
        for name, statement in statements.items()
        if name in used
        and statement.tree.data == "fact"
        and fact in names_used(name, statements, only_sets=True)
    ]


def defines_in_cycles(statements: Mapping[str, Statement]) -> set[str]:
    """The defines with parameters that call themselves, at any remove."""
    bodies: dict[str, Node] = {
        name: tree.children[3]
        for name, (tree, _, _) in statements.items()
        if tree.data == "define" and tree.children[2] and isinstance(tree.children[3], Tree)
    }
    calls = {
        name: {spelling(call.children[0]) for call in body.find_data("call")} & bodies.keys()
        for name, body in bodies.items()
    }
    with suppress(CycleError):  # Most files have no cycle, and need not wait for the import.
        TopologicalSorter(calls).prepare()
        return set()
    import networkx

    parts = networkx.strongly_connected_components(networkx.DiGraph(calls))
    direct = {name for name, called in calls.items() if name in called}
    return direct.union(*(part for part in parts if len(part) > 1))
