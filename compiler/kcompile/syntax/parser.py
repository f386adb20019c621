"""Text becomes syntax trees, whose tokens know their place."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, Tree, UnexpectedCharacters, UnexpectedToken

import kcompile_grammars
from kcompile.support.limits import MAX_OPEN_FORMS, too_deep
from kcompile.support.read_log import ReadLog
from kcompile.syntax.repeats import without_repeats
from kcompile.syntax.syntax_errors import explain_character, explain_token
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.terms import MAX_DEPTH

Node = Any
"""A Lark `Tree` or `Token`. The grammar says which children a tree has."""

_TOKENS_BETWEEN_CHECKS = 4096
_ESCAPE = re.compile(r"""\\(["'\\])""")
_STRING_OR_GAP = re.compile(r"""("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')|(?:[\s;]|#.*|\\\n)++""")


class SourceText:
    """One rule file's text. The files that it names are found from `folder`."""

    def __init__(self, text: str, file: str, folder: Path) -> None:
        self.text = text
        self.file = file
        self.folder = folder
        self._lines = text.split("\n")

    def at(self, line: int, column: int) -> Span:
        return Span(self.file, line, column, self._lines[line - 1])

    def span(self, node: Node) -> Span:
        """Where the node starts."""
        while isinstance(node, Tree):
            node = next(child for child in node.children if child is not None)
        return Span(self.file, node.line, node.column, self._lines[node.line - 1])

    def existing_path(self, token: Token, log: ReadLog) -> Path:
        """The file that a string names, which the log then lists as an input."""
        path = self.folder / spelling(token).replace("\\", "/")
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name too long)
            hint = f"a path starts from the folder {self.folder.absolute()}"
            raise SourceError(f"there is no file '{path}'", self.span(token), hint)
        log.files.append(path)
        return path

    def one_line(self, start: int, end: int) -> str:
        """A stretch of the text, without comments and line breaks."""
        return _STRING_OR_GAP.sub(lambda match: match[1] or " ", self.text[start:end]).strip()


class Bracketed(Tree[Token]):
    """A form that stands in round brackets."""


class _MarkBrackets(Transformer[Token, Node]):
    def brackets(self, children: list[Node]) -> Node:
        (inner,) = children
        return Bracketed(inner.data, inner.children) if isinstance(inner, Tree) else inner


class Statement(NamedTuple):
    """`end` is where the next statement starts in the text."""

    tree: Node
    source: SourceText
    end: int

    @property
    def span(self) -> Span:
        return self.source.span(self.tree)


def spelling(token: Token) -> str:
    """The name that a token stands for, quoted or not."""
    return _ESCAPE.sub(r"\1", token[1:-1]) if token.type == "STRING" else str(token)


def parse(source: SourceText, check: Callable[[], None]) -> list[Statement]:
    parser: Any = _parser().parse_interactive("")
    stack, tokens = parser.parser_state.value_stack, deque[Token](maxlen=2)
    trees: list[Node] = []
    try:
        for count, token in enumerate(without_repeats(_tokens(source, check), _parser(), trees)):
            tokens.append(token)
            if len(stack) > MAX_OPEN_FORMS:
                raise LimitError(
                    f"the nesting is past the limit of {MAX_OPEN_FORMS:,} open brackets "
                    "and operators",
                    source.span(token),
                )
            if count % _TOKENS_BETWEEN_CHECKS == 0 and any(map(_is_too_deep, stack)):
                raise too_deep(source.span(token))
            parser.feed_token(token)
        trees += parser.feed_eof(tokens[-1] if tokens else None).children
    except UnexpectedCharacters as error:
        raise explain_character(source.at(error.line, error.column)) from None
    except UnexpectedToken as error:
        raise _unexpected(source, error.token, list(tokens), parser) from None
    trees.sort(key=lambda tree: tree.children[0].start_pos)
    ends = [tree.children[0].start_pos for tree in trees[1:]] + [len(source.text)]
    return [Statement(tree, source, end) for tree, end in zip(trees, ends, strict=False)]


def _tokens(source: SourceText, check: Callable[[], None]) -> Iterator[Token]:
    # `Lark.lex` would build the lexer anew.
    lexer: Any = _parser().parse_interactive(source.text).lexer_thread
    for count, token in enumerate(lexer.lex(None)):
        if token.type == "NAME" and not token.isidentifier():
            lead = token[0].isidentifier()
            at = next(
                k
                for k, character in enumerate(token)
                if not (lead and f"_{character}".isidentifier())
            )
            span = source.span(token)
            raise explain_character(span._replace(column=span.column + at))
        if count % _TOKENS_BETWEEN_CHECKS == 0:
            check()
        yield token


def _is_too_deep(node: Node) -> bool:
    """Whether an unfinished form that grows without opening anything is past the limit already."""
    last = node.children[-1] if isinstance(node, Tree) and node.children else None
    if getattr(last, "data", None) == "binder":
        return len(node.children) > MAX_DEPTH + 2
    for _ in range(2 * MAX_DEPTH):
        if getattr(node, "data", None) not in ("equivalence", "product", "index"):
            return False
        node = node.children[0]
    return True


def _unexpected(source: SourceText, token: Token, latest: list[Token], parser: Any) -> SourceError:
    before = latest if token.type == "$END" else latest[:-1]
    opened = [item for item in parser.parser_state.value_stack if isinstance(item, Token)]
    previous = before[-1] if before else None
    return explain_token(token, previous, opened, parser.accepts(), source.span)


@cache
def _parser() -> Lark:
    grammar = files(kcompile_grammars).joinpath("rules.lark").read_text("utf-8")
    # The tables are a pickle, so they are kept with the bytecode and not in a shared folder.
    tables = Path(cache_from_source(kcompile_grammars.__file__)).with_name("rules.lark.tables")
    with suppress(OSError):
        tables.parent.mkdir(exist_ok=True)
    return Lark(
        grammar, parser="lalr", lexer="basic", cache=str(tables), transformer=_MarkBrackets()
    )
