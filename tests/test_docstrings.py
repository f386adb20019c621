"""Every public name explains itself, and its example runs."""

import doctest
import inspect
import re

import pytest
import torch

import kcompile

each_name = pytest.mark.parametrize("name", kcompile.__all__)


@each_name
def test_it_has_arguments_and_an_example(name):
    public = getattr(kcompile, name)
    assert re.search(r"^Example:$.*>>> ", inspect.cleandoc(public.__doc__), re.M | re.S)
    # The errors share one constructor, which their base describes.
    is_error = inspect.isclass(public) and issubclass(public, kcompile.KCompileError)
    described = kcompile.KCompileError if is_error else public
    text = inspect.cleandoc(described.__doc__)
    assert "\nArgs:\n" in text
    # `Rules` comes from `load` or `compile`, and lists the arguments of its queries.
    for argument in () if name == "Rules" else inspect.signature(described).parameters:
        assert re.search(rf"^    (\w+, )*\**{argument}(, \w+)*:", text, re.M), argument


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
