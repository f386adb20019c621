"""Every public name explains itself, and its example runs."""

import doctest

import pytest
import torch

import kcompile

each_name = pytest.mark.parametrize("name", kcompile.__all__)


@each_name
def test_examples_run(name, tmp_path, monkeypatch):
    """An example starts from an empty namespace and an empty folder, as a user's would."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    failures = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(getattr(kcompile, name), name, globs={}):
        assert not any("kcompile_runtime" in example.source for example in test.examples)
        runner.run(test, out=failures.append)
    assert not failures, "".join(failures)
