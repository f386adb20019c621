"""Time reading ontologies, and each method at its example's size and at ten times that.

python -m benchmarks.ontologies [read] [boxes] [head] [patterns] [expansion]
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import networkx as nx
import torch

import kcompile
from benchmarks.timing import duration, print_header, print_row, race, with_gradient
from kcompile.semantics.read_program import read_program


def write_obo(path: Path, terms: int, relations: bool = True) -> Path:
    """Terms with about as much text, and as many parents, parts and definitions, as GO's."""
    generator, stanzas = random.Random(0), []
    for term in range(terms):
        lines = ["[Term]", f"id: T:{term:07}", f"name: term number {term}", "namespace: process"]
        lines.append(f'def: "{"A sentence of the definition. " * 6}" [GOC:abc, PMID:{term}]')
        lines += [f'synonym: "another name {k} of {term}" EXACT []' for k in range(3)]
        genus, other, whole = (f"T:{generator.randint(term // 8, term // 3):07}" for _ in range(3))
        if term:
            lines.append(f"is_a: {genus} ! a parent")
        if term and relations:
            lines += [f"is_a: {other} ! a parent"] * (generator.random() < 0.5)
            if generator.random() < 0.2:
                lines += [f"intersection_of: {genus}", f"intersection_of: part_of {whole}"]
                lines.append(f"relationship: part_of {whole} ! a whole")
        stanzas.append("\n".join(lines))
    stanzas.append("[Typedef]\nid: part_of\nis_transitive: true\n")
    path.write_text("\n\n".join(stanzas), encoding="utf-8")
    return path


def once(call: Callable[..., object], *arguments: object, **keywords: object) -> str:
    start = time.perf_counter()
    call(*arguments, **keywords)
    return duration(time.perf_counter() - start)


def read(folder: Path) -> None:
    print_header("OBO terms", "size", "read", "read and keep 500")
    read_program(write_obo(folder / "o.obo", 10))
    for terms in (5_000, 50_000):
        path = write_obo(folder / "o.obo", terms)
        keep = [f"T:{term:07}" for term in random.Random(1).sample(range(terms), 500)]
        size = f"{path.stat().st_size / 1e6:.1f} MB"
        print_row(f"{terms:,}", size, once(read_program, path), once(read_program, path, keep=keep))


def boxes(folder: Path) -> None:
    print_header("BoxEmbedding: classes", "training step", "scores of 100 classes against all")
    for terms in (2_750, 27_500):
        rules = kcompile.compile(write_obo(folder / "o.obo", terms), circuit=False)
        model = kcompile.BoxEmbedding(rules, dimensions=16)
        step = race({"fit": lambda model=model: model.fit(10)}, rounds=1)["fit"] / 10
        with torch.no_grad():
            print_row(f"{terms:,}", duration(step), once(model.subsumption, model.classes[:100]))


def head(folder: Path) -> None:
    print_header("HyperbolicHead: labels", "set-up", "step with penalty", "linear head's step")
    for terms in (460, 4_600):
        rules = kcompile.compile(write_obo(folder / "o.obo", terms, False), circuit=False)
        set_up = once(kcompile.HyperbolicHead, rules, 256)
        model, linear = kcompile.HyperbolicHead(rules, 256), torch.nn.Linear(256, terms)
        x = torch.randn(128, 256)
        steps = {
            "hyperbolic": with_gradient(lambda x, it=model: it(x).sum() + it.penalty(), x),
            "linear": with_gradient(lambda x, it=linear: it(x).sum(), x),
        }
        print_row(f"{terms:,}", set_up, *map(duration, race(steps).values()))


def patterns(_: Path) -> None:
    print_header("GraphPatterns: graphs of 26 nodes", "patterns", "fit", "transform")
    generator, parents = random.Random(0), {f"type{k}": f"element{k % 4}" for k in range(12)}
    parents |= dict.fromkeys(parents.values(), "atom") | {"single": "bond", "double": "bond"}
    for count in (190, 1_900):
        graphs = [nx.random_labeled_tree(26, seed=seed) for seed in range(count)]
        for graph in graphs:
            graph.add_edges_from(generator.sample(range(26), 2) for _ in range(2))
            for node in graph:
                graph.nodes[node]["label"] = f"type{min(11, int(generator.expovariate(0.7)))}"
            for edge in graph.edges:
                graph.edges[edge]["label"] = generator.choices(["single", "double"], [9, 1])[0]
        miner = kcompile.GraphPatterns(parents, min_support=0.5)
        fit = once(miner.fit, graphs)
        print_row(f"{count:,}", f"{len(miner.patterns_):,}", fit, once(miner.transform, graphs))


def expansion(_: Path) -> None:
    print_header("ConceptExpansion: sentences of 20 terms", "features", "fit_transform")
    generator = random.Random(0)
    parents = {f"w{k}": f"w{generator.randint(k // 8, k // 3)}" for k in range(1, 82_000)}
    for count in (7_000, 70_000):
        words = [f"w{int(82_000 ** generator.random())}" for _ in range(20 * count)]
        sentences = [words[at : at + 20] for at in range(0, len(words), 20)]
        expander = kcompile.ConceptExpansion(parents, depth=4)
        seconds = once(expander.fit_transform, sentences)
        print_row(f"{count:,}", f"{len(expander.vocabulary_):,}", seconds)


def main() -> None:
    parts = {part.__name__: part for part in (read, boxes, head, patterns, expansion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - parts.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
