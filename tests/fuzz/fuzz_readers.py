"""Fuzz the DIMACS, table and list readers: `python -m tests.fuzz.fuzz_readers CORPUS [flags]`.

Needs atheris. The first byte chooses the reader, and the rest is the file.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kcompile", "kcompile_runtime"]):
    from kcompile.frontend.program import parse_program, read_program
    from kcompile.frontend.tables import read_table
    from kcompile_runtime.errors import KCompileError
    from kcompile_runtime.ir.compiled import Compiled
    from kcompile_runtime.ir.verify import verify

DIMACS = "c a comment\np cnf 4 3\n1 -2 0\n3\n4 0 c more\n-1 -1 0\n%\n0\n"
TABLE = 'Title,\nchild,parent\ndog,animal\n\n"a, ""b""",dog\n'
USES = [
    ('output y[2, 2]: bool include "data.cnf" over y', DIMACS),
    ('domain L = {dog, animal, \'a, "b"\'} fact f(L, L) from "data.cnf"', TABLE),
    ('fact f(E, R, E) from "data.cnf"', 'head\trelation\ttail\na\tr\t"b"\n1\tr\t2\n'),
    ('fact f(0..9, {5, 7}) from "data.cnf"', "sep=;\nu;v\n0;5\n1.0;07\n"),
    ('fact f(E) from "data.cnf" with header', "name,\n1,\n2,\n"),
    ('domain D from "data.cnf" output y: D', '\ufeffdog\r\n"é"\r\n01\r\n'),
]


def read(choice, path):
    if choice < len(USES):
        verify(Compiled(parse_program(USES[choice][0], folder=path.parent)))
    elif choice == len(USES):
        verify(Compiled(read_program(path)))
    elif len({len(row) for row in read_table(path).rows}) > 1:
        raise AssertionError("the rows differ in width")


def try_one(data, path):
    if data:
        path.write_bytes(data[1:])
        try:
            read(data[0] % (len(USES) + 2), path)
        except KCompileError as error:
            str(error)


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for choice, sample in enumerate([*(sample for _, sample in USES), DIMACS, TABLE]):
        (corpus / f"seed-{choice}").write_bytes(bytes([choice]) + sample.encode())
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: try_one(data, Path(folder, "data.cnf")))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
