"""Reading OBO 1.2 and 1.4, with the meaning that the format's mapping to OWL gives it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from kcompile.axioms.axiom_types import Constructor, Ontology
from kcompile.readers.tables import read_text
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.methods.ontology.forms import BOTTOM, TOP, is_class, nominal

# The tags that bear on logic, and how many names each takes. The rest are never parsed.
_NAMES = {
    **dict.fromkeys(("id", "alt_id", "replaced_by", "instance_of", "is_a", "union_of"), (1,)),
    **dict.fromkeys(("equivalent_to", "disjoint_from", "domain", "range"), (1,)),
    **dict.fromkeys(("inverse_of", "transitive_over", "disjoint_over"), (1,)),
    **dict.fromkeys(("relationship", "holds_over_chain", "equivalent_to_chain"), (2,)),
    "intersection_of": (1, 2),
}
_EXPECTED = {(1,): "one id", (2,): "two ids", (1, 2): "a term, or a relation and a term"}
_ROLE_FLAGS = (
    *("is_transitive", "is_symmetric", "is_asymmetric", "is_anti_symmetric", "is_reflexive"),
    *("is_functional", "is_inverse_functional"),
)
_FLAGS = frozenset({"is_obsolete", "is_metadata_tag", "is_class_level", *_ROLE_FLAGS})
_SPELLINGS = {tag.replace("_", gap): tag for tag in (*_NAMES, *_FLAGS) for gap in ("", "-", "_")}
# Relations that the format itself defines. As in "relationship: is_a X", each means its tag.
_BUILT_IN_RELATIONS = {
    **dict.fromkeys(("isa", "subclassof", "subpropertyof"), "is_a"),
    **dict.fromkeys(("disjointfrom", "disjointwith"), "disjoint_from"),
    **dict.fromkeys(("equivalentto", "equivalentclass"), "equivalent_to"),
    "instanceof": "instance_of",
    "unionof": "union_of",
    "inverseof": "inverse_of",
}
_RELATION_NOISE = re.compile(r"^(obo_rel|obo|rdfs|owl):|[-_ ]")
_BUILT_IN = {"owl:Thing": TOP, "owl:Nothing": BOTTOM}
# OBO 1.2 reserves these for domains and ranges. They are no terms.
_RESERVED = re.compile(r"xsd:\w+|OBO:(TYPE|TERM|TERM_OR_TYPE|INSTANCE)")
_UNREAD_HEADERS = {
    **dict.fromkeys(("import", "typeref"), "import"),
    "owl-axioms": "owl-axioms line",
    "treat-xrefs": "treat-xrefs line",
}
_STANZA = re.compile(r"\[\s*(\w+)\s*\]\s*(!.*)?")
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
# A value, then perhaps qualifiers in braces, then perhaps a comment.
_VALUE = re.compile(rf"((?:[^\\!{{]+|\\.)*+)(?:\{{((?:{_QUOTED}|[^\\}}]|\\.)*+)\}})?\s*(?:!.*)?")
_QUALIFIER = re.compile(rf"\b(\w+)\s*=\s*({_QUOTED}|(?:\\.|[^\s,])+)")
_CONTINUED = re.compile(r'(?:"(?:[^"\\]|\\.)*+"?|[^\\!]|\\.)*+\\')
_ESCAPES = {"n": "\n", "t": "\t", "W": " "}


class _TagValue(NamedTuple):
    tag: str
    names: list[str]
    qualifiers: dict[str, str]
    line: int


_Frames = dict[str, list[_TagValue]]


def read_obo(ontology: Ontology) -> None:
    """Add the axioms of the ontology's file."""
    frames: dict[str, _Frames] = {"term": {}, "typedef": {}, "instance": {}}
    for kind, line, clauses in _stanzas(ontology):
        ontology.check()
        if kind not in frames:
            ontology.left_out["unknown stanza"] += kind != "header"
            continue
        ids = [clause for clause in clauses if clause.tag == "id"]
        if len(ids) != 1:
            raise SourceError(
                "a stanza has exactly one 'id:' line",
                Span(ontology.file, ids[1].line if ids else line),
                "start each term with a [Term] line",
            )
        # Stanzas with the same id describe one entity.
        frames[kind].setdefault(ids[0].names[0], []).extend(clauses)
    reader = _OboReader(ontology, frames["typedef"])
    reader.read_terms(frames["term"])
    for role, clauses in frames["typedef"].items():
        reader.read_role(role, clauses)
    for individual, clauses in frames["instance"].items():
        reader.read_individual(nominal(individual), clauses)


def _stanzas(ontology: Ontology) -> Iterator[tuple[str, int, list[_TagValue]]]:
    """Each stanza's kind, first line and logical clauses. A flag that is false is no clause."""
    kind, start = "header", 1
    clauses: list[_TagValue] = []

    def fault(cause: str) -> SourceError:
        return SourceError(cause, Span(ontology.file, number, 1, text))

    for number, text in _lines(read_text(ontology.file)):
        tag, colon, rest = text.partition(":")
        tag = tag.rstrip().lower()
        tag = _SPELLINGS.get(tag, tag)
        if colon and (tag in _NAMES or tag in _FLAGS):
            if kind == "header":
                raise fault(f"'{tag}:' must follow a line such as [Term]")
            parsed = _VALUE.fullmatch(rest)
            names = _words(parsed[1]) if parsed else []
            if tag in _FLAGS and [flag.lower() for flag in names] not in (["true"], ["false"]):
                raise fault(f"'{tag}:' takes true or false")
            if not parsed or (tag in _NAMES and len(names) not in _NAMES[tag]):
                raise fault(f"'{tag}:' takes {_EXPECTED[_NAMES[tag]]}")
            if tag in _NAMES or names[0].lower() == "true":
                found = _QUALIFIER.findall(parsed[2] or "")
                qualifiers = {key: _unescaped(value.strip('"')) for key, value in found}
                clauses.append(
                    _without_built_in_relation(_TagValue(tag, names, qualifiers, number))
                )
        elif header := _STANZA.fullmatch(text):
            yield kind, start, clauses
            kind, start, clauses = header[1].lower(), number, []
        elif not colon or " " in tag:
            raise fault("expected 'tag: value', or a line such as [Term]")
        elif unread := _UNREAD_HEADERS.get(tag.partition("-as-")[0]):
            ontology.left_out[unread] += 1
        elif kind == "typedef" and tag in ("xref", "name") and (parsed := _VALUE.match(rest)):
            # A description may follow a cross-reference.
            words = _words(parsed[1])[: 1 if tag == "xref" else None]
            clauses.append(_TagValue("alias", [" ".join(words)], {}, number))
    yield kind, start, clauses


def _without_built_in_relation(clause: _TagValue) -> _TagValue:
    if clause.tag in ("relationship", "intersection_of") and len(clause.names) == 2:
        meant = _BUILT_IN_RELATIONS.get(_RELATION_NOISE.sub("", clause.names[0].lower()))
        if meant and clause.tag == "relationship":
            return clause._replace(tag=meant, names=clause.names[1:])
        if meant == "is_a":
            return clause._replace(names=clause.names[1:])
    return clause


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments. A final backslash joins the next line on."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        first = number - len(parts)
        # A comment is never continued, but a text that began above may hold a "!".
        if line.endswith("\\") and _CONTINUED.fullmatch(line.replace("!", "") if parts else line):
            parts.append(line[:-1])
            continue
        if parts:
            line, parts = "".join([*parts, line]), []
        if (line := line.strip()) and line[0] != "!":
            yield first, line


def _words(value: str) -> list[str]:
    if "\\" not in value:
        return value.split()
    return list(map(_unescaped, re.findall(r"(?:\\.|\S)+", value)))


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text)


def _has(clauses: list[_TagValue], tag: str) -> bool:
    return any(clause.tag == tag for clause in clauses)


class _OboReader:
    def __init__(self, ontology: Ontology, roles: _Frames) -> None:
        self.ontology = ontology
        self.annotations = {role for role in roles if _has(roles[role], "is_metadata_tag")}
        self.class_level = {role for role in roles if _has(roles[role], "is_class_level")}

    def read_terms(self, terms: _Frames) -> None:
        ontology = self.ontology
        for term, clauses in terms.items():
            for clause in clauses:
                if clause.tag == "alt_id" and clause.names[0] not in terms:
                    ontology.aliases[clause.names[0]] = term
        for term, clauses in terms.items():
            ontology.check()
            if _has(clauses, "is_obsolete"):
                successors = (clause.names[0] for clause in clauses if clause.tag == "replaced_by")
                ontology.retired[term] = next(successors, None)
                continue
            self._read_term(self._class(term), clauses)

    def _read_term(self, term: str, clauses: list[_TagValue]) -> None:
        ontology = self.ontology
        for clause in clauses:
            tag, line = clause.tag, clause.line
            if tag not in ("is_a", "relationship", "equivalent_to", "disjoint_from"):
                continue
            if tag == "relationship" and clause.names[0] in self.annotations:
                continue
            left, right = self._subject(term, clause.qualifiers), self._concept(clause)
            if clause.qualifiers.get("not_necessary") == "true":
                ontology.left_out["relationship that is not necessary"] += 1
            elif tag == "equivalent_to":
                ontology.equate(left, right, line)
            elif tag == "disjoint_from":
                ontology.separate([left, right], line)
            else:
                ontology.include(left, right, line)
        for tag, join in (("intersection_of", ontology.both), ("union_of", ontology.either)):
            stated = [clause for clause in clauses if clause.tag == tag]
            if not stated:
                continue
            qualifiers = {
                key: qualifier for clause in stated for key, qualifier in clause.qualifiers.items()
            }
            whole, parts = self._subject(term, qualifiers), set(map(self._concept, stated))
            if len(parts) > 1:
                ontology.equate(whole, join(parts), stated[0].line)
            else:
                # A lone part is what a subset kept of a definition, so only one direction is sure.
                left, right = (*parts, whole) if tag == "union_of" else (whole, *parts)
                ontology.include(left, right, stated[0].line)

    def _subject(self, term: str, qualifiers: dict[str, str]) -> str:
        """The term, or those of its members that have the relationship that the qualifiers name."""
        role, filler = qualifiers.get("gci_relation"), qualifiers.get("gci_filler")
        if role and filler:
            return self.ontology.both([term, self.ontology.some(role, self._class(filler))])
        return term

    def read_role(self, role: str, clauses: list[_TagValue]) -> None:
        ontology = self.ontology
        if role in self.annotations:
            return
        for tag, names, _, line in clauses:
            if tag == "alias":
                ontology.role_aliases.setdefault(role, []).extend(names)
            elif tag in ("is_a", "intersection_of", "union_of", "equivalent_to") and not names[1:]:
                if tag != "union_of":
                    ontology.add_role_axiom([role], names[0])
                if tag in ("union_of", "equivalent_to"):
                    ontology.add_role_axiom(names, role)
            elif tag in ("holds_over_chain", "equivalent_to_chain"):
                ontology.add_role_axiom(names, role)
            elif tag in ("is_transitive", "transitive_over"):
                ontology.add_role_axiom([role, role if tag in _FLAGS else names[0]], role)
            elif tag in ("domain", "range") and _RESERVED.fullmatch(names[0]):
                ontology.left_out["property axiom"] += 1
            elif tag == "domain":
                ontology.include(ontology.some(role, TOP), self._class(names[0]), line)
            elif tag == "range":
                ontology.add_range(role, self._class(names[0]))
            elif tag not in ("id", "alt_id", "replaced_by", "is_obsolete", "is_class_level"):
                ontology.left_out["property axiom"] += 1

    def read_individual(self, individual: str, clauses: list[_TagValue]) -> None:
        for tag, names, _, line in clauses:
            if tag == "instance_of":
                self.ontology.include(individual, self._class(names[0]), line)
            elif tag == "relationship" and names[0] not in self.annotations:
                related = self.ontology.some(names[0], nominal(names[1]))
                self.ontology.include(individual, related, line)

    def _class(self, name: str) -> str:
        name = _BUILT_IN.get(name) or self.ontology.aliases.get(name, name)
        if is_class(name):
            self.ontology.classes.add(name)
        elif name not in (TOP, BOTTOM):
            raise SourceError(f"'{name}' cannot be a term's id", Span(self.ontology.file))
        return name

    def _concept(self, clause: _TagValue) -> str:
        if len(clause.names) == 1:
            return self._class(clause.names[0])
        ontology, qualifiers, (role, target) = self.ontology, clause.qualifiers, clause.names
        bounds = sorted(f"{k}={v}" for k, v in qualifiers.items() if k.endswith("ardinality"))
        universal = qualifiers.get("all_only") == "true"
        if role in self.class_level and not (bounds or universal):
            return ontology.some(role, nominal(target))
        filler = self._class(target)
        if bounds:
            return ontology.build(Constructor.CARDINALITY, [filler], " ".join([role, *bounds]))
        if not universal:
            return ontology.some(role, filler)
        only = ontology.build(Constructor.ALL, [filler], role)
        some = ontology.some(role, filler) if qualifiers.get("all_some") == "true" else TOP
        return ontology.both([only, some])
