"""`kcompile audit --fix` changes the fewest cells, and no other byte."""

import json
from pathlib import Path

import pytest

from kcompile.cli import main

RULES = """
fact requires(Label, Label) from "policy.csv" columns (label, needs)
output label[Label]: bool
rule needs: forall (a, b) in requires: label[a] -> label[b]
"""
POLICY = "label,needs\nrefund,billing\ncredit,billing\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("policy.csv").write_text(POLICY)
    Path("rules.kr").write_text(RULES)


def fixed(table, rules=RULES, *options):
    Path("rules.kr").write_text(rules)
    Path("in.csv").write_bytes(table.encode())
    assert main(["audit", "rules.kr", "in.csv", "--fix", "out.csv", "--force", *options]) == 0
    assert Path("in.csv").read_bytes() == table.encode()
    return Path("out.csv").read_bytes().decode()


@pytest.mark.parametrize(
    ("table", "old", "new"),
    [
        ("id,refund,credit,billing\n007,1,1,{}\n1.50,0,0,0", "0", "1"),
        (
            '\ufeffsep=;\r\nTitle\r\n\r\nid;refund;credit;billing\r\n"a;\r\n""b";Y;Y; {} \r\n',
            "N",
            "Y",
        ),
        ('refund,id,credit,billing\r"yes", "é, x" ,yes,"{}",,\r', "no", "yes"),
        ('id\trefund\tcredit\tbilling\n5" disk\t1\t1\t{}\n=A1\t0\t0\tTRUE\n', "0", "TRUE"),
        ("billing|refund|credit\n\u00a0{}|1.0|1.0\n", "0.0", "1.0"),
    ],
)
def test_only_the_cell_changes(table, old, new):
    assert fixed(table.format(old)) == table.format(new)
    assert fixed(table.format(new)) == table.format(new)


def test_what_is_printed(capsys):
    fixed("id,refund,credit,billing\nx,1,1,0\n")
    unset = "label[billing] = 0"
    assert capsys.readouterr().out.splitlines()[-6:] == [
        "in.csv:2 (x) breaks needs",
        f"  needs: refund requires billing (policy.csv:2), but label[refund] = 1, {unset}",
        f"  needs: credit requires billing (policy.csv:3), but label[credit] = 1, {unset}",
        "",
        "wrote out.csv, with 1 cell changed in 1 row",
        "  line 2: billing was 0, and is 1",
    ]
    fixed("1,1,0\n", RULES, "--json", "--columns", "refund,credit,billing")
    printed = json.loads(capsys.readouterr().out)
    assert printed["changes"] == [{"line": 1, "column": "billing", "old": "0", "new": "1"}]
    assert printed["violations"][0]["instances"][1]["where"] == ["policy.csv:3"]


def test_a_one_hot_choice_counts_as_two_cells():
    rules = "output c: {p, q}\noutput a[3]: bool\nrule: c == p -> count(a) >= "
    header = "c=p,c=q,a_0,a_1,a_2\n"
    assert fixed(header + "1,0,1,1,0\n", rules + "3") == header + "1,0,1,1,1\n"
    assert fixed(header + "1,0,0,0,0\n", rules + "3") == header + "0,1,0,0,0\n"


@pytest.mark.parametrize(
    ("label", "cell"),
    [("=1+1", "'=1+1"), ("@x, y", '"\'@x, y"'), ("-1.5", "-1.5"), ('a"', '"a"""')],
)
def test_text_stays_text(label, cell):
    rules = f"output c: {{old, '{label}'}}\nrule: c != old"
    assert fixed("id,c\n1,old\n", rules) == f"id,c\n1,{cell}\n"
    assert main(["audit", "rules.kr", "out.csv", "--strict"]) == 0


def test_a_formula_is_not_copied_from_another_row():
    rules = "output c: {old, '=1+1'}\nrule: c != old"
    assert fixed("id,c\n1,old\n2,=1+1\n", rules) == "id,c\n1,'=1+1\n2,=1+1\n"


def test_givens_and_reals_are_never_changed(capsys):
    rules = "output ok: bool\noutput age: real\ngiven known: bool\n"
    rules += "rule: known\nrule: age < 18 -> not ok"
    table = "ok,age,known\n1,12.50,1\n1,12,0\n"
    assert fixed(table, rules) == "ok,age,known\n0,12.50,1\n1,12,0\n"
    assert "1 row could not be fixed" in capsys.readouterr().out
    Path("rules.kr").write_text(rules + "\nrule mixed: age + ok <= 99")
    assert main(["audit", "rules.kr", "in.csv", "--fix", "other.csv"]) != 0
    assert "cannot honour 'mixed'" in capsys.readouterr().err and not Path("other.csv").exists()


@pytest.mark.parametrize("target", ["in.csv", "link.csv", "policy.csv", "rules.kr", "old.csv"])
def test_nothing_is_overwritten(target, capsys):
    Path("in.csv").write_text("refund,credit,billing\n1,1,0\n")
    Path("link.csv").symlink_to("in.csv")
    Path("old.csv").write_text("kept")
    before, force = Path(target).read_bytes(), ["--force"] * (target != "old.csv")
    assert main(["audit", "rules.kr", "in.csv", "--fix", target, *force]) != 0
    assert "would be lost" in capsys.readouterr().err and Path(target).read_bytes() == before
