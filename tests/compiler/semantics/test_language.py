"""Each construct means what the same Python does, checked by enumeration."""

from fractions import Fraction
from itertools import product
from math import comb

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.static import Scope, evaluate
from kcompile_runtime.ir.terms import Op, walk
from kcompile_runtime.ir.verify import verify


def models(program):
    """Every satisfying tuple of positions, read off the circuit."""
    compiled = compile_program(program)
    verify(compiled)
    (circuit,) = compiled.circuits
    gates = list(zip(circuit.is_or, circuit.starts, circuit.starts[1:], strict=False))
    found = set()
    for row in product(*map(range, circuit.sizes)):
        holds = [k == at for at, size in zip(row, circuit.sizes, strict=True) for k in range(size)]
        for is_or, start, stop in gates:
            holds.append((any if is_or else all)(holds[k] for k in circuit.children[start:stop]))
        if holds[-1]:
            found.add(row)
    return found


def assert_means(text, domains, predicate):
    expected = {
        tuple(domain.index(value) for domain, value in zip(domains, row, strict=True))
        for row in product(*domains)
        if predicate(*row)
    }
    assert models(parse_program(text)) == expected


BOOL = (False, True)
PETS = ("cat", "dog", "oak tree")


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("a or b and not c", lambda a, b, c: a or (b and not c)),
        ("a | b ^ c", lambda a, b, c: a or b != c),
        ("a xor b & c", lambda a, b, c: a != (b and c)),
        ("a -> b -> c", lambda a, b, c: not a or not b or c),
        ("a => b <=> c", lambda a, b, c: (not a or b) == c),
        ("¬a ∧ b ∨ c ⊕ a", lambda a, b, c: (not a and b) or c != a),
        ("(a → b) ↔ (b ⇒ c) ⇔ a", lambda a, b, c: ((a <= b) == (b <= c)) == a),
        ("~a && !b || c", lambda a, b, c: (not a and not b) or c),
        ("a == b != c", lambda a, b, c: a == b != c),
        ("a == True and b != false", lambda a, b, c: a and b),
        ("not a == b", lambda a, b, c: a != b),
        ("a + b - c >= 1", lambda a, b, c: a + b - c >= 1),
        ("0.5 * a + 0.25 * b + 1e-1 * c < .8", lambda a, b, c: not (a and b and c)),
        ("count(a, b, c,) in 1..2", lambda a, b, c: 1 <= a + b + c <= 2),
        ("exactly_one([a, b], c)", lambda a, b, c: a + b + c == 1),
        ("at_most_one(a, b or c)", lambda a, b, c: not (a and (b or c))),
        ("all(a, b) or not any(b, c)", lambda a, b, c: (a and b) or not (b or c)),
        ("a and exists i in 0..1: b or c", lambda a, b, c: a and (b or c)),
        ("a or forall i in 1..0: false", lambda a, b, c: True),
    ],
)
def test_connectives(rule, predicate):
    assert_means(f"output a, b, c: bool\nrule: {rule}", [BOOL] * 3, predicate)


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("x < y", lambda x, y: x < y),
        ("-1 <= x < y ≠ 4", lambda x, y: -1 <= x < y != 4),
        ("x in -1..1 and y not in {1, 9}", lambda x, y: -1 <= x <= 1 and y == 4),
        ("x in range(2) and y in (1, 4)", lambda x, y: x in (0, 1) and y != 9),
        ("x in Squares or y ∉ Small", lambda x, y: x == 1 or y != 1),
        ("x in {y - 3, 0}", lambda x, y: x in (y - 3, 0)),
        ("(x + y) // 2 == 1 or x % 3 == 2", lambda x, y: (x + y) // 2 == 1 or x % 3 == 2),
        ("y / 2 > 2 - -x", lambda x, y: y / 2 > 2 + x),
        ("y == 2**2 + len(Small) * (x == 0)", lambda x, y: y == 4 + 5 * (x == 0)),
        ("exists i in Small: y == i * i and x == i", lambda x, y: y == x * x),
        ("exists i in {-2, 1}: x == abs(i)", lambda x, y: x in (1, 2)),
        ("exists i in 0..4: x == min(i, 1) and y == max(i, 1)", lambda x, y: (x, y) in LOW_HIGH),
        ("abs(x - y) != 3 and 1 < abs(x)", lambda x, y: abs(x - y) != 3 and abs(x) > 1),
        ("min(x + 2, y) == max(abs(-1), x)", lambda x, y: min(x + 2, y) == max(1, x)),
        ("y ≥ max(i * x for i in 0..3)", lambda x, y: y >= max(0, 3 * x)),
        ("y in {i * i for i in 2..3}", lambda x, y: y in (4, 9)),
        ("root(x, y)", lambda x, y: (x, y) in [(-1, 1), (2, 4)]),
        ("(x, 4) in root", lambda x, y: x == 2),
        ("(x, y) in {(0, 1), (1, 9)}", lambda x, y: (x, y) in [(0, 1), (1, 9)]),
        ("sum(i for i in Small if i > x) == 2", lambda x, y: x in (-2, 1)),
    ],
)
def test_integers(rule, predicate):
    text = f"""
        domain Small = -2..2
        domain Squares = {{9, 1, 4,}}
        fact root(Small, Squares) = {{(-1, 1), (1 + 1, 4)}}
        output x: Small, y: Squares
        rule: {rule}
    """
    assert_means(text, [range(-2, 3), (9, 1, 4)], predicate)


LOW_HIGH = [(0, 1), (1, 1), (1, 4)]


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("p == dog", lambda p, q, cat: p == "dog"),
        ("cat == p and cat", lambda p, q, cat: p == "cat" and cat),
        ("p in {cat, 'oak tree'}", lambda p, q, cat: p != "dog"),
        ("p == q", lambda p, q, cat: p == q),
        ("p <= dog", lambda p, q, cat: p != "oak tree"),
        ("p in Other", lambda p, q, cat: p != "oak tree"),
        ("all_different(p, q)", lambda p, q, cat: p != q),
        ("exists v in Other: p == v and q != v", lambda p, q, cat: p != "oak tree" and p != q),
        ("forall v in {dog, fish}: q != v", lambda p, q, cat: q == "cat"),
        ("forall v in Pet where v not in Other: p != v", lambda p, q, cat: p != "oak tree"),
        ("forall v in furry: p != v", lambda p, q, cat: p == "oak tree"),
        ("furry(q)", lambda p, q, cat: q != "fish"),
        ("is(dog) or is(q)", lambda p, q, cat: p in ("dog", q)),
        ("p in tame and q == best", lambda p, q, cat: p != "oak tree" and q == "dog"),
    ],
)
def test_named_values(rule, predicate):
    text = f"""
        domain Pet = {{cat, dog, "oak tree"}}
        domain Other = {{fish, dog, cat}}
        fact furry(Pet) = {{cat, dog}}
        output p: Pet
        output q: Other
        output cat: bool
        define is(v) = p == v
        define tame = {{cat, dog}}
        define best = dog
        rule: {rule}
    """
    assert_means(text, [PETS, ("fish", "dog", "cat"), BOOL], predicate)


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("count(x) == 2", lambda x: sum(x) == 2),
        ("exactly_one(x[0, :]) and at_most_one(x[1])", lambda x: sum(x[:3]) == 1 >= sum(x[3:])),
        ("all(x[:, 3]) and not x[0][1]", lambda x: x[2] and x[5] and not x[0]),
        ("count(x[1, 1:3]) == 2 == count(x[0, 2..3])", lambda x: all(x[1:5])),
        ("any(x[0, 3:]) and not any(x[1, :2])", lambda x: x[2] and not x[3]),
        ("sum(v for v in x[1]) == 3", lambda x: all(x[3:])),
        (
            "sum([j * x[i, j] for i in 0..1 for j in 1..3]) == 1",
            lambda x: sum(x) == x[0] + x[3] == 1,
        ),
        (
            "forall j in 1..3 where x[0, j]: x[1, j]",
            lambda x: all(x[j] <= x[j + 3] for j in range(3)),
        ),
        ("exists j in 1..3 where x[0, j] and j > 2: x[1, j]", lambda x: x[2] and x[5]),
        ("count(x[1, j] for j in 1..3 where x[0, j]) == 3", all),
        ("forall j, k in 1..3 where j < k: x[0, j] -> x[0, k]", lambda x: x[0] <= x[1] <= x[2]),
        ("∀ j ∈ 1..3: ∃ j in 0..1: x[j, 1]", lambda x: x[0] or x[3]),
        ("forall j in 0..1: full(j)", all),
        ("exists j in 1..3: each(x[0, j])", lambda x: any(x[j] and all(x[3:]) for j in range(3))),
        ("each(each(x[0, 1]))", lambda x: x[0] and all(x[3:])),
        ("one(x[0]) and one(x[1, :])", lambda x: sum(x[:3]) == sum(x[3:]) == 1),
    ],
)
def test_arrays_quantifiers_and_defines(rule, predicate):
    text = f"""
        rule: {rule}
        define full(i) = forall j in 1..3: x[i, j]
        define each(p) = forall j in 1..3: p and x[1, j]
        define one(row) = exactly_one(row)
        output x[ROWS, 1..3]: bool
        const ROWS = 2
    """
    assert_means(text, [BOOL] * 6, lambda *x: predicate(x))


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("used[0, 1] and not used[(1, 2)]", lambda u: u[0] and not u[2]),
        ("forall (a, b) in edge where a == 0: used[a, b]", lambda u: u[0] and u[1]),
        ("count(used[e] for e in edge) == 1", lambda u: sum(u) == 1),
        ("all(used[:, 2])", lambda u: u[1] and u[2]),
        ("forall a, b in 0..2 where edge(b, a): used[b, a]", all),
        ("path(used, {0, 2})", lambda u: u in [(0, 1, 0), (1, 0, 1)]),
    ],
)
def test_arrays_over_a_computed_fact(rule, predicate):
    text = f"""
        domain Node = 0..2
        fact edge(Node, Node) = {{(a, b) for a in Node, b in Node where a < b}}
        output used[edge]: bool
        rule: {rule}
    """
    assert_means(text, [BOOL] * 3, lambda *used: predicate(used))


@pytest.mark.parametrize(
    "name",
    [
        *("weight", "count", "path", "sum", "from", "over", "bool", "real", "if", "with"),
        *("android", "notes", "index", "order", "rules", "forest", "trueish", "_1"),
        *("größe", "猫", "हिन्दी", "κλάση", '"GO:0003674"', '"a \\"b\\" #c"', '"not"'),
    ],
)
def test_names(name):
    program = parse_program(
        f"output {name}, z: bool\nrule {name}: count({name}, z) == 2 -> not {name}"
    )
    assert models(program) == {(0, 0), (0, 1), (1, 0)}
    assert program.rules[0].name == next(iter(program.variables))


def test_composed_and_decomposed_accents_are_one_name():
    assert models(parse_program("output caf\u00e9: bool\nrule: cafe\u0301")) == {(1,)}


def test_a_value_and_an_unrelated_variable_share_a_name():
    text = "output color: {red, green}, red: {pale, deep} rule: color == red and red == deep"
    assert models(parse_program(text)) == {(0, 1)}


def test_labels_that_look_like_numbers():
    text = "domain Code = {01, 1, NA}\noutput c: Code\nrule: c != 01 and c != NA"
    assert parse_program(text).domains["Code"].values == ("01", "1", "NA")
    assert models(parse_program(text)) == {(1,)}


def test_constants_are_exact_and_can_be_set():
    text = "const N = 2\nconst STEP = 0.1 * N\noutput x[N]: real\nrule weight STEP: x[0] <= STEP"
    program = parse_program(text, {"N": 3})
    assert program.variables["x"].shape == (3,)
    assert program.rules[0].body.args[1].value == Fraction(3, 10)
    assert program.rules[0].weight == 0.3


def test_rules_keep_their_text_and_get_unique_names():
    text = "output a, b: bool\nrule: a # why\n  -> b;\nrule: a -> b\nrule 'a -> b (2)': a"
    rules = parse_program(text).rules
    assert [rule.name for rule in rules] == ["a -> b", "a -> b (3)", "a -> b (2)"]
    assert [(rule.text, rule.span.line) for rule in rules] == [
        ("a -> b", 2),
        ("a -> b", 4),
        ("a", 5),
    ]


def test_chains_are_flat_through_brackets():
    terms = "(" * 999 + "x[0]" + "".join(f" or x[{at}])" for at in range(1, 1000))
    (rule,) = parse_program(f"output x[1000]: bool\nrule: {terms}").rules
    assert (rule.body.op, len(rule.body.args)) == (Op.OR, 1000)


@pytest.mark.parametrize("step", ["d{0}(i) and d{0}(i)", "d{0}(i + 0) -> not d{0}(i + 0)"])
def test_doubling_defines_share_their_terms(step):
    defines = [f"define d{k + 1}(i) = {step.format(k)}" for k in range(40)]
    text = "\n".join(["output x[1]: bool", "define d0(i) = x[i]", *defines, "rule: d40(0)"])
    assert len(list(walk([parse_program(text).rules[0].body]))) < 500


def test_unsized_domains_and_reals_are_not_grounded():
    program = parse_program("""
        domain P
        output smokes[P]: bool
        given friends[P, P]: bool
        rule: forall x in P, y in P where x != y: friends[x, y] and smokes[x] -> smokes[y]
    """)
    compiled = compile_program(program)
    verify(compiled)
    assert (compiled.circuits, compiled.clauses) == ((), None)
    assert program.variables["friends"].shape == (-1, -1)


def _joined(parts, symbols):
    operator = st.sampled_from(symbols)
    return st.builds("{} {} {}".format, parts, operator, parts)


INTEGERS = st.recursive(
    st.one_of(st.integers(0, 9).map(str), st.just("i")),
    lambda inner: st.one_of(
        _joined(inner, ["+", "-", "*"]),
        st.builds("{} {}".format, inner, st.sampled_from(["// 3", "% 4", "// -2"])),
        inner.map("-{}".format),
        inner.map("({})".format),
    ),
)
FORMULAS = st.recursive(
    _joined(st.one_of(INTEGERS, _joined(INTEGERS, ["<", "=="])), ["<", "<=", ">", "==", "!="]),
    lambda inner: st.one_of(
        _joined(inner, ["and", "or"]), inner.map("not {}".format), inner.map("({})".format)
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(FORMULAS)
def test_precedence_is_pythons(text):
    program = parse_program(f"output x: bool\nrule: count({text} for i in -3..3) == x")
    verify(Compiled(program))
    expected = sum(eval(text, {"i": i}) for i in range(-3, 4))
    assert evaluate(program.rules[0].body.args[0], Scope(program)) == expected


@pytest.mark.parametrize(
    ("formula", "instances"),
    [("max(x) <= 1", 1), ("all(v > 0 for v in x)", 1), ("forall v in x: v > 0", 3), ("every", 3)],
)
def test_only_a_written_forall_weighs_each_instance(formula, instances):
    text = f"output x[3]: 0..2  define every = forall v in x: v > 0  rule weight 1: {formula}"
    assert len(compile_program(parse_program(text)).indicator_rules) == instances


def test_a_sum_of_variables_under_a_variable_condition():
    text = "output x[2]: -1..1  given g[2]: bool  rule: sum(x[i] for i in 0..1 where g[i]) == 1"
    domains = [range(-1, 2)] * 2 + [BOOL] * 2
    assert_means(text, domains, lambda a, b, g, h: a * g + b * h == 1)


def test_some_of_a_domains_values_keep_their_order():
    text = "output a: {low, mid, high, top}  rule: forall s in {low, high}: a > s or a < s"
    assert_means(text, [range(4)], lambda a: a in (1, 3))


@pytest.mark.parametrize("divisor", [2, 3, -4])
def test_the_remainder_of_a_long_sum(divisor):
    text = f"output x[97]: bool  rule: (5 + 3 * x[0] + count(x[1:])) % {divisor} == 1 % {divisor}"
    expected = sum(
        comb(96, count)
        for first, count in product(BOOL, range(97))
        if (5 + 3 * first + count) % divisor == 1 % divisor
    )
    assert compile_program(parse_program(text)).circuits[0].model_count() == expected


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("sum(d[i] * 3**i for i in 0..1) == n", lambda a, b, n: a + 3 * b == n),
        ("sum(d[i] * 0.5**i for i in 0..1) < n * 2**-2", lambda a, b, n: a + b / 2 < n / 4),
        ("exists i in 0..2: n == i**2 + d[0**i]", lambda a, b, n: n in (b, 1 + a, 4 + a)),
        ("forall i in 19..20: 10**i * d[0] + d[1] > 10**i", lambda a, b, n: 9 * a + b > 9),
        ("forall i in 0..1: (n > 0) != 2**i", lambda a, b, n: n == 0),
    ],
)
def test_powers_of_bound_names(rule, predicate):
    text = f"output d[2]: 0..2  output n: 0..8  rule: {rule}"
    assert_means(text, [range(3), range(3), range(9)], predicate)
