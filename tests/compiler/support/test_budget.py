"""No step of a compilation allocates much between two looks at the budget."""

import re
import tracemalloc

import pytest

from kcompile.backends.portfolio import compile_cnf
from kcompile.cnf.constraints import Clause, Cnf, Linear
from kcompile.cnf.encode import encode
from kcompile.cnf.plain_clauses import to_clauses
from kcompile.grounding.grounder import ground
from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from kcompile.support.budget import Budget
from kcompile_runtime.errors import LimitError

LIMIT = 24 * 2**20


class Traced(Budget):
    """Measures allocations exactly, and at every look."""

    def check(self, worker_bytes=0):
        self.foresee(worker_bytes)

    def foresee(self, more_bytes):
        if tracemalloc.get_traced_memory()[0] + more_bytes > LIMIT:
            raise self.exceeded("the memory limit")


def refuses_near_the_limit(job):
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="memory limit"):
            job(Traced())
        assert tracemalloc.get_traced_memory()[1] < 1.5 * LIMIT
    finally:
        tracemalloc.stop()


def test_a_comparison_over_a_large_domain():
    rising = tuple(range(40_000))
    chain = tuple(Linear(((k, rising), (k + 1, rising[::-1])), 0, 39_998, None, 0) for k in (0, 1))
    refuses_near_the_limit(lambda it: compile_cnf(Cnf((40_000,) * 3, 3, 0, chain), "ddnnf", it))


@pytest.mark.parametrize("megabytes", [4, 12, 20])
def test_grounding_a_large_domain_stays_within_the_limit(monkeypatch, megabytes):
    monkeypatch.setattr("kcompile.support.budget._POLL_SECONDS", 0)
    monkeypatch.setattr(Budget, "used_bytes", lambda _: tracemalloc.get_traced_memory()[0])
    program = parse_program("output a, b: 1..100000  rule: a < b")
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="memory limit"):
            compile_program(program, Budget(max_bytes=megabytes * 2**20))
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()


def test_many_literals_of_a_large_domain():
    program = parse_program("output a: 1..50000 output b: bool rule: forall k in 1..49999: a != k")
    refuses_near_the_limit(lambda budget: encode(ground(program, budget), budget))


def test_many_unlike_fractions():
    program = parse_program("output x[15000]: bool rule: sum(x[i - 1] / i for i in 1..15000) < 3")
    refuses_near_the_limit(lambda budget: encode(ground(program, budget), budget))


@pytest.mark.parametrize(
    "text",
    ["output a: 1..100000", "output x[1000, 10]: 1..9 rule: forall i in 0..999: sum(x[i, :]) < 50"],
)
def test_writing_many_clauses(text):
    encoding = encode(ground(parse_program(text), Budget()), Budget())
    refuses_near_the_limit(lambda budget: to_clauses(encoding, budget))


def test_many_copies_of_one_circuit():
    copies = tuple(Clause(((k, 0b10), (k + 1, 0b10)), 0) for k in range(0, 4000, 2))
    cnf = Cnf((1000,) * 4000, 4000, 0, copies)
    refuses_near_the_limit(lambda budget: compile_cnf(cnf, "ddnnf", budget))


def test_what_would_not_fit_is_refused_beforehand():
    budget = Budget(max_bytes=2**30)
    budget.foresee(2**29)
    with pytest.raises(LimitError, match="memory limit of 1,024 MB"):
        budget.foresee(2**31)


class SpentAt(Budget):
    """Runs out as soon as a stage has rules to blame."""

    def __init__(self, stage):
        super().__init__()
        self.last_stage, self.needs_one_circuit = stage, False

    def check(self, worker_bytes=0):
        if self.stage == self.last_stage and self.costly:
            raise self.exceeded("the time limit")


CHAIN = "output x[9]: 0..3  rule: forall i in 1..8: x[i] != x[i - 1]"
ONE_SUM = "output x[9]: 0..3  rule: sum(x) == 9"
LINKED = "output x[9]: 0..3  hidden h: 0..3  rule: forall i in 0..8: x[i] != h"


@pytest.mark.parametrize(
    ("text", "stage", "options", "offers"),
    [
        (CHAIN, "compiling", {}, ["--split", "--no-circuit"]),
        (CHAIN, "compiling", {"split": True}, ["--no-circuit"]),
        (CHAIN, "compiling", {"backend": "ddnnf"}, ["--split", "--no-circuit"]),
        (CHAIN, "grounding", {}, ["--no-circuit"]),
        (ONE_SUM, "compiling", {}, ["--no-circuit"]),
        (LINKED, "compiling", {}, []),
    ],
)
def test_the_hint_offers_only_what_can_help(text, stage, options, offers):
    with pytest.raises(LimitError) as caught:
        compile_program(parse_program(text), SpentAt(stage), **options)
    assert re.findall(r"--[\w-]+", caught.value.hint) == ["--timeout", "--max-memory", *offers]
