"""Asking for brackets where `& | ^ ~` beside a comparison or a word can be read in two ways.

Here they bind as loosely as `and`, `or`, `xor` and `not`; in Python, more tightly than `==` and
than every word. They take only formulas, so Python's reading is well typed only if what they would
take are formulas. The same goes for `!` and `¬` before a comparison, where the readings differ.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kcompile.semantics.meanings import Meaning, Sort, resolved, shared_domain
from kcompile.syntax.parser import Bracketed, Node, SourceText
from kcompile_runtime.errors import SourceError

_CONNECTIVES = ("disjunction", "exclusion", "conjunction", "negation")
_ARITHMETIC = ("sum", "product", "power")
_BITWISE = ("&", "|", "^")


class Side(NamedTuple):
    """What a sign would take from a comparison by binding tightly, and what that is compared to."""

    taken: Node
    other: Node


class Contest(NamedTuple):
    """A sign, and the sides of comparisons that touch it with no bracket between."""

    sign: Node
    sides: Sequence[Side]
    spares_bools: bool = False
    """Whether it stands if the other side is a formula, as both readings then agree."""


def open_form(node: Node) -> str | None:
    """The node's form, unless it is a token or stands in brackets."""
    return None if isinstance(node, Bracketed) else getattr(node, "data", None)


def chain_contests(chain: Node) -> list[Contest]:
    contests = []
    for at in range(1, len(chain.children), 2):
        left, sign, right = chain.children[at - 1 : at + 2]
        if sign in _BITWISE and (sides := [*_touching(left, -1), *_touching(right, 0)]):
            contests.append(Contest(sign, sides))
    return contests


def _touching(node: Node, end: int) -> list[Side]:
    """The side of a comparison at the node's start (`end` is 0) or end (-1), if there is one."""
    while (form := open_form(node)) in _CONNECTIVES:
        node = node.children[-1 if form == "negation" else end]
    if form != "comparison":
        return []
    return [Side(node.children[end], node.children[-3 if end else 2])]


def require_unmixed(chain: Node, source: SourceText) -> None:
    """Refuse `not a | b` and `a and b | c`, which Python groups from the sign outwards."""
    operands, signs = chain.children[::2], chain.children[1::2]
    steps = [
        step for step in zip(operands, signs, operands[1:], strict=False) if step[1] in _BITWISE
    ]
    # Python has no reading of `not a | not b`.
    is_python = not any(_starts_with_not(right) for _, _, right in steps)
    for left, sign, right in steps:
        if _touching(left, -1) or _touching(right, 0):
            continue
        if sign != "&" and (word := _open_and(left) or _open_and(right)):
            forms = f"'(a {word} b) {sign} c' or 'a {word} (b {sign} c)'"
        elif sign != "^" and is_python and _starts_with_not(left):  # With `^`, they agree.
            word, forms = "not", f"'(not a) {sign} b' or 'not (a {sign} b)'"
        else:
            continue
        cause = f"'{sign}' could apply before or after the '{word}' beside it"
        raise SourceError(cause, source.span(sign), f"add brackets, as in {forms}")


def _starts_with_not(node: Node) -> bool:
    while open_form(node) in _CONNECTIVES:
        node = node.children[0]
    return bool(node == "not")


def _open_and(node: Node) -> str | None:
    """An `and` or `&&` that stands in the node outside any brackets."""
    if open_form(node) in _CONNECTIVES:
        return next(filter(None, map(_open_and, node.children)), None)
    return str(node) if node in ("and", "&&") else None


def negation_contests(negation: Node) -> list[Contest]:
    sign, operand = negation.children
    if sign == "not" or open_form(operand) != "comparison":
        return []
    first, relation, other = operand.children[:3]
    is_equality = len(operand.children) == 3 and relation in ("==", "!=", "≠")
    spares_bools = sign != "~" and is_equality and open_form(first) not in _ARITHMETIC
    if spares_bools and other in ("0", "1"):
        return []
    while open_form(first) in _ARITHMETIC:
        first = first.children[0]
    return [Contest(sign, [Side(first, other)], spares_bools)]


def require_one_reading(
    contests: Sequence[Contest], meanings: Mapping[int, Meaning], source: SourceText
) -> None:
    """`meanings` has what each checked node stands for, by the node's `id`."""

    def takes_a_formula(side: Side) -> bool:
        taken, other = meanings.get(id(side.taken)), meanings[id(side.other)]
        # A bool may share its name with a value, as in `kind == dog`.
        return taken is not None and not shared_domain([taken, other]) and _is_formula(taken)

    for sign, sides, spares_bools in contests:
        if all(map(takes_a_formula, sides)):
            if spares_bools and _is_formula(meanings[id(sides[0].other)]):
                continue
            hint = f"add brackets, as in '({sign}a) == b' or '{sign}(a == b)'"
            if sign in _BITWISE:
                hint = f"add brackets, as in '(a {sign} b) == c' or 'a {sign} (b == c)'"
            cause = f"'{sign}' could apply before or after the comparison beside it"
            raise SourceError(cause, source.span(sign), hint)


def _is_formula(meaning: Meaning) -> bool:
    return getattr(resolved(meaning), "type", None) is Sort.BOOL
