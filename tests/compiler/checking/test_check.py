import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

from kcompile.checking.findings import examine
from kcompile.checking.instances import ground_instances
from kcompile.cli import main
from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from kcompile.support.budget import Budget
from kcompile_runtime.errors import LimitError
from tests.oracle import rule_files

CASES = Path(__file__).parents[2] / "cases"
SLOPPY = """\
domain Size = {small, "extra large"}
output dog, pet, animal, fish, spare, x[3]: bool
output size: Size
rule pets: dog -> pet
rule animals: pet -> animal
rule dogs: dog -> animal
rule dry: not fish and (fish or size == small)
rule vacuous: forall i in 0..1 where i > 5: x[i]
rule first: x[0] -> dog
rule wish weight 2: fish
"""


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    def check(text, *options):
        monkeypatch.chdir(tmp_path)
        Path("a.kr").write_text(text)
        return main(["check", "a.kr", *options]), *capsys.readouterr()

    return check


def test_every_kind_of_finding(check):
    assert check(SLOPPY) == (
        0,
        """\
a.kr: 7 rules, satisfiable
values that can never occur:
    fish is always false
    size is never "extra large"
outputs that no rule mentions:
    spare
    x[1]
    x[2]
redundant rules:
    'dogs' (a.kr:6) follows from 'pets', 'animals'
    'vacuous' (a.kr:8) always holds
soft rules that the hard rules decide:
    'wish' (a.kr:10) is always broken
""",
        "",
    )
    found = json.loads(check(SLOPPY, "--json")[1])
    assert found["impossible"] == {"fish": [True], "size": ["extra large"]}
    assert found["redundant"][0] == {
        "rule": "dogs",
        "file": "a.kr",
        "line": 6,
        "implied_by": ["pets", "animals"],
    }


def test_the_conflict_of_four_rules(check):
    text = (CASES / "conflict.kr").read_text()
    status, out, _ = check(text, "--json")
    named = [(it["rule"], it["line"]) for it in json.loads(out)["conflict"]]
    assert (status, named) == (1, [("seen", 3), ("taxonomy", 4), ("usual", 6), ("grounded", 7)])
    status, _, error = check(text)
    assert status == 1
    assert "'usual' (a.kr:6): bird -> flies" in error


def test_an_error_in_json(check):
    status, out, _ = check("output cat: bool\nrule: cta", "--json")
    error = json.loads(out)["error"]
    assert (status, error["line"], error["column"]) == (1, 2, 7)


@pytest.mark.parametrize(
    ("rules", "remarked"),
    [
        ("rule: a -> b", True),
        ("rule: a or b", False),
        ("given g: bool\nrule: a -> g", True),
        ("given g: bool\nrule: g -> a", False),
        ("rule: a -> b\nrule weight 1: a", False),
        ("hidden h: bool\nrule: h and not a", True),
    ],
)
def test_the_all_false_remark(rules, remarked):
    assert examine(parse_program(f"output a, b: bool\n{rules}"), Budget()).all_false is remarked


def test_unsized_and_numeric_rules_are_checked_as_far_as_they_can_be(check):
    status, out, _ = check("domain P\noutput s[P], t[P]: bool\nrule: forall p in P: s[p]")
    assert (status, out.splitlines()[:3]) == (
        0,
        ["a.kr: 1 rule, no errors", "outputs that no rule mentions:", "    t"],
    )
    assert "3 rules, satisfiable" in check((CASES / "numeric.kr").read_text())[1]


def test_a_spent_budget_keeps_what_was_found():
    class Impatient(Budget):
        def check(self, worker_bytes=0):
            if "redundant" in self.stage:
                raise LimitError("spent")

    findings = examine(parse_program(SLOPPY), Impatient())
    assert "fish" in findings.impossible
    assert findings.unfinished == ["the all-false prediction", "redundant rules"]


@settings(max_examples=60)
@given(rule_files(satisfiable=False))
def test_findings_equal_enumeration(case):
    findings = examine(parse_program(case.text), Budget())
    holds = {rule.name: rule.violations == 0 for rule in case.rules if rule.weight is None}

    def valid(names):
        return np.all([np.ones(len(case.assignments), bool), *map(holds.get, names)], axis=0)

    assert findings.satisfiable == bool(case.model_count)
    if not case.model_count:
        conflict = {rule.name for rule in findings.conflict}
        assert not valid(conflict).any()
        assert all(valid(conflict - {name}).any() for name in conflict)
        return
    unseen = [size - len(set(it)) for size, it in zip(case.sizes, case.models.T, strict=True)]
    assert list(map(len, findings.impossible.values())) == [count for count in unseen if count]
    needed = holds.keys() - {rule.name for rule in findings.redundant}
    assert np.array_equal(valid(needed), valid(holds))
    assert all(valid(needed - {name}).sum() > valid(needed).sum() for name in needed)
    for rule, others in findings.redundant.items():
        assert holds[rule.name][valid(other.name for other in others)].all()


def test_ground_instances(check):
    text = (CASES / "addition.kr").read_text()
    assert check(text, "--ground", "column", "-D", "N=1")[1] == (
        "i = 0: a[0] + b[0] + carry[0] - total[0] - 10 * carry[1] == 0\n"
    )
    assert "did you mean 'column'?" in check(text, "--ground", "colum")[2]


@pytest.mark.parametrize(
    ("binder", "where"),
    [("(item, p) in price", {"item": "tea", "p * 2": 5}), ("v in x", {"_1": 0, "_2": 0})],
)
def test_instances_show_each_bound_value(binder, where):
    text = "fact price(Item, real) = {(tea, 2.5)} output x[1, 1]: bool"
    program = parse_program(f"{text} rule r: forall {binder}: x[0, 0]")
    [instance] = ground_instances(program, "r", Budget())
    assert instance == (where, "x[0, 0]")


@pytest.mark.parametrize(
    ("declarations", "formula"),
    [
        ("output a: 2..2  output b, c: 0..3", "(a + b + c) % 3 == 1"),
        ("output x[70]: bool", "(1 + count(x)) % 3 == 0"),
    ],
)
def test_printed_remainders_mean_what_the_rules_do(declarations, formula):
    program = parse_program(f"{declarations} rule r: {formula}")
    [instance] = ground_instances(program, "r", Budget())
    printed = parse_program(f"{declarations} rule r: {instance.formula}")
    assert len({compile_program(it).circuits[0].model_count() for it in (program, printed)}) == 1


@settings(max_examples=60)
@given(rule_files(soft=False, paths=False))
def test_printed_instances_mean_what_the_rules_do(case):
    program = parse_program(case.text)
    lines = [
        f"rule: {instance.formula}\n"
        for rule in program.rules
        for instance in ground_instances(program, rule.name, Budget())
    ]
    text = case.text.partition("\nrule ")[0] + "\n" + "".join(lines)
    assert compile_program(parse_program(text)).circuits[0].model_count() == case.model_count


def test_check_imports_no_torch():
    script = (
        "import sys; from kcompile.cli import main; "
        f"sys.exit(main(['check', {str(CASES / 'soft.kr')!r}]) or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
