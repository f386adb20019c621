"""Time a large triples file from the command line to each module that uses it."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

RULES = 'fact triple(Entity, Relation, Entity) from "kb.tsv" without header\n'
LOAD = "import sys, kcompile; kcompile.load(sys.argv[1]).graph('triple')"


def write_triples(path: Path, count: int) -> None:
    """Five triples an entity and 100 relations. Tails follow a power law, which makes hubs."""
    random, entities = np.random.default_rng(0), max(count // 5, 1)
    heads, relations = random.integers(entities, size=count), random.integers(100, size=count)
    tails = (entities * random.random(count) ** 4).astype(int)
    with path.open("w") as file:
        for head, relation, tail in zip(heads, relations, tails, strict=True):
            file.write(f"entity number {head}\trelation_{relation}\tentity number {tail}\n")


def time_process(step: str, *command: str | Path) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"error: {step} failed")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"| {step} | {time.perf_counter() - start:.1f} s, {peak:.0f} MB |", flush=True)


def time_call(step: str, call: Callable[[], object]) -> None:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    print(f"| {step} | {1000 * np.median(times[1:]):.1f} ms |", flush=True)


def time_modules(path: Path) -> None:
    # A child's peak memory starts at its parent's, so torch loads only after the processes.
    import torch

    import kcompile

    torch.manual_seed(0)
    rules = kcompile.load(path)
    context = kcompile.KnowledgeContext(rules, "triple", 64)
    count = len(context.graph.entities)
    features, entities = torch.randn(128, 64), torch.randint(count, (128, 4))
    time_call("KnowledgeContext", lambda: context(features, entities).sum().backward())

    network = kcompile.GraftNet(rules, "triple", vocabulary=1000)
    topics, questions = torch.randint(count, (128, 1)), torch.randint(1, 1000, (128, 12))
    time_call("GraftNet.retrieve", lambda: network.retrieve(topics))
    subgraphs = network.retrieve(topics)
    answers = subgraphs.nodes[:, -1:]
    time_call("GraftNet.loss", lambda: network.loss(questions, subgraphs, answers).backward())

    np.savetxt(path.with_name("pairs.csv"), context.graph.edge_index.T.numpy(), "%d", ",")
    source = path.with_name("pairs.kr")
    source.write_text('fact pair(Node, Node) from "pairs.csv" without header')
    smooth = kcompile.LaplacianLoss(kcompile.compile(source), "pair")
    rows = torch.randn(len(smooth.graph.entities), 16, requires_grad=True)
    time_call("LaplacianLoss", lambda: smooth(rows).backward())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.facts", description=__doc__)
    parser.add_argument("--triples", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        source, compiled = Path(name, "kb.kr"), Path(name, "kb.pt")
        source.write_text(RULES)
        write_triples(Path(name, "kb.tsv"), arguments.triples)
        print("| step | cost |\n| --- | --- |", flush=True)
        command = Path(sys.executable).with_name("kcompile")
        time_process("compile", command, source, "-o", compiled, "--quiet")
        time_process("import, load and graph", sys.executable, "-c", LOAD, compiled)
        time_modules(compiled)


if __name__ == "__main__":
    main()
