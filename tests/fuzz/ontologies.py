"""Fuzzes the ontology readers. The first byte chooses the format and `part_of`."""

from tests.fuzz.harness import fuzz, instrumented

with instrumented():
    from kcompile.axioms import obo, owl, translate  # noqa: F401
    from kcompile.axioms.read_ontology import read_ontology

from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.verify import verify
from tests.compiler.axioms.generated import HEADER
from tests.compiler.axioms.test_files import OBO, XML

TURTLE = (
    HEADER
    + """:A owl:equivalentClass [ owl:unionOf ( :B [ owl:complementOf :C ] ) ] .
:B rdfs:subClassOf [ owl:onProperty :r ; owl:someValuesFrom :D ] ; owl:disjointWith :E .
:r owl:propertyChainAxiom ( :r :s ) . :x a :B ; :r :y ."""
)
ESCAPES = '[Term]\nid: X\\W6\nis_a: X:\\\n1 {gci_relation="r", gci_filler="X:2", a="}"} ! b\n'
SEEDS = {
    ".obo": OBO + ESCAPES,
    ".ttl": TURTLE,
    ".owl": XML.format(encoding="utf-8", entities="", body='<rdfs:subClassOf resource="../a b"/>'),
}


def read(folder, data):
    if data:
        path = folder / f"a{list(SEEDS)[data[0] % len(SEEDS)]}"
        path.write_bytes(data[1:])
        verify(Compiled(read_ontology(path, part_of=data[0] > 127)))


if __name__ == "__main__":
    fuzz(read, [bytes([at]) + seed.encode() for at, seed in enumerate(SEEDS.values())])
