"""Small knowledge graphs for the tests."""

from hypothesis import strategies as st

import kcompile

ENTITIES, RELATIONS = 6, 2
nodes = st.integers(0, ENTITIES - 1)
# Self-loops, parallel edges, entities with no neighbours and the empty graph all occur.
triple_lists = st.lists(
    st.tuples(nodes, st.integers(0, RELATIONS - 1), nodes), unique=True, max_size=12
)
padded_nodes = nodes | st.just(-100)


def padded_rows(count, length, values=padded_nodes):
    row = st.lists(values, min_size=length, max_size=length)
    return st.lists(row, min_size=count, max_size=count)


def rules_of(triples):
    tuples = ", ".join(f"(e{head}, r{relation}, e{tail})" for head, relation, tail in triples)
    return kcompile.compile_text(f"""
        domain Entity = {{{", ".join(f"e{node}" for node in range(ENTITIES))}}}
        domain Relation = {{r0, r1}}
        fact triple(Entity, Relation, Entity) = {{{tuples}}}
    """)
