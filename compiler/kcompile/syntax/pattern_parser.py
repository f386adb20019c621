"""The text of a regular expression becomes a syntax tree."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

import kcompile_grammars
from kcompile.syntax.parser import Node
from kcompile_runtime.errors import SourceError, Span

_HINT = (
    "a pattern has values parted by spaces, and | * + ? {m,n} ( ) . [a b] [^a b]; "
    "put any other value in the other kind of quote"
)


def parse_pattern(text: str, span: Span) -> Node:
    """`span` is where the string starts."""
    try:
        return _parser().parse(text)
    except UnexpectedCharacters as error:
        cause, offset = f"unexpected '{error.char}' in this pattern", error.pos_in_stream
    except UnexpectedToken as error:
        token: Token = error.token
        cause, offset = f"unexpected '{token[:40]}' in this pattern", token.start_pos
        if token.type == "$END":
            cause, offset = "this pattern ends inside a bracket", len(text)
    raise SourceError(cause, place_in(span, offset), _HINT)


def place_in(span: Span, offset: int | None) -> Span:
    """Where a character of the string stands, if the string is written at the span."""
    is_here = span.source_line[span.column - 1 : span.column] in ("'", '"')
    return span._replace(column=span.column + 1 + (offset or 0)) if is_here else span


@cache
def _parser() -> Lark:
    grammar = files(kcompile_grammars).joinpath("patterns.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", lexer="basic")
