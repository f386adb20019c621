"""OBO and OWL files as programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kcompile_runtime.files import FilePath

if TYPE_CHECKING:
    from kcompile_runtime.ir.program import Program

SUFFIXES = (".obo", ".owl", ".rdf", ".ttl", ".nt")


def read_ontology(
    path: FilePath,
    *,
    part_of: bool = False,
    keep: Sequence[str] | None = None,
    check: Callable[[], None] = lambda: None,
) -> Program:
    """A bool output for each class, the rules among them, and the EL++ normal forms.

    With `part_of`, a part implies its whole. With `keep`, only those classes are outputs, in that
    order, and the rules are what the ontology's rules entail about them. Every stage calls `check`
    often, which may raise to stop it.
    """
    from kcompile.frontend.ontology.axioms import Ontology
    from kcompile.frontend.ontology.obo import read_obo
    from kcompile.frontend.ontology.owl import read_owl
    from kcompile.frontend.ontology.translate import translate

    read = read_obo if Path(path).suffix.lower() == ".obo" else read_owl
    ontology = Ontology(str(path), check)
    read(ontology)
    return translate(ontology, part_of, keep)
