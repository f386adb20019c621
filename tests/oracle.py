"""Random rule files with their true models, found by enumeration and with no help from kcompile.

@given(rule_files())
def test_count(case):
    assert kcompile.compile_text(case.text).model_count() == case.model_count
"""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from hypothesis import strategies

from tests.oracle_phrases import DOMAINS, EDGES, FACTS, PRELUDE, Declared, Phrases

MOST_ASSIGNMENTS = 1500


class TrueRule(NamedTuple):
    """`violations` counts the broken instances in each row of `Case.assignments`."""

    name: str
    weight: float | None
    violations: np.ndarray


@dataclass(frozen=True, repr=False)
class Case:
    """An element is a scalar of a variable; those of outputs come first, then givens, then hidden.

    Assignments hold each element's position in its domain, and 0 or 1 for a bool.
    """

    text: str
    outputs: list[Declared]
    givens: list[Declared]
    sizes: list[int]
    """How many values each element of the outputs and givens has."""
    outputs_count: int
    assignments: np.ndarray
    """[all assignments, all elements]"""
    rules: list[TrueRule]
    models: np.ndarray
    """[models, elements of the outputs and givens], in lexicographic order."""
    log_weights: np.ndarray
    """For each model, minus the weights of the soft instances that it breaks."""

    @property
    def model_count(self):
        return len(self.models)

    def __repr__(self):
        return f"\n{self.text}"


def rule_files(**options):
    """A strategy for `random_case`, which takes the options."""
    return strategies.integers(0, 2**32).map(lambda seed: random_case(seed, **options))


def random_case(seed, *, givens=True, hidden=True, soft=True, paths=True, satisfiable=True):
    """Unless `satisfiable`, the hard rules are allowed to conflict."""
    rng = random.Random(seed)
    roles = ["output"] + ["given"] * givens + ["hidden"] * hidden
    declared = _declare(rng, roles, paths and rng.random() < 0.15)
    by_role = {role: [it for its_role, it, _ in declared if its_role == role] for role in _ROLES}
    ordered = [variable for role in _ROLES for variable in by_role[role]]
    sizes = [_choices(it) for it in ordered for _ in range(math.prod(it.shape))]
    assignments = np.indices(sizes).reshape(len(sizes), -1).T
    phrases = Phrases(rng, ordered, {it.name: axes for _, it, axes in declared}, assignments)
    lines = [PRELUDE, *(_declaration(rng, *entry) for entry in declared)]
    lines += [phrases.define(f"d{k}", by_role["hidden"]) for k in range(rng.randrange(3))]

    rules = []
    valid = np.ones(len(assignments), bool)
    wanted = rng.randint(1, 4)
    for attempt in range(3 * wanted):
        weight = rng.choice([0.5, 1, 2.25]) if soft and rng.random() < 0.25 else None
        text, violations = phrases.rule(by_role["hidden"] if weight else [])
        if weight is None and not (valid & (violations == 0)).any() and satisfiable:
            continue
        if len(rules) == wanted or (np.ptp(violations) == 0 and rng.random() < 0.7):
            continue
        valid &= (violations == 0) | (weight is not None)
        rules.append(TrueRule(f"r{attempt}", weight, violations))
        lines.append(f"rule r{attempt}{f' weight {weight}' if weight else ''}:\n    {text}")

    outputs, shown = (sum(math.prod(it.shape) for it in by_role[role]) for role in _ROLES[:2])
    shown += outputs
    models, rows = np.unique(assignments[valid][:, :shown], axis=0, return_index=True)
    penalty = np.zeros(len(assignments))
    for rule in rules:
        penalty += (rule.weight or 0) * rule.violations
    return Case(
        "\n".join(lines) + "\n",
        by_role["output"],
        by_role["given"],
        sizes[:shown],
        outputs,
        assignments,
        rules,
        models,
        -penalty[valid][rows],
    )


_ROLES = ("output", "given", "hidden")
_TYPES = ["bool"] * 5 + ["0..1", "0..2", "-1..1", "1..4", "3..3", "Odd", "Tag", "Tag", "Pair"]
_AXES = [(), (), (), ("2",), ("3",), ("4",), ("2", "2"), ("Tag",), ("Odd",), ("next",)]


def _choices(variable):
    return 2 if variable.values is None else len(variable.values)


def _values(kind):
    if ".." in kind:
        low, high = kind.split("..")
        return list(range(int(low), int(high) + 1))
    return DOMAINS.get(kind)


def _length(axis):
    return int(axis) if axis.isdigit() else len(DOMAINS.get(axis) or FACTS[axis])


def _declare(rng, roles, with_path):
    """Each variable's role, description and axes, in the order of the file."""
    declared = []
    if with_path:
        declared.append(("output", Declared("used", (len(EDGES),), None), ("edge",)))
        declared.append((rng.choice(roles), Declared("ends", (4,), None), ("Node",)))
    total = 2 ** (len(EDGES) + 4) if with_path else 1
    for number in range(rng.randint(2, 7)):
        axes = rng.choice(_AXES)
        variable = Declared(f"v{number}", tuple(map(_length, axes)), _values(rng.choice(_TYPES)))
        grown = total * _choices(variable) ** math.prod(variable.shape)
        if grown <= MOST_ASSIGNMENTS:
            role = rng.choice(["output", *roles]) if declared else "output"
            declared.insert(rng.randint(0, len(declared)), (role, variable, axes))
            total = grown
    return declared


def _declaration(rng, role, variable, axes):
    kind = "bool"
    if variable.values is not None:
        names = [name for name, values in DOMAINS.items() if values == variable.values]
        kind = names[0] if names else f"{variable.values[0]}..{variable.values[-1]}"
    axes = ["TWO" if axis == "2" and rng.random() < 0.5 else axis for axis in axes]
    index = f"[{', '.join(axes)}]" if axes else ""
    return f"{role} {variable.name}{index}: {kind}"
