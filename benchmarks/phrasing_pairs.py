"""Pairs of rule texts that mean the same, for `benchmarks.phrasings`."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Pair(NamedTuple):
    """Each phrasing follows the `head`. Their models are as many, unless `is_same` is false."""

    name: str
    head: str
    one: str
    other: str
    files: Mapping[str, str] = {}
    is_same: bool = True


def _table(rows: Iterable[Iterable[int]]) -> str:
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def _sudoku(line: str) -> str:
    return (
        f"(forall r in 0..3: {line.format('x[r, :]')}) and "
        f"(forall c in 0..3: {line.format('x[:, c]')}) and "
        "(forall a in 0..1, b in 0..1: "
        f"{line.format('x[2 * a + i, 2 * b + j] for i in 0..1, j in 0..1')})"
    )


_RANDOM = random.Random(0)
_SUDOKU = _sudoku("all_different({})")
_TRIPLES = {"t.csv": _table((a, b, (a * b + a) % 80) for a in range(80) for b in range(80))}
_SPARSE = {"t.csv": _table(sorted({tuple(_RANDOM.choices(range(12), k=4)) for _ in range(1500)}))}
_MOVES = {"t.csv": _table((a, b) for a in range(20) for b in range(20) if _RANDOM.random() < 0.4)}
_TREE = {"t.csv": _table((child, _RANDOM.randrange(child)) for child in range(1, 1000))}
_GRID = {
    "t.csv": _table(
        (a, a + d) for a in range(36) for d in (1, 6) if a + d < 36 and (d > 1 or a % 6 < 5)
    )
}
_ACKS = "const T = 100  output req[T], ack[T]: bool"

PAIRS = [
    Pair(
        "sudoku: `->`, `<->`",
        f"output x[4, 4]: 1..4  output ok: bool  define valid = {_SUDOKU}",
        "rule: ok -> valid",
        "rule: ok <-> valid",
        is_same=False,
    ),
    Pair(
        "sudoku, negated: `->`, `<->`",
        f"output x[4, 4]: 1..4  output ok: bool  define valid = {_SUDOKU}",
        "rule: valid -> ok",
        "rule: valid <-> ok",
        is_same=False,
    ),
    Pair(
        "sudoku: soft, labelled",
        f"output x[4, 4]: 1..4  define valid = {_SUDOKU}",
        "rule weight 2: valid",
        "given ok: bool  rule: (ok and valid) or (not ok and not valid)",
    ),
    Pair(
        "table of 6,400: atom, `forall`",
        'domain V = 0..79  fact t(V, V, V) from "t.csv" without header  output a, b, c: V',
        "rule: t(a, b, c)",
        "rule: forall (i, j, k) in t: a == i and b == j -> c == k",
        _TRIPLES,
    ),
    Pair(
        "table of 6,400: `exists`, `forall`",
        'domain V = 0..79  fact t(V, V, V) from "t.csv" without header  output a, b, c: V',
        "rule: exists (i, j, k) in t: a == i and b == j and c == k",
        "rule: forall (i, j, k) in t: a == i and b == j -> c == k",
        _TRIPLES,
    ),
    Pair(
        "forbidden rows: atom, `forall`",
        'domain V = 0..11  fact t(V, V, V, V) from "t.csv" without header  output a, b, c, d: V',
        "rule: not t(a, b, c, d)",
        "rule: forall (i, j, k, l) in t: a != i or b != j or c != k or d != l",
        _SPARSE,
    ),
    Pair(
        "allowed rows: atom, `forall`",
        'domain V = 0..11  fact t(V, V, V, V) from "t.csv" without header  output a, b, c, d: V',
        "rule: t(a, b, c, d)",
        "rule: forall i in V, j in V, k in V: a == i and b == j and c == k -> "
        "exists l in V where t(i, j, k, l): d == l",
        _SPARSE,
    ),
    Pair(
        "transitions: atom, `forall`",
        'domain V = 0..19  fact t(V, V) from "t.csv" without header  output x[30]: V',
        "rule: forall p in 1..29: t(x[p - 1], x[p])",
        "rule: forall p in 1..29, i in V, j in V where not t(i, j): x[p - 1] != i or x[p] != j",
        _MOVES,
    ),
    Pair(
        "eventually: `exists`, hidden chain",
        _ACKS,
        "rule: forall t in 0..T-1: req[t] -> exists u in t..T-1: ack[u]",
        "hidden later[T]: bool  rule: later[T - 1] <-> ack[T - 1] "
        "rule: forall t in 0..T-2: later[t] <-> ack[t] or later[t + 1] "
        "rule: forall t in 0..T-1: req[t] -> later[t]",
    ),
    Pair(
        "eventually: `exists`, `count`",
        _ACKS,
        "rule: forall t in 0..T-1: req[t] -> exists u in t..T-1: ack[u]",
        "rule: forall t in 0..T-1: req[t] -> count(ack[u] for u in t..T-1) >= 1",
    ),
    Pair(
        "eventually, once before",
        _ACKS,
        "rule: forall t in 0..T-1: req[t] -> exists u in t..T-1: ack[u]",
        "rule: forall t in 0..T-1: req[t] -> exists u in 0..t: ack[u]",
    ),
    Pair(
        "never after: pairs, `exists`",
        _ACKS,
        "rule: forall t in 0..T-1, u in t..T-1: req[t] -> not ack[u]",
        "rule: forall u in 0..T-1: (exists t in 0..u: req[t]) -> not ack[u]",
    ),
    Pair(
        "within 8 steps: `exists`, `count`",
        _ACKS,
        "rule: forall t in 0..T-8: req[t] -> exists u in t..t+7: ack[u]",
        "rule: forall t in 0..T-8: count(ack[u] for u in t..t+7) >= req[t]",
    ),
    Pair(
        "at most one: built in, pairs",
        "output x[100]: bool",
        "rule: at_most_one(x)",
        "rule: forall i in 0..99, j in 0..99 where i < j: not (x[i] and x[j])",
    ),
    Pair(
        "exactly one: built in, `exists`",
        "output x[40]: bool",
        "rule: exactly_one(x)",
        "rule: exists i in 0..39: x[i] and forall j in 0..39 where j != i: not x[j]",
    ),
    Pair(
        "distinct: built in, pairs",
        "output x[9]: 1..9",
        "rule: all_different(x)",
        "rule: forall i in 0..8, j in 0..8 where i < j: x[i] != x[j]",
    ),
    Pair(
        "distinct: built in, onto",
        "output x[9]: 1..9",
        "rule: all_different(x)",
        "rule: forall v in 1..9: exists i in 0..8: x[i] == v",
    ),
    Pair(
        "matrix: `exactly_one`, bounds",
        "output m[9, 9]: bool",
        "rule: forall i in 0..8: exactly_one(m[i, :]) and exactly_one(m[:, i])",
        "rule: forall i in 0..8: count(m[i, :]) >= 1 and count(m[:, i]) <= 1",
    ),
    Pair(
        "sorted: neighbours, all pairs",
        "output x[20]: 0..9",
        "rule: forall i in 1..19: x[i - 1] <= x[i]",
        "rule: forall i in 0..19, j in 0..19 where i < j: x[i] <= x[j]",
    ),
    Pair(
        "all equal: neighbours, `exists`",
        "output x[40]: 0..9",
        "rule: forall i in 1..39: x[i - 1] == x[i]",
        "rule: exists v in 0..9: forall i in 0..39: x[i] == v",
    ),
    Pair(
        "all equal: neighbours, hidden",
        "output x[40]: 0..9",
        "rule: forall i in 1..39: x[i - 1] == x[i]",
        "hidden v: 0..9  rule: forall i in 0..39: x[i] == v",
    ),
    Pair(
        "parity: `xor`, `%`",
        "output x[60]: bool",
        "rule: " + " xor ".join(f"x[{at}]" for at in range(60)),
        "rule: count(x) % 2 == 1",
    ),
    Pair(
        "count: `==`, two bounds",
        "output x[100]: bool",
        "rule: count(x) == 10",
        "rule: count(x) >= 10  rule: count(not x[i] for i in 0..99) >= 90",
    ),
    Pair(
        "count: `==`, halves",
        "output x[100]: bool",
        "rule: count(x) == 10",
        "rule: exists k in 0..10: count(x[i] for i in 0..49) == k "
        "and count(x[i] for i in 50..99) == 10 - k",
    ),
    Pair(
        "sum: `==`, cases",
        "output d[12]: 0..9  output s: 0..108",
        "rule: sum(d) == s",
        "rule: forall k in 0..108: s == k -> sum(d) == k",
    ),
    Pair(
        "sum: `in`, `%`",
        "output d[12]: 0..9",
        "rule: sum(d) in {" + ", ".join(map(str, range(0, 109, 7))) + "}",
        "rule: sum(d) % 7 == 0",
    ),
    Pair(
        "addition: `+`, cases",
        "output a, b: 0..39  output c: 0..78",
        "rule: a + b == c",
        "rule: exists i in 0..39, j in 0..39: a == i and b == j and c == i + j",
    ),
    Pair(
        "maximum: `max`, quantifiers",
        "output x[20]: 0..9  output m: 0..9",
        "rule: m == max(x)",
        "rule: (forall i in 0..19: x[i] <= m) and (exists i in 0..19: x[i] == m)",
    ),
    Pair(
        "element: index, `forall`",
        "output x[12]: 0..5  output at: 0..11  output y: 0..5",
        "rule: exists i in 0..11: at == i and x[i] == y",
        "rule: forall i in 0..11: at == i -> x[i] == y",
    ),
    Pair(
        "hierarchy: rules, one negation",
        'domain L = 0..999  fact t(L, L) from "t.csv" without header  output y[L]: bool',
        "rule: forall (c, p) in t: y[c] -> y[p]",
        "rule: count(y[c] and not y[p] for (c, p) in t) == 0",
        _TREE,
    ),
    Pair(
        "hierarchy: `->`, `<->`",
        'domain L = 0..999  fact t(L, L) from "t.csv" without header  output y[L], ok: bool '
        "define valid = forall (c, p) in t: y[c] -> y[p]",
        "rule: ok -> valid",
        "rule: ok <-> valid",
        _TREE,
        is_same=False,
    ),
    Pair(
        "colouring: `!=`, by colour",
        'domain N = 0..35  fact t(N, N) from "t.csv" without header  output x[N]: 0..2',
        "rule: forall (a, b) in t: x[a] != x[b]",
        "rule: not exists (a, b) in t, k in 0..2: x[a] == k and x[b] == k",
        _GRID,
    ),
    Pair(
        "colouring: `->`, `<->`",
        'domain N = 0..35  fact t(N, N) from "t.csv" without header  output x[N]: 0..2 '
        "output ok: bool  define valid = forall (a, b) in t: x[a] != x[b]",
        "rule: ok -> valid",
        "rule: ok <-> valid",
        _GRID,
        is_same=False,
    ),
    Pair(
        "tags: rule, pattern",
        "domain Tag = {O, B, I}  output x[100]: Tag",
        "rule: x[0] != I  rule: forall t in 1..99: x[t] == I -> x[t - 1] != O",
        'rule: matches(x, "(O | B I*)*")',
    ),
    Pair(
        "tags: neighbour, witness",
        "domain Tag = {O, B, I}  output x[30]: Tag",
        "rule: x[0] != I  rule: forall t in 1..29: x[t] == I -> x[t - 1] != O",
        "rule: forall t in 0..29: x[t] == I -> "
        "exists s in 0..t: x[s] == B and forall u in s+1..t: x[u] == I",
    ),
    Pair(
        "one run: starts, triples",
        "output x[30]: bool",
        "rule: x[0] + count(x[i] and not x[i - 1] for i in 1..29) <= 1",
        "rule: forall i in 0..29, j in i+1..29, k in j+1..29: x[i] and x[k] -> x[j]",
    ),
    Pair(
        "vectors differ: `exists`, `count`",
        "output a[60], b[60]: bool",
        "rule: exists i in 0..59: a[i] xor b[i]",
        "rule: count(a[i] == b[i] for i in 0..59) < 60",
    ),
    Pair(
        "order of words: quantifiers, numbers",
        "output a[12], b[12]: 0..3",
        "rule: exists i in 0..11: a[i] < b[i] and forall j in 0..i-1: a[j] == b[j]",
        "rule: sum(a[i] * 4 ** (11 - i) for i in 0..11) < sum(b[i] * 4 ** (11 - i) for i in 0..11)",
    ),
]
