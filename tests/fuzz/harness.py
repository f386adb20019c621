"""What the fuzzers share. Run one as `python -m tests.fuzz.NAME CORPUS -max_total_time=600`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

from kcompile_runtime.errors import KCompileError


def instrumented():
    """Modules that are first imported inside this context guide the fuzzer."""
    return atheris.instrument_imports(include=["kcompile", "kcompile_runtime"])


def fuzz(attempt, seeds=(), **options):
    """Call `attempt(scratch folder, bytes)` until it raises anything but a `KCompileError`."""
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def try_one(data):
        try:
            attempt(Path(folder), data)
        except KCompileError as error:
            str(error)

    with TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, try_one, **options)
        atheris.Fuzz()
