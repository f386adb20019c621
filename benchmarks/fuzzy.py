"""FuzzyLoss against LTNtorch, and the other losses on rules as written.

    python -m benchmarks.fuzzy DATA_FOLDER [clauses] [quantifiers] [neighbours] [memory] [numeric]

DATA_FOLDER holds road_r/requirements_dimacs.txt. Both sides start from
logits, use the product t-norm without LTNtorch's epsilons, and must agree before they are timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
from collections.abc import Callable
from functools import reduce
from itertools import cycle
from pathlib import Path
from typing import Any

import ltn
import torch
from torch import Tensor

import kcompile
from benchmarks.timing import duration, print_header, print_row, race, with_gradient

Loss = Callable[[Tensor], Tensor]
OPS = ltn.fuzzy_ops
NOT, AND = ltn.Connective(OPS.NotStandard()), ltn.Connective(OPS.AndProd(stable=False))
OR = ltn.Connective(OPS.OrProbSum(stable=False))
IMPLIES = ltn.Connective(OPS.ImpliesGoguen(stable=False))
FORALL = ltn.Quantifier(OPS.AggregMean(), "f")
EXISTS = ltn.Quantifier(OPS.AggregPMean(p=2, stable=False), "e")

RULES = {
    "smokers": "forall x in P, y in P: friends[x, y] and smokes[x] -> smokes[y]",
    "nested": "forall x in P: smokes[x] -> exists y in P: friends[x, y] and smokes[y]",
}


def compare(title: str, size: object, ours: Loss, theirs: Loss, x: Tensor) -> None:
    torch.testing.assert_close(ours(x), theirs(x), rtol=1e-3, atol=1e-6)
    times = race({"ours": with_gradient(ours, x), "theirs": with_gradient(theirs, x)}, rounds=3)
    ratio = times["theirs"] / times["ours"]
    print_row(
        title,
        size,
        duration(times["ours"]),
        duration(times["theirs"]),
        f"{ratio:.{int(ratio < 10)}f}",
    )


def clause_losses(clauses: list[list[int]], variables: int) -> tuple[Loss, Loss]:
    lines = [" or ".join(f"{'not ' * (k < 0)}v[{abs(k) - 1}]" for k in it) for it in clauses]
    text = f"output v[{variables}]: bool\n" + "".join(f"rule: {line}\n" for line in lines)

    def theirs(x: Tensor) -> Tensor:
        rows = ltn.Variable("row", x)
        atoms = [ltn.LTNObject(column, rows.free_vars) for column in x.sigmoid().unbind(1)]
        literals = ([atoms[k - 1] if k > 0 else NOT(atoms[-k - 1]) for k in it] for it in clauses)
        return (1 - torch.stack([FORALL(rows, reduce(OR, it)).value for it in literals])).sum()

    return kcompile.FuzzyLoss(kcompile.compile_text(text, circuit=False)), theirs


def clauses(data: Path) -> None:
    print_header("rules", "batch", "kcompile", "LTNtorch", "ratio")
    lines = (data / "road_r" / "requirements_dimacs.txt").read_text().splitlines()
    road = [[int(it) for it in line.split()[:-1]] for line in lines if line[:1] not in "pc"]
    signs = torch.randint(2, (400, 3)) * 2 - 1
    random = ((torch.rand(400, 100).argsort()[:, :3] + 1) * signs).tolist()
    for title, formula, variables in (("ROAD-R", road, 41), ("random 3-CNF", random, 100)):
        losses = clause_losses(formula, variables)
        for batch in (1, 128, 1024):
            compare(title, batch, *losses, torch.randn(batch, variables))


def social_losses(
    rule: str, people: int, density: float = 0.05, graphs: int = 1
) -> dict[str, Loss]:
    """Each call takes the next of `graphs` random graphs."""
    friends = torch.empty(graphs, people, people, dtype=torch.bool).bernoulli_(density)
    text = f"domain P\noutput smokes[P]: bool\ngiven friends[P, P]: bool\nrule: {RULES[rule]}"
    ours = kcompile.FuzzyLoss(kcompile.compile_text(text), exists="pmean")
    x, y = (ltn.Variable(name, torch.arange(people)) for name in "xy")
    as_bools, as_floats = cycle(friends), cycle(friends.float())

    def theirs(logits: Tensor) -> Tensor:
        # Handing it the truths as they are spares LTNtorch its predicates' grid of pairs.
        def atom(value: Tensor, names: str) -> Any:
            return ltn.LTNObject(value, list(names))

        smokes, friend = logits.sigmoid(), atom(next(as_floats), "xy")
        if rule == "smokers":
            body = IMPLIES(AND(friend, atom(smokes, "x")), atom(smokes, "y"))
            return 1 - FORALL([x, y], body).value
        return (
            1
            - FORALL(x, IMPLIES(atom(smokes, "x"), EXISTS(y, AND(friend, atom(smokes, "y"))))).value
        )

    return {
        "ours": lambda logits: ours({"smokes": logits}, {"friends": next(as_bools)}),
        "theirs": theirs,
    }


def quantifiers(_: Path) -> None:
    print_header("rule", "objects, friends", "kcompile", "LTNtorch", "ratio")
    cases = {
        "200, 5%": (200, 0.05, 1),
        "2,000, 5%": (2000, 0.05, 1),
        "2,000, 5%, other ones in each call": (2000, 0.05, 2),
        "2,000, 50%": (2000, 0.5, 1),
    }
    for rule in RULES:
        for title, case in cases.items():
            compare(rule, title, *social_losses(rule, *case).values(), torch.randn(case[0]))


def neighbour_losses(classes: int, side: int) -> tuple[Loss, Loss]:
    """That pixels equal those to their right and below, or for bools, imply them."""
    values, sign = (f"0..{classes - 1}", "==") if classes else ("bool", "->")
    last = side - 1
    text = f"""
        output a[{side}, {side}]: {values}
        rule: forall i in 0..{last}, j in 1..{last}: a[i, j - 1] {sign} a[i, j]
        rule: forall i in 1..{last}, j in 0..{last}: a[i - 1, j] {sign} a[i, j]
    """
    ours = kcompile.FuzzyLoss(kcompile.compile_text(text, circuit=False), implication="material")

    def theirs(logits: Tensor) -> Tensor:
        def broken(a: Tensor, b: Tensor) -> Tensor:
            return 1 - (a * b).sum(-1).mean() if classes else (a * (1 - b)).mean()

        p = logits.softmax(-1) if classes else logits.sigmoid()
        return broken(p[:, :, :-1], p[:, :, 1:]) + broken(p[:, :-1], p[:, 1:])

    return lambda logits: ours({"a": logits}), theirs


def neighbours(_: Path) -> None:
    print_header("pixels", "batch", "kcompile", "torch", "ratio")
    for classes in (0, 4, 10):
        losses = neighbour_losses(classes, 512)
        for batch in (1, 8):
            x = torch.randn(batch, 512, 512, *([classes] if classes else []))
            compare(f"{classes} classes" if classes else "bools", batch, *losses, x)


def megabytes(field: str) -> float:
    """Linux only. getrusage would report the parent's peak, which a child inherits."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def added_megabytes(side: str) -> float:
    """How far three steps raise a fresh process's peak, once a small case has loaded the code."""
    torch.set_num_threads(1)
    with_gradient(social_losses("smokers", 20)[side], torch.randn(20))()
    step = with_gradient(social_losses("smokers", 2000)[side], torch.randn(2000))
    before = megabytes("VmRSS")
    for _ in range(3):
        step()
    return megabytes("VmHWM") - before


def memory(_: Path) -> None:
    print_header("smokers, 2,000 objects", "added peak memory")
    for side, title in (("ours", "kcompile"), ("theirs", "LTNtorch")):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print_row(title, f"{pool.apply(added_megabytes, (side,)):.0f} MB")


def numeric(_: Path) -> None:
    print_header("rule", "rows", "loss and gradient")
    for rule in ("5 <= y <= 50", "increasing(y, x)"):
        loss = kcompile.NumericLoss(
            kcompile.compile_text(f"output y: real\ngiven x: real\nrule: {rule}")
        )
        for rows in (128, 10_000, 100_000, 1_000_000):
            given = {"x": torch.randn(rows)}
            step = with_gradient(
                lambda y, loss=loss, given=given: loss(y, given), torch.randn(rows, 1)
            )
            print_row(f"`{rule}`", f"{rows:,}", duration(race({"": step}, rounds=3)[""]))


def main() -> None:
    parts = {part.__name__: part for part in (clauses, quantifiers, neighbours, memory, numeric)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in arguments.parts or parts:
        parts[name](arguments.data)


if __name__ == "__main__":
    main()
