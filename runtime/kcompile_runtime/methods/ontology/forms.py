"""What a program keeps of an ontology beside its rules, as ordinary domains and facts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kcompile_runtime.errors import ArtifactError, InputError, did_you_mean, listing
from kcompile_runtime.ir.ontology_facts import LEFT_OUT, PREFIX
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Fact, Ints

TOP = "http://www.w3.org/2002/07/owl#Thing"
BOTTOM = "http://www.w3.org/2002/07/owl#Nothing"
ANONYMOUS = "_:"
"""Starts the name of a concept that stands for a class expression."""

FORMS = {
    "subclass": "cc",  # C ⊑ D
    "intersection": "ccc",  # C ⊓ D ⊑ E
    "exists_right": "crc",  # C ⊑ ∃r.D
    "exists_left": "rcc",  # ∃r.C ⊑ D
    "disjoint": "cc",  # C ⊓ D ⊑ ⊥
    "empty": "c",  # C ⊑ ⊥
    "instance": "cc",  # {a} ⊑ C
    "relation": "crc",  # {a} ⊑ ∃r.{b}
    "subrole": "rr",  # r ⊑ s
    "chain": "rrr",  # r ∘ s ⊑ t
    "range": "rc",  # every r-successor is in C
}
"""Each EL++ normal form's columns: c for a concept and r for a role."""

_DOMAINS = {"c": PREFIX + "concepts", "r": PREFIX + "roles"}


def nominal(individual: str) -> str:
    """The concept whose only member is the individual."""
    return f"{{{individual}}}"


def individual_of(concept: str) -> str:
    """The only member of a nominal."""
    return concept[1:-1]


def is_nominal(concept: str) -> bool:
    return concept.startswith("{")


def is_class(concept: str) -> bool:
    """Whether the concept is one of the ontology's named classes."""
    return not concept.startswith((ANONYMOUS, "{")) and concept not in (TOP, BOTTOM)


def short_name(name: str) -> str:
    """An IRI's last part. An OBO id stays whole."""
    return re.split(r"[#/]", name)[-1] or name if re.search(r"#|://", name) else name


class Names:
    """Finds a name that is given whole, or by its last part where only one name ends so."""

    def __init__(self, names: Iterable[str], kind: str) -> None:
        self._names = dict.fromkeys(names)
        self._kind = kind

    def find(self, name: str) -> str:
        if not isinstance(name, str):
            raise InputError(f"expected the name of a {self._kind}, not {name!r}")
        if name in self._names:
            return name
        matches = self._by_short_name.get(name, [])
        if len(matches) > 1:
            raise InputError(f"'{name}' could be {listing(matches)}", hint="give the whole IRI")
        if not matches:
            hint = did_you_mean(short_name(name), self._by_short_name)
            raise InputError(f"the ontology has no {self._kind} {name!r}", hint=hint)
        return matches[0]

    @cached_property
    def _by_short_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._names:
            found.setdefault(short_name(name), []).append(name)
        return found


@dataclass(frozen=True, eq=False)
class NormalForms:
    """An EL++ ontology. `rows[form]` has positions in `concepts` and `roles`, as `FORMS` says.

    Concept 0 is `TOP`. `BOTTOM` is no concept: the forms `disjoint` and `empty` stand for it.
    """

    concepts: tuple[str, ...]
    roles: tuple[str, ...]
    rows: dict[str, Ints]

    @classmethod
    def from_names(
        cls, axioms: Mapping[str, Iterable[Sequence[str]]], concepts: Iterable[str] = ()
    ) -> NormalForms:
        """Number the axioms' names, and any further `concepts`, in sorted order."""
        columns = {form: list(zip(*axioms.get(form, ()), strict=True)) for form in FORMS}
        names: dict[str, set[str]] = {"c": set(concepts), "r": set()}
        for form, kinds in FORMS.items():
            for kind, column in zip(kinds, columns[form], strict=False):
                names[kind].update(column)
        ordered = {"c": (TOP, *sorted(names["c"] - {TOP})), "r": tuple(sorted(names["r"]))}
        places = {kind: {name: at for at, name in enumerate(ordered[kind])} for kind in ordered}
        rows = {}
        for form, kinds in FORMS.items():
            pairs = zip(kinds, columns[form], strict=False)
            table = np.array([[places[kind][name] for name in column] for kind, column in pairs])
            rows[form] = np.unique(table.astype(np.int64).reshape(len(kinds), -1).T, axis=0)
        return cls(ordered["c"], ordered["r"], rows)

    @classmethod
    def of(cls, program: Program) -> NormalForms:
        if _DOMAINS["c"] not in program.domains:
            raise InputError(
                "these rules hold no ontology",
                hint="compile an .obo, .owl or .ttl file, or a rule file that includes one",
            )
        rows = {form: np.zeros((0, len(kinds)), np.int64) for form, kinds in FORMS.items()}
        for form, kinds in FORMS.items():
            if fact := program.facts.get(PREFIX + form):
                if [domain.name for domain in fact.domains] != [_DOMAINS[kind] for kind in kinds]:
                    raise ArtifactError(f"the fact '{fact.name}' has the wrong columns")
                rows[form] = fact.rows
        concepts, roles = (program.domains.get(name) for name in _DOMAINS.values())
        return cls(_labels(concepts), _labels(roles), rows)

    def facts(self) -> list[Fact]:
        """The forms that have axioms. The first fact lists the concepts, so that all are kept."""
        domains = {
            "c": Domain(_DOMAINS["c"], self.concepts),
            "r": Domain(_DOMAINS["r"], self.roles),
        }
        return [
            Fact(PREFIX + "top", (domains["c"],), np.zeros((1, 1), np.int64)),
            *(
                Fact(PREFIX + form, tuple(domains[kind] for kind in FORMS[form]), rows)
                for form, rows in self.rows.items()
                if len(rows)
            ),
        ]


def left_out_fact(counts: Mapping[str, int]) -> Fact:
    """The fact that `left_out` reads."""
    kinds = Domain(PREFIX + "axiom kinds", tuple(sorted(counts)))
    numbers = Domain(PREFIX + "axiom counts", range(max(counts.values()) + 1))
    rows = [(at, counts[kind]) for at, kind in enumerate(sorted(counts))]
    return Fact(LEFT_OUT, (kinds, numbers), np.array(rows, np.int64))


def _labels(domain: Domain | None) -> tuple[str, ...]:
    return tuple(map(str, domain.values or ())) if domain else ()
