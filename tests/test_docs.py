"""The manual is true: its snippets run, its links work, and it has every public name."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import kcompile
from kcompile.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda it: str(it.relative_to(ROOT)))


@each_page
def test_snippets_run(page, tmp_path, monkeypatch):
    """A block that opens with `# name.kr` is that file. Commands that compile one run too."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "kr" and (name := re.match(r"# (\S+\.kr)\n", code)):
            Path(name[1]).write_text(code)
            assert kcompile.compile(name[1]).program.variables or "fact" in code
        elif language == "sh":
            for line in re.findall(r"^kcompile (\S+\.kr .*)", code, re.M):
                arguments = shlex.split(line, comments=True)
                if Path(arguments[0]).exists():
                    assert main(arguments) == 0


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
            assert anchor in slugs


def test_every_public_name_is_typed_and_documented():
    manual = "".join(page.read_text() for page in PAGES)
    source = Path(kcompile.__file__).read_text()
    for name in kcompile.__all__:
        assert getattr(kcompile, name).__doc__, name
        assert f"{name} as {name}" in source and re.search(rf"\b{name}\b", manual), name
