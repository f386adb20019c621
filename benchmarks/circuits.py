"""The four published SDDs, the same rules as we compile them, and KLay's loss."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

import kcompile
from examples.common.hmc import load_hmc

SDDS = {
    "ROAD-R": "road_r/road_r.sdd",
    "sudoku": "circuits/sudoku_4.sdd",
    "4-grid": "grid_paths/4-grid.sdd",
    "FunCat": "circuits/seq_fun.sdd",
}


def own_compilation(name: str, data: Path) -> kcompile.Rules:
    """The rules of an SDD, from their source and with the same columns."""
    if name == "ROAD-R":
        return kcompile.compile_text(
            'output label[41]: bool\ninclude "requirements_dimacs.txt" over label',
            folder=data / "road_r",
        )
    if name == "sudoku":
        return kcompile.compile(data / "circuits/sudoku_4.cnf")
    if name == "4-grid":
        edges = [(4 * row + at, 4 * row + at + 1) for row in range(4) for at in range(3)]
        edges += [(4 * at + column, 4 * at + column + 4) for column in range(4) for at in range(3)]
        return kcompile.compile_text(
            f"""domain Node = 0..15
            fact edge(Node, Node) = {{{", ".join(map(str, edges))}}}
            output used[edge], end[Node]: bool
            rule route: path(used, end)"""
        )
    hierarchy = load_hmc(data / "hmc/cellcycle_FUN")
    labels = sorted([*hierarchy.labels, "root"], key=lambda label: (label.count("/"), label))
    parents = dict.fromkeys(hierarchy.labels, "root") | dict(hierarchy.parents)
    pairs = [(labels.index(child), labels.index(parent)) for child, parent in parents.items()]
    return kcompile.compile_text(
        f"""domain Label = 0..{len(labels) - 1}
        fact parent(Label, Label) = {{{", ".join(map(str, pairs))}}}
        output label[Label]: bool
        rule is_a: forall (child, above) in parent: label[child] -> label[above]"""
    )


def klay_loss(
    file: Path, device: str = "cpu", compiled: bool = False
) -> Callable[[Tensor], Tensor]:
    """Semantic loss on logits. `compiled` has KLay's own options, but leaves CUDA graphs to us."""
    import klay

    circuit = klay.Circuit()
    read = circuit.add_sdd_from_file if file.suffix == ".sdd" else circuit.add_d4_from_file
    read(str(file))
    module = circuit.to_torch_module(compile=False).to(device)
    if device == "cuda":
        # KLay sends its two constants from the host in every call, which no CUDA graph can hold.
        constants = torch.tensor([module.zero, module.one], device=device)
        module.encode_input = lambda true, false: (
            torch.cat(
                [constants.expand(len(true), 2), torch.stack([true, false], 2).flatten(1)], 1
            ).T
        )
    if compiled:
        module = torch.compile(module, options={"triton.autotune_pointwise": False})
    return lambda x: -module(logsigmoid(x), logsigmoid(-x)).mean()
