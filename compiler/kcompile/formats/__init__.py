"""Other tools' files: .sdd and .nnf circuits are read, and those and .cnf are written."""

from kcompile.formats.reading import read_circuit_file
from kcompile.formats.writing import write_foreign

__all__ = ["read_circuit_file", "write_foreign"]
