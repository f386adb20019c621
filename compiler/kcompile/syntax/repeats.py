"""Long rule files repeat a few shapes of statement, and each shape needs parsing only once.

A shape is a statement's sequence of token types, which alone decides its tree.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lark import Lark, Token, Tree

from kcompile.syntax.syntax_errors import STATEMENTS

_KEYWORDS = frozenset(map(str.upper, STATEMENTS))
_UNRESERVED = frozenset({"FACTOR", "QUERY"})
"""Each may be a name or start a statement, so a run that has one may be several statements."""
_LONGEST_SHAPE = 128


def without_repeats(tokens: Iterator[Token], lark: Lark, trees: list[Any]) -> Iterator[Token]:
    """The tokens, less the statements of a known shape, whose trees are added to `trees`."""
    templates: dict[tuple[str, ...], Any] = {}
    follows_known = False
    for run, is_run_whole in _runs(tokens):
        shape = tuple([token.type for token in run])
        is_whole = is_run_whole and _UNRESERVED.isdisjoint(shape)
        is_known = is_whole and shape in templates
        # A new statement is only known to be valid once the parser has taken the token after it.
        if is_known and follows_known:
            templates[shape] = templates[shape] or _template(shape, lark)
            trees.append(_filled(templates[shape], run))
        else:
            if is_whole:
                templates.setdefault(shape, None)
            yield from run
        follows_known = is_known


def _runs(tokens: Iterator[Token]) -> Iterator[tuple[list[Token], bool]]:
    """The statements, long ones in parts, and whether each run is a whole one."""
    run: list[Token] = []
    try:
        for token in tokens:
            starts = token.type in _KEYWORDS
            if run and (starts or len(run) == _LONGEST_SHAPE):
                yield run, starts and run[0].type in _KEYWORDS
                run = []
            run.append(token)
    except Exception:
        # An error in these tokens comes before the one after them.
        yield run, False
        raise
    yield run, False


def _template(shape: tuple[str, ...], lark: Lark) -> Any:
    """The shape's tree, in which each token's `start_pos` is its place in the statement."""
    parser: Any = lark.parse_interactive("")
    for at, kind in enumerate(shape):
        parser.feed_token(Token(kind, kind, at))
    return parser.feed_eof().children[0]


def _filled(template: Any, run: list[Token]) -> Any:
    children = [
        _filled(child, run) if isinstance(child, Tree) else child and run[child.start_pos]
        for child in template.children
    ]
    return type(template)(template.data, children)
