"""Random rule files over a domain without a size, each line beside its meaning in Python."""

import itertools
import math
import random
import re
from types import SimpleNamespace

import torch

VALUES = (0, 1, 3)
PRELUDE = """
domain T
domain V = {0, 1, 3}
domain Word = {p, q}
const W = [2, 0, 1, 1, 3, 2]
output y[T]: V
given g[T]: bool
given word[T]: Word
given cap: 1..2
"""

# Each gives the truth of the rule's instances in the row r. An absent instance is not listed.
RULES = {
    "y[0] != 3": lambda r: [v != 3 for v in r.y[:1]],
    "y[1] == 1 -> y[0] == 1": lambda r: [r.y[1] != 1 or r.y[0] == 1] if r.n > 1 else [],
    "y[len(T) - 1] != 1": lambda r: [v != 1 for v in r.y[-1:]],
    "y[len(T) - 2] <= y[0]": lambda r: [r.y[-2] <= r.y[0]] if r.n > 1 else [],
    "y[len(T) // 2] != 0": lambda r: [r.y[r.n // 2] != 0] if r.n else [],
    "forall t in 1..len(T) - 1: y[t] == 3 -> y[t - 1] != 0": lambda r: [
        b != 3 or a != 0 for a, b in itertools.pairwise(r.y)
    ],
    "forall t in T where t >= 2: y[t] != y[t - 2] or g[t]": lambda r: [
        r.y[t] != r.y[t - 2] or r.g[t] for t in range(2, r.n)
    ],
    "forall t in T: g[t] -> y[t] > 0": lambda r: [
        not g or v > 0 for g, v in zip(r.g, r.y, strict=True)
    ],
    "forall t in T: y[t] == y[len(y) - 1 - t]": lambda r: [
        r.y[t] == r.y[-1 - t] for t in range(r.n)
    ],
    "forall t in T: y[t] + y[(t + 1) % len(T)] < 6": lambda r: [
        r.y[t] + r.y[(t + 1) % r.n] < 6 for t in range(r.n)
    ],
    "forall t in 0..len(T) // 2 - 1: y[t] <= y[2 * t + 1]": lambda r: [
        r.y[t] <= r.y[2 * t + 1] for t in range(r.n // 2)
    ],
    "forall t in len(T) - 2..len(T) - 1: y[t] != 3": lambda r: [v != 3 for v in r.y[-2:]],
    "forall t in 0..2: y[t] != 1 or word[t] == p": lambda r: [
        r.y[t] != 1 or r.word[t] == 0 for t in range(min(r.n, 3))
    ],
    "forall t in T where 2 * t >= len(T): y[t] != 0": lambda r: [
        r.y[t] != 0 for t in range(r.n) if 2 * t >= r.n
    ],
    "forall t in T: y[t] == 3 -> exists s in t + 1..len(T) - 1: y[s] == 1": lambda r: [
        r.y[t] != 3 or 1 in r.y[t + 1 :] for t in range(r.n)
    ],
    "forall s, t in T where s < t: y[s] == 3 -> y[t] != 0": lambda r: [
        a != 3 or b != 0 for a, b in itertools.combinations(r.y, 2)
    ],
    "forall t in T: y[t] <= W[t] + 1": lambda r: [
        v <= w + 1 for v, w in zip(r.y, (2, 0, 1, 1, 3, 2), strict=False)
    ],
    "exists t in T: y[t] == 1": lambda r: [1 in r.y],
    "not (exists t in 0..3: y[t] == 3)": lambda r: [3 not in r.y[:4]],
    "3 in y[1:] or y[0] == 0": lambda r: [3 in r.y[1:] or r.y[0] == 0] if r.n else [],
    "count(y == 1) <= cap": lambda r: [r.y.count(1) <= r.cap],
    "count(y == 0) >= len(T) // 2": lambda r: [r.y.count(0) >= r.n // 2],
    "2 * count(y != 0) <= len(T) + 1": lambda r: [2 * (r.n - r.y.count(0)) <= r.n + 1],
    "sum(y) % 2 == len(T) % 2": lambda r: [sum(r.y) % 2 == r.n % 2],
    "sum(y) / len(T) <= 1.5": lambda r: [sum(r.y) <= 1.5 * r.n] if r.n else [],
    "sum(y) // (len(T) - 1) != 1": lambda r: [sum(r.y) // (r.n - 1) != 1] if r.n != 1 else [],
    "sum(t * y[t] + 1 for t in T) != 4": lambda r: [sum(t * v + 1 for t, v in enumerate(r.y)) != 4],
    "sum(y[t] for t in T where g[t]) <= 3": lambda r: [sum(itertools.compress(r.y, r.g)) <= 3],
    "sum(y[len(T) - 1 - t] * 2 ** t for t in T) != 3": lambda r: [
        sum(v * 2**t for t, v in enumerate(reversed(r.y))) != 3
    ],
    "count(y[t] == 1 for t in 0..2) in {0, 2}": lambda r: [r.y[:3].count(1) in (0, 2)],
    "exactly_one(y == 3)": lambda r: [r.y.count(3) == 1],
    "at_most_one(y[t] == 0 for t in T where word[t] == q)": lambda r: [
        list(itertools.compress(r.y, r.word)).count(0) <= 1
    ],
    "len(T) > 3 or all_different(y)": lambda r: [r.n > 3 or len(set(r.y)) == r.n],
    "all_different(y[t] + t for t in T)": lambda r: [
        len({v + t for t, v in enumerate(r.y)}) == r.n
    ],
    "len(T) == 0 or max(y) - min(y) <= 2": lambda r: [max(r.y) - min(r.y) <= 2] if r.n else [],
    "len(T) in {1, 4} -> any(y == 0)": lambda r: [r.n not in (1, 4) or 0 in r.y],
    'matches(y, "0* (1 3*)* 0?")': lambda r: [re.fullmatch("0*(13*)*0?", "".join(map(str, r.y)))],
    'not matches(y[1:], ". 1 .*")': lambda r: [r.y[2:3] != [1]],
    'matches(y[len(T) // 2 :], "[0 1]*")': lambda r: [3 not in r.y[r.n // 2 :]],
    "len(T) != 2": lambda r: [r.n != 2],
}
WITH_FLAG = {
    "flag <-> any(y == 3)": lambda r: [r.flag == (3 in r.y)],
    "flag -> len(T) >= 2": lambda r: [not r.flag or r.n >= 2],
    "forall t in T: flag -> y[t] != 1": lambda r: [not r.flag or v != 1 for v in r.y],
}
EVEN_ONES = """
hidden odd[T]: bool
rule: odd[0] <-> y[0] == 1
rule: forall t in 1..len(T) - 1: odd[t] <-> (odd[t - 1] xor y[t] == 1)
rule: not odd[len(T) - 1]
"""
# Each gives its table's shape, with None for T, and the entries that the row selects.
FACTORS = {
    "[V]: y[0]": ((3,), lambda r: [(v,) for v in r.at[:1]]),
    "[V]: y[len(T) - 1]": ((3,), lambda r: [(v,) for v in r.at[-1:]]),
    "[V, V]: (y[t - 1], y[t]) for t in 1..len(T) - 1": ((3, 3), lambda r: itertools.pairwise(r.at)),
    "[T, V, V]: (t, y[t - 1], y[t]) for t in 1..len(T) - 1": (
        (None, 3, 3),
        lambda r: [(t, r.at[t - 1], r.at[t]) for t in range(1, r.n)],
    ),
    "[Word, 0..3]: (word[t], y[t]) for t in T": ((2, 4), lambda r: zip(r.word, r.y, strict=True)),
    "[Word, V]: (word[len(T) - 1], y[1])": (
        (2, 3),
        lambda r: [(r.word[-1], r.at[1])] if r.n > 1 else [],
    ),
    "[bool]: count(y == 1) >= 2": ((2,), lambda r: [(int(r.y.count(1) >= 2),)]),
    "[T, T, bool]: (s, t, y[s] == y[t]) for s, t in T where s < t": (
        (None, None, 2),
        lambda r: [(s, t, int(r.y[s] == r.y[t])) for s, t in itertools.combinations(range(r.n), 2)],
    ),
    "[0..5, V]: (len(T) - 1 - t, y[t]) for t in T where g[t]": (
        (6, 3),
        lambda r: [(r.n - 1 - t, r.at[t]) for t in range(r.n) if r.g[t]],
    ),
    "[1..2]: cap for t in T where y[t] == 3": ((2,), lambda r: [(r.cap - 1,)] * r.y.count(3)),
}


class SequenceCase:
    """A file, and a batch with a full row, an empty one, one of one position, and holes."""

    def __init__(self, seed, rules=None, factors=None, size=5):
        pick = random.Random(seed)
        self.has_flag = pick.random() < 0.3
        known = RULES | (WITH_FLAG if self.has_flag else {})
        self.is_even = rules is None and pick.random() < 0.15
        rules = pick.sample(list(known), pick.randint(1, 3)) if rules is None else rules
        factors = pick.sample(list(FACTORS), pick.randint(0, 2)) if factors is None else factors
        weights = [pick.choice([None, None, 0.75]) for _ in rules]
        self.rules = [(weight, known[text]) for text, weight in zip(rules, weights, strict=True)]
        self.factors = {f"f{at}": FACTORS[text] for at, text in enumerate(factors)}
        lines = [PRELUDE, "output flag: bool" * self.has_flag]
        lines += [
            f"rule{f' weight {w}' * bool(w)}: {text}"
            for text, w in zip(rules, weights, strict=True)
        ]
        lines += [f"factor f{at}{text}" for at, text in enumerate(factors)]
        self.text = "\n".join([*lines, EVEN_ONES * self.is_even])

        source = torch.Generator().manual_seed(seed)
        self.rows = rows = 6
        is_tied = pick.random() < 0.3

        def scores(*shape):
            drawn = torch.randn(shape, generator=source, dtype=torch.float64)
            return (drawn.round() if is_tied else drawn).requires_grad_()

        self.mask = torch.rand(rows, size, generator=source) < 0.65
        self.mask[0], self.mask[1:3], self.mask[2, -2], self.mask[3, 0] = True, False, True, False
        self.x = {"y": scores(rows, size, 3)} | ({"flag": scores(rows)} if self.has_flag else {})
        bits = torch.randint(2, (3, rows, size), generator=source)
        absent = bits.masked_fill(~self.mask, -100)
        self.given = {"g": absent[0], "word": absent[1], "cap": bits[2, :, 0] + 1}
        self.tables = {
            name: scores(*[rows] * (pick.random() < 0.5), *[length or size for length in shape])
            for name, (shape, _) in self.factors.items()
        }

    def __repr__(self):
        return self.text

    def assignments(self, row):
        kept = self.mask[row].nonzero()[:, 0].tolist()
        known = {name: self.given[name][row, kept].tolist() for name in ("g", "word")}
        known |= {"cap": int(self.given["cap"][row]), "n": len(kept), "kept": kept}
        for at in itertools.product(range(3), repeat=len(kept)):
            for flag in range(1 + self.has_flag):
                yield SimpleNamespace(**known, at=at, y=[VALUES[k] for k in at], flag=flag)

    def broken(self, r):
        """How many instances of each rule an assignment breaks."""
        is_judged = r.n or self.has_flag
        return [
            list(map(bool, holds(r))).count(False) if is_judged else 0 for _, holds in self.rules
        ]

    def is_valid(self, r):
        hard = (
            count
            for (weight, _), count in zip(self.rules, self.broken(r), strict=True)
            if not weight
        )
        return not any(hard) and not (self.is_even and r.y.count(1) % 2)

    def enumerated(self, row, with_factors=True):
        """The valid assignments, their one-hot forms at the padded size, and their log-weights."""
        valid = list(filter(self.is_valid, self.assignments(row)))
        one_hot = torch.zeros(len(valid), *self.x["y"].shape[1:], dtype=torch.float64)
        for at, r in enumerate(valid):
            one_hot[at, r.kept, list(r.at)] = 1
        weights = (one_hot * self.x["y"][row].log_softmax(-1)).sum((1, 2))
        soft = torch.tensor([weight or 0.0 for weight, _ in self.rules]).double()
        counts = torch.tensor([self.broken(r) for r in valid]).reshape(len(valid), len(soft))
        weights = weights - counts.double() @ soft
        if self.has_flag:
            signs = torch.tensor([2 * r.flag - 1 for r in valid])
            weights = weights + torch.nn.functional.logsigmoid(signs * self.x["flag"][row])
        for name, (shape, select) in self.factors.items() if with_factors else ():
            table = (
                self.tables[name][row]
                if self.tables[name].dim() > len(shape)
                else self.tables[name]
            )
            times = torch.zeros(len(valid), *table.shape, dtype=torch.float64)
            for at, r in enumerate(valid):
                for entry in select(r) if r.n or self.has_flag else ():
                    times[
                        at,
                        *(
                            k if length else r.kept[k]
                            for k, length in zip(entry, shape, strict=True)
                        ),
                    ] += 1
            weights = weights + (times * table).reshape(len(valid), math.prod(table.shape)).sum(1)
        return valid, one_hot, weights

    def as_values(self, chosen):
        """An assignment for each row, as `predict` gives them."""
        y = torch.full(self.mask.shape, -100)
        for row, r in enumerate(chosen):
            y[row, r.kept] = torch.tensor(r.y).long()
        return {"y": y} | (
            {"flag": torch.tensor([r.flag for r in chosen])} if self.has_flag else {}
        )

    def keep(self, rows):
        """Drop the other rows."""
        self.rows, self.mask = len(rows), self.mask[rows]
        self.given = {name: values[rows] for name, values in self.given.items()}
        self.x = {name: scores[rows].detach().requires_grad_() for name, scores in self.x.items()}
        for name, (shape, _) in self.factors.items():
            if self.tables[name].dim() > len(shape):
                self.tables[name] = self.tables[name][rows].detach().requires_grad_()
