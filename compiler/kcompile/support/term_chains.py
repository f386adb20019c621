"""Joining terms without making them deeper than they need be."""

from __future__ import annotations

from collections.abc import Sequence

from kcompile_runtime.errors import Span
from kcompile_runtime.ir.terms import Op, Term

# Splicing longer chains would let a define that doubles another grow exponentially.
_LONGEST_SPLICED = 64


def connect(op: Op, terms: Sequence[Term], span: Span) -> Term:
    """One flat chain of an associative operator."""
    if len(terms) < 2:
        return terms[0] if terms else Term(Op.TRUTH, (), op is Op.AND, span)
    flat: list[Term] = []
    for term in terms:
        flat.extend(term.args if term.op is op and len(term.args) < _LONGEST_SPLICED else [term])
    return Term(op, tuple(flat), None, span)
