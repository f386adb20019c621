import pytest

from kcompile.cnf.conflict import unsatisfiable_error
from kcompile.support.budget import Budget
from tests.compiler.cnf.helpers import with_clauses

SEATS = """\
output seat[14]: 1..13
output a, b: bool
rule apart: forall i in 0..13, j in 0..i - 1: seat[i] != seat[j]
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output a: bool\nrule fine: a\nrule odd: 1 > 2", "'odd' (<text>:3) can never hold"),
        (SEATS, "'apart' (<text>:3) can never hold"),
        (f"{SEATS}rule fine: a or b", "every conflict includes 'apart' (<text>:3)\n"),
        (f"{SEATS}rule again: {SEATS.partition('apart:')[2]}", "no conflict to name"),
    ],
)
def test_what_is_said_of_a_conflict(text, message, monkeypatch):
    monkeypatch.setattr("kcompile.cnf.conflict._PATIENCE", 1)
    compiled = with_clauses(text)
    error = unsatisfiable_error(compiled.program, compiled.clauses, Budget())
    assert message in f"{error.cause}\n"
