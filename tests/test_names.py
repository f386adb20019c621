"""A name finds one module, and one class, in the whole project."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = sorted([*ROOT.glob("compiler/kcompile/**/*.py"), *ROOT.glob("runtime/*/**/*.py")])


def shared(names_and_files):
    homes = defaultdict(set)
    for name, file in names_and_files:
        homes[name.lstrip("_")].add(str(file.relative_to(ROOT)))
    assert homes
    return {name: sorted(files) for name, files in homes.items() if len(files) > 1}


def test_no_two_modules_share_a_name():
    names = [file.parent.name if file.stem == "__init__" else file.stem for file in SOURCES]
    assert shared(zip(names, SOURCES, strict=True)) == {}


def test_no_two_classes_share_a_name():
    classes = [
        (node.name, file)
        for file in SOURCES
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ClassDef)
    ]
    assert shared(classes) == {}
