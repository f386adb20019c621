import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest

from kcompile.backends import portfolio
from kcompile.backends.sdd.sdd_process import run_worker
from kcompile.cnf.constraints import Clause, Cnf
from kcompile.support.budget import Budget
from kcompile_runtime.errors import LimitError
from tests.compiler.cnf.helpers import encoded

compile_sdd = partial(portfolio.compile_sdd, compile_alone=portfolio.compile_ddnnf)

ENDLESS = "output x[24]: 1..24\nrule: forall i in 0..23, j in 0..i - 1: x[i] != x[j]"


def workers(process):
    return [it for it in process.children() if "sdd_worker" in " ".join(it.cmdline())]


def test_constant_rules():
    assert compile_sdd(Cnf((), 0, 0, ()), Budget()).model_count() == 1
    assert compile_sdd(Cnf((2, 3), 2, 0, ()), Budget()).model_count() == 6
    assert compile_sdd(Cnf((2, 3), 2, 0, (Clause((), 0),)), Budget()).model_count() == 0


def test_a_long_chain_overflows_neither_the_stack_nor_the_count(capfd):
    text = "output x[2000], free[99]: bool\nrule: forall i in 1..1999: x[i] -> x[i - 1]"
    assert compile_sdd(encoded(text).cnf, Budget()).model_count() == 2001 * 2**99
    assert capfd.readouterr() == ("", "")


def test_the_same_input_gives_the_same_circuit():
    cnf = encoded("output x[5]: 1..5\nrule: all_different(x)").cnf
    first, second = compile_sdd(cnf, Budget()), compile_sdd(cnf, Budget())
    assert first.model_count() == 120
    assert np.array_equal(first.children, second.children)


def test_a_crash_becomes_an_error(capfd):
    with pytest.raises(LimitError, match="PySDD stopped without a result"):
        run_worker("not a vtree", ([], [], None), Budget())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), LimitError("spent")])
def test_stopping_leaves_nothing_running(stop):
    def on_progress(stage, fraction):
        if workers(psutil.Process()):
            raise stop

    cnf = encoded(ENDLESS).cnf
    with pytest.raises(type(stop)):
        compile_sdd(cnf, Budget(on_progress=on_progress))
    assert not workers(psutil.Process())


def test_the_worker_dies_with_its_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "hard.kr").write_text(ENDLESS)
    script = "import sys; from kcompile.cli import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "hard.kr", "-o", "hard.pt", "--backend", "sdd"]
    with subprocess.Popen(command, cwd=tmp_path) as parent:
        while not (found := workers(psutil.Process(parent.pid))) or found[0].num_threads() < 2:
            assert parent.poll() is None
            time.sleep(0.05)
        parent.kill()
    for _ in range(200):
        try:
            if found[0].status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    found[0].kill()
    pytest.fail("the worker outlived its parent")
