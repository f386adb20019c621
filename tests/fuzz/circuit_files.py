"""Coverage-guided fuzzing of the .sdd, .vtree and .nnf readers. It needs atheris.

    python -m tests.fuzz.circuit_files CORPUS_FOLDER -max_total_time=600

An input is a file's text, and then optionally "|" and a vtree's. A reader may raise only
`KCompileError`, and what it accepts must count its own models correctly.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["kcompile"]):
    from kcompile.budget import Budget
    from kcompile.formats import lines, read_circuit_file

from kcompile_runtime.errors import KCompileError
from kcompile_runtime.ir.verify import verify
from tests.compiler.formats.test_reading import C2D, D4, SDD, VTREE, XOR_OR_AND, models

# A million free variables are legal, and would take most of the time.
lines.MAX_VARIABLES = 1000


def read(folder, data):
    text, _, vtree = data.partition(b"|")
    path = folder / ("a.sdd" if b"sdd" in text else "a.nnf")
    path.write_bytes(text)
    if vtree:
        path.with_suffix(".vtree").write_bytes(vtree)
    else:
        path.with_suffix(".vtree").unlink(missing_ok=True)
    try:
        compiled = read_circuit_file(path, Budget())
    except KCompileError as error:
        str(error)
        return
    verify(compiled)
    [circuit] = compiled.circuits
    if len(circuit.sizes) <= 6:
        assert circuit.model_count() == len(models(circuit))


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate([SDD, C2D, D4, XOR_OR_AND, f"{SDD}|{VTREE}", f"{D4}|{VTREE}"]):
        (corpus / f"seed-{number}").write_text(seed)
    with TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: read(Path(folder), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
