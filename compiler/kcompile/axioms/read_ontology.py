"""OBO and OWL files as programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kcompile.readers.file_formats import format_suffix
from kcompile.support.read_log import ReadLog
from kcompile_runtime.storage.atomic_write import FilePath

if TYPE_CHECKING:
    from kcompile_runtime.ir.program import Program


def read_ontology(
    path: FilePath,
    *,
    part_of: bool = False,
    keep: Sequence[str] | None = None,
    log: ReadLog | None = None,
) -> Program:
    """A bool output for each class, the rules among them, and the EL++ normal forms.

    With `part_of`, a part implies its whole. With `keep`, only those classes are outputs, in that
    order, and the rules are what the ontology's rules entail about them. Every stage calls
    `log.check` often, which may raise to stop it.
    """
    from kcompile.axioms.axiom_types import Ontology
    from kcompile.axioms.obo import read_obo
    from kcompile.axioms.owl import read_owl
    from kcompile.axioms.translate import translate

    read = read_obo if format_suffix(path) == ".obo" else read_owl
    log = log or ReadLog()
    ontology = Ontology(str(path), log.check)
    read(ontology)
    return translate(ontology, part_of, keep, log)
