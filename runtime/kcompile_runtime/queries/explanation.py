"""Why `predict` overruled the network: for each output that it changed, the instances to blame."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.errors import InputError, UnsupportedError, printable
from kcompile_runtime.inputs.score_forms import exact_logits
from kcompile_runtime.inputs.tensors import Batch, Given, Tensors
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Kind, Variable
from kcompile_runtime.queries.evidence import BrokenInstance, Evidence, value_of
from kcompile_runtime.queries.judge import Judge
from kcompile_runtime.queries.rule_instances import element_name
from kcompile_runtime.queries.text_tables import as_html_table, as_text_table
from kcompile_runtime.queries.verdicts import decided, judge_of

_CELLS_AT_ONCE = 2**22
_COMPARED_REASONS = 20


@dataclass(frozen=True)
class Overruled:
    """An `output` to which the `model` alone gives one value, and the `answer` another.

    The `reasons` are what the model's value would break. If `is_soft`, they only outweigh it.
    """

    output: str
    model: Any
    answer: Any
    reasons: tuple[BrokenInstance, ...]
    is_soft: bool
    claim: str = field(repr=False)

    def __str__(self) -> str:
        if not self.reasons:
            return printable(f"{self.claim}, though no rule alone demands it")
        reasons = " and ".join(reason.cited() for reason in self.reasons)
        return printable(f"{self.claim} because {'usually ' * self.is_soft}{reasons}")


class Explanation(Sequence[Overruled]):
    """The outputs that `predict` set against the model's own choice. It prints as a table."""

    def __init__(self, changes: Sequence[Overruled]) -> None:
        self._changes = list(changes)

    def __len__(self) -> int:
        return len(self._changes)

    @overload
    def __getitem__(self, index: int) -> Overruled: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Overruled]: ...
    def __getitem__(self, index: int | slice) -> Overruled | Sequence[Overruled]:
        return self._changes[index]

    def __repr__(self) -> str:
        return "\n".join(as_text_table(self._table())) if self else _NO_CHANGE

    def _repr_html_(self) -> str:
        return as_html_table([], self._table(), []) if self else _NO_CHANGE

    def _table(self) -> list[list[str]]:
        table = [["output", "model", "answer", "rule", "because", "where"]]
        for change in self:
            lead = [change.output, str(change.model), str(change.answer)]
            reasons = [
                [
                    reason.rule + " (soft)" * change.is_soft,
                    reason.statement,
                    ", ".join(reason.where),
                ]
                for reason in change.reasons
            ]
            for reason in reasons or [["", "no rule alone", ""]]:
                table.append([*lead, *reason])
                lead = ["", "", ""]
        return table


_NO_CHANGE = "the rules changed nothing"


class _Difference(NamedTuple):
    """An element's position by the model and in the answer, and the log-odds between the two."""

    output: Variable
    element: int
    own: Tensor
    answer: Tensor
    margin: float


def check_explainable(engine: Engine, x: Tensors) -> None:
    if engine.compiled.program.factors:
        cause = "explain cites rules, and cannot tell what the scores of a factor changed"
        raise UnsupportedError(cause, next(iter(engine.compiled.program.factors.values())).span)
    if (shape := engine.layout.predictions(x).shape) not in ((), (1,)):
        hint = "pass x[row], or frame.iloc[[row]], and that row's givens"
        raise InputError(f"explain takes one row, not a batch of shape {list(shape)}", hint=hint)


def explain(
    engine: Engine,
    x: Tensors,
    answer: Tensors,
    given: Given,
    inputs: str,
    weights: Sequence[float],
    partial: bool,
) -> Explanation:
    program, chosen = engine.compiled.program, engine.layout.assignments(answer)
    if partial:  # A rule that was left out needs no givens.
        absent = {each.name for each in engine.layout.givens} - set(given or ())
        kept = [at for at, rule in enumerate(program.rules) if absent.isdisjoint(rule.variables)]
        judge = Judge(engine.compiled, kept)
    else:
        judge = judge_of(engine, hard_only=False)
    soft_rules = [at for at, rule in enumerate(program.rules) if rule.weight is not None]
    differences = list(_differences(engine, x, inputs, chosen))
    changed = {(each.output, each.element) for each in differences}
    cells = sum(tensor.numel() for tensor in chosen.tensors.values()) + len(program.rules)
    step, changes, labels = max(_CELLS_AT_ONCE // cells, 1), [], _distinct_labels(program)
    for start in range(0, len(differences), step):
        some = differences[start : start + step]
        trials = _Trials(engine, judge, chosen, some, given)
        for row, difference in enumerate(some):
            reasons = trials.hard_reasons(row, changed)
            if is_soft := not reasons:
                if not difference.margin:  # The model has no preference to overrule.
                    continue
                by_rule = dict(zip(soft_rules, weights, strict=True))
                reasons = trials.soft_reasons(row, difference.margin, by_rule)
            cited = tuple(trials.evidence.instance(*reason, row) for reason in reasons)
            changes.append(_overruled(difference, cited, is_soft, chosen, labels))
    return Explanation(changes)


def _differences(engine: Engine, x: Tensors, inputs: str, chosen: Batch) -> Iterator[_Difference]:
    layout = engine.layout
    scores, own = layout.predictions(x), decided(layout, x, inputs)
    for output in layout.outputs:
        before, after = (
            batch.tensors[output.name].detach().cpu().reshape(-1) for batch in (own, chosen)
        )
        logits = scores.tensors[output.name].detach().cpu().double().reshape(-1, output.width)
        logits = exact_logits(logits, inputs, torch.tensor(output.kind is Kind.BOOL, device="cpu"))
        for at in (before != after).nonzero()[:, 0].tolist():
            margin = 0.0 if output.kind is Kind.REAL else float(logits[at, 0].abs())
            if output.domain:
                margin = float(logits[at, before[at]] - logits[at, after[at]])
            yield _Difference(output, at, before[at], after[at], margin)


class _Trials:
    """A row for each difference, in which the model alone has its way there; last, the answer."""

    def __init__(
        self, engine: Engine, judge: Judge, chosen: Batch, some: list[_Difference], given: Given
    ) -> None:
        self._rules, self._answer_row = engine.compiled.program.rules, len(some)
        batch = Batch()
        for output in engine.layout.outputs:
            one = chosen.rows(output).detach()
            batch.add(output, one.repeat(len(some) + 1, *[1] * len(output.axes)))
        for row, (output, element, own, _, _) in enumerate(some):
            batch.tensors[output.name].view(len(some) + 1, -1)[row, element] = own
        judge.add_givens(engine, batch, given)
        broken = judge.broken(engine, batch, given).cpu()
        self._broken = [
            [judge.indices[at] for at in row.nonzero()[:, 0].tolist()] for row in broken
        ]
        self.evidence = Evidence(engine.compiled.program, batch, judge.groups)
        self._groups = {rule: group for group in judge.groups for rule in group}
        self._at_fault: dict[int, dict[int, list[int]]] = {}

    def hard_reasons(self, row: int, changed: set[tuple[Variable, int]]) -> list[tuple[int, int]]:
        """One broken instance is enough, unless it shares hidden variables with others."""
        newly = [rule for rule in self._broken[row] if rule not in self._broken[self._answer_row]]
        hard = [rule for rule in newly if self._rules[rule].weight is None]
        plain = [rule for rule in hard if rule not in self._groups]
        if hard and not plain:
            group = self._groups[hard[0]]
            found = [(rule, at) for rule in group for at in self._instances(rule, row)]
            return found if self.evidence.are_linked(group) else found[:1]

        def other_changes(reason: tuple[int, int]) -> int:
            return len(changed.intersection(self.evidence.described(*reason).elements))

        # An instance that rests on the model's own choices says more than one on other changes.
        found = [
            (rule, at) for rule in plain[:_COMPARED_REASONS] for at in self._instances(rule, row)
        ]
        return [min(found[:_COMPARED_REASONS], key=other_changes)] if found else []

    def soft_reasons(
        self, row: int, margin: float, weights: dict[int, float]
    ) -> list[tuple[int, int]]:
        """The fewest instances that outweigh the margin and all that speaks for the model."""
        costs: dict[tuple[int, int], float] = {}
        for rule, weight in weights.items():
            now, before = (set(self._instances(rule, at)) for at in (row, self._answer_row))
            costs |= {(rule, at): weight if at in now else -weight for at in sorted(now ^ before)}
        needed, reasons = margin - sum(min(cost, 0) for cost in costs.values()), []
        for reason in sorted(costs, key=lambda reason: -costs[reason]):
            if needed > 0 and costs[reason] > 0:
                reasons.append(reason)
                needed -= costs[reason]
        return reasons

    def _instances(self, rule: int, row: int) -> list[int]:
        if rule not in self._at_fault:
            rows = [at for at, broken in enumerate(self._broken) if rule in broken]
            found = self.evidence.at_fault(rule, rows) if rows else iter(())
            self._at_fault[rule] = dict(zip(rows, found, strict=True))
        return self._at_fault[rule].get(row, [])


def _distinct_labels(program: Program) -> set[str]:
    """The labels that name one element alone, as `billing` does `label[billing]`."""
    names = Counter(list(program.variables))
    for variable in program.variables.values():
        if len(variable.axes) == 1 and isinstance(axis := variable.axes[0], Domain) and axis.named:
            names.update(map(str, axis.values or ()))
    return {name for name, uses in names.items() if uses == 1} - set(program.variables)


def _overruled(
    difference: _Difference,
    reasons: tuple[BrokenInstance, ...],
    is_soft: bool,
    chosen: Batch,
    labels: set[str],
) -> Overruled:
    output, element, *positions, _ = difference
    model, answer = (
        value_of(output, each.to(torch.promote_types(each.dtype, torch.float32)).numpy()[()])
        for each in positions
    )
    name = element_name(output, element, chosen.sizes)
    label = name.removeprefix(f"{output.name}[").removesuffix("]")
    state = ("unset", "set")[answer] if output.kind is Kind.BOOL else answer
    claim = f"{label if label in labels else name} is {state}"
    return Overruled(name, model, answer, reasons, is_soft and bool(reasons), claim)
