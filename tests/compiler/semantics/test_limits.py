"""Input past a documented limit is refused, and input just below it is read."""

import tracemalloc

import pytest

from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program, read_program
from kcompile.support import limits
from kcompile_runtime.errors import LimitError, SourceError


def chain(first, step, length, rule):
    defines = [f"define {step.format(k + 1, k)}" for k in range(length)]
    return "\n".join([f"define {first}", *defines, f"rule: {rule}"])


PAST_A_LIMIT = {
    "brackets": "rule: " + "(" * 100_000 + "a",
    "negations": "rule: " + "not " * 1000 + "a",
    "implications": "rule: " + "a -> " * 1000 + "a",
    "equivalences": "rule: " + "a <-> " * 1000 + "a",
    "products": "rule: " + "1 * " * 1000 + "a == 1",
    "binders": "rule: forall " + "_ in 0..0, " * 1000 + "i in 0..0: a",
    "deep defines": chain("d0 = a", "d{} = not d{}", 1000, "d1000"),
    "deep calls": chain("d0(p) = p", "d{}(p) = d{}(not p)", 1000, "d1000(a)"),
    "deep constants": "".join(f"const C{k} = C{k + 1}\n" for k in range(1000)) + "const C1000 = 1",
    "wide defines": chain("d0(i) = i > 0", "d{0}(i) = d{1}(2*i) or d{1}(2*i+1)", 40, "d40(0)"),
    "many quantifiers": chain(
        "d0 = a", "d{0} = (forall i in 0..1: d{1}) or exists i in 0..1: d{1}", 40, "d40"
    ),
    "doubled extremes": chain("d0 = max(x)", "d{0} = d{1} + d{1}", 40, "d40 > 0"),
    "merged extremes": chain("d0 = max(a, x[0])", "d{0} = max(d{1}, d{1})", 40, "d40 > 0"),
    "squared numbers": chain("d0(i) = i", "d{0}(i) = d{1}(i * i)", 60, "d60(2) > 0"),
    "squared indices": chain(
        "d0(i) = i", "d{0}(i) = d{1}(i * i)", 60, "forall i in 2..3: x[d60(i) % 2]"
    ),
    "long list": f"const W = {[1] * 1001}\nrule: forall i in 0..1: x[i] <= W[i]",
    "digits": "const N = " + "9" * 5000,
    "exponent": "const N = 1e999999999",
    "power": "const N = 9 ** 9 ** 9",
    "range": "domain D = 0..10**12",
    "value": "domain D = {10**30}",
    "axis": "output y[10**9]: bool",
    "array": "output y[10**6, 10**6]: bool",
    "unused array": "output y[3000, 3000]: bool",
    "axes": "output y[" + "1, " * 100 + "]: bool",
    "computed fact": "fact f(10**6, 10**6) = {(i, j) for i, j in 1..10**5}",
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_refused(name):
    with pytest.raises(LimitError, match=r"limit|at most"):
        compile_program(parse_program(f"output a, x[2]: bool\n{PAST_A_LIMIT[name]}"))


@pytest.mark.parametrize(
    "start",
    ["a <-> " * 9000, "1 * " * 9000, "x" + "[0]" * 9000, "forall " + "_ in 0..0, " * 9000],
    ids=["equivalences", "products", "indices", "binders"],
)
def test_a_chain_past_the_limit_is_refused_before_its_end_is_read(start):
    with pytest.raises(LimitError, match="200 levels"):
        parse_program(f"rule: {start} ?")


@pytest.mark.parametrize(
    "text",
    ['"' + "a" * 10**6, "a" * 10**6 + "?", "#\n" * 10**6 + "?"],
    ids=["quote", "name", "comments"],
)
def test_a_long_token_takes_little_memory(text):
    parse_program("output a: bool")
    tracemalloc.start()
    with pytest.raises(SourceError):
        parse_program(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * len(text)


def test_walking_a_long_set_takes_little_memory():
    items = ", ".join(f"{k % 200}.5" for k in range(300))
    text = f"output n: 0..300 rule: n < count(true for w in {{{items}}})"
    compile_program(parse_program("output a: bool"))
    tracemalloc.start()
    compiled = compile_program(parse_program(text))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert compiled.circuits[0].model_count() == 200
    assert peak < 30 * 2**20


def test_deep_rules_within_the_limit_compile():
    text = "output a: bool\n" + chain(
        "d0 = a", "d{} = not d{}", 190, "d190 and " + "not " * 190 + "a"
    )
    assert compile_program(parse_program(text)).circuits[0].model_count() == 1


def test_a_long_chain_of_defines_stays_shallow():
    text = "output x[2001]: bool\n" + chain("d0 = x[0]", "d{0} = d{1} or x[{0}]", 2000, "d2000")
    assert parse_program(text).rules[0].body.depth < 50


def test_file_size(tmp_path):
    with (tmp_path / "huge.kr").open("wb") as stream:
        stream.truncate(limits.MAX_RULE_FILE_BYTES + 1)
    with pytest.raises(LimitError, match="larger than the limit"):
        read_program(tmp_path / "huge.kr")


def test_rows(tmp_path):
    (tmp_path / "long.csv").write_text("a\n" * (limits.MAX_ROWS + 1))
    with pytest.raises(LimitError, match="rows"):
        parse_program('fact f(A) from "long.csv"', folder=tmp_path)


def test_include_depth(tmp_path):
    for k in range(limits.MAX_INCLUDE_DEPTH + 3):
        (tmp_path / f"{k}.kr").write_text(f'include "{k + 1}.kr"')
    with pytest.raises(LimitError, match="includes nest"):
        read_program(tmp_path / "0.kr")


def test_no_circuit_does_not_ground():
    text = "output x[10**6]: bool\nrule: forall i, j in 0..10**6-1: x[i] -> x[j]"
    assert compile_program(parse_program(text), circuit=False).clauses is None
    with pytest.raises(LimitError):
        compile_program(parse_program(text))
