"""Tables of users' text, for a terminal and for a notebook. The first row is the header."""

from __future__ import annotations

import html
from collections.abc import Container, Sequence

from kcompile_runtime.errors import printable


def as_text_table(table: Sequence[Sequence[str]], numeric: Container[int] = ()) -> list[str]:
    """The lines, with the `numeric` columns flush right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    pads = [str.rjust if at in numeric else str.ljust for at in range(len(widths))]
    rows = (zip(pads, map(printable, row), widths, strict=True) for row in table)
    return ["  ".join(pad(cell, width) for pad, cell, width in row).rstrip() for row in rows]


def as_html_table(
    above: Sequence[str], table: Sequence[Sequence[str]], below: Sequence[str]
) -> str:
    def tagged(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(printable(text))}</{tag}>" for text in texts)

    rows = "".join(f"<tr>{tagged('td' if at else 'th', row)}</tr>" for at, row in enumerate(table))
    # The classes keep notebooks from reading a pair of dollar signs as mathematics.
    opening = '<div class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}{tagged('p', above)}<table>{rows}</table>{tagged('p', below)}</div>"
