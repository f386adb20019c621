"""Sets of formulas such as `And(a,Not(b))`, each with its truth on the same assignments."""

from __future__ import annotations

import ast
import random
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import kcompile
from examples.common import read_lines

FILES = {"low": "low_0303.txt", "moderate": "moderate_0306.txt", "high": "high_0606.txt"}
_MOST_ASSIGNMENTS = 1024
_MOST_REPEATS = 4
_DEPTH = 5


@dataclass(frozen=True)
class Formulas:
    """`truth[f, k]` is whether formula f holds in `assignments[k]`."""

    rules: list[kcompile.Rules]
    assignments: Tensor
    truth: Tensor

    def split(self, seed: int) -> list[Formulas]:
        """60, 20 and 20% of the Boolean functions, so that no two parts share a function."""
        functions, function_of = self.truth.unique(dim=0, return_inverse=True)
        order = torch.randperm(len(functions), generator=torch.Generator().manual_seed(seed))
        parts = order.tensor_split([round(share * len(order)) for share in (0.6, 0.8)])
        return [self._take(torch.isin(function_of, part).nonzero()[:, 0]) for part in parts]

    def _take(self, chosen: Tensor) -> Formulas:
        return Formulas([self.rules[at] for at in chosen], self.assignments, self.truth[chosen])


def read_formulas(path: Path) -> Formulas:
    return _compile([line for line in read_lines(path) if line.strip()])


def random_formulas(count: int, variables: int) -> Formulas:
    """Full binary trees of And and Or, with negations, over up to 26 variables."""
    generator = random.Random(0)

    def grow(depth: int) -> str:
        if depth:
            text = f"{generator.choice(['And', 'Or'])}({grow(depth - 1)},{grow(depth - 1)})"
        else:
            text = generator.choice(string.ascii_lowercase[:variables])
        return f"Not({text})" if generator.random() < 0.3 else text

    return _compile([grow(_DEPTH) for _ in range(count)])


def _compile(lines: list[str]) -> Formulas:
    """The first few formulas of each Boolean function, unless it is constant."""
    trees = [ast.parse(line.strip(), mode="eval").body for line in lines]
    words = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names = sorted(words - {"And", "Or", "Not"})
    codes = torch.tensor(
        random.Random(0).sample(range(2 ** len(names)), min(2 ** len(names), _MOST_ASSIGNMENTS))
    )
    assignments = (codes[:, None] >> torch.arange(len(names)) & 1).bool()
    values = dict(zip(names, assignments.T, strict=True))
    rules, truths, repeats = [], [], Counter[bytes]()
    for text, truth in (_translate(tree, values) for tree in trees):
        function = truth.numpy().tobytes()
        repeats[function] += 1
        if truth.any() and not truth.all() and repeats[function] <= _MOST_REPEATS:
            rules.append(kcompile.compile_text(f"output {', '.join(names)}: bool\nrule: {text}"))
            truths.append(truth)
    return Formulas(rules, assignments.float(), torch.stack(truths))


def _translate(node: ast.expr, values: dict[str, Tensor]) -> tuple[str, Tensor]:
    """The formula in the rule language, and its truth worked out without the compiler."""
    match node:
        case ast.Name(name):
            return name, values[name]
        case ast.Call(ast.Name("Not"), [inner]):
            text, truth = _translate(inner, values)
            return f"(not {text})", ~truth
        case ast.Call(ast.Name("And" | "Or" as gate), [first, second]):
            (left, one), (right, other) = _translate(first, values), _translate(second, values)
            return f"({left} {gate.lower()} {right})", one & other if gate == "And" else one | other
    raise SystemExit(f"error: {ast.unparse(node)} is not made of And, Or and Not")
