"""Random finite-state rule files, each with Python functions that say the same of a word."""

import itertools
import operator
import random
import re
from fractions import Fraction
from math import inf
from typing import NamedTuple

import torch

import kcompile
from kcompile_runtime.automata.finite_state import finite_state

COMPARISONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def spelled(pattern, word):
    return bool(re.fullmatch(pattern.replace(" ", ""), "".join(map(str, word))))


def formulas(draw):
    """Each has only indices that no row lacks, or skips them in a quantifier of its own."""
    a, b, c = (draw.randrange(3) for _ in range(3))
    k, gap, (sign, compare) = (
        draw.randrange(3),
        draw.randint(1, 3),
        draw.choice([*COMPARISONS.items()]),
    )
    pattern = draw.choice([f"{a}* ({b} {c}*)+", f".* {a} {b} .*", f"([^{a}] | {a} {b})*"])

    def pairs(w, step=1):
        return list(zip(w, w[step:], strict=False))

    return [
        (f"y[0] != {a}", lambda w: w[0] != a),
        (f"y[len(T) - 1] in {{{a}, {b}}}", lambda w: w[-1] in (a, b)),
        ("y[0] <= y[len(T) - 1] + 1 or y[0] > 2", lambda w: w[0] <= w[-1] + 1 or w[0] > 2),
        (f"exists t in T: y[t] == {a}", lambda w: a in w),
        (f"count(y == {a}) {sign} {k}", lambda w: compare(w.count(a), k)),
        (f"count(y == {a}) + 2 * count(y == {b}) <= 3", lambda w: w.count(a) + 2 * w.count(b) <= 3),
        (f"count(y == {a}) % 2 == {k % 2}", lambda w: w.count(a) % 2 == k % 2),
        (f"sum(y) {sign} {k + 2}", lambda w: compare(sum(w), k + 2)),
        (f"len(T) {sign} {k + 1}", lambda w: compare(len(w), k + 1)),
        (f"at_most_one(y[t] == {a} for t in 1..len(T) - 1)", lambda w: w[1:].count(a) <= 1),
        (f"forall t in T where t % 2 == 1: y[t] != {a}", lambda w: a not in w[1::2]),
        (
            f"forall t in 1..len(T) - 1: y[t] == {a} -> y[t - 1] != {b}",
            lambda w: (b, a) not in pairs(w),
        ),
        (
            f"forall t in 1..len(T) - {gap}: y[t - 1] == {a} -> y[t + {gap - 1}] == {b}",
            lambda w: all(q == b for p, q in pairs(w, gap) if p == a),
        ),
        (
            f"forall t in 1..len(T): exists j in 0..1 where t + j <= len(T): y[t - 1 + j] != {a}",
            lambda w: (a, a) not in pairs(w) and w[-1] != a,
        ),
        (
            f"forall t in T: exists s in t - 1..t + 1 where 0 <= s < len(T): y[s] != {a}",
            lambda w: all({*w[max(t - 1, 0) : t + 2]} != {a} for t in range(len(w))),
        ),
        (
            f"count(y[t] == {a} and y[t + 1] != {a} for t in 0..len(T) - 2) {sign} {k}",
            lambda w: compare(sum(p == a != q for p, q in pairs(w)), k),
        ),
        (
            f"forall s, t in T where s < t: y[s] == {a} -> y[t] != {b}",
            lambda w: (a, b) not in itertools.combinations(w, 2),
        ),
        (
            f"forall t in T: y[t] == {a} -> exists s in t + 1..len(T) - 1: y[s] == {b}",
            lambda w: all(b in w[t + 1 :] for t in range(len(w)) if w[t] == a),
        ),
        (
            f"forall t in T: count(y[s] == {a} for s in 0..t) <= {k} or y[t] != {b}",
            lambda w: all(w[: t + 1].count(a) <= k or w[t] != b for t in range(len(w))),
        ),
        (
            "forall v in 0..1, t in 1..len(T) - 1: y[t] == v -> y[t - 1] != v + 1",
            lambda w: not {(1, 0), (2, 1)} & {*pairs(w)},
        ),
        (f'matches(y, "{pattern}")', lambda w: spelled(pattern, [min(v, 9) for v in w])),
        (f'matches(y[1:], "{pattern}")', lambda w: spelled(pattern, [min(v, 9) for v in w[1:]])),
    ]


def soft_rules(draw):
    """Each with the number of instances that a word breaks."""
    a, b = draw.randrange(3), draw.randrange(3)
    return [
        (f"forall t in T: y[t] != {a}", lambda w: w.count(a)),
        (f"forall t in 1..len(T) - 1: y[t] != {a}", lambda w: w[1:].count(a)),
        (f"y[1] == {a}", lambda w: len(w) > 1 and w[1] != a),
        (f"count(y == {a}) >= 2", lambda w: w.count(a) < 2),
        ("forall v in 0..1: exists t in T: y[t] == v", lambda w: len({0, 1} - {*w})),
        (
            f"forall t in T where t > 0: y[t] == {a} -> y[t - 1] == {b}",
            lambda w: sum(q == a and p != b for p, q in itertools.pairwise(w)),
        ),
    ]


FACTORS = {
    "start": ("[V]: y[0]", lambda w: [w[:1]]),
    "end": ("[V]: y[len(T) - 1]", lambda w: [w[-1:]]),
    "bias": ("[V]: y[t] for t in T", lambda w: [(v,) for v in w]),
    "flow": ("[V, V]: (y[t - 1], y[t]) for t in 1..len(T) - 1", itertools.pairwise),
    "back": (
        "[V, V]: (y[t + 1], y[t]) for t in 0..len(T) - 2",
        lambda w: itertools.pairwise(w[::-1]),
    ),
    "ones": ("[bool]: y[t] == 1 for t in T", lambda w: [(int(v == 1),) for v in w]),
    "into": (
        "[bool, 2]: (y[t] == 0, j) for t in 1..len(T) - 1, j in 0..1 where y[t - 1] == j",
        lambda w: [(int(q == 0), p) for p, q in itertools.pairwise(w) if p < 2],
    ),
}


class ChainFile(NamedTuple):
    text: str
    values: int
    hard: list
    soft: list
    factors: list

    def rules(self, kernel=("numba", "cpu")):
        rules = kcompile.Rules(kcompile.compile_text(self.text).compiled, kernel[0])
        return rules.to(kernel[1]).double()

    def words(self, length):
        every = itertools.product(range(self.values), repeat=length)
        return [word for word in every if all(holds(word) for holds in self.hard)]

    def log_weights(self, words, x, tables, weights):
        """Each word's score, before any normalising."""
        total = x[torch.arange(len(x)), torch.tensor(words)].sum(1)
        for name in self.factors:
            flat = torch.cat([tables[name].flatten(), x.new_zeros(1)])
            numbers = torch.arange(len(flat) - 1).view_as(tables[name]).numpy()
            entries = [[numbers[entry] for entry in FACTORS[name][1](word)] for word in words]
            padded = [row + [-1] * (len(x) - len(row)) for row in entries]
            total = total + flat[torch.tensor(padded)].sum(1)
        for weight, broken in zip(weights, self.soft, strict=True):
            total = total - weight * torch.tensor([int(broken(word)) for word in words])
        return total

    def exact_posterior(self, words, x, tables):
        """The words' probabilities, from sums of fractions, which huge scores cannot swamp."""
        totals = []
        for word in words:
            terms = [x[at, value] for at, value in enumerate(word)]
            terms += [tables[name][at] for name in self.factors for at in FACTORS[name][1](word)]
            totals.append(sum(Fraction(float(term)) for term in terms))
        top = max(totals)
        gaps = [float(total - top) if total - top > -1000 else -inf for total in totals]
        return torch.tensor(gaps, dtype=torch.float64).softmax(0)


def random_file(seed, values=3, scored=True):
    """Its rules allow some word of three letters."""
    draw = random.Random(seed)
    while True:
        hard = []
        for _ in range(draw.randint(1, 2)):
            (one, first), (other, second) = draw.choice(formulas(draw)), draw.choice(formulas(draw))
            hard.append(draw.choice([
                (one, first),
                (f"not ({one})", lambda w, first=first: not first(w)),
                (f"({one}) or ({other})", lambda w, p=first, q=second: p(w) or q(w)),
                (f"({one}) <-> ({other})", lambda w, p=first, q=second: p(w) == q(w)),
            ]))  # fmt: skip
        soft = draw.sample(soft_rules(draw), draw.randrange(3) * scored)
        names = [*FACTORS] if values == 3 else ["ones", "into"]
        factors = draw.sample(names, draw.randrange(len(names)) * scored)
        lines = ["domain T", f"domain V = 0..{values - 1}", "output y[T]: V"]
        lines += [f"rule: {text}" for text, _ in hard]
        lines += [f"rule weight {draw.choice([0.5, 2])}: {text}" for text, _ in soft]
        lines += [f"factor {name}{FACTORS[name][0]}" for name in factors]
        meanings = ([meaning for _, meaning in part] for part in (hard, soft))
        file = ChainFile("\n".join(lines), values, *meanings, factors)
        if file._replace(values=3).words(3):
            return file


def chain_of(rules):
    return finite_state(rules.compiled.program).chain
