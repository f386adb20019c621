"""Fuzz the parser and the checker: `python -m tests.fuzz.fuzz_rules CORPUS [libFuzzer flags]`.

Needs atheris. Any text must give a valid program or a KCompileError.
"""

import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kcompile", "kcompile_runtime"]):
    from kcompile.frontend.program import parse_program
    from kcompile_runtime.errors import KCompileError
    from kcompile_runtime.ir.compiled import Compiled
    from kcompile_runtime.ir.verify import verify

from tests.compiler.frontend import test_errors as samples

LEAVES_THE_FOLDER = re.compile(r"""["'][/\\]|\.\.[/\\]""")
FILES = {
    "l.txt": "O\nB\n",
    "p.csv": "child,parent\nO,B\n",
    "c.cnf": "p cnf 2 1\n1 -2 0\n",
    "o.obo": "[Term]\nid: O\nis_a: B\n\n[Term]\nid: B\n",
    "k.kr": "const K = 2 output k[K]: bool",
}
WITH_FILES = """domain L from "l.txt" fact p(L, M) from "p.csv" with header output y[L]: bool
include "c.cnf" over y include "o.obo" over y with part_of include "k.kr"
rule r weight 1.5: forall (a, b) in p where a != b: y[a] -> k[K - 1]"""


def seeds():
    yield from (WITH_FILES, 'include "o.obo" rule: O xor term[B]')
    for marked, _, _ in samples.MISTAKES:
        yield samples.DECLARATIONS + marked.replace("§", "")
    for at, form in enumerate(samples.FORMS):
        for atoms in (
            samples.ATOMS[at % 17 :] + samples.ATOMS,
            ["Tag", "cat", "dog"],
            "xij",
            "2n1",
        ):
            statement = samples.STATEMENTS[at % 5 if atoms == "2n1" else 0]
            yield samples.DECLARATIONS + samples.MORE + statement.format(form.format(*atoms))


def try_one(data, folder):
    text = data.decode("utf-8", "ignore")
    if LEAVES_THE_FOLDER.search(text):
        return
    try:
        program = parse_program(text, folder=folder)
    except KCompileError as error:
        str(error)
    else:
        verify(Compiled(program))


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_text(seed)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in FILES.items():
            Path(folder, name).write_text(content)
        words = re.findall(r"[ -~]+", " ".join(samples.FORMS).replace(" ", "\n"))
        words += re.findall(r"[a-z_]{2,}", samples.MORE + WITH_FILES)
        tokens = {word.replace("{}", "").replace('"', "") for word in words} - {""}
        dictionary = Path(folder, "words")
        dictionary.write_text("".join(f'" {token} "\n' for token in sorted(tokens)))
        atheris.Setup([*sys.argv, f"-dict={dictionary}"], lambda data: try_one(data, folder))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
