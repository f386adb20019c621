"""Compiling a rule file whose facts an example has just prepared."""

from __future__ import annotations

import csv
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import kcompile


def compile_facts(
    source: Path,
    folder: Path,
    constants: Mapping[str, int] | None = None,
    **tables: Iterable[Sequence[object]],
) -> kcompile.Rules:
    """Write each table to `folder` as NAME.tsv, and compile a copy of `source` beside them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with (folder / f"{name}.tsv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t").writerows(rows)
    return kcompile.compile(shutil.copyfile(source, folder / source.name), constants=constants)
