"""OWL/XML, functional and Manchester syntax as RDF/XML, which Horned-OWL writes for us."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from subprocess import PIPE
from tempfile import TemporaryFile

from kcompile.axioms import conversion_worker
from kcompile_runtime.errors import LimitError, SourceError, Span, printable
from kcompile_runtime.extras import require

_NAMES = {"owx": "OWL/XML", "ofn": "OWL functional syntax", "omn": "OWL Manchester syntax"}
# OWL predeclares these, and Horned-OWL does not.
_STANDARD_PREFIXES = {
    "owl": "http://www.w3.org/2002/07/owl#",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "rdfs": "http://www.w3.org/2000/01/rdf-schema#",
    "xsd": "http://www.w3.org/2001/XMLSchema#",
}
_PREFIX_FORMS = {"ofn": "Prefix({}:=<{}>) ", "omn": "Prefix: {}: <{}> "}
_SECONDS_BETWEEN_CHECKS = 0.05


def as_rdf_xml(text: str, syntax: str, file: str, check: Callable[[], None]) -> bytes:
    """`syntax` is "owx", "ofn" or "omn". No import is followed."""
    require("pyhornedowl", "ontology")
    form = _PREFIX_FORMS.get(syntax, "")
    prefixes = "".join(form.format(*prefix) for prefix in _STANDARD_PREFIXES.items())
    source = (prefixes + text).encode()
    with TemporaryFile() as given:
        given.write(source)
        given.seek(0)
        command = [sys.executable, "-P", conversion_worker.__file__, syntax]
        with subprocess.Popen(command, stdin=given, stdout=PIPE, stderr=PIPE) as process:
            try:
                converted, complaint = _wait_for(process, check)
            finally:
                process.kill()
    if process.returncode == 1:
        raise _syntax_error(complaint.decode(errors="replace"), source, text, syntax, file)
    if process.returncode:
        cause = f"the parser of {_NAMES[syntax]} ran out of memory, or the file nests too deeply"
        raise LimitError(cause, Span(file))
    return converted


def _wait_for(process: subprocess.Popen[bytes], check: Callable[[], None]) -> tuple[bytes, bytes]:
    while True:
        check()
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=_SECONDS_BETWEEN_CHECKS)


def _syntax_error(complaint: str, source: bytes, text: str, syntax: str, file: str) -> SourceError:
    """The library's message is a dump of its error's fields."""
    span, cause = Span(file), f"not valid {_NAMES[syntax]}"
    # OWL/XML arrives rewritten, so its places are not the file's.
    if syntax != "owx" and (place := re.search(r"Byte(?:Position|Span)\((\d+)", complaint)):
        line = source.count(b"\n", 0, int(place[1]))
        span = Span(file, line + 1, 0, text.split("\n")[line])
    if expected := re.search(r"positives: \[(.+?)\]", complaint):
        cause += f": expected {expected[1].replace(', ', ' or ')}"
    elif reason := re.search(r'Error\("(.*)"', complaint) or re.search(r"(.+)\s*$", complaint):
        cause += f": {printable(reason[1][:200])}"
    return SourceError(cause, span)
