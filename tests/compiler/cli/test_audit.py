"""`kcompile audit`."""

import json

import pytest

from kcompile.cli import main

RULES = """
domain Class = {mammal, bird, "sea star"}
output class: Class
output hair, unused: bool
given legs: 0..8
given mass: real
rule hairy: hair -> class == mammal
rule upright weight 1: class == bird -> legs == 2
rule positive: mass > 0
"""
TABLE = """\
name,hair,legs,mass,class
cat,1,4,3.5,mammal
bee,1,6,0.0001,bird
star,0,5,0,sea star
"""
BROKEN = [["hairy", "upright"], ["positive"]]


@pytest.fixture
def audit(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(table, *options, rules=RULES):
        (tmp_path / "rules.kr").write_text(rules)
        (tmp_path / "labels.csv").write_bytes(table.encode())
        status = main(["audit", "rules.kr", "labels.csv", *options])
        out, error = capsys.readouterr()
        return status, json.loads(out) if "--json" in options else out + error

    return run


def test_it_names_the_rows_and_the_rules(audit):
    status, text = audit(TABLE)
    assert status == 0 and audit(TABLE, "--strict")[0] == 1
    assert text.startswith("1 of 3 rows obey every hard rule")
    assert text.splitlines()[-5:] == [
        "labels.csv:3 (bee) breaks hairy, upright",
        "  hairy: hair -> class == mammal (rules.kr:7), but hair = 1, class = bird",
        "  upright: class == bird -> legs == 2 (rules.kr:8), but class = bird, legs = 6",
        "labels.csv:4 (star) breaks positive",
        "  positive: mass > 0 (rules.kr:9), but mass = 0.0",
    ]
    result = audit(TABLE, "--json")[1]
    assert [(it["name"], it["line"], it["broken"]) for it in result["rules"]] == [
        ("hairy", 7, 1),
        ("upright", 8, 1),
        ("positive", 9, 1),
    ]
    assert result["violations"][1].pop("instances")[0]["values"] == {"mass": 0}
    assert result["violations"][1] == {"row": 3, "line": 4, "label": "star", "rules": ["positive"]}


@pytest.mark.parametrize(
    "table",
    [
        TABLE.replace(",1,", ",TRUE,").replace(",0,5", ",no,5.0").replace("bird", "Bird"),
        "\ufeffAnimals\r\n\r\n"
        + TABLE.replace(",", ";").replace("\n", "\r\n").replace("hair", "Hair"),
        "hair,legs,mass,class=mammal,class_bird,class=sea star\n"
        "1,4,1,1,0,0\n1,6,1,0,1,0\n0,5,0,0,0,1",
    ],
)
def test_tables_as_people_save_them(audit, table):
    assert [row["rules"] for row in audit(table, "--json")[1]["violations"]] == BROKEN


def test_a_table_without_a_header(audit):
    header, body = TABLE.split("\n", 1)
    assert [it["line"] for it in audit(body, "--json", "--columns", header)[1]["violations"]] == [
        2,
        3,
    ]
    assert "--columns" in audit(body)[1]
    assert "4 names" in audit(body, "--columns", "a,b,c,d")[1]


@pytest.mark.parametrize(
    "header", ["label[dog],label[animal]", "dog,animal", "label_dog,label_animal"]
)
def test_array_elements(audit, header):
    rules = (
        "domain L = {dog, animal}\noutput label[L]: bool\nrule is_a: label[dog] -> label[animal]"
    )
    assert audit(f"{header}\n0,1\n1,0", "--json", rules=rules)[1]["violations"][0]["row"] == 2


def test_hidden_variables_need_no_circuit(audit):
    rules = "output a, b: 0..3\nhidden half: 0..3\nrule even: a + b == 2 * half\nrule low: half < 3"
    result = audit("a,b\n1,1\n1,2\n3,3", "--json", rules=rules)[1]
    assert [row["row"] for row in result["violations"]] == [2, 3]
    assert result["rules"][0]["together"] == ["low"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bee,1", "bee,maybe", "labels.csv:3: error: the column 'hair' has 'maybe'"),
        ("bee,1", "bee,", "labels.csv:3: error: the column 'hair' is empty"),
        ("bird", "brid", "did you mean 'bird'"),
        (",6,", ",9,", "expected one of 0, 1"),
        ("3.5", '"3,5"', "expected a number"),
        ("legs", "leg", "no column for legs"),
        ("name", "hair", "2 columns are named 'hair'"),
    ],
)
def test_faults_name_their_place(audit, old, new, message):
    status, text = audit(TABLE.replace(old, new))
    assert status == 1 and message in text


def test_cells_cannot_drive_the_terminal(audit):
    assert "\x1b" not in audit(TABLE.replace("bee", "\x1b[2Jbee"))[1]


def test_the_timeout_covers_a_hard_search(audit):
    rules = (
        "output open: bool  hidden seat[13]: 0..11\n"
        "rule seats: open -> forall i, j in 0..12 where i < j: seat[i] != seat[j]"
    )
    assert audit("open\n0\n", rules=rules)[0] == 0
    status, text = audit("open\n0\n1\n", "--timeout", "1", rules=rules)
    assert status == 1 and "time limit of 1 s while judging the rows" in text
    assert "'seats'" in text and "--split" not in text and "--no-circuit" not in text
