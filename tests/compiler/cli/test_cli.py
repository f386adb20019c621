import json
import os
import pty
import signal
import subprocess
import sys
import termios
from decimal import Decimal
from functools import partial

import pytest

import kcompile
from kcompile.cli import COMMANDS, main

RULES = """const N = 3
output x[N]: bool
given on: bool
rule some: on -> any(x)
rule few weight 2: at_most_one(x)
"""
TOO_HARD = """output cell[9, 9]: 1..9
rule: forall i in 0..8: all_different(cell[i, :]) and all_different(cell[:, i])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.kr").write_text(RULES)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_compile_and_info(run):
    status, out, err = run("rules.kr -o c.pt -D N=4")
    assert (status, err) == (0, "")
    assert "1 hard, 1 soft" in out
    assert "models   31" in out
    assert kcompile.load("c.pt").model_count() == 31
    assert "rules.kr:5  few weight 2: at_most_one(x)" in run("info c.pt")[1]
    described = json.loads(run("info c.pt --json")[1])
    assert described["columns"] == ["x[0]", "x[1]", "x[2]", "x[3]"]
    assert (described["model_count"], described["exact"]) == (31, True)
    assert [rule["weight"] for rule in described["rules"]] == [None, 2]
    assert json.loads(run("compile rules.kr -o c.pt -DN=4 --json")[1]) == described


def test_quiet(run):
    assert run("--quiet -o c.pt rules.kr") == (0, "", "")


def test_a_count_of_many_digits(run, folder):
    (folder / "free.kr").write_text("output x[5000]: 0..9")
    assert "about 1.000e5000" in run("free.kr -o c.pt")[1]
    assert Decimal(json.loads(run("info c.pt --json")[1])["model_count"]) == 10**5000


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        ("output x: real rule: x > 0", "", "all variables are real"),
        ("fact knows(A, A) = {(a, b)}", "", "there are only facts"),
        (RULES, "--no-circuit", "it was not asked for"),
    ],
)
def test_the_summary_says_why_there_is_no_circuit(run, folder, text, options, reason):
    (folder / "x.kr").write_text(text)
    assert f"none, because {reason}" in run(f"x.kr -o c.pt {options}")[1]
    assert json.loads(run("info c.pt --json")[1])["model_count"] is None


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("output a: bool\nrule: b", "", "bad.kr:2:7: error: unknown name 'b'"),
        ("output a: bool rule p: a rule q: not a", "", "'p' (bad.kr:1)"),
        ("output x[2]: real rule: forall i in 0..2: x[i] > 0", "--no-circuit", "out of range"),
        (RULES, "-D M=1", "kcompile: error: there is no const 'M'"),
        (TOO_HARD, "--timeout 0.2", "time limit"),
    ],
)
def test_an_error_leaves_the_output_alone(run, folder, text, options, message):
    (folder / "bad.kr").write_text(text)
    (folder / "c.pt").write_text("old")
    status, out, err = run(f"bad.kr -o c.pt --force {options}")
    assert (status, out, (folder / "c.pt").read_text()) == (1, "", "old")
    assert message in err


@pytest.mark.parametrize("output", ["x.cnf", "link.pt", "over.kr", "other.kr", ".", "absent/c.pt"])
def test_no_input_is_overwritten(run, folder, output):
    (folder / "x.cnf").write_text("p cnf 1 1\n1 0\n")
    (folder / "over.kr").write_text('output y[1]: bool include "x.cnf" over y')
    (folder / "link.pt").symlink_to("x.cnf")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert run(f"over.kr -o {output} --force")[0] == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        *("", "rules.kr", "inof c.pt", "info", "rules.kr -o c.pt -D N"),
        *("rules.kr -o c.pt --timeout nan", "rules.kr -o c.pt --max-memory lots"),
        *("rules.kr -o c.pt --backend d4", "rules.kr -o c.pt --split --no-circuit"),
    ],
)
def test_wrong_usage(run, line):
    status, _, err = run(line)
    assert status == 2
    assert "usage: kcompile" in err


@pytest.mark.parametrize("line", ["absent.kr -o c.pt", "info absent.pt", "info rules.kr"])
def test_a_wrong_file(run, line):
    status, _, err = run(line)
    assert status == 1
    assert ": error: " in err


def test_rules_too_hard_to_compile_still_export(run, folder):
    (folder / "latin.kr").write_text(TOO_HARD)
    assert run("latin.kr -o latin.cnf")[0] == 0
    assert "p cnf" in (folder / "latin.cnf").read_text()


def test_version(run):
    assert run("--version") == (0, f"kcompile {kcompile.__version__}\n", "")


def test_help_is_light():
    script = f"""if True:
        import contextlib, sys
        from kcompile.cli import main
        for words in [[], *([name] for name in {list(COMMANDS)})]:
            with contextlib.suppress(SystemExit):
                main([*words, "--help"])
        sys.exit(" ".join({{"torch", "numpy", "lark"}} & set(sys.modules)) or 0)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert all(f"usage: kcompile {name}" in result.stdout for name in COMMANDS)


def test_a_terminal_shows_progress_and_ctrl_c_stops_it(folder):
    (folder / "latin.kr").write_text(TOO_HARD)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-m", "kcompile", "latin.kr", "-o", "c.pt"]
    # A shell's background job inherits an ignored SIGINT.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=terminal, preexec_fn=heed_ctrl_c) as process:
        os.close(terminal)
        shown = b""
        while b"%|" not in shown:
            shown += os.read(screen, 1000)
        process.send_signal(signal.SIGINT)
        while b"kcompile: interrupted" not in shown:
            shown += os.read(screen, 1000)
    os.close(screen)
    assert process.returncode == 130
    assert b"Traceback" not in shown
    assert not (folder / "c.pt").exists()


@pytest.mark.parametrize("command", ["audit doubt.kr labels.csv", "check doubt.kr --ground same"])
def test_doubts_are_told_where_there_is_no_summary(run, folder, command):
    (folder / "w.cnf").write_text("p cnf 2 1\nc p weight 1 0.3 0\n1 2 0\n")
    (folder / "doubt.kr").write_text('output x[2]: bool include "w.cnf" over x rule same: x[0]')
    (folder / "labels.csv").write_text("x_0,x_1\n1,1\n")
    status, _, error = run(command)
    assert status == 0 and error.startswith("warning: w.cnf:2: ")


def test_audit_names_arguments_that_it_cannot_use(run, folder):
    (folder / "labels.csv").write_text("x_0,x_1,x_2,on\n1,0,0,1\n")
    assert run("rules.kr -o rules.pt")[0] == run("audit rules.pt labels.csv")[0] == 0
    assert "cannot change a compiled file" in run("audit rules.pt labels.csv -D N=2")[2]
    assert "takes the rules first" in run("audit labels.csv rules.kr")[2]
