import subprocess
import sys

import pytest
import torch

import kcompile
from tests.runtime.methods.knowledge.graphs import rules_of

LIKES = """
domain Person = {ann, bo}
domain Thing = {tea, bo, jam}
fact likes(Person, Thing) = {(bo, jam), (ann, tea)}
fact tall(Person) = {(ann)}
"""


def test_a_triples_file_survives_saving_as_a_graph(tmp_path):
    triples = [("Zoë", "knows", "Al, Jr."), ("Al, Jr.", "born in", "1971"), ("Zoë", "knows", "Zoë")]
    (tmp_path / "kb.tsv").write_text("".join("\t".join(it) + "\n" for it in triples), "utf-8")
    (tmp_path / "kb.kr").write_text('fact triple(Entity, Relation, Entity) from "kb.tsv"')
    kcompile.compile(tmp_path / "kb.kr").save(tmp_path / "kb.pt")

    data = kcompile.load(tmp_path / "kb.pt").graph("triple")
    names = kcompile.FactGraph(tmp_path / "kb.pt", "triple")
    assert data.validate() and data.num_nodes == 3
    edges = zip(*data.edge_index.tolist(), data.edge_type.tolist(), strict=True)
    found = [(names.entities[h], names.relations[r], names.entities[t]) for h, t, r in edges]
    assert found == triples


def test_two_domains_get_separate_nodes():
    rules = kcompile.compile_text(LIKES)
    assert rules.graph("likes").edge_index.tolist() == [[1, 0], [4, 2]]
    graph = kcompile.FactGraph(rules, "likes")
    assert graph.nodes([["jam", "ann"], [], ["tea"]]).tolist() == [[4, 0], [-100, -100], [2, -100]]
    with pytest.raises(kcompile.InputError, match="both domains"):
        graph.nodes([["bo"]])


def test_integer_entities_are_looked_up_by_value():
    rules = kcompile.compile_text("domain Id = 5..7\nfact next(Id, Id) = {(5, 7)}")
    assert kcompile.FactGraph(rules, "next").nodes([[7, 5]]).tolist() == [[2, 0]]


def test_editing_the_graph_leaves_the_rules_alone():
    rules = rules_of([(0, 1, 2)])
    data = rules.graph("triple")
    data.edge_index.zero_()
    data.edge_type.zero_()
    assert rules.program.facts["triple"].rows.tolist() == [[0, 1, 2]]


def test_errors_name_the_cause():
    rules = kcompile.compile_text(LIKES)
    with pytest.raises(kcompile.InputError, match="did you mean 'likes'"):
        rules.graph("like")
    with pytest.raises(kcompile.InputError, match=r"'tall' is over \(Person\)"):
        rules.graph("tall")
    graph = kcompile.FactGraph(rules, "likes")
    with pytest.raises(kcompile.InputError, match="no entity 'anne'\nhint: did you mean 'ann'"):
        graph.nodes([["anne"]])
    with pytest.raises(kcompile.InputError, match="a list of entities for each input"):
        graph.nodes(["ann"])
    for wrong in (torch.tensor([5]), torch.tensor([-1]), torch.tensor([1.0]), ["ann"]):
        with pytest.raises(kcompile.InputError, match="entities of 'likes'"):
            graph._read_nodes(wrong, "topics")


def test_only_graph_networks_import_torch_geometric():
    code = (
        "import sys, kcompile as k; k.LaplacianLoss, k.PreferenceLoss, k.GatedFusion, k.FactGraph; "
        "sys.exit('torch_geometric' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_graphs_need_no_torchscript():
    code = f"""
import torch, kcompile
vars(torch.jit).pop("script", None)
assert kcompile.compile_text({LIKES!r}).graph("likes").num_edges == 2
assert not hasattr(torch.jit, "script")
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
