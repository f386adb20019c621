"""An ontology in any syntax of RDF or OWL as triples. Nothing but the named file is ever opened."""

from __future__ import annotations

import re
from collections.abc import Callable
from xml.etree import ElementTree
from xml.parsers.expat import ErrorString

from kcompile.axioms.owl_conversion import as_rdf_xml
from kcompile.readers.file_formats import format_suffix
from kcompile.readers.tables import clean_text, read_bytes, read_text
from kcompile_runtime.errors import LimitError, SourceError, Span, printable
from kcompile_runtime.extras import require

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
OWL = "http://www.w3.org/2002/07/owl#"
Triples = dict[str, dict[str, list[str]]]
"""Objects by subject and predicate. A blank node starts with `_:` and a literal with `"`."""

# Without a base in the file, its own address would put this machine's folders into the names.
_BASE = "kcompile:/"
_RDF_SYNTAXES = {
    **dict.fromkeys((".ttl", ".nt", ".n3"), "TURTLE"),
    ".trig": "TRIG",
    ".nq": "N_QUADS",
    ".jsonld": "JSON_LD",
}
_OPENING = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\r\n]*+)*+"
# Editors save every syntax under .owl, so the opening words decide, in this order.
# Turtle too has lines such as "Prefix : <…>" and "Ontology:Dog a owl:Class".
_SYNTAX_STARTS = {
    "ofn": re.compile(_OPENING + rb"(Prefix|Ontology)\s*\("),
    "omn": re.compile(_OPENING + rb"(Prefix:\s*[\w.-]*:|Ontology:\s)"),
    "TURTLE": re.compile(rb"(\xef\xbb\xbf)?\s*(#|@prefix|@base|(?i:prefix|base)\s|<\w+://)"),
    "JSON_LD": re.compile(_OPENING + rb'(\[\s*)?\{\s*"@'),
}
# RDF/XML lets these attributes go without their prefix.
_BARE_ATTRIBUTES = frozenset({"ID", "about", "resource", "parseType", "type"})


def read_triples(file: str, check: Callable[[], None]) -> Triples:
    oxigraph = require("pyoxigraph", "ontology")
    text, syntax_name = _as_rdf(file, check)
    syntax, is_xml = getattr(oxigraph.RdfFormat, syntax_name), syntax_name == "RDF_XML"

    def name(term: object) -> str:
        if isinstance(term, oxigraph.NamedNode):
            relative = str(term.value).removeprefix(_BASE)
            # No name may pass for a blank node, a literal or a nominal.
            return f"./{relative}" if relative.startswith(("_:", '"', "{")) else relative
        return str(term)

    triples: dict[str, dict[str, dict[str, None]]] = {}
    # Unless lenient, the parser refuses xml:lang="" and every odd link in an annotation.
    # In Turtle, the same checks are what finds a missing ">".
    try:
        quads = oxigraph.parse(text, syntax, base_iri=_BASE, lenient=is_xml)
        for subject, predicate, value, _ in quads:
            check()
            statements = triples.setdefault(name(subject), {})
            statements.setdefault(name(predicate), {})[name(value)] = None
    except SyntaxError as error:
        span = Span(file)
        if not is_xml and error.lineno:
            span = Span(file, error.lineno, error.offset or 0, text.split("\n")[error.lineno - 1])
        cause = re.sub(r"^Parser error (at|between) [^:]*: ", "", error.msg)
        raise SourceError(f"not valid {syntax.name}: {printable(cause)}", span) from None
    return {
        subject: {key: list(objects) for key, objects in at.items()}
        for subject, at in triples.items()
    }


def text_of(node: str) -> str:
    """A literal without its quotes, language or type. An IRI stays as it is."""
    return node[1 : node.rindex('"')] if node.startswith('"') else node


def _as_rdf(file: str, check: Callable[[], None]) -> tuple[str, str]:
    """The file's text in a syntax of RDF, and Oxigraph's name for that syntax."""
    content, suffix = read_bytes(file), format_suffix(file)
    found = (syntax for syntax, start in _SYNTAX_STARTS.items() if start.match(content))
    syntax = next(found, suffix[1:] if suffix in (".ofn", ".omn") else None)
    if syntax in ("ofn", "omn"):
        content = as_rdf_xml(read_text(file), syntax, file, check)
    elif syntax := _RDF_SYNTAXES.get(suffix, syntax):
        return read_text(file), syntax
    root = _parse_xml(content, file)
    if root.tag == f"{{{OWL}}}Ontology" and not any(RDF in name for name in root.attrib):
        root = _parse_xml(as_rdf_xml(_owl_xml_text(root, file), "owx", file, check), file)
    if not root.tag.startswith("{"):
        cause = f"this XML file is neither RDF/XML nor OWL/XML: its root is <{root.tag}>"
        raise SourceError(cause, Span(file))
    for element in root.iter():
        if element.keys():
            _mend_attributes(element)
    return _xml_text(root, file), "RDF_XML"


def _parse_xml(content: bytes, file: str) -> ElementTree.Element:
    """Resolves the encoding and the entities, which the RDF and OWL parsers do in part."""
    try:
        return ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        line, column = error.position
        line += content[: len(content) - len(content.lstrip())].count(b"\n")
        cause = f"not valid XML: {ErrorString(error.code)}"
        raise SourceError(cause, Span(file, line, column + 1)) from None
    except (LookupError, ValueError) as error:
        raise SourceError(f"not valid XML: {error}", Span(file, 1)) from None


def _owl_xml_text(root: ElementTree.Element, file: str) -> str:
    """The document with OWL as its default namespace, and with `xml:base` applied.

    Horned-OWL ignores the base, which could make two classes of one.
    """
    base = root.get("{http://www.w3.org/XML/1998/namespace}base", "")
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{OWL}}}")
        if "IRI" in element.attrib and element.tag != "Prefix":
            element.set("IRI", _absolute(element.attrib["IRI"], base))
        elif element.tag == "IRI" and element.text:
            element.text = _absolute(element.text.strip(), base)
    root.set("xmlns", OWL)
    return _xml_text(root, file)


def _absolute(iri: str, base: str) -> str:
    """Editors shorten an IRI by cutting the base off its front."""
    if re.match(r"[A-Za-z][\w+.-]*:", iri):
        return iri
    return (base.partition("#")[0] if iri.startswith("#") else base) + iri


def _xml_text(root: ElementTree.Element, file: str) -> str:
    try:
        return clean_text(ElementTree.tostring(root, "unicode"))
    except RecursionError:
        raise LimitError("the XML elements nest too deeply", Span(file)) from None


def _mend_attributes(element: ElementTree.Element) -> None:
    """Restate what the RDF parser would refuse."""
    attributes, rdf = element.attrib, f"{{{RDF}}}"
    for name in _BARE_ATTRIBUTES.intersection(attributes):
        attributes.setdefault(rdf + name, attributes.pop(name))
    # Published ontologies have ids such as "1.0", which are no XML names but make good IRIs.
    if rdf + "ID" in attributes and not re.fullmatch(r"[^\W\d][\w.-]*", attributes[rdf + "ID"]):
        attributes[rdf + "about"] = "#" + attributes.pop(rdf + "ID")
    if attributes.get(rdf + "parseType") == "Literal" and not len(element):
        del attributes[rdf + "parseType"]
