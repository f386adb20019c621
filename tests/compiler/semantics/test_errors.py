"""Each mistake is reported at its place, with its cause and a way out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcompile.semantics.read_program import parse_program
from kcompile_runtime.errors import InputError, KCompileError, SourceError
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.verify import verify

DECLARATIONS = """domain Tag = {O, B, I}
output cat, dog, x[3]: bool
output t: Tag
output n, m: 0..3
"""

# The error's place is marked by §.
MISTAKES = [
    ("rule: §cta", "unknown name 'cta'", "did you mean 'cat'?"),
    ("fact e(Tag, Tag) = {(O, B)}\nrule: forall (a, b) in e, (§b, c) in e: cat", "twice", "where"),
    ("fact e(Tag, Tag) = {(O, B)}\nrule: forall a in Tag: exists (§a, b) in e: cat", "twice", ""),
    ("domain Back = {I, O}\nrule: forall s in Back: t §< s", "no order", ""),
    ("rule: §n**2 == 4", "to a power", "x * x"),
    ("rule: forall i in 0..2: n > §2**(i - 1)", "this exponent is -1", "divide"),
    ("rule: n §= 1", "not '='", "'=='"),
    ("rule: cat and§", "expected an expression after 'and'", ""),
    ("rule: cat and§\nrule: dog", "expected an expression after 'and'", ""),
    ("rule: §(cat or dog\nrule: cat", "never closed", "add ')'"),
    ("rule cat §-> dog", "expected ':'", "'rule name: formula'"),
    ("§cat -> dog", "not 'cat'", "a statement starts with"),
    ("§ouput y: bool", "not 'ouput'", "did you mean 'output'?"),
    ("output y§\nrule: y", "expected ':'", "needs a type"),
    ("output y: §boool", "unknown type", "did you mean 'bool'?"),
    ("output y: §float", "unknown type", "did you mean 'real'?"),
    ("output y: §bool[3]", "takes no size", "x[3]: bool"),
    ("output §in: bool", "expected a name, not 'in'", "reserved"),
    ("domain D = {B-§PER, O}", "unknown name", '"B-PER"'),
    ("rule: t == §X", "'X' is not a value of Tag", "O, B, I"),
    ("rule: t in {O, §b}", "'b' is not a value of Tag", "did you mean 'B'?"),
    ("rule: t == §1", "expected a value of Tag, not an integer", ""),
    ("rule: §t + 1 == 2", "expected a number", ""),
    ("domain D = {p, q}\noutput d: D\nrule: t == §d", "not a value of D", "share no value"),
    ("rule: x[§3]", "index 3 is out of range", ""),
    ("rule: x[§-1]", "index -1 is out of range", ""),
    ("rule: forall i in 0..2: x[§i + 1]", "index 3 is out of range", "'where'"),
    ("rule: count(x[§1:5]) == 1", "index 3 is out of range", ""),
    ("rule: count(x[§:-1]) == 1", "slice", "negative index"),
    ("rule: count(x[§1:-1]) == 1", "slice", "negative index"),
    ("rule: forall i in 1..2: any(x[§:-i])", "slice", "negative index"),
    ("const W = [1, 2]\nrule: n > sum(W[§0:1])", "no slice", "indices"),
    ("output g[2, 2]: bool\nrule: forall row in g: exactly_one(§row)", "not its rows", "x[i]"),
    ("rule: all_different((§n, cat), (m, dog))", "cannot compare tuples", "parts"),
    ("rule: sum(§{n, m}) == 2", "may repeat", "[...]"),
    ("rule: forall i in 0..2: exists j in {§k for k in 0..2 if k != i}: x[j]", "'i'", "where"),
    ("rule: count(t == s for s in §[u for u in Tag, i in 0..1]) == 2", "cannot repeat", "braces"),
    ("fact f(Tag) = {O}\noutput u[f]: bool\nrule: §u[B]", "(B) is not a tuple of 'f'", ""),
    ("rule: §x", "not the array 'x'", "count(x)"),
    ("rule: x[§n]", "cannot depend on a variable", "forall"),
    ("rule: x[§1 / 2]", "an integer as an index", "//"),
    ("rule: §x[0, 1]", "takes 1 index, not 2", ""),
    ("rule: §x(0)", "not a function", "square brackets"),
    ("rule: §n", "expected a formula, not an integer", "compare"),
    ("output r: real\nrule: n §* (r > 0) == 1", "comparison of reals", "cases"),
    ("output r[2]: real\nrule: sum(§max(v > 0, n) for v in r) <= 2", "of reals", "bound each term"),
    (
        "output r: real define g = (r > i for i in 0..2)\nrule: min(g) §== max(g)",
        "one generator",
        "",
    ),
    ("rule: §max(n for i in 0..2 where x[i]) % 2 == 0", "may have no items", "always counts"),
    ("rule: sum(§max(x[:i]) for i in 0..2) == 1", "has no items", "always counts"),
    ("rule: sum(abs(n §/ i) for i in 1..2) == 1", "divisor must be a constant", "outside"),
    ("rule: 4 §// n == 1", "divide by a variable", "multiply"),
    ("rule: forall i in 0..1: n == 4 §// i", "division by zero", ""),
    ("rule: §exactly_on(x)", "unknown function", "did you mean 'exactly_one'?"),
    ("rule: cat §implies dog", "not 'implies'", "'->'"),
    ("rule: if §cat then dog", "not 'cat'", "'a -> b'"),
    ("rule: cat §<- dog", "no '<-'", "'b -> a'"),
    ("rule: 2§n == 2", "not 'n'", "'*'"),
    ("// §note", "unknown name", "'#'"),
    ("rule: t == §“O”", "unexpected character", "straight quotes"),
    ("rule: cat§\u200b", "U+200B (zero width space)", ""),
    ('rule: t == §"O', "not closed", ""),
    ("output §cat: bool", "already declared, at <text>:2", ""),
    ("rule a: cat\nrule §a: dog", "already a rule 'a'", ""),
    ("hidden h: bool\nrule weight 1: cat or §h", "hidden variable 'h'", "output"),
    ("hidden §h: real", "cannot be real", ""),
    ("rule weight §-1: cat", "negative", "'not'"),
    ("rule weight §cat: cat", "constant", ""),
    ("define a = §b\ndefine b = a", "recursive", ""),
    ("define f(i) = i + f(i + 1)\nrule: §f(0) > 0", "'f' is recursive", ""),
    ("define f(i) = x[i]\nrule: §f", "write f(i)", ""),
    ("define f = §j > 0\nrule: forall j in 0..1: f", "unknown name 'j'", ""),
    ("const A = §B\nconst B = A", "in terms of itself", ""),
    ("domain D = §3..1", "is empty", ""),
    ("domain D = {a, §a}", "listed twice", ""),
    ("output y[§0]: bool", "at least 1", ""),
    ("domain P\noutput y: §P", "no values", ""),
    ("domain P\ndomain Q\noutput y[P]: bool\nrule: forall q in Q: y[§q]", "a value of P", ""),
    ("fact f(§Tga) = {O}", "unknown domain", "did you mean 'Tag'?"),
    ("fact f(Tag, Tag) = {(O, §X)}", "'X' is not a value of Tag", ""),
    ("fact f(Tag, Tag) = {§O}", "expected 2 values, not 1", ""),
    ('fact f(Tag) from §"absent.csv"', "no file", ""),
    ("rule: forall i in §3: x[i]", "not an integer", "0..N-1"),
    ("rule: forall v in {§cat, dog}: v", "not a value of any domain", ""),
    ("rule: §for i in 0..2: x[i]", "not 'for'", "forall"),
    ("rule: path(§x, x)", "indexed by a fact", "used[edge]"),
    ("output y: §0.0..1.0", "only integers", "'real'"),
    ("fact f(P) = {9.5, 10}\nrule: forall p in P where p §< 10: cat", "as text", "'9.5'"),
    ("fact f(P) = {9.5, 10}\nrule: sum(§p for p in P) > n", "a value of P", "(Item, real)"),
    ("fact f(Tag, real) = {(O, 1.5)}\noutput §u[f]: bool", "real column", "(a, b, _)"),
    ("const W = [1, 2]\nrule: n > W[§-1]", "index -1 is out of range", ""),
    ("const W = [1, 2]\nrule: forall i in 0..2: n > W[§i]", "index 2 is out of range", ""),
    ("rule: forall i in 0..1: [§cat, dog][i]", "a fixed number", "an array"),
    ("rule: §x == 1", "not many values", "count, sum, all or any"),
    ("rule: §at_least_one(x)", "unknown function", "any("),
    ("rule: §gamma(n) > 1", "unknown function", "the functions are"),
    ("rule: t == O or §B", "not a value of Tag", "'x in {B, ...}'"),
    ("rule: §n => 1", "expected a formula", "'>='"),
    ("rule: §n^2 == 1", "expected a formula", "'**'"),
    ("rule: n §is not 1", "not 'is'", "'!='"),
    ("rule: x§.sum() == 1", "unexpected character", "no methods"),
    ("rule: cat // §why", "unknown name", "'#'"),
    ("rule: cat §if dog else x[0]", "not 'if'", "(c -> a)"),
    ("rule: cat §weight 2", "not 'weight'", "'rule name weight 2: formula'"),
    ("rule: forall i in §range(0, 3, 2): x[i]", "no step", "where"),
    ("domain D§: {p, q}", "not ':'", "'domain Tag = {a, b}'"),
    ("§N = 3", "not 'N'", "'const'"),
    ("§input y: bool", "not 'input'", "'given'"),
    ("const W = {O§: 1}", "not ':'", "fact"),
    ("rule: increasing(§n, m)", "expected a real variable", ""),
]


@pytest.mark.parametrize(("marked", "cause", "hint"), MISTAKES)
def test_mistakes(marked, cause, hint):
    before = (DECLARATIONS + marked.partition("§")[0]).split("\n")
    with pytest.raises(SourceError) as caught:
        parse_program(DECLARATIONS + marked.replace("§", ""))
    error = caught.value
    assert cause in error.cause
    assert hint in (error.hint or "")
    assert error.span[:3] == ("<text>", len(before), len(before[-1]) + 1)


def test_the_whole_message():
    with pytest.raises(SourceError) as caught:
        parse_program("output mammal: bool\r\n\trule: not mamal\r\n", file="zoo.kr")
    assert str(caught.value).splitlines() == [
        "zoo.kr:2:12: error: unknown name 'mamal'",
        "     rule: not mamal",
        "               ^",
        "hint: did you mean 'mammal'?",
    ]


@pytest.mark.parametrize(
    ("constants", "cause"),
    [
        ({"n": 3}, "no const 'n'"),
        ({"W": 3}, "one number"),
        (["N=3"], "a dict"),
        ({"N": "eleven"}, "a number"),
        ({"N": "many"}, "a number"),
        ({"N": float("nan")}, "a number"),
    ],
)
def test_bad_constants(constants, cause):
    with pytest.raises(InputError, match=cause):
        parse_program("const N = 2\nconst W = [1]\noutput x[N]: bool", constants)


def test_an_empty_file():
    with pytest.raises(SourceError, match="declares no variable"):
        parse_program("# nothing yet\n")


ATOMS = ["cat", "x", "t", "n", "r", "i", "j", "O", "Tag", "e", "u", "d", "P", "y", "0", "2", "0.5"]
FORMS = [
    *("({} and {})", "({} -> {})", "(not {})", "({} == {})", "({} < {})", "({} in {})"),
    *("({} + {})", "({} * {})", "({} // {})", "({} / {})", "(-{})", "({}..{})", "({} ** {})"),
    *("{}[{}]", "{}[{}, {}]", "{}[{}:]", "{}[:, {}]", "({}, {})", "{{{}, {}}}", "[{}]"),
    *("(forall i in {}: {})", "(exists (i, j) in {} where {}: {})", "({} for j in {})"),
    *("count({})", "sum({}, {})", "all_different({})", "any({})", "path({}, {})", "e({}, {})"),
    *(
        "f({})",
        "len({})",
        "abs({})",
        "[{}, {}][{}]",
        "w({}, {})",
        "max({}, {})",
        "increasing({}, {})",
        "{{{} for i in {}}}",
    ),
]
EXPRESSIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner, inner),
    max_leaves=12,
)
STATEMENTS = ["rule: {}", "define z = {}", "output z[{}]: bool", "output z: {}", "fact z(Tag) = {}"]
MORE = """output r: real fact e(Tag, Tag) = {(O, B)} output u[e]: bool domain P given y[P]: bool
define d = x[:] define f(a) = a const i = 1 fact w(Tag, real) = {(O, 0.5)}
"""


@settings(max_examples=150)
@given(st.sampled_from(STATEMENTS), EXPRESSIONS)
def test_any_expression_is_refused_or_gives_a_valid_program(statement, expression):
    try:
        program = parse_program(DECLARATIONS + MORE + statement.format(expression))
    except KCompileError as error:
        assert error.span.line >= 1
    else:
        verify(Compiled(program))
