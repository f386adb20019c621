"""`Report`: how often each rule is broken, as numbers and as a table."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from kcompile_runtime.errors import InputError, Span, did_you_mean, listing, printable
from kcompile_runtime.ir.description import one_line
from kcompile_runtime.ir.program import Rule

_SHOWN_RULES = 30
_SHOWN_LETTERS = 60


@dataclass(frozen=True)
class RuleCount:
    """How many rows break one rule. It holds or fails `together` with those named there."""

    name: str
    file: str
    line: int
    text: str
    weight: float | None
    broken: int
    rate: float
    together: tuple[str, ...]


class Report:
    r"""How often each rule is broken. Get one from `Rules.report`.

    Print it, iterate over it, or look a rule up by its name. Each rule has a `name`, `file`,
    `line`, `text` and `weight`, the number of rows that it is `broken` in, and their `rate`.

    Args:
        rules: the rules that were judged.
        broken: `[..., rules]`: whether each row breaks each rule. It stays as an attribute.
        groups: the positions of rules that are judged together.

    Attributes:
        rows: how many rows were judged.

    Example:
        >>> import kcompile, torch
        >>> rules = kcompile.compile_text("output a, b: bool\nrule implied: a -> b")
        >>> report = rules.report(torch.tensor([[1, 0], [1, 1], [0, 0], [0, 1]]))
        >>> [(rule.name, rule.broken) for rule in report]
        [('implied', 1)]
        >>> report.valid
        tensor([False,  True,  True,  True])
    """

    def __init__(self, rules: Sequence[Rule], broken: Tensor, groups: list[list[int]]) -> None:
        self.broken = broken
        self.rows = broken.shape[:-1].numel()
        self._rules = rules
        self._linked = [[rules[at].name for at in group] for group in groups if len(group) > 1]

    @cached_property
    def valid(self) -> Tensor:
        """`[...]`: whether each row obeys all the hard rules."""
        hard = [rule.weight is None for rule in self._rules]
        return ~(self.broken & self.broken.new_tensor(hard)).any(-1)

    @cached_property
    def _counts(self) -> dict[str, RuleCount]:
        counts = self.broken.reshape(self.rows, len(self._rules)).sum(0).tolist()
        linked = {name: group for group in self._linked for name in group}
        return {
            rule.name: RuleCount(
                rule.name,
                rule.span.file,
                rule.span.line,
                rule.text,
                rule.weight,
                count,
                count / max(self.rows, 1),
                tuple(name for name in linked.get(rule.name, ()) if name != rule.name),
            )
            for rule, count in zip(self._rules, counts, strict=True)
        }

    def __len__(self) -> int:
        return len(self._counts)

    def __iter__(self) -> Iterator[RuleCount]:
        return iter(self._counts.values())

    def __contains__(self, name: object) -> bool:
        return name in self._counts

    def __getitem__(self, name: str) -> RuleCount:
        if name not in self._counts:
            raise InputError(
                f"there is no rule {name!r}", hint=did_you_mean(str(name), self._counts)
            )
        return self._counts[name]

    def __repr__(self) -> str:
        table, notes = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        justify = (str.ljust, str.rjust, str.rjust, str.ljust, str.ljust)
        lines = [
            "  ".join(pad(cell, n) for pad, cell, n in zip(justify, row, widths, strict=True))
            for row in table
        ]
        return "\n".join([self.headline(), *map(str.rstrip, lines), *notes])

    def _repr_html_(self) -> str:
        table, notes = self._table()
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(["th"] + ["td"] * len(table), table, strict=False)
        ]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        after = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        # The classes keep notebooks from reading a pair of dollar signs as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{opening}<p>{self.headline()}</p><table>{body}</table>{after}</div>"

    def headline(self) -> str:
        """A sentence that says how many rows obey every hard rule."""
        valid = int(self.valid.sum())
        return (
            f"{valid:,} of {self.rows:,} rows obey every hard rule ({_percent(valid, self.rows)})"
        )

    def _table(self) -> tuple[list[list[str]], list[str]]:
        """The cells, the most broken rule first, and the remarks below them."""
        ranked = sorted(self, key=lambda count: -count.broken)
        shown = (
            ranked if len(ranked) <= _SHOWN_RULES else [count for count in ranked if count.broken]
        )
        table = [["rule", "broken", "rate", "where", "formula"]]
        for count in shown[:_SHOWN_RULES]:
            name = count.name if count.weight is None else f"{count.name} (soft)"
            where, text = str(Span(count.file, count.line)), one_line(count.text, _SHOWN_LETTERS)
            cells = [name, f"{count.broken:,}", _percent(count.broken, self.rows), where, text]
            table.append([printable(cell) for cell in cells])
        notes = [
            printable(f"{listing(group)} share hidden variables, and are judged together")
            for group in self._linked
        ]
        if rest := ranked[len(table) - 1 :]:
            broken = sum(count.broken > 0 for count in rest)
            notes.append(f"of the other {len(rest):,} rules, {broken:,} are broken")
        return table, notes


def _percent(part: int, whole: int) -> str:
    """Only none is shown as 0%, and only all as 100%."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return f"{min(max(100 * part / whole, 0.1), 99.9):.1f}%"
